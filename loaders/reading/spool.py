"""Fetched blocks, in memory that a rank's worker processes share. So each block is fetched once between them."""

import fcntl
import os
import struct
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from multiprocessing.context import get_spawning_popen
from multiprocessing.reduction import DupFd
from typing import Any

import numpy as np

from loaders import compat
from wds_tools.processes import PerProcess
from wds_tools.stopping import end_if_given_up, stop_event

# A ring begins with a head, then has a directory, and then the blocks.
_HEAD = struct.Struct("<qq")  # how many bytes, and how many blocks, have ever been put in
_ENTRY = struct.Struct("<Qq")  # a block's tag, and how many bytes had been put in before it
_ENTRIES = 8192
_BLOCKS_START = _HEAD.size + _ENTRIES * _ENTRY.size
_RING_STRIDE = 1 << 38  # the file is sparse, so only what is written takes memory
_POLL_SECONDS = 0.005


class _ThreadTurns:
    """The system's locks belong to a whole process, so its threads take turns here first."""

    def __init__(self) -> None:
        self._taken: set[int] = set()
        self._released = threading.Condition()

    @contextmanager
    def turn(self, number: int) -> Iterator[None]:
        with self._released:
            self._released.wait_for(lambda: number not in self._taken)
            self._taken.add(number)
        try:
            yield
        finally:
            with self._released:
                self._taken.remove(number)
                self._released.notify_all()


class Spool:
    """A file in memory that has no name, so it ends with the last process that has it open. Workers inherit it."""

    def __init__(self, inherited: Any = None) -> None:
        self.fd = inherited.detach() if inherited else compat.memory_file("wds-tools-blocks")
        self._threads = PerProcess(_ThreadTurns)

    def __reduce__(self) -> tuple[Any, ...]:
        is_for_a_worker = get_spawning_popen() is not None
        return Spool, (DupFd(self.fd) if is_for_a_worker else None,)

    def __del__(self, close: Callable[[int], None] = os.close) -> None:
        if hasattr(self, "fd"):
            close(self.fd)

    @contextmanager
    def turn(self, number: int) -> Iterator[None]:
        """One thread of one process at a time has a number's turn. A process that is killed gives its turns up."""
        with self._threads.get().turn(number):
            # A waiting lock could not be given up, and Linux would take two processes' threads for a deadlock.
            while not self._try_lock(number):
                end_if_given_up("A block")
                stop_event().wait(_POLL_SECONDS)
            try:
                yield
            finally:
                fcntl.lockf(self.fd, fcntl.LOCK_UN, 1, number)

    def _try_lock(self, number: int) -> bool:
        try:
            fcntl.lockf(self.fd, fcntl.LOCK_EX | fcntl.LOCK_NB, 1, number)
        except (BlockingIOError, PermissionError):
            return False
        return True


@dataclass(frozen=True)
class Ring:
    """A part of a spool in which new blocks are written over the oldest.

    A block's position is how many bytes were put in before it. Nothing stops a block from being written over while
    it is read, so readers must check what they get.
    """

    spool: Spool
    number: int
    capacity: int

    @property
    def _start(self) -> int:
        return self.number * _RING_STRIDE

    def offset_of(self, position: int) -> int:
        """Where the block lies in the spool's file."""
        return self._start + _BLOCKS_START + position % self.capacity

    def oldest_position(self) -> int:
        """Blocks before it have been written over."""
        return self._head()[0] - self.capacity

    def position_of(self, tag: int, fetch: Callable[[], np.ndarray]) -> int:
        """Calls `fetch` unless the block is here, or another thread or process is fetching it."""
        with self.spool.turn(self._start + 1 + tag % (_RING_STRIDE - 1)):
            position = self._find(tag)
            return self._put(tag, fetch()) if position is None else position

    def _head(self) -> tuple[int, ...]:
        return _HEAD.unpack(os.pread(self.spool.fd, _HEAD.size, self._start) or bytes(_HEAD.size))

    def _find(self, tag: int) -> int | None:
        directory = os.pread(self.spool.fd, _ENTRIES * _ENTRY.size, self._start + _HEAD.size)
        tags, positions = np.frombuffer(directory, np.uint64).reshape(-1, 2).T
        positions = positions[tags == tag]
        if not len(positions) or int(positions.max()) < self.oldest_position():
            return None
        return int(positions.max())

    def _put(self, tag: int, data: np.ndarray) -> int:
        with self.spool.turn(self._start):
            position, count = self._head()
            room_before_end = self.capacity - position % self.capacity
            if len(data) > room_before_end:
                position += room_before_end
            os.pwrite(self.spool.fd, _HEAD.pack(position + len(data), count + 1), self._start)
        os.pwrite(self.spool.fd, data.data, self.offset_of(position))
        entry_offset = self._start + _HEAD.size + count % _ENTRIES * _ENTRY.size
        os.pwrite(self.spool.fd, _ENTRY.pack(tag, position), entry_offset)
        return position
