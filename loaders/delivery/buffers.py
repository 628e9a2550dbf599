"""Memory for batches. It is lent out, and taken back when nothing refers to it any more.

That is the only rule. A user keeps a buffer by holding a tensor or a view of it, and a transfer to a device keeps one
by holding it until the transfer has ended.
"""

import mmap
import os
import threading
import weakref
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from typing import NamedTuple

import numpy as np
import torch

SMALL_BYTES = 32 << 10  # below this, malloc is as quick
MAX_SLOTS = 256
_IDLE_TAKES = 2048  # a slot that so many requests have passed over is given up
_PAGE_BYTES = 4096

Pin = Callable[[int, int], Callable[[], None]]  # pins so many bytes at an address, and returns how to undo that
_slots: weakref.WeakValueDictionary[int, "Slot"] = weakref.WeakValueDictionary()


def slot_of(tensor: torch.Tensor) -> "Slot | None":
    """The slot that a tensor was made on."""
    return _slots.get(tensor.untyped_storage().data_ptr())


class _Pinning(NamedTuple):
    undo: Callable[[], None]
    memory: memoryview  # so that it stays mapped until it is unpinned
    pid: int
    thread: threading.Thread


_dropped_pinnings: deque[_Pinning] = deque()


def _drop(pinning: _Pinning) -> None:
    """A reading thread may be what drops a slot, but only the training thread may call the device."""
    _dropped_pinnings.append(pinning)
    if threading.current_thread() is pinning.thread:
        unpin_dropped_slots()


def unpin_dropped_slots() -> None:
    with suppress(IndexError):
        while pinning := _dropped_pinnings.popleft():
            if pinning.pid == os.getpid():  # a forked child has no use of the device
                pinning.undo()


class Slot:
    """A stretch of memory that is lent out whole."""

    def __init__(self, memory: memoryview) -> None:
        self.capacity = len(memory)
        self.last_taken = 0
        self._memory = memory
        self._address = np.frombuffer(memory, np.uint8).ctypes.data
        self._is_lent = False
        self._is_pinned = False
        _slots[self._address] = self

    def is_free(self) -> bool:
        return not self._is_lent

    def lend(self, size: int) -> np.ndarray:
        self._is_lent = True
        return self.lease(size, self._take_back)

    def lease(self, size: int, when_dropped: Callable[[], None]) -> np.ndarray:
        """An array on the slot, which every tensor and view that is made from it keeps alive."""
        buffer = np.frombuffer(self._memory, np.uint8, size)
        weakref.finalize(buffer, when_dropped).atexit = False
        return buffer

    def _take_back(self) -> None:
        self._is_lent = False

    def pin(self, pin: Pin) -> None:
        """Pin the memory where it lies, for as long as the slot lives."""
        if not self._is_pinned:
            undo = pin(self._address, self.capacity)
            pinning = _Pinning(undo, self._memory, os.getpid(), threading.current_thread())
            weakref.finalize(self, _drop, pinning).atexit = False
            self._is_pinned = True

    def retire(self) -> None:
        """The pool has forgotten it. Its memory goes when the last holder lets go."""


def plain_slot(capacity: int) -> Slot:
    memory = mmap.mmap(-1, capacity, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
    with suppress(OSError, AttributeError):  # huge pages are only a help
        memory.madvise(mmap.MADV_HUGEPAGE)
    return Slot(memoryview(memory))


def pinnable_slot(capacity: int) -> Slot:
    """It is pinned at its first transfer, so that only the training thread ever calls the device.

    It is a shared mapping because a fork makes private pages copy on write, away from those that the device reads.
    """
    return Slot(memoryview(mmap.mmap(-1, capacity, flags=mmap.MAP_SHARED | mmap.MAP_ANONYMOUS)))


def _with_room_to_grow(size: int) -> int:
    """Up to an eighth more, for a slightly longer batch. Pages that are never touched cost nothing."""
    step = max(1 << max(size.bit_length() - 4, 0), _PAGE_BYTES)
    return size + -size % step


class BufferPool:
    """Lends plain, pinned or shared memory, as `make_slot` provides. Safe to share between threads.

    All tensors and buckets use the same slots, so memory follows what is in flight, not how many shapes there are.
    """

    def __init__(self, make_slot: Callable[[int], Slot] = plain_slot) -> None:
        self.slots: list[Slot] = []
        self._make_slot = make_slot
        self._takes = 0
        self._lock = threading.Lock()

    def take(self, size: int) -> np.ndarray:
        """`size` bytes of anything. A small buffer is ordinary memory, so that keeping it costs little."""
        if size < SMALL_BYTES:
            return np.empty(size, np.uint8)
        with self._lock:
            self._takes += 1
            slot = self._best_free_slot(size)
            if slot is None:
                self._make_room(size)
                slot = self._make_slot(_with_room_to_grow(size))
                self.slots.append(slot)
            slot.last_taken = self._takes
            buffer = slot.lend(size)
            if self._takes % _IDLE_TAKES == 0:
                self._retire([slot for slot in self.slots if self._is_idle(slot)])
            return buffer

    def _best_free_slot(self, size: int) -> Slot | None:
        fitting = (slot for slot in self.slots if size <= slot.capacity <= 4 * size and slot.is_free())
        return min(fitting, key=lambda slot: slot.capacity, default=None)

    def _is_idle(self, slot: Slot) -> bool:
        return self._takes - slot.last_taken > _IDLE_TAKES and slot.is_free()

    def _make_room(self, size: int) -> None:
        """Give up what a new slot of `size` makes needless."""
        outgrown = [slot for slot in self.slots if size // 2 <= slot.capacity < size and slot.is_free()]
        self._retire(outgrown)
        self._retire([slot for slot in self.slots if self._is_idle(slot)])
        if len(self.slots) >= MAX_SLOTS:  # the user is keeping batches
            self._retire([min(self.slots, key=lambda slot: slot.last_taken)])

    def _retire(self, slots: list[Slot]) -> None:
        for slot in slots:
            self.slots.remove(slot)
            slot.retire()
