"""A folder on a mounted file system."""

import errno
import fcntl
import glob
import io
import os
import re
import uuid
from collections.abc import Container, Hashable, Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import partial
from typing import Any

from wds_tools.errors import MissingFileError, StoreError
from wds_tools.storage.base import Guard, Range, Sink, Store

_UNFINISHED = re.compile(r"(.*/)?\.(.+)\.[0-9a-f]{12}\.tmp")


def store_error(name: str, error: OSError) -> StoreError:
    if isinstance(error, FileNotFoundError | NotADirectoryError):
        return MissingFileError(f"{name} does not exist. Check the path, or restore the file.")
    if error.errno in (errno.ENOSYS, errno.EOPNOTSUPP):  # as Mountpoint for S3 answers to a rename
        return StoreError(
            f"{name}: {error.strerror}. If this is a mounted bucket, give its URL, such as s3://BUCKET/PREFIX."
        )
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


def make_private_folder(folder: os.PathLike[str]) -> None:
    """For copies of a dataset's bytes, which must not reach people whom the dataset's own rights keep out."""
    os.makedirs(folder, mode=0o700, exist_ok=True)
    if os.stat(folder).st_mode & 0o077:
        os.chmod(folder, 0o700)


def _name_if_free(temporary: str, name: str) -> bool:
    try:
        os.link(temporary, name)
    except FileExistsError:
        return False
    except OSError:  # a mount without hard links
        if os.path.lexists(name):
            return False
        os.replace(temporary, name)
    return True


class _LocalRange(Range):
    """It opens its file afresh and holds it only until it is closed, so a store keeps no descriptors."""

    def __init__(self, store: Store, path: str, offset: int) -> None:
        self._store = store
        self._path = path
        self._offset = offset
        self._file = io.FileIO(store.name(path))

    def fill(self, views: Sequence[memoryview]) -> None:
        end = self._offset + sum(map(len, views))
        for view in views:
            while len(view):
                try:
                    count = os.preadv(self._file.fileno(), [view], self._offset)
                except OSError as error:
                    raise store_error(self._store.name(self._path), error) from None
                if not count:
                    raise self._store.cut_off(self._path, end)
                self._offset += count
                view = view[count:]

    def close(self) -> None:
        self._file.close()


class LocalStore(Store):
    remote = False

    def __init__(self, root: str) -> None:
        self.url = os.path.abspath(os.path.expanduser(root))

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
        with self._errors(path):
            return _LocalRange(self, path, offset)

    @contextmanager
    def create(self, path: str, guard: Guard | None = None) -> Iterator[Sink]:
        with self._temporary(path) as temporary:
            with open(temporary, "xb", buffering=1 << 16) as file:
                yield _EagerFile(file)
                file.flush()
                os.fsync(file.fileno())  # a receipt must not outlive its shard in a power cut
            if guard:
                guard()
            os.replace(temporary, self.name(path))

    @contextmanager
    def _temporary(self, path: str) -> Iterator[str]:
        folder, name = os.path.split(self.name(path))
        temporary = os.path.join(folder, f".{name}.{uuid.uuid4().hex[:12]}.tmp")
        try:
            with self._errors(path):
                os.makedirs(folder, exist_ok=True)
                yield temporary
        finally:
            with suppress(OSError):
                os.unlink(temporary)

    def read_if_there(self, path: str) -> bytes | None:
        with self._errors(path), suppress(FileNotFoundError, NotADirectoryError), open(self.name(path), "rb") as file:
            return file.read()
        return None

    def swap(self, path: str, old: bytes | None, new: bytes) -> bool:
        with self._temporary(path) as temporary:
            with open(temporary, "xb") as file:
                file.write(new)
                file.flush()
                os.fsync(file.fileno())
            if old is None:
                return _name_if_free(temporary, self.name(path))
            with suppress(FileNotFoundError), open(self.name(path), "r+b") as current:
                with suppress(OSError):  # some network file systems have no locks
                    fcntl.flock(current, fcntl.LOCK_EX)
                is_still_named = os.path.samestat(os.fstat(current.fileno()), os.stat(self.name(path)))
                if is_still_named and current.read() == old:
                    os.replace(temporary, self.name(path))
                    return True
        return False

    def keeps_writers_apart(self, path: str, data: bytes) -> bool:
        return True

    def move(self, path: str, to: str) -> None:
        with self._errors(path):
            os.replace(self.name(path), self.name(to))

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

    def list_through_links(self) -> dict[str, int]:
        sizes = self.list()
        for pattern in ("*/", "shared/*/", "added/*/"):
            for folder in glob.glob(pattern, root_dir=self.url):
                if os.path.islink(self.name(folder.rstrip("/"))):
                    sizes |= self.list(folder.rstrip("/"))
        return sizes

    def discard_unfinished(self, paths: Container[str]) -> None:
        for path in self.list_through_links():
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

    STRETCH = 8 << 20
    BEHIND = 64 << 20

    def __init__(self, file: Any) -> None:
        self._file = file
        self._written = 0
        self._started = 0

    def write(self, data: Any) -> None:
        self._written += self._file.write(data)
        if self._written - self._started >= self.STRETCH and hasattr(os, "posix_fadvise"):
            begin = max(self._started - self.BEHIND, 0)
            os.posix_fadvise(self._file.fileno(), begin, self._written - begin, os.POSIX_FADV_DONTNEED)
            self._started = self._written
