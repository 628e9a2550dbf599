"""Files of `torch.save`. Only tensors and plain values are loaded, so nothing in a file ever runs."""

import errno
import pickle
import shutil
import tempfile
import threading
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from wds_tools.errors import DataError
from wds_tools.processes import PerProcess
from wds_tools.sources.files import SourcePath, open_file

# The list of allowed classes and the warning filters are the whole process's.
_loading = PerProcess(threading.Lock)
_COPY_BYTES = 16 << 20


class DroppedObject:
    """Stands in for any class or function that a file names. It takes whatever it is given, and keeps nothing."""

    def __init__(self, *_: object, **__: object) -> None:
        pass

    def __setstate__(self, state: object) -> None:
        pass


class HasObjectsError(DataError):
    """The file holds more than tensors and plain values, unless it is damaged."""


def load_saved(path: SourcePath, *, drop_objects: bool = False, shapes_only: bool = False) -> Any:
    """What the file holds, with its tensors mapped. With `shapes_only`, their values may be missing."""
    with open_file(path) as file:
        is_zip = file.read(2) == b"PK"  # the format before torch 1.6 is not
        file.seek(0)
        if isinstance(path, Path):
            return _load(path, path, drop_objects, map_location="cpu", mmap=is_zip)
        if shapes_only and is_zip:
            return _load(path, file, drop_objects, map_location="meta")
        with tempfile.NamedTemporaryFile() as copy:  # mapped, as it may be larger than memory
            shutil.copyfileobj(file, copy, _COPY_BYTES)
            copy.flush()
            return _load(path, Path(copy.name), drop_objects, map_location="cpu", mmap=is_zip)


def _load(path: SourcePath, source: Any, drop_objects: bool, **options: Any) -> Any:
    import torch

    with _loading.get(), warnings.catch_warnings(), _faults(path):
        warnings.simplefilter("ignore")
        names = torch.serialization.get_unsafe_globals_in_checkpoint(source) if drop_objects else []
        if not isinstance(source, Path):
            source.seek(0)
        with torch.serialization.safe_globals([(DroppedObject, name) for name in names]):
            return torch.load(source, weights_only=True, **options)


@contextmanager
def _faults(path: SourcePath) -> Iterator[None]:
    try:
        yield
    except pickle.UnpicklingError:
        raise HasObjectsError(
            f"{path}: it holds more than tensors and plain values, and loading that could run code; or else it is "
            "compressed or damaged. Save it again with only those"
        ) from None
    except Exception as error:  # torch raises nearly anything for a damaged file
        if isinstance(error, MemoryError | DataError) or isinstance(error, OSError) and error.errno != errno.EINVAL:
            raise
        raise DataError(f"{path}: it is cut off, or was not written by torch.save. Write or copy it again") from None
