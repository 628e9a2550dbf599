"""Fetched blocks, in memory that a rank's worker processes share. So each block is fetched once between them."""

import fcntl
import mmap
import os
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from multiprocessing.context import get_spawning_popen
from multiprocessing.reduction import DupFd
from typing import Any
from weakref import WeakValueDictionary

import numpy as np

from loaders import compat
from wds_tools.processes import PerProcess
from wds_tools.stopping import end_if_given_up, stop_event

_FILE_BYTES = 1 << 62  # the file is sparse, so only what is written takes memory
_RING_STRIDE = 1 << 35
_ENTRIES = 8192
_DIRECTORY_BYTES = 8 * (2 + 2 * _ENTRIES)
_POLL_SECONDS = 0.005


class Spool:
    """A file in memory that has no name, so it ends with the last process that has it open. Workers inherit it."""

    def __init__(self, inherited: Any = None) -> None:
        self.fd = inherited.detach() if inherited else compat.memory_file("wds-tools-blocks")
        os.ftruncate(self.fd, _FILE_BYTES)
        self._rings: PerProcess[dict[int, Ring]] = PerProcess(dict)

    def __reduce__(self) -> tuple[Any, ...]:
        is_for_a_worker = get_spawning_popen() is not None
        return Spool, (DupFd(self.fd) if is_for_a_worker else None,)

    def __del__(self, close: Callable[[int], None] = os.close) -> None:
        if hasattr(self, "fd"):
            close(self.fd)

    def ring(self, number: int, capacity: int) -> "Ring":
        """All who use one ring must give it the same capacity."""
        rings = self._rings.get()
        if number not in rings:
            rings[number] = Ring(os.dup(self.fd), number * _RING_STRIDE, capacity)
        return rings[number]


class Ring:
    """A part of a spool in which new blocks are written over the oldest. It owns `fd`. Safe to share between threads.

    A block's position is how many bytes were put in before it. Nothing stops a block from being written over while
    it is read, so readers must check what they get.
    """

    def __init__(self, fd: int, start: int, capacity: int) -> None:
        self.fd = fd
        self._start = start
        self._capacity = capacity
        self._locks: WeakValueDictionary[int, threading.Lock] = WeakValueDictionary()
        self._finding_lock = threading.Lock()

        memory = np.frombuffer(mmap.mmap(fd, _DIRECTORY_BYTES + capacity, offset=start), np.uint8)
        directory = memory[:_DIRECTORY_BYTES].view(np.uint64)
        self._totals = directory[:2]  # of bytes and of blocks that have ever been put in
        self._tags, self._positions = directory[2:].reshape(2, _ENTRIES)
        self._blocks = memory[_DIRECTORY_BYTES:]

    def __del__(self, close: Callable[[int], None] = os.close) -> None:
        close(self.fd)

    def offset_of(self, position: int) -> int:
        """Where the block lies in the spool's file."""
        return self._start + _DIRECTORY_BYTES + position % self._capacity

    def oldest_position(self) -> int:
        """Blocks before it have been written over."""
        return self._totals.item(0) - self._capacity

    def position_of(self, tag: int, size: int, fill: Callable[[np.ndarray], None]) -> int:
        """Has `fill` fetch the block, unless it is here, or another thread or process is fetching it."""
        with self._turn(1 + tag % (_RING_STRIDE - 1)):
            position = max(self._positions[self._tags == tag].tolist(), default=None)
            if position is not None and position >= self.oldest_position():
                return position
            position, entry = self._reserve(size)
            fill(self._blocks[position % self._capacity :][:size])
            self._positions[entry] = position
            self._tags[entry] = tag
            return position

    def _reserve(self, size: int) -> tuple[int, int]:
        """A position, and an entry of the directory."""
        with self._turn(0):
            position, count = self._totals.tolist()
            room_before_end = self._capacity - position % self._capacity
            if size > room_before_end:
                position += room_before_end
            self._totals[:] = position + size, count + 1
        return position, count % _ENTRIES

    @contextmanager
    def _turn(self, number: int) -> Iterator[None]:
        """One thread of one process at a time has a number's turn. A process that is killed gives its turns up."""
        with self._finding_lock:
            among_threads = self._locks.setdefault(number, threading.Lock())
        with among_threads:  # the system's locks belong to a whole process
            # A lock that waits could not be given up, and Linux would take two processes' threads for a deadlock.
            while not self._try_lock(number):
                end_if_given_up("A block")
                stop_event().wait(_POLL_SECONDS)
            try:
                yield
            finally:
                fcntl.lockf(self.fd, fcntl.LOCK_UN, 1, self._start + number)

    def _try_lock(self, number: int) -> bool:
        try:
            fcntl.lockf(self.fd, fcntl.LOCK_EX | fcntl.LOCK_NB, 1, self._start + number)
        except (BlockingIOError, PermissionError):
            return False
        return True
