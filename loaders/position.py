"""Position: where one Loader stands, and where its next pass will start."""

from dataclasses import replace
from typing import NamedTuple

from loaders.epochs import Epochs, LoaderStart, Progress, Standing
from loaders.order.cursor import Cursor
from loaders.schedule import Schedule
from loaders.state.saved import NextWeights, Saved, TrainerEpoch


class Pass(NamedTuple):
    start: Cursor  # settled
    steps: int
    number: int  # it no longer counts once the position has moved


class Position:
    """It belongs to one Loader, and to the copies that webdataset's stages make of that one."""

    def __init__(self, schedule: Schedule, epochs: Epochs) -> None:
        self._schedule = schedule
        self._epochs = epochs
        self._epoch_calls_heard = epochs.epoch_calls
        self._weight_calls_heard = epochs.weight_calls
        before = epochs.for_new_loaders  # a Loader that is made anew each epoch goes on from the one before it
        self._standing = before.standing.following(is_shuffled=schedule.is_shuffled)
        self._next_weights = NextWeights(before.next_weights) if before.next_weights else None
        self._is_chosen = before.is_chosen
        self._is_loaded = False  # whether the standing's start is a loaded position
        self._pass: Pass | None = None
        self._steps_done = 0
        self._is_in_pass = False
        self._moves = 0
        self.trainer_epoch: TrainerEpoch | None = None

    @property
    def cursor(self) -> Cursor:
        """Just after the last batch that was delivered."""
        self._follow_dataset()
        if self._pass and self._steps_done:
            return self._schedule.advance(self._pass.start, min(self._steps_done, self._pass.steps))
        return self._standing.start

    @property
    def is_loaded(self) -> bool:
        self._follow_dataset()
        return self._is_loaded and self._standing.progress is not Progress.FINISHED

    @property
    def is_chosen(self) -> bool:
        """Whether `set_epoch` put it here, and no pass has begun since."""
        self._follow_dataset()
        return self._is_chosen

    @property
    def has_finished(self) -> bool:
        return self._standing.progress is Progress.FINISHED

    def next_start(self) -> Cursor:
        self._follow_dataset()
        return self._standing.following(is_shuffled=self._schedule.is_shuffled).start

    def saved(self) -> Saved:
        cursor = self._schedule.settled(self.cursor)
        next_weights = self._next_weights
        if next_weights and self._is_in_pass:
            next_weights = NextWeights(next_weights.weights, wait=True)
        return Saved(cursor, next_weights, self.trainer_epoch)

    def load(self, saved: Saved) -> None:
        self._follow_dataset()
        self._next_weights = saved.next_weights
        self.trainer_epoch = saved.trainer_epoch
        self._move_to(Standing(saved.cursor))
        self._is_loaded = True

    def set_epoch(self, epoch: int) -> None:
        """Loops call this at their top, also after a resume, so a loaded position in that same epoch is kept."""
        if self.is_loaded and epoch == self._standing.start.epoch:
            self.stay()
        else:
            self.go_to_epoch(epoch)
            self._is_chosen = True

    def go_to_epoch(self, epoch: int) -> None:
        self._move_to(Standing(self._standing.start.at_epoch(epoch)))

    def stay(self) -> None:
        """The next pass starts where the last one did, however many were left unfinished."""
        self._standing = Standing(self._standing.start)

    def begin_pass(self, *, goes_on: bool = False) -> Pass:
        """With `goes_on`, it starts where an unfinished pass stopped."""
        reached = self.cursor
        standing = self._standing.following(is_shuffled=self._schedule.is_shuffled)
        if goes_on and not self.has_finished:
            standing = Standing(reached)
        stays_in_epoch = standing.start.epoch == self._standing.start.epoch
        is_loaded = self._is_loaded and stays_in_epoch

        weights = self._next_weights
        if weights and weights.wait and is_loaded:
            weights = None
        elif weights:
            self._next_weights = None
        start = self._schedule.reweighted(standing.start, weights.weights if weights else None, reached)
        settled = self._schedule.settled(start)

        self._move_to(replace(standing, start=start))
        self._is_loaded = is_loaded
        self._is_in_pass = True
        self._pass = Pass(settled, self._schedule.steps_left(settled), self._moves)
        return self._pass

    def delivered(self, of: Pass, steps_done: int) -> None:
        if not self._is_current(of):
            return
        steps_before, self._steps_done = self._steps_done, steps_done
        progress = Progress.FINISHED if steps_done >= of.steps else Progress.BEGUN
        if progress is not self._standing.progress or steps_before < 2:
            self._standing = replace(self._standing, progress=progress)
            self._tell_dataset()

    def end_pass(self, of: Pass) -> None:
        """A stage that repeats may have gone through several epochs."""
        if self._is_current(of):
            beyond = max(self._steps_done - of.steps, 0)
            further_epochs = -(-beyond // self._schedule.epoch_steps()) if beyond else 0
            reached = self._schedule.advance(of.start, of.steps)
            self._move_to(Standing(reached.at_epoch(reached.epoch + 1 + further_epochs)))

    def leave_pass(self, of: Pass) -> None:
        if of.number == self._moves:
            self._is_in_pass = False

    def _is_current(self, of: Pass) -> bool:
        self._follow_dataset()
        return of.number == self._moves

    def _follow_dataset(self) -> None:
        epochs = self._epochs
        if epochs.chosen_weights and self._weight_calls_heard != epochs.weight_calls:
            self._weight_calls_heard = epochs.weight_calls
            self._next_weights = NextWeights(epochs.chosen_weights)
        if self._epoch_calls_heard != epochs.epoch_calls:
            if self._epoch_calls_heard < epochs.calls_for_other_epochs:
                self._is_loaded = False
            self._epoch_calls_heard = epochs.epoch_calls
            self.set_epoch(epochs.chosen_epoch)

    def _move_to(self, standing: Standing) -> None:
        self._standing = standing
        self._pass = None
        self._steps_done = 0
        self._is_loaded = False
        self._is_chosen = False
        self._is_in_pass = False
        self._moves += 1
        self._tell_dataset()

    def _tell_dataset(self) -> None:
        """A look at one batch through one Loader is no unfinished pass to the next Loader."""
        standing = self._standing
        is_a_look = standing.progress is Progress.BEGUN and self._steps_done < 2
        progress = Progress.UNUSED if is_a_look else standing.progress
        told = replace(standing, start=standing.start.at_epoch(standing.start.epoch), progress=progress)
        next_weights = self._next_weights.weights if self._next_weights else None
        self._epochs.for_new_loaders = LoaderStart(told, next_weights)
        self._epochs.update(
            standing=told,
            next_weights=next_weights,
            is_read_elsewhere=standing.start.has_begun or self._steps_done > 0,
        )
