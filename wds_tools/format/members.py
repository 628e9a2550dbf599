"""What the members of anyone's tars hold. The loader and the validator share this, so a tar that validates loads.

Nothing is unpickled. A member that is merely not what its extension suggests stays text or bytes; one that is
damaged raises a DataError.
"""

import gzip
import io
import json
import math
import warnings
import zipfile
import zlib
from collections.abc import Callable
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np

from wds_tools.errors import DataError
from wds_tools.format.tensors import is_shape

MAX_UNZIPPED_BYTES = 1 << 30
JSON_EXTENSIONS = ("json", "jsn")
COLUMN_EXTENSIONS = ("json", "cls", "txt")  # of the members that `index --columns` makes metadata of
_MAX_NPY_HEADER_BYTES = 10_000  # NumPy's own limit
_TEXT_EXTENSIONS = ("txt", "text", "transcript")
_INTEGER_EXTENSIONS = ("cls", "cls2", "index", "inx", "id")
_TOO_LARGE = f"it unzips to more than {MAX_UNZIPPED_BYTES >> 30} GiB"


def unzipped(data: bytes, name: str) -> tuple[bytes, str]:
    """The content of a `.gz` member, and its name without that ending. Other members pass through."""
    if name.endswith(".gz"):
        try:
            data = gzip.GzipFile(fileobj=io.BytesIO(data)).read(MAX_UNZIPPED_BYTES + 1)
        except (OSError, EOFError, zlib.error) as error:
            raise DataError(f"it is cut off, or is not gzip ({error})") from None
        if len(data) > MAX_UNZIPPED_BYTES:
            raise DataError(_TOO_LARGE)
        return data, name.removesuffix(".gz")
    return data, name


def member_value(data: bytes, extension: str) -> Any:
    """Text, a number, JSON or arrays, by the extension. Anything else is `data` itself."""
    if extension in JSON_EXTENSIONS:
        return parse_json(data)
    if extension in ("npy", "npz"):
        return _arrays(data)
    if extension in _INTEGER_EXTENSIONS:
        try:
            return int(data)
        except ValueError:
            return _text(data)
    return _text(data) if extension in _TEXT_EXTENSIONS else data


def null_for_nan(word: str) -> float | None:
    """For json's `parse_constant`. `NaN` is how data frames write an empty cell."""
    return None if word == "NaN" else float(word)


def parse_json(data: bytes, *, nan_is_null: bool = False) -> Any:
    try:
        return json.loads(data, parse_constant=null_for_nan if nan_is_null else None)
    except (ValueError, RecursionError) as error:
        raise DataError(f"it is not valid JSON ({str(error)[:80]})") from None


class NpyHeader(NamedTuple):
    shape: tuple[int, ...]
    is_fortran: bool
    dtype: np.dtype


def read_npy_header(read: Callable[[int], bytes], size: int) -> NpyHeader:
    """Parse the start of an npy file of `size` bytes, and check that its values fill the rest exactly."""
    start = read(min(size, 10))
    if start[6:7] != b"\x01":  # later versions have a longer length
        start += read(min(size - len(start), 2))
    length = int.from_bytes(start[8:], "little")
    left = size - len(start) - length
    if not start.startswith(b"\x93NUMPY") or left < 0 or length > _MAX_NPY_HEADER_BYTES:
        raise DataError("it has no usable npy header")
    header = _parse_npy_header(start + read(length))
    shape, _, dtype = header
    if not dtype.hasobject and (not is_shape(shape) or math.prod(shape) * dtype.itemsize != left):
        raise DataError(f"it has {left:,} bytes of data, which do not fit shape {list(shape)} of {dtype}")
    return header


@lru_cache(1024)
def _parse_npy_header(data: bytes) -> NpyHeader:
    parse = np.lib.format.read_array_header_1_0 if data[6:7] == b"\x01" else np.lib.format.read_array_header_2_0
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            return NpyHeader(*parse(io.BytesIO(data[8:])))
    except Exception:  # NumPy passes on whatever its tokenizer and parser raise
        raise DataError("its npy header is damaged") from None


def _text(data: bytes) -> str | bytes:
    try:
        return data.decode()
    except UnicodeDecodeError:
        return data


def _arrays(data: bytes) -> Any:
    if data.startswith(b"PK") and _unzipped_size(data) > MAX_UNZIPPED_BYTES + len(data):
        raise DataError(_TOO_LARGE)
    try:
        arrays = np.load(io.BytesIO(data), allow_pickle=False)
        return arrays if isinstance(arrays, np.ndarray) else dict(arrays)
    except Exception as error:  # NumPy passes on whatever zipfile, zlib and its own parser raise
        if str(error).startswith("Object arrays cannot be loaded"):
            return data
        raise DataError("it is cut off, or is not a NumPy file") from None


def _unzipped_size(data: bytes) -> int:
    try:
        return sum(member.file_size for member in zipfile.ZipFile(io.BytesIO(data)).infolist())
    except (zipfile.BadZipFile, ValueError, NotImplementedError):
        raise DataError("it is cut off, or is not a NumPy file") from None
