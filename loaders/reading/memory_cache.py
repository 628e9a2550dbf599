"""Shared rows from a store, kept in memory. They go by checksum and size, so none is ever stale."""

import threading
from collections import OrderedDict

import numpy as np

Key = tuple[int, int]  # a stored tensor's checksum and size
_LIMIT_BYTES = 256 << 20
_ENTRY_BYTES = 256  # what Python needs for an entry besides its data


class MemoryCache:
    """The least recently used go first. Safe to share between threads."""

    def __init__(self) -> None:
        self._size = 0
        self._entries: OrderedDict[Key, np.ndarray] = OrderedDict()
        self._lock = threading.Lock()
        self._turns = [threading.Lock() for _ in range(251)]

    def turn(self, key: Key) -> threading.Lock:
        """Batches in flight often want the same row. The holder fetches it, and the others then find it here."""
        return self._turns[key[0] % len(self._turns)]

    def get(self, key: Key) -> np.ndarray | None:
        with self._lock:
            if key in self._entries:
                self._entries.move_to_end(key)
            return self._entries.get(key)

    def put(self, key: Key, data: np.ndarray) -> None:
        """Keeps a copy of `data`, unless that would push out most of the rest."""
        if len(data) > _LIMIT_BYTES // 2:
            return
        kept = data.copy()
        with self._lock:
            if key not in self._entries:
                self._size += len(kept) + _ENTRY_BYTES
            self._entries[key] = kept
            while self._size > _LIMIT_BYTES:
                _, oldest = self._entries.popitem(last=False)
                self._size -= len(oldest) + _ENTRY_BYTES
