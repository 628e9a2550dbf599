"""`Loader.stats()`: what the training process has been handed, and what it and its workers have read."""

import mmap
import os
import threading
from collections.abc import Callable
from dataclasses import dataclass
from multiprocessing.context import get_spawning_popen
from multiprocessing.reduction import DupFd
from typing import Any

from loaders.ranks import this_worker
from loaders.sharing import nameless_file
from wds_tools.counting import Counting

_COLUMNS = {name: column for column, name in enumerate(["bytes_read", "requests", "retries", "cache_hits"])}
_ROW_LENGTH = 8  # of int64, so that each process has a line of the processor's cache to itself


@dataclass
class Delivered:
    batches: int = 0
    examples: int = 0
    wait_seconds: float = 0.0


class ReadCounts:
    """A row of counts for the training process, and one for each of its workers, in memory that they share."""

    def __init__(self, workers: int, inherited_file: Any = None) -> None:
        self._workers = workers
        self._open(inherited_file.detach() if inherited_file else nameless_file())

    def _open(self, fd: int) -> None:
        size = 8 * _ROW_LENGTH * (self._workers + 1)
        os.ftruncate(fd, size)
        self._fd = fd
        self._owner = os.getpid()
        self._cells = memoryview(mmap.mmap(fd, size)).cast("q")

    def __reduce__(self) -> tuple[Any, ...]:
        return ReadCounts, (self._workers, DupFd(self._fd) if get_spawning_popen() else None)

    def __del__(self, close: Callable[[int], None] = os.close) -> None:
        if hasattr(self, "_fd"):
            close(self._fd)

    def make_own(self) -> None:
        """Ranks that were forked from one launcher each count for themselves."""
        if self._owner != os.getpid():
            os.close(self._fd)
            self._open(nameless_file())

    def of_this_process(self) -> Counting:
        number, workers = this_worker()
        first_cell = _ROW_LENGTH * (number % self._workers + 1) if workers and self._workers else 0
        cells = self._cells
        lock = threading.Lock()

        def add(name: str, amount: int) -> None:
            with lock:
                cells[first_cell + _COLUMNS[name]] += amount

        return add

    def totals(self) -> dict[str, int]:
        self.make_own()
        return {name: sum(self._cells[column::_ROW_LENGTH]) for name, column in _COLUMNS.items()}
