"""What every store can do."""

import io
import os
import re
from abc import ABC, abstractmethod
from collections.abc import Callable, Container, Hashable, Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path
from typing import Any, Protocol, TypeVar

import xxhash

from wds_tools.errors import DataError, MissingFileError
from wds_tools.processes import map_threads
from wds_tools.stopping import end_if_given_up

T = TypeVar("T")
R = TypeVar("R")
Guard = Callable[[], None]

_MOST_AT_ONCE = 128
_PIECE = 4 << 20
_LOGIN_WITH_ODD_PASSWORD = re.compile(
    r"^[^/@:\[]*:(?!\d*(?:[/?]|$))[^@/?]*[/?][^@]*@"
)  # AWS's secret keys have slashes
_KEEP_BEFORE_AT = ("abfs", "abfss", "az", "adl", "wasb", "wasbs", "hf")  # container@account, model@revision


def redact(url: str) -> str:
    """`url` without its password or signature, fit for a message or a manifest."""
    scheme, is_url, rest = url.partition("://")
    if not is_url:
        return url
    rest = _LOGIN_WITH_ODD_PASSWORD.sub("", rest)
    before, _, query = rest.partition("?")
    if scheme.lower() in ("http", "https") or scheme.lower() != "s3" and "=" in query:  # else it is a wildcard
        rest = before
    if scheme.lower() not in _KEEP_BEFORE_AT or re.match(r"[^/@]*:[^/]*@", rest):
        rest = re.sub(r"^[^/]*@", "", rest)
    return f"{scheme}://{rest}"


class Range(ABC):
    """A stretch of one file, read from front to back."""

    @abstractmethod
    def fill(self, views: Sequence[memoryview]) -> None:
        """Fill every view with the next bytes, or raise."""

    def close(self) -> None:  # noqa: B027
        """Let go of the file or the connection."""

    def __enter__(self) -> "Range":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


class Sink(Protocol):
    def write(self, data: Any, /) -> object: ...


class Store(ABC):
    """A folder. Paths are relative and use `/`. Safe to share between threads, to fork and to pickle."""

    url: str
    remote = True
    one_process_only = False
    gathers_writes = False  # until `flush`, so that other processes do not see them at once

    def name(self, path: str) -> str:
        return f"{self.url}/{path}" if path else self.url

    @property
    def takes_writes_from_workers(self) -> bool:
        return not self.one_process_only and not self.gathers_writes

    def lies_within(self, other: "Store") -> bool:
        """Whether this folder is that one or inside it, through any links."""
        own, theirs = (Path(each.url if each.remote else os.path.realpath(each.url)) for each in (self, other))
        return own.is_relative_to(theirs)

    def identity(self, path: str) -> Hashable:
        """A value that is equal for every spelling of one file or folder. None if it is known not to exist."""
        return self.name(path)

    @abstractmethod
    def size(self, path: str) -> int: ...

    @abstractmethod
    def open_range(self, path: str, offset: int, size: int) -> Range: ...

    def create(self, path: str, guard: Guard | None = None) -> AbstractContextManager[Sink]:
        """A new file that takes its name only if the block ends without an error.

        `guard` is called just before that, and raises to prevent it. A store with conditional writes also makes sure
        that nobody has written the file since that call.
        """
        raise self._read_only()

    def read_if_there(self, path: str) -> bytes | None:
        try:
            return self.read(path)
        except MissingFileError:
            return None

    def swap(self, path: str, old: bytes | None, new: bytes) -> bool:
        """Write a small file only if it holds `old`, or with None only if it does not exist. Says whether it did."""
        if self.read_if_there(path) != old:
            return False
        self.write(path, new)
        return True

    def keeps_writers_apart(self, path: str, data: bytes) -> bool:
        """Whether `swap` is atomic. To find out, a store may write `data` to `path`, which must hold it already."""
        return self.one_process_only

    def move(self, path: str, to: str) -> None:
        with self.create(to) as sink:
            for piece in self.pieces(path, self.size(path)):
                sink.write(piece)
        self.delete(path)

    def pieces(self, path: str, size: int, piece_size: int = _PIECE) -> Iterator[memoryview]:
        """A file from front to back. Each piece is good until the next is asked for."""
        buffer = memoryview(bytearray(min(size, piece_size)))
        with self.open_range(path, 0, size) as stretch:
            for offset in range(0, size, piece_size):
                end_if_given_up(self.name(path))
                piece = buffer[: size - offset]
                stretch.fill([piece])
                yield piece

    def list_through_links(self) -> dict[str, int]:
        """`list`, with the files of any table whose folder is a link to another disk."""
        return self.list()

    def delete(self, path: str) -> None:
        raise self._read_only()

    def list(self, folder: str = "") -> dict[str, int]:
        """The size of every file under `folder`, by path."""
        raise self._read_only()

    def stamps(self) -> dict[str, str]:
        """Every file, with its `stamp` if the listing gives that at no further cost, and otherwise with empty text."""
        return dict.fromkeys(self.list(), "")

    def stamp(self, path: str) -> str:
        """Text that changes when the file does. Where a store says nothing of the kind, the file is read."""
        digest = xxhash.xxh3_64()
        for piece in self.pieces(path, self.size(path)):
            digest.update(piece)
        return digest.hexdigest()

    def discard_unfinished(self, paths: Container[str]) -> None:  # noqa: B027
        """Remove what killed writers of `paths` left behind."""

    def flush(self) -> None:  # noqa: B027
        """Make what was written, moved and deleted so far last, and visible to other processes."""

    def lock(self, *, shared: bool = False) -> AbstractContextManager[None]:
        """Keep other writers out, where the store can."""
        return nullcontext()

    def exists(self, path: str) -> bool:
        try:
            self.size(path)
        except MissingFileError:
            return False
        return True

    def read_into(self, path: str, offset: int, view: memoryview) -> None:
        with self.open_range(path, offset, len(view)) as stretch:
            stretch.fill([view])

    def read_range(self, path: str, offset: int, size: int) -> bytearray:
        data = bytearray(size)
        self.read_into(path, offset, memoryview(data))
        return data

    def read(self, path: str, limit: int = 1 << 30) -> bytes:
        size, head = self._size_and_head(path)
        if size > limit:
            raise DataError(f"{self.name(path)} has {size:,} bytes; the limit for such a file is {limit:,}.")
        return head if len(head) == size else bytes(self.read_range(path, 0, size))

    def _size_and_head(self, path: str) -> tuple[int, bytes]:
        """With any of the file's first bytes that come at no further cost."""
        return self.size(path), b""

    def side_by_side(self, read: Callable[[T], R], items: Sequence[T]) -> Sequence[R]:
        """`read` of each item. On a store the requests are made together, so that they take the time of one."""
        if not self.remote or len(items) < 2:
            return list(map(read, items))
        return list(map_threads(read, items, min(len(items), _MOST_AT_ONCE)))

    def write(self, path: str, data: Any) -> None:
        with self.create(path) as sink:
            sink.write(data)

    def cut_off(self, path: str, needed: int) -> DataError:
        return DataError(f"{self.name(path)} is cut off: it ends before byte {needed:,}. Copy the file again.")

    def _read_only(self) -> ValueError:
        return ValueError(f"{self.url} can only be read file by file. Use a path or an s3:// URL here.")


class StoreFile(io.RawIOBase):
    """A file of a store, for libraries that seek and read."""

    def __init__(self, store: Store, path: str, size: int | None = None) -> None:
        self._store = store
        self._path = path
        self._position = 0
        self._size = store.size(path) if size is None else size

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        self._position = offset + (0, self._position, self._size)[whence]
        return self._position

    def readall(self) -> bytes:
        data = bytearray(max(0, self._size - self._position))
        self.readinto(data)
        return bytes(data)

    def readinto(self, buffer: Any) -> int:
        view = memoryview(buffer).cast("B")[: max(0, self._size - self._position)]
        if len(view):
            self._store.read_into(self._path, self._position, view)
        self._position += len(view)
        return len(view)
