"""Stored tensors kept close by, in memory and on a local disk. Both go by checksum and size, so neither goes stale."""

import fcntl
import mmap
import os
import re
import shutil
import threading
import uuid
import warnings
from collections import OrderedDict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

import numpy as np

Key = tuple[int, int]
_ENTRY = re.compile(r"[0-9a-f]{16}-\d+(\.[0-9a-f]{32})?")


class MemoryCache:
    def __init__(self, limit: int) -> None:
        self.limit, self._size = limit, 0
        self._items: OrderedDict[Key, memoryview] = OrderedDict()
        self._lock = threading.Lock()

    def get(self, key: Key) -> memoryview | None:
        with self._lock:
            if key in self._items:
                self._items.move_to_end(key)
            return self._items.get(key)

    def put(self, key: Key, views: Sequence[memoryview]) -> None:
        data = np.concatenate([np.empty(0, np.uint8), *views]).data  # unlike bytes: huge pages, and no GIL
        with self._lock:
            self._size += 0 if key in self._items else len(data) + 256
            self._items[key] = data
            while self._size > self.limit:
                self._size -= len(self._items.popitem(last=False)[1]) + 256


class KeptRows:
    """One tensor of a small shared table, a row for each sample, so that a batch's rows are gathered in one call."""

    def __init__(self, count: int, size: int) -> None:
        self.rows = np.frombuffer(mmap.mmap(-1, count * size, flags=mmap.MAP_PRIVATE), np.uint8).reshape(count, size)
        self.present, self.lock = np.zeros(count, bool), threading.Lock()


@dataclass(frozen=True)
class DiskCache:
    """One file a tensor, shared by every process of a machine.

    Room is booked in a counter before a file is written, so a kill can only leave the count too high, and the next
    eviction counts again. Readers check what they get, and an open file outlives its eviction.
    """

    folder: Path
    limit: int

    @classmethod
    def open(cls, cache_dir: str, limit: int | None) -> "DiskCache":
        folder = Path(cache_dir, "tensors")
        try:
            folder.mkdir(parents=True, exist_ok=True)
            with _counter(folder) as fd:
                cache = cls(folder, limit or (shutil.disk_usage(folder).free + (_count(fd) or 0)) // 2)
                cache._book(fd, 0)
        except OSError as error:
            raise ValueError(f"cache_dir {cache_dir} cannot be written to: {error.strerror}. Choose another.") from None
        return cache

    def _name(self, key: Key) -> str:
        return f"{self.folder}/{key[0] >> 56:02x}/{key[0]:016x}-{key[1]}"

    def fill(self, key: Key, views: Sequence[memoryview]) -> bool:
        """Whether an entry was there to fill `views`."""
        try:
            with open(self._name(key), "rb") as file:
                os.utime(file.fileno())
                return all(file.readinto(view) == len(view) for view in views)
        except OSError:
            return False

    def put(self, key: Key, views: Sequence[memoryview]) -> None:
        if key[1] > self.limit:
            return
        name = self._name(key)
        temporary = Path(f"{name}.{uuid.uuid4().hex}")
        try:
            with _counter(self.folder) as fd:
                self._book(fd, key[1])
                temporary.parent.mkdir(exist_ok=True)
                with open(temporary, "xb") as file:
                    file.truncate(key[1])  # at full size from the start, so that an eviction counts it
            with suppress(FileNotFoundError):  # evicted already
                with open(temporary, "r+b") as file:
                    file.writelines(views)
                with _counter(self.folder):  # a count that is under way would miss a file that changes its name
                    temporary.replace(name)
        except OSError as error:
            with suppress(OSError):
                temporary.unlink()
            warnings.warn(f"The cache in {self.folder} cannot be written to: {error.strerror}.", stacklevel=1)

    def _book(self, fd: int, size: int) -> None:
        used = _count(fd)
        if used is None or used + size > self.limit:
            used = self._evict(size)
        os.pwrite(fd, (used + size).to_bytes(8, "little") * 2, 0)

    def _evict(self, size: int) -> int:
        """Make room for `size`, least recently used first, and return what is left."""
        entries = []
        for path in self.folder.glob("[0-9a-f][0-9a-f]/*"):
            with suppress(FileNotFoundError):
                if _ENTRY.fullmatch(path.name):
                    status = path.stat()
                    entries.append((status.st_mtime_ns, status.st_size, path))
        used = sum(entry[1] for entry in entries)
        target = 0.9 * self.limit if used + size > self.limit else self.limit  # slack, so that counting stays rare
        for _, length, path in sorted(entries):
            if used + size <= target:
                break
            path.unlink(missing_ok=True)
            used -= length
        return used


@contextmanager
def _counter(folder: Path) -> Iterator[int]:
    fd = os.open(folder / "used", os.O_RDWR | os.O_CREAT, 0o666)
    try:
        fcntl.flock(fd, fcntl.LOCK_EX)
        yield fd
    finally:
        fcntl.flock(fd, fcntl.LOCK_UN)  # a child forked meanwhile shares the lock, so closing is not enough
        os.close(fd)


def _count(fd: int) -> int | None:
    data = os.pread(fd, 16, 0)
    return int.from_bytes(data[:8], "little") if len(data) == 16 and data[:8] == data[8:] else None
