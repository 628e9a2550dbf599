"""A folder on a mounted file system."""

import fcntl
import os
import re
import uuid
from collections.abc import Callable, Collection, Hashable, Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import lru_cache, partial
from typing import Any

from wds_tools.errors import MissingFileError, StoreError
from wds_tools.processes import PerProcess
from wds_tools.storage.base import Range, Sink, Store

MAX_OPEN_FILES = 128
_MAX_VIEWS = 1024  # IOV_MAX
_UNFINISHED = re.compile(r"(.*/)?\.(.+)\.[0-9a-f]{12}\.tmp")


def store_error(name: str, error: OSError) -> StoreError:
    if isinstance(error, FileNotFoundError | NotADirectoryError):
        return MissingFileError(f"{name} does not exist. Check the path, or restore the file.")
    return StoreError(f"{name}: {error.strerror or error}. Mend that and try again.")


def file_identity(name: str) -> Hashable:
    """The file that `name` leads to, and its folder. The folder tells hard links apart, as either may go safely."""
    real = os.path.realpath(name)
    try:
        file = os.stat(real)
        folder = os.stat(os.path.dirname(real))
    except OSError:
        return None
    return file.st_dev, file.st_ino, folder.st_ino


class _Descriptor:
    """Closes when the last reader lets go, so eviction never closes a file under a thread."""

    fd = -1

    def __init__(self, name: str) -> None:
        self.fd = os.open(name, os.O_RDONLY)

    def __del__(self, close: Any = os.close) -> None:
        if self.fd >= 0:
            close(self.fd)


class _LocalRange(Range):
    def __init__(self, store: Store, path: str, file: _Descriptor, offset: int) -> None:
        self._store, self._path, self._file, self._offset = store, path, file, offset

    def fill(self, views: Sequence[memoryview]) -> None:
        end = self._offset + sum(map(len, views))
        while self._offset < end:
            try:
                count = os.preadv(self._file.fd, views[:_MAX_VIEWS], self._offset)
            except OSError as error:
                raise store_error(self._store.name(self._path), error) from None
            self._offset += count
            if self._offset < end:
                if not count and len(views[0]):
                    raise self._store.cut_off(self._path, end)
                views = _after(views, count)


def _after(views: Sequence[memoryview], count: int) -> list[memoryview]:
    for number, view in enumerate(views):
        if count < len(view):
            return [view[count:], *views[number + 1 :]]
        count -= len(view)
    return []


def _open_files() -> Any:
    return lru_cache(MAX_OPEN_FILES)(_Descriptor)


class LocalStore(Store):
    remote = False

    def __init__(self, root: str) -> None:
        self.url = os.path.abspath(os.path.expanduser(root))
        self._files = PerProcess(_open_files)

    @contextmanager
    def _errors(self, path: str) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise store_error(self.name(path), error) from None

    def identity(self, path: str) -> Hashable:
        return file_identity(self.name(path))

    def size(self, path: str) -> int:
        with self._errors(path):
            return os.stat(self.name(path)).st_size

    def open_range(self, path: str, offset: int, size: int) -> Range:
        try:
            return _LocalRange(self, path, self._files.get()(self.name(path)), offset)
        except OSError as error:
            raise store_error(self.name(path), error) from None

    def quick_reader(self, path: str) -> Callable[[int, memoryview], bool]:
        files, name = self._files.get(), self.name(path)

        def read(offset: int, view: memoryview) -> bool:
            try:
                file = files(name)  # held, so that it stays open
                return os.preadv(file.fd, (view,), offset) == len(view)
            except OSError:
                return False

        return read

    def read(self, path: str, limit: int = 1 << 30) -> bytes:
        self._files.get().cache_clear()  # manifests and receipts are replaced while we run
        return super().read(path, limit)

    @contextmanager
    def create(self, path: str) -> Iterator[Sink]:
        folder, name = os.path.split(self.name(path))
        temporary = os.path.join(folder, f".{name}.{uuid.uuid4().hex[:12]}.tmp")
        try:
            with self._errors(path):
                os.makedirs(folder, exist_ok=True)
                with open(temporary, "xb", buffering=1 << 16) as file:
                    yield _EagerFile(file)
                    file.flush()
                    os.fsync(file.fileno())  # a receipt must not outlive its shard in a power cut
                os.replace(temporary, self.name(path))
            self._files.get().cache_clear()
        finally:
            with suppress(OSError):
                os.unlink(temporary)

    def delete(self, path: str) -> None:
        with self._errors(path), suppress(FileNotFoundError):
            os.unlink(self.name(path))
        with suppress(OSError):
            while path := os.path.dirname(path):
                os.rmdir(self.name(path))

    def _walk(self, folder: str) -> Iterator[tuple[str, os.stat_result]]:
        for parent, _, names in os.walk(self.name(folder)):
            for name in map(partial(os.path.join, parent), names):
                with suppress(FileNotFoundError):
                    yield name[len(self.url) + 1 :], os.stat(name)

    def list(self, folder: str = "") -> dict[str, int]:
        return {path: status.st_size for path, status in self._walk(folder)}

    def discard_unfinished(self, paths: Collection[str]) -> None:
        for path in self.list():
            if (match := _UNFINISHED.fullmatch(path)) and (match[1] or "") + match[2] in paths:
                self.delete(path)

    @contextmanager
    def lock(self, *, shared: bool = False) -> Iterator[None]:
        made = not os.path.lexists(self.url)
        with self._errors(""):
            os.makedirs(self.url, exist_ok=True)
            fd = os.open(self.url, os.O_RDONLY)
        try:
            try:
                fcntl.flock(fd, (fcntl.LOCK_SH if shared else fcntl.LOCK_EX) | fcntl.LOCK_NB)
            except BlockingIOError:
                raise StoreError(f"Another process is writing to {self.url}. Wait for it to end, or stop it.") from None
            except OSError:
                pass  # some network file systems cannot lock a folder
            yield
        finally:
            with suppress(OSError):
                fcntl.flock(fd, fcntl.LOCK_UN)  # forked children share the lock, so closing is not enough
            os.close(fd)
            if made and not shared:
                with suppress(OSError):
                    os.rmdir(self.url)


class _EagerFile:
    """Starts the disk on each stretch as it is written, so that the final fsync has little left to wait for.

    What has reached the disk leaves the page cache: its memory is quicker to use again than fresh memory.
    """

    STRETCH, BEHIND = 8 << 20, 64 << 20

    def __init__(self, file: Any) -> None:
        self._file, self._written, self._started = file, 0, 0

    def write(self, data: Any) -> None:
        self._written += self._file.write(data)
        if self._written - self._started >= self.STRETCH and hasattr(os, "posix_fadvise"):
            begin = max(self._started - self.BEHIND, 0)
            os.posix_fadvise(self._file.fileno(), begin, self._written - begin, os.POSIX_FADV_DONTNEED)
            self._started = self._written
