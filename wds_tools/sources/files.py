"""Finding and opening a source's files."""

import mmap
import os
import unicodedata
from collections import deque
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import BinaryIO

from wds_tools.errors import DataError
from wds_tools.format.tensors import RawTensor, read_header


def is_clutter(name: str, *, folder: bool = False) -> bool:
    """What systems and unfinished writers leave among people's files."""
    return name.startswith("." if folder else "._") or name.endswith(".tmp") or name == "__MACOSX"


def walk(root: Path) -> Iterator[str]:
    """The relative path of every file under `root`. Links are followed, but no folder is entered twice."""
    seen, waiting = set(), deque([""])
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


def matching(folder: Path, pattern: str) -> list[Path]:
    return sorted(path for path in folder.glob(pattern) if not is_clutter(path.name))


def find(text: str, folders: Sequence[Path]) -> Path:
    """The file that a manifest names, though it be spelled for Windows or with macOS's accents."""
    spellings = [text, *(unicodedata.normalize(form, text.strip().replace("\\", "/")) for form in ("NFC", "NFD"))]
    for folder in folders:
        for spelling in spellings:
            if os.path.isfile(path := folder / spelling):
                return path
    where = "" if os.path.isabs(text) else f" in {' or '.join(dict.fromkeys(map(str, folders)))}"
    raise DataError(f"there is no file {text[:500]}{where}. Mend the path")


def in_or_beside(root: Path, name: str) -> Path | None:
    return next((folder / name for folder in (root, root.parent) if (folder / name).exists()), None)


def open_file(path: Path) -> BinaryIO:
    try:
        return open(path, "rb")
    except (FileNotFoundError, IsADirectoryError, NotADirectoryError):
        raise DataError(f"{path}: there is no such file. Restore it") from None


def stamp_of(status: os.stat_result) -> str:
    return f"{status.st_size}@{status.st_mtime_ns}"


class TensorFile:
    """A safetensors file whose header agrees with its size."""

    def __init__(self, path: Path) -> None:
        self.path = path
        with open_file(path) as file:
            status = os.fstat(file.fileno())
            try:
                header = read_header(file.read, status.st_size)
            except DataError as error:
                raise DataError(f"{path}: {error}. Write or copy the file again") from None
        self.size, self.stamp, self.metadata = status.st_size, stamp_of(status), header.metadata
        self._places = header.tensors
        self.shapes = {name: kind.shape for name, (kind, _) in header.tensors.items()}

    def need(self, name: str, axes: int | None = None) -> tuple[int, ...]:
        if name not in self.shapes:
            raise DataError(f"{self.path}: there is no tensor {name}, only: {', '.join(self.shapes) or 'nothing'}")
        if len(self.shapes[name]) < (axes or 0):
            raise DataError(f"{self.path}: {name} has shape {list(self.shapes[name])}, but needs {axes} axes or more")
        return self.shapes[name]

    def tensors(self) -> dict[str, RawTensor]:
        """Views of the mapped file: nothing is read until it is used."""
        with open_file(self.path) as file:
            data = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
        return {name: RawTensor.from_buffer(data, kind, offset) for name, (kind, offset) in self._places.items()}
