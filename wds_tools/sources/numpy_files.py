"""`.npy` and `.npz` files. Nothing is unpickled."""

import errno
import io
import math
import zipfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import IO, Any

import numpy as np

from wds_tools.errors import DataError
from wds_tools.format.shard_writer import MAX_MEMBER_BYTES
from wds_tools.sources.files import SourcePath, file_data, open_file

_SMALL_BYTES = 4096  # an array up to this size is always read, as it may be a setting or a text


@contextmanager
def _faults(path: SourcePath) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # NumPy passes on whatever zipfile, zlib and its own parser raise
        is_outage = isinstance(error, OSError) and error.errno not in (None, errno.EINVAL)
        if isinstance(error, MemoryError | DataError) or is_outage:
            raise
        raise DataError(f"{path}: it is cut off or damaged, or is not a NumPy file. Write or copy it again") from None


def _array(name: str, file: IO[bytes], size: int, shapes_only: bool, data: Callable[[int], Any]) -> np.ndarray:
    """`data` gives the values' bytes, from their offset. With `shapes_only`, a large array is all zeros instead."""
    version = np.lib.format.read_magic(file)
    read_header = np.lib.format.read_array_header_1_0 if version == (1, 0) else np.lib.format.read_array_header_2_0
    shape, is_fortran, dtype = read_header(file)
    if dtype.hasobject:
        raise DataError(f"{name} holds pickled objects, and loading those could run code. Save plain arrays")
    needed = math.prod(shape) * dtype.itemsize
    present = size - file.tell()
    if needed != present:
        raise DataError(f"{name} has {present:,} bytes, but {dtype} {list(shape)} needs {needed:,}. Write it again")
    if shapes_only and needed > _SMALL_BYTES and dtype.kind not in "SU":
        return np.broadcast_to(np.zeros((), dtype), shape)
    values = np.frombuffer(data(file.tell()), dtype) if needed else np.zeros(0, dtype)
    return values.reshape(shape, order="F" if is_fortran else "C")


def load_npy(path: SourcePath, *, shapes_only: bool = False) -> np.ndarray:
    with open_file(path) as file, _faults(path):
        size = file.seek(0, io.SEEK_END)
        file.seek(0)
        return _array(f"{path}: it", file, size, shapes_only, lambda offset: memoryview(file_data(path))[offset:])


def load_npz(
    path: SourcePath, *, shapes_only: bool = False, wanted: Callable[[str], bool] = lambda name: True
) -> dict[str, np.ndarray]:
    """Its `wanted` arrays, in the file's order. Each that is read is checked against its CRC."""
    arrays = {}
    with open_file(path) as file, _faults(path), zipfile.ZipFile(file) as archive:
        for member in archive.infolist():
            name = member.filename.removesuffix(".npy")
            if member.file_size > MAX_MEMBER_BYTES:
                raise DataError(f"{path}: {name} has over 8 GiB. Save it as a .npy file of its own")
            if wanted(name):
                with archive.open(member) as stream:
                    arrays[name] = _member(f"{path}: {name}", stream, member.file_size, shapes_only)
    return arrays


def _member(name: str, stream: IO[bytes], size: int, shapes_only: bool) -> np.ndarray:
    return _array(name, stream, size, shapes_only, lambda offset: stream.read(size - offset))
