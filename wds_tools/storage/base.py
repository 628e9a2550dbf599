"""What every store can do."""

import io
import re
from abc import ABC, abstractmethod
from collections.abc import Collection, Hashable, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any, Protocol

import xxhash

from wds_tools.errors import DataError, MissingFileError

_KEEP_BEFORE_AT = ("abfs", "abfss", "az", "adl", "wasb", "wasbs", "hf")  # container@account, model@revision


def redact(url: str) -> str:
    """`url` without its password or signature, fit for a message or a manifest."""
    scheme, is_url, rest = url.partition("://")
    if not is_url:
        return url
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

    def name(self, path: str) -> str:
        return f"{self.url}/{path}" if path else self.url

    def identity(self, path: str) -> Hashable:
        """A value that is equal for every spelling of one file or folder. None if it is known not to exist."""
        return self.name(path)

    @abstractmethod
    def size(self, path: str) -> int: ...

    @abstractmethod
    def open_range(self, path: str, offset: int, size: int) -> Range: ...

    def create(self, path: str) -> AbstractContextManager[Sink]:
        """A new file that takes its name only if the block ends without an error."""
        raise self._read_only()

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
        digest, size = xxhash.xxh3_64(), self.size(path)
        buffer = memoryview(bytearray(1 << 20))
        with self.open_range(path, 0, size) as stretch:
            for offset in range(0, size, len(buffer)):
                piece = buffer[: size - offset]
                stretch.fill([piece])
                digest.update(piece)
        return digest.hexdigest()

    def discard_unfinished(self, paths: Collection[str]) -> None:  # noqa: B027
        """Remove what killed writers of `paths` left behind."""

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

    def write(self, path: str, data: Any) -> None:
        with self.create(path) as sink:
            sink.write(data)

    def cut_off(self, path: str, needed: int) -> DataError:
        return DataError(f"{self.name(path)} is cut off: it ends before byte {needed:,}. Copy the file again.")

    def _read_only(self) -> ValueError:
        return ValueError(f"{self.url} can only be read file by file. Use a path or an s3:// URL here.")


class StoreFile(io.RawIOBase):
    """A file of a store, for libraries that seek and read."""

    def __init__(self, store: Store, path: str) -> None:
        self._store, self._path, self._size, self._position = store, path, store.size(path), 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        self._position = offset + (0, self._position, self._size)[whence]
        return self._position

    def readinto(self, buffer: Any) -> int:
        view = memoryview(buffer).cast("B")[: max(0, self._size - self._position)]
        self._store.read_into(self._path, self._position, view)
        self._position += len(view)
        return len(view)
