"""A dataset's epoch, and the shared memory through which worker processes hear of it."""

import os
from typing import Any

import torch


class SharedNumbers:
    """Numbers that a process posts and its DataLoader workers read, even workers that started earlier."""

    def __init__(self, count: int) -> None:
        self._owner = os.getpid()
        self._shared = torch.zeros(count, dtype=torch.int64).share_memory_()
        self._posted_here = [0] * count
        self._last_reader = 0

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.__dict__ = state
        self._shared.share_memory_()  # a plain pickle has made a private copy

    def post(self, *values: int) -> None:
        if self._owner != os.getpid():  # a rank that was forked from a launcher must not write on its siblings' numbers
            self._owner = os.getpid()
            self._shared = self._shared.clone().share_memory_()
        self._posted_here = list(values)
        self.reply(*values)

    def reply(self, *values: int) -> None:
        """For a worker to tell its parent, and the workers that come after it."""
        self._shared.numpy()[:] = values

    def current(self) -> list[int]:
        return list(self._shared.tolist())

    def at_pass_start(self) -> list[int]:
        """For a worker. Its first pass goes by what stood when it was started, however long it took to boot."""
        is_first_pass = self._last_reader != os.getpid()
        self._last_reader = os.getpid()
        return self._posted_here if is_first_pass else self.current()


class SharedEpoch:
    """The epoch that `fetch` and stock loaders use, and that a new Loader starts from.

    A dataset and its staged copies have one between them. Loaders leave their epoch here, but once they are made they
    follow only what the dataset's own `set_epoch` announces. So no Loader moves another.
    """

    def __init__(self) -> None:
        self.epoch = 0
        self.announcements = 0
        self.announcements_of_other_epochs = 0  # how many had been made when the announced epoch last changed
        self.announced_epoch = 0
        self.is_announced = False  # whether nothing has moved the epoch since
        self.loader_has_begun = False  # whether the last Loader to use the dataset is past its epoch's start
        self.loader_has_finished = False  # whether it has delivered its epoch's last batch
        self._for_workers = SharedNumbers(1)
        self._last_stock_pass = SharedNumbers(2)  # its epoch + 1, or 0 if there has been none; and its workers

    def announce(self, epoch: int) -> None:
        if epoch != self.announced_epoch:
            self.announcements_of_other_epochs = self.announcements
        self.announcements += 1
        self.announced_epoch = epoch
        self.move_to(epoch)
        self.is_announced = True

    def move_to(self, epoch: int) -> None:
        self.epoch = epoch
        self.is_announced = False
        self.loader_has_begun = False
        self.loader_has_finished = False
        self._for_workers.post(epoch)
        self._last_stock_pass.post(0, 0)

    def epoch_in_worker(self) -> int:
        return self._for_workers.at_pass_start()[0]

    def note_stock_pass(self, epoch: int, workers: int) -> None:
        self._last_stock_pass.reply(epoch + 1, workers)

    def has_had_stock_pass(self, epoch: int) -> bool:
        return self._last_stock_pass.current()[0] == epoch + 1

    def is_read_elsewhere(self) -> bool:
        """Whether workers or a Loader took batches, so that this process's dataset does not know how many."""
        return self.loader_has_begun or bool(self._last_stock_pass.current()[1])
