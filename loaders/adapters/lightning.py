"""Lightning: keeping step with its epochs, and with its count of an epoch's batches after a resume.

Lightning never takes a loader back: after the user's own `set_epoch` or `load_state_dict`, or an earlier `fit`, a new
Trainer goes on from where the loader stands. A loader that has `with_epoch(n)` goes on through its data, whatever
Lightning's epoch.
"""

from typing import Any

from loaders import compat
from loaders.position import Position
from loaders.schedule import Schedule
from loaders.state.saved import TrainerEpoch
from wds_tools.units import require_integer

_PACKAGES = ("lightning", "pytorch_lightning", "lightning_fabric")


class Sampler:
    """Frameworks and their users tell a loader its epoch through `loader.sampler.set_epoch`."""

    def __init__(self, schedule: Schedule, position: Position, *, has_own_epochs: bool = False) -> None:
        self._schedule = schedule
        self._position = position
        self._has_own_epochs = has_own_epochs

    def set_epoch(self, epoch: int) -> None:
        """Lightning calls it for every loader at every epoch, so that is no choice of an epoch."""
        require_integer("epoch", epoch, 0)
        frames = compat.calling_frames(*_PACKAGES)
        teller = next(frames, None)
        if teller is None or teller.f_code.co_name != "_set_sampler_epoch":
            self._position.set_epoch(int(epoch))
        elif not self._has_own_epochs:
            was_loaded = self._position.is_loaded
            self._follow(int(epoch))
            loop_frame = next(frames, None)
            if loop_frame and loop_frame.f_code.co_name == "on_advance_start" and was_loaded:
                self._set_count(loop_frame.f_locals["self"])

    def _follow(self, number: int) -> None:
        """Lightning begins its epoch `number`. The Loader keeps step, but never goes back to data that it has given.

        So its own count may run ahead: after an earlier Trainer, a chosen epoch, or a stage that repeats.
        """
        position = self._position
        last, cursor = position.trainer_epoch, position.cursor
        if last and number == last.number:  # a resume within the epoch, or another validation
            if not position.is_loaded and not position.is_chosen:
                position.go_to_epoch(last.own)
            return
        if position.is_chosen:
            own = cursor.epoch
        elif last and number > last.number:
            own = max(last.own + number - last.number, cursor.epoch + cursor.has_begun)
        else:  # a new Trainer
            own = max(number, cursor.epoch + position.has_finished)
        position.trainer_epoch = TrainerEpoch(number, own)
        if own == cursor.epoch:
            position.stay()
        else:
            position.go_to_epoch(own)

    def _set_count(self, fit_loop: Any) -> None:
        """Lightning ends every epoch at one count of batches. On other ranks, the count that it saved is not right."""
        usual = self._schedule.epoch_steps()
        start = self._schedule.settled(self._position.next_start())
        progress = fit_loop.epoch_loop.batch_progress
        if fit_loop.max_batches != usual or not fit_loop.restarting or not (start.has_begun or progress.is_last_batch):
            return
        steps_left = self._schedule.steps_left(start) if start.has_begun else 0  # of the epoch that was saved
        counts = progress.current
        shift = usual - steps_left - counts.ready
        for name in ("ready", "started", "processed", "completed"):
            setattr(counts, name, getattr(counts, name) + shift)
