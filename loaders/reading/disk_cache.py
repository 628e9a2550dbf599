"""`cache_dir`: stored tensors on a local disk. They go by checksum and size, so none is ever stale."""

import fcntl
import os
import re
import shutil
import uuid
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from loaders.reading.memory_cache import Key
from loaders.reading.open_files import OpenFile
from wds_tools.storage.local import make_private_folder

_ENTRY_NAME = re.compile(r"[0-9a-f]{16}-\d+(\.[0-9a-f]{32})?")
_LISTING_BYTES = 128  # a generous guess at what an entry adds to its folder
_AFTER_EVICTION = 0.9  # of the limit. The slack keeps evictions rare, as each looks at every entry


class _Counter:
    """The bytes of disk that the cache takes, in a file. It is written twice, so that damage shows."""

    def __init__(self, fd: int) -> None:
        self._fd = fd

    def read(self) -> int | None:
        data = os.pread(self._fd, 16, 0)
        if len(data) != 16 or data[:8] != data[8:][::-1]:
            return None
        return int.from_bytes(data[:8], "little")

    def write(self, used: int) -> None:
        os.pwrite(self._fd, used.to_bytes(8, "little") + used.to_bytes(8, "big"), 0)


@contextmanager
def _locked_counter(folder: Path) -> Iterator[_Counter]:
    make_private_folder(folder)  # each time, as scratch disks are cleared during a run
    fd = os.open(folder / "used", os.O_RDWR | os.O_CREAT, 0o600)
    try:
        fcntl.flock(fd, fcntl.LOCK_EX)
        yield _Counter(fd)
    finally:
        fcntl.flock(fd, fcntl.LOCK_UN)  # a child forked meanwhile shares the lock, so closing is not enough
        os.close(fd)


@dataclass(frozen=True)
class DiskCache:
    """One file a tensor or block, shared by a machine's processes. Its limit counts whole disk blocks, and folders.

    Room is booked in the counter before a file is written. So a kill can only leave the count too high, and the next
    eviction counts again. Readers check what they get, and an open file outlives its eviction.
    """

    folder: Path
    limit: int
    block_bytes: int

    @classmethod
    def open(cls, cache_dir: str, limit: int | None) -> "DiskCache":
        folder = Path(cache_dir, "tensors")
        try:
            with _locked_counter(folder) as counter:
                room = shutil.disk_usage(folder).free + (counter.read() or 0)
                cache = cls(folder, limit or room // 2, os.statvfs(folder).f_frsize)
                cache.book(counter, 0)
        except OSError as error:
            raise ValueError(f"cache_dir {cache_dir} cannot be written to: {error.strerror}. Choose another.") from None
        return cache

    def _name(self, key: Key) -> str:
        checksum, size = key
        return f"{self.folder}/{checksum >> 56:02x}/{checksum:016x}-{size}"

    def get(self, key: Key) -> OpenFile | None:
        try:
            file = OpenFile(self._name(key))
            os.utime(file.fd)  # eviction goes by this time
        except OSError:
            return None
        return file

    def read_into(self, key: Key, data: np.ndarray) -> bool:
        """Whether the entry was there, and filled `data`."""
        file = self.get(key)
        try:
            return file is not None and os.preadv(file.fd, [data.data], 0) == len(data)
        except OSError:
            return False

    def put(self, key: Key, data: np.ndarray) -> None:
        needed = self._whole_blocks(len(data)) + _LISTING_BYTES
        if needed > self.limit:
            return
        name = self._name(key)
        temporary = Path(f"{name}.{uuid.uuid4().hex}")
        try:
            with _locked_counter(self.folder) as counter:
                if not temporary.parent.exists():
                    needed += self.block_bytes
                self.book(counter, needed)
                temporary.parent.mkdir(exist_ok=True)
                with open(temporary, "xb") as file:
                    file.truncate(len(data))  # at full size from the start, so that an eviction counts it
            with suppress(FileNotFoundError):  # it has been evicted already
                with open(temporary, "r+b") as file:
                    file.write(data.data)
                with _locked_counter(self.folder):  # a count that is under way would miss a file that is renamed
                    temporary.replace(name)
        except OSError as error:
            with suppress(OSError):
                temporary.unlink()
            warnings.warn(f"The cache in {self.folder} cannot be written to: {error.strerror}.", stacklevel=1)

    def _whole_blocks(self, size: int) -> int:
        return size + -size % self.block_bytes

    def _taken(self, status: os.stat_result) -> int:
        """A file that is still being written has fewer blocks than it will have."""
        return max(512 * status.st_blocks, self._whole_blocks(status.st_size))

    def book(self, counter: _Counter, needed: int) -> None:
        """Count `needed` more bytes as taken, after making room for them."""
        used = counter.read()
        if used is None or used + needed > self.limit:
            used = self._evict(needed)
        counter.write(used + needed)

    def _entries(self, subfolders: list[Path]) -> Iterator[tuple[int, int, Path]]:
        """When each was last used, the bytes that it takes, and its path. Other people's files are left alone."""
        for subfolder in subfolders:
            for path in subfolder.iterdir():
                if _ENTRY_NAME.fullmatch(path.name):
                    with suppress(FileNotFoundError):
                        status = path.stat()
                        yield status.st_mtime_ns, self._taken(status), path

    def _evict(self, needed: int) -> int:
        """Count afresh, and make room for `needed` bytes, least recently used first. Returns what is then taken."""
        subfolders = [path for path in self.folder.glob("[0-9a-f][0-9a-f]") if path.is_dir()]
        taken_by = {folder: self._taken(folder.stat()) for folder in (self.folder, *subfolders)}
        entries = sorted(self._entries(subfolders))
        used = self.block_bytes + sum(taken_by.values()) + sum(taken for _, taken, _ in entries)
        if used + needed <= self.limit:
            return used
        for _, taken, path in entries:
            if used + needed <= _AFTER_EVICTION * self.limit:
                break
            path.unlink(missing_ok=True)
            used -= taken
            with suppress(OSError):  # it has other entries
                path.parent.rmdir()
                used -= taken_by[path.parent]
        return used
