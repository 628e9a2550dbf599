"""Finding and opening a source's files, on a disk or on a store."""

import io
import mmap
import os
import unicodedata
from collections import deque
from collections.abc import Iterator, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any, BinaryIO

from wds_tools.errors import DataError, MissingFileError
from wds_tools.sources.remote_paths import Remote, RemotePath
from wds_tools.sources.split_names import SPLIT_NAMES
from wds_tools.storage import Location, StorageOptions, open_store
from wds_tools.storage.base import StoreFile

SourcePath = Path | RemotePath
_REQUEST_BYTES = 64 << 10  # enough for most headers
_LARGEST_FILE = 1 << 40


class SourceFiles:
    """A source's root. It is listed once, however many layouts look at it."""

    def __init__(self, location: Location, options: StorageOptions) -> None:
        self._options = options
        self._remote = Remote(options)
        self.root = self.at(location)

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "names"}

    def at(self, location: Location) -> SourcePath:
        store = open_store(location, self._options)
        return RemotePath(os.fspath(location).rstrip("/"), self._remote) if store.remote else Path(store.url)

    @cached_property
    def names(self) -> list[str]:
        """The sorted relative path of every file under the root; none if that is a file."""
        return sorted(walk(self.root)) if self.root.is_dir() else []


def is_clutter(name: str, *, folder: bool = False) -> bool:
    """What systems and unfinished writers leave among people's files."""
    return name.startswith("." if folder else "._") or name.endswith(".tmp") or name == "__MACOSX"


def is_kept(path: str) -> bool:
    *folders, name = path.split("/")
    return not is_clutter(name) and not any(is_clutter(folder, folder=True) for folder in folders)


def walk(root: SourcePath) -> Iterator[str]:
    """The relative path of every file under `root`. Links are followed, but no folder is entered twice."""
    if isinstance(root, RemotePath):
        yield from filter(is_kept, root.files_under())
        return
    seen = set()
    waiting = deque([""])
    while waiting:
        folder = waiting.popleft()
        status = os.stat(root / folder)
        if (status.st_dev, status.st_ino) in seen:
            continue
        seen.add((status.st_dev, status.st_ino))
        for entry in sorted(os.scandir(root / folder), key=lambda entry: entry.name):
            if not entry.is_dir():
                if not is_clutter(entry.name):
                    yield folder + entry.name
            elif not is_clutter(entry.name, folder=True):
                # Links wait, so that a folder goes by its own name where it has one.
                (waiting.append if entry.is_symlink() else waiting.appendleft)(f"{folder}{entry.name}/")


def matching(folder: SourcePath, pattern: str) -> list[SourcePath]:
    return sorted((path for path in folder.glob(pattern) if not is_clutter(path.name)), key=_parts)


def split_folders(root: SourcePath) -> list[SourcePath]:
    """Those right under `root` that are named as splits, for layouts that otherwise look no deeper."""
    if not root.is_dir():
        return []
    return sorted((path for path in root.iterdir() if path.name.lower() in SPLIT_NAMES and path.is_dir()), key=_parts)


def _parts(path: SourcePath) -> list[str]:
    return str(path).split("/")


def relative_name(path: SourcePath, folder: SourcePath) -> str:
    """How to reach `path` from `folder`, which is its whole name if only one of them is on a store."""
    return os.path.relpath(str(path), str(folder)) if type(path) is type(folder) else str(path)


def find(text: str, folders: Sequence[SourcePath]) -> SourcePath:
    """The file that a manifest names, though it be spelled for Windows or with macOS's accents."""
    spellings = [text, *(unicodedata.normalize(form, text.strip().replace("\\", "/")) for form in ("NFC", "NFD"))]
    for folder in folders:
        for spelling in dict.fromkeys(spellings):
            path = folder / spelling
            if os.path.isfile(path) if isinstance(path, Path) else path.is_file():
                return path
    where = "" if os.path.isabs(text) else f" in {' or '.join(dict.fromkeys(map(str, folders)))}"
    raise DataError(f"there is no file {text[:500]}{where}. Mend the path")


def in_or_beside(root: SourcePath, name: str) -> SourcePath | None:
    return next((folder / name for folder in (root, root.parent) if (folder / name).exists()), None)


def _no_file(path: SourcePath) -> DataError:
    return DataError(f"{path}: there is no such file. Restore it")


def open_file(path: SourcePath) -> BinaryIO:
    try:
        if isinstance(path, RemotePath):
            return io.BufferedReader(StoreFile(*path.located(), path.size()), _REQUEST_BYTES)
        return open(path, "rb")
    except (FileNotFoundError, IsADirectoryError, NotADirectoryError, MissingFileError):
        raise _no_file(path) from None


def file_data(path: SourcePath) -> Any:
    """A buffer of the whole file. On a disk it is mapped, so nothing is read until it is used."""
    if isinstance(path, RemotePath):
        store, name = path.located()
        try:
            return store.read(name, _LARGEST_FILE)
        except MissingFileError:
            raise _no_file(path) from None
    with open_file(path) as file:
        is_empty = not os.fstat(file.fileno()).st_size
        return b"" if is_empty else mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)


def size_and_stamp(path: SourcePath) -> tuple[int, str]:
    """The stamp is text that changes when the file does."""
    try:
        if isinstance(path, RemotePath):
            return path.size(), path.stamp()
        status = path.stat()
    except (FileNotFoundError, NotADirectoryError, MissingFileError):
        raise _no_file(path) from None
    return status.st_size, stamp_of(status)


def stamp_of(status: os.stat_result) -> str:
    return f"{status.st_size}@{status.st_mtime_ns}"
