"""Memory for batches, used again once nothing refers to it."""

import mmap
import threading
import weakref
from collections.abc import Callable
from contextlib import suppress

import numpy as np

SMALL_BYTES = 32 << 10  # below this, malloc is as quick
MAX_SLOTS = 256
_IDLE_TAKES = 2048


class Slot:
    """Memory that is lent out whole, as one array. Every tensor and view made from the array keeps it alive."""

    def __init__(self, capacity: int) -> None:
        self.capacity, self.last_taken = capacity, 0
        self.memory = self._allocate()
        self._lease: Callable[[], object] = lambda: None

    def _allocate(self) -> memoryview:
        memory = mmap.mmap(-1, self.capacity, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
        with suppress(OSError, AttributeError):
            memory.madvise(mmap.MADV_HUGEPAGE)
        return memoryview(memory)

    def is_free(self) -> bool:
        return self._lease() is None

    def lend(self, size: int) -> np.ndarray:
        lease = np.frombuffer(self.memory, np.uint8, size)
        self._lease = weakref.ref(lease)
        return lease

    def retire(self) -> None:
        """The pool has forgotten it. Its memory goes when the last holder lets go."""


class Pool:
    """Slots are shared by all tensors and buckets, so memory follows what is in flight, not how many shapes exist."""

    def __init__(self, make_slot: Callable[[int], Slot] = Slot) -> None:
        self.slots: list[Slot] = []
        self.lock = threading.Lock()
        self._make_slot, self._takes = make_slot, 0

    def take(self, size: int) -> np.ndarray:
        """`size` bytes of anything."""
        if size < SMALL_BYTES:
            return np.empty(size, np.uint8)
        with self.lock:
            self._takes += 1
            best = None
            for slot in self.slots:
                if size <= slot.capacity <= 4 * size and (not best or slot.capacity < best.capacity) and slot.is_free():
                    best = slot
            if best is None or not self._takes % _IDLE_TAKES:
                self._trim(size, best)
            if best is None:
                step = 1 << max(size.bit_length() - 4, 12)  # room for a slightly longer batch; untouched pages are free
                best = self._make_slot(-(-size // step) * step)
                self.slots.append(best)
            best.last_taken = self._takes
            return best.lend(size)

    def _trim(self, size: int, chosen: Slot | None) -> None:
        def is_spare(slot: Slot) -> bool:
            outgrown = chosen is None and size // 2 <= slot.capacity < size
            return (outgrown or self._takes - slot.last_taken > _IDLE_TAKES) and slot is not chosen

        spare = [slot for slot in self.slots if is_spare(slot) and slot.is_free()]
        if not spare and len(self.slots) >= MAX_SLOTS and chosen is None:  # the user is keeping batches
            spare = [min(self.slots, key=lambda slot: slot.last_taken)]
        for slot in spare:
            self.slots.remove(slot)
            slot.retire()
