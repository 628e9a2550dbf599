"""What the members of anyone's tars hold. The loader and the validator share this, so a tar that validates loads.

Nothing is unpickled. A member that is merely not what its extension suggests stays text or bytes; one that is
damaged raises a DataError.
"""

import gzip
import io
import json
import zipfile
import zlib
from typing import Any

import numpy as np

from wds_tools.errors import DataError

MAX_UNZIPPED_BYTES = 1 << 30
JSON_EXTENSIONS = ("json", "jsn")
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


def parse_json(data: bytes) -> Any:
    try:
        return json.loads(data)
    except (ValueError, RecursionError) as error:
        raise DataError(f"it is not valid JSON ({str(error)[:80]})") from None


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
