"""Where a run stands, and telling worker processes so."""

import os
from typing import Any, NamedTuple

import torch


class Place(NamedTuple):
    epoch: int = 0
    consumed: int = 0  # in the order's own unit
    revision: int = 0  # 0 is the one that was opened


class Board:
    """Numbers that a process writes and its DataLoader workers read, even workers that started earlier."""

    def __init__(self, count: int) -> None:
        self._owner = os.getpid()
        self._shared = torch.zeros(count, dtype=torch.int64).share_memory_()
        self._own = [0] * count
        self._reader = 0

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.__dict__ = state
        self._shared.share_memory_()  # a plain pickle has made a private copy

    def post(self, *values: int) -> None:
        if self._owner != os.getpid():  # a rank forked from a launcher must not write on its siblings' board
            self._owner, self._shared = os.getpid(), self._shared.clone().share_memory_()
        self._own = list(values)
        self._shared.numpy()[:] = values

    def at_pass_start(self) -> list[int]:
        """For a worker. Its first pass goes by what stood when it was started, however long it took to boot."""
        first, self._reader = self._reader != os.getpid(), os.getpid()
        return self._own if first else self.current()

    def current(self) -> list[int]:
        return list(self._shared.tolist())

    def note(self, *values: int) -> None:
        """For a worker to tell its parent, and workers that come after it."""
        self._shared.numpy()[:] = values


class Position:
    """One for a dataset and all its staged copies and loaders."""

    def __init__(self) -> None:
        self.place = Place()  # what has been delivered
        self.resume = False  # whether the next pass goes on from `place`, or starts its epoch
        self.finished = False  # whether the epoch's last batch has been delivered
        self.passes = 0
        self._epoch = Board(1)
        self.last_pass = Board(2)  # under a stock loader: its epoch + 1, and whether workers made it

    def go_to(self, place: Place, *, resume: bool) -> None:
        self.place, self.resume, self.finished = place, resume, False
        self.passes += 1
        self._epoch.post(place.epoch)
        self.last_pass.post(0, 0)

    def set_epoch(self, epoch: int) -> None:
        if not (self.resume and epoch == self.place.epoch):  # loops call this at the top, also after a resume
            self.go_to(Place(epoch), resume=False)

    def begin_pass(self) -> Place:
        """Where a Loader's pass starts."""
        self.go_to(self.place if self.resume else Place(self.place.epoch + self.finished), resume=False)
        return self.place

    def epoch_in_worker(self) -> int:
        return self._epoch.at_pass_start()[0]
