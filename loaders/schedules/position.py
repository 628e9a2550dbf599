"""Where one Loader stands, and where its next pass will start."""

from typing import NamedTuple

from loaders.order.base import Cursor, Weights
from loaders.schedules.shared_epoch import SharedEpoch


class TrainerEpoch(NamedTuple):
    """The epoch that Lightning last began, and the Loader's epoch at that time. A state keeps both."""

    number: int
    own: int


class NextWeights(NamedTuple):
    """What `set_weights` asked for, while no pass has begun with it. A state keeps it."""

    weights: Weights
    wait: bool = False  # for the end of the pass that was under way, even if that pass is resumed


class Position:
    """It belongs to one Loader, and to the copies that webdataset's stages make of that one."""

    def __init__(self, shared: SharedEpoch) -> None:
        self._shared = shared
        self._announcements_heard = shared.announcements
        # A Loader that is made anew each epoch goes on from the one before it.
        mixture, next_weights = shared.weighting()
        self._cursor = Cursor(shared.epoch + shared.loader_has_finished, mixture=mixture)
        self._next_weights = NextWeights(next_weights) if next_weights else None
        self._weight_changes_heard = shared.weight_changes
        self._is_in_pass = False
        self._was_loaded = False  # whether the next pass goes on from the cursor, and not from its epoch's start
        self._was_chosen = shared.is_announced  # whether `set_epoch` put it there, and no pass has begun since
        self._has_finished = False  # whether the epoch's last batch has been delivered
        self._moves = 0
        self.trainer_epoch: TrainerEpoch | None = None

    @property
    def cursor(self) -> Cursor:
        """Just after the last batch that was delivered."""
        self._follow_dataset()
        return self._cursor

    @property
    def next_weights(self) -> NextWeights | None:
        self._follow_dataset()
        if self._next_weights and self._is_in_pass:
            return NextWeights(self._next_weights.weights, wait=True)
        return self._next_weights

    def set_epoch(self, epoch: int) -> None:
        self._follow_dataset()
        # Loops call this at their top, also after a resume, so a loaded position in that same epoch is kept.
        if not (self._was_loaded and epoch == self._cursor.epoch):
            self._move_to(self._cursor.at_epoch(epoch))
            self._was_chosen = True

    def follow_trainer(self, number: int) -> None:
        """Lightning begins its epoch `number`. The Loader keeps step, but never goes back to data that it has given.

        So its own count may run ahead: after an earlier Trainer, a chosen epoch, or a stage that repeats.
        """
        self._follow_dataset()
        last, cursor = self.trainer_epoch, self._cursor
        if last and number == last.number:  # a resume within the epoch, or another validation
            if not self._was_loaded and not self._was_chosen:
                self._move_to(cursor.at_epoch(last.own))
            return
        if self._was_chosen:
            own = cursor.epoch
        elif last and number > last.number:
            first_unused = cursor.epoch + (cursor.consumed > 0)
            own = max(last.own + number - last.number, first_unused)
        else:  # a new Trainer
            own = max(number, cursor.epoch + self._has_finished)
        self.trainer_epoch = TrainerEpoch(number, own)
        if own != cursor.epoch:
            self._move_to(cursor.at_epoch(own))

    def load(self, cursor: Cursor, next_weights: NextWeights | None, trainer_epoch: TrainerEpoch | None = None) -> None:
        self._follow_dataset()
        self._next_weights = next_weights
        self.trainer_epoch = trainer_epoch
        self._move_to(cursor)
        self._was_loaded = True

    def begin_pass(self) -> tuple[Cursor, int]:
        """Where the pass starts, and a ticket for reporting on it. An abandoned epoch starts again."""
        self._follow_dataset()
        reached = start = self._cursor
        if not self._was_loaded:
            start = reached.at_epoch(reached.epoch + self._has_finished)
        self._move_to(self._shared.reweighted(start, self._take_next_weights(), reached))
        self._is_in_pass = True
        return self._cursor, self._moves

    def _take_next_weights(self) -> Weights | None:
        waiting = self._next_weights
        if waiting is None or (waiting.wait and self._was_loaded):
            return None
        self._next_weights = None
        return waiting.weights

    def delivered(self, ticket: int, cursor: Cursor, *, is_last: bool) -> None:
        if self._is_current(ticket):
            self._cursor = cursor
            self._has_finished = is_last
            self._shared.loader_has_begun = True
            self._shared.loader_has_finished = is_last and cursor.epoch == self._shared.epoch

    def end_pass(self, ticket: int) -> None:
        if self._is_current(ticket):
            self._move_to(self._cursor.at_epoch(self._cursor.epoch + 1))

    def leave_pass(self, ticket: int) -> None:
        if ticket == self._moves:
            self._is_in_pass = False

    def _is_current(self, ticket: int) -> bool:
        """False once another pass, a new epoch or a loaded state has moved the position."""
        self._follow_dataset()
        return ticket == self._moves

    def _follow_dataset(self) -> None:
        if self._shared.announced_weights and self._weight_changes_heard != self._shared.weight_changes:
            self._weight_changes_heard = self._shared.weight_changes
            self._next_weights = NextWeights(self._shared.announced_weights)
        if self._announcements_heard != self._shared.announcements:
            missed_another_epoch = self._announcements_heard < self._shared.announcements_of_other_epochs
            if missed_another_epoch:
                self._was_loaded = False
            self._announcements_heard = self._shared.announcements
            self.set_epoch(self._shared.announced_epoch)

    def _move_to(self, cursor: Cursor) -> None:
        self._cursor = cursor
        self._was_loaded = False
        self._was_chosen = False
        self._has_finished = False
        self._is_in_pass = False
        self._moves += 1
        self._shared.move_to(cursor.epoch)
        self._shared.keep_weighting(cursor.mixture, self._next_weights.weights if self._next_weights else None)
        self._shared.loader_has_begun = cursor.consumed > 0
