"""Where one Loader stands, and where its next pass will start."""

from typing import NamedTuple

from loaders.order.base import Cursor
from loaders.schedules.shared_epoch import SharedEpoch


class FrameworkEpoch(NamedTuple):
    """What a framework such as Lightning last called the epoch. A state keeps it."""

    number: int | None = None
    lead: int = 0  # how far the Loader's own count is ahead of that


class Position:
    """It belongs to one Loader, and to the copies that webdataset's stages make of that one."""

    def __init__(self, shared: SharedEpoch) -> None:
        self._shared = shared
        self._announcements_heard = shared.announcements
        # A Loader that is made anew each epoch goes on from the one before it.
        self._cursor = Cursor(shared.epoch + shared.loader_has_finished)
        self._was_loaded = False  # whether the next pass goes on from the cursor, and not from its epoch's start
        self._has_finished = False  # whether the epoch's last batch has been delivered
        self._moves = 0
        self.framework = FrameworkEpoch()

    @property
    def cursor(self) -> Cursor:
        """Just after the last batch that was delivered."""
        self._follow_dataset()
        return self._cursor

    def set_epoch(self, epoch: int) -> None:
        self._follow_dataset()
        # Loops call this at their top, also after a resume, so a loaded position in that same epoch is kept.
        if not (self._was_loaded and epoch == self._cursor.epoch):
            self._move_to(Cursor(epoch))

    def set_framework_epoch(self, epoch: int) -> None:
        """Like `set_epoch`, but it keeps a loaded position unless the framework has gone on to a later epoch."""
        self._follow_dataset()
        last, lead = self.framework
        keeps_position = self._was_loaded and epoch == last
        if self._was_loaded and (last is None or epoch < last):
            # A new Trainer counts from 0, though the Loader was given a later position.
            lead = max(self._cursor.epoch - epoch, 0)
            keeps_position = self._cursor.epoch >= epoch
        self.framework = FrameworkEpoch(epoch, lead)
        if not keeps_position:
            self._move_to(Cursor(epoch + lead))

    def load(self, cursor: Cursor, framework: FrameworkEpoch) -> None:
        self._follow_dataset()
        self.framework = framework
        self._move_to(cursor)
        self._was_loaded = True

    def begin_pass(self) -> tuple[Cursor, int]:
        """Where the pass starts, and a ticket for reporting on it. An abandoned epoch starts again."""
        self._follow_dataset()
        if self._was_loaded:
            self._move_to(self._cursor)
        else:
            self._move_to(Cursor(self._cursor.epoch + self._has_finished))
        return self._cursor, self._moves

    def delivered(self, ticket: int, cursor: Cursor, *, is_last: bool) -> None:
        if self._is_current(ticket):
            self._cursor = cursor
            self._has_finished = is_last
            self._shared.loader_has_begun = True
            self._shared.loader_has_finished = is_last and cursor.epoch == self._shared.epoch

    def end_pass(self, ticket: int) -> None:
        if self._is_current(ticket):
            self._move_to(Cursor(self._cursor.epoch + 1))

    def _is_current(self, ticket: int) -> bool:
        """False once another pass, a new epoch or a loaded state has moved the position."""
        self._follow_dataset()
        return ticket == self._moves

    def _follow_dataset(self) -> None:
        if self._announcements_heard != self._shared.announcements:
            self._announcements_heard = self._shared.announcements
            self.set_epoch(self._shared.announced_epoch)

    def _move_to(self, cursor: Cursor) -> None:
        self._cursor = cursor
        self._was_loaded = False
        self._has_finished = False
        self._moves += 1
        self._shared.move_to(cursor.epoch)
        self._shared.loader_has_begun = cursor.consumed > 0
