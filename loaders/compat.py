"""Everything that leans on another library's private names, or that works round a gap in one.

tests/test_compat.py has a test for each, so an upgrade that breaks one says which.
"""

import ctypes
import os
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache
from types import FrameType
from typing import Any

import torch
from torch.utils.data import DataLoader

_ACCELERATE_LOADERS = "accelerate.data_loader"
_CLOSE_ON_EXEC = 1  # MFD_CLOEXEC
# The functions behind those of webdataset's stages that give one batch out for one batch in.
_ONE_TO_ONE_STAGES = {"_map", "_map_dict", "_map_tuple", "_to_tuple", "_rename"}


def has_dead_worker(loader: DataLoader[Any]) -> bool:
    """Whether one of the loader's persistent workers has ended."""
    workers = getattr(loader._iterator, "_workers", ())
    return not all(worker.is_alive() for worker in workers)


def stop_workers(loader: DataLoader[Any]) -> None:
    """The next pass starts new ones. Left to the garbage collector, stopping takes five seconds a worker."""
    iterator = loader._iterator
    loader._iterator = None
    if iterator is not None and hasattr(iterator, "_shutdown_workers"):
        iterator._shutdown_workers()


def uncounted_stage(pipeline: Any) -> str | None:
    """The first of webdataset's stages after which one batch in is not one batch out."""
    for stage in pipeline.pipeline[1:]:
        function = getattr(stage, "f", stage)
        name = str(getattr(function, "__name__", type(function).__name__))
        is_webdatasets = getattr(function, "__module__", "") == "webdataset.filters"
        if not is_webdatasets or name not in _ONE_TO_ONE_STAGES:
            return "slice" if name == "islice" else name.lstrip("_")
    if pipeline.repetitions != 1:
        return "repeat or with_epoch"
    return None


def _calling_frames(module: str) -> Iterator[FrameType]:
    """Those of this thread's frames that run code of `module`, the innermost first."""
    frame: FrameType | None = sys._getframe(1)
    while frame:
        if frame.f_globals.get("__name__") == module:
            yield frame
        frame = frame.f_back


def is_under_accelerate_loader() -> bool:
    """Whether a loader that Accelerate has prepared is iterating the caller."""
    for frame in _calling_frames(_ACCELERATE_LOADERS):
        skips_only = type(frame.f_locals.get("self")).__name__ == "SkipDataLoader"
        if not skips_only:
            return True
    return False


def is_asked_by_skip_first_batches() -> bool:
    """Whether Accelerate's `skip_first_batches` is what called the caller."""
    asker = sys._getframe(2)
    return asker.f_code.co_name == "skip_first_batches" and asker.f_globals.get("__name__") == _ACCELERATE_LOADERS


def epoch_of_transformers_trainer() -> int | None:
    """The epoch that a Hugging Face Trainer is resuming, if one is among the callers."""
    for frame in _calling_frames("transformers.trainer"):
        if type(frame.f_locals.get("epoch")) is int:
            return int(frame.f_locals["epoch"])
    return None


def is_told_by_lightning() -> bool:
    """Whether Lightning, which tells every loader of each epoch that it begins, is what called the caller."""
    teller = sys._getframe(2)
    return teller.f_code.co_name == "_set_sampler_epoch" and "lightning" in teller.f_globals.get("__name__", "")


def is_told_by_torchdata() -> bool:
    """Whether torchdata's StatefulDataLoader is what called the caller."""
    return str(sys._getframe(2).f_globals.get("__name__")).startswith("torchdata.")


@cache
def openmp_thread_setter() -> Callable[[int], object] | None:
    """OpenMP's setting is for one thread, whereas `torch.set_num_threads` would also reach the user's."""
    try:
        return ctypes.PyDLL(torch._C.__file__).omp_set_num_threads
    except (OSError, AttributeError):
        return None


@contextmanager
def torch_on_this_thread_only() -> Iterator[None]:
    """For a thread that is one of many: torch's copies in this block wake no team of further threads."""
    threads = torch.get_num_threads()
    set_threads = openmp_thread_setter() or (lambda count: None)
    set_threads(1)
    try:
        yield
    finally:
        set_threads(threads)


@cache
def _memfd_create() -> Any:
    """The C library's, because the Pythons of conda and uv may lack `os.memfd_create`."""
    return getattr(ctypes.CDLL(None, use_errno=True), "memfd_create", None)


def has_memory_files() -> bool:
    return _memfd_create() is not None


def memory_file(name: str) -> int:
    """A descriptor of a new file that lies in memory and in no folder."""
    fd = _memfd_create()(name.encode(), _CLOSE_ON_EXEC)
    if fd < 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return int(fd)
