"""Everything that leans on another library's private names, or that works round a gap in one.

tests/test_compat.py has a test for each, so an upgrade that breaks one says which.
"""

import ctypes
import os
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache
from multiprocessing.context import get_spawning_popen
from types import FrameType
from typing import Any

import torch
from torch.utils.data import DataLoader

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


def uncounted_stage(pipeline: Any, *, may_go_on: bool = False) -> str | None:
    """The first of webdataset's stages after which one batch in is not one batch out.

    With `may_go_on`, `with_epoch` does not count as one.
    """
    for stage in pipeline.pipeline[1:]:
        function = getattr(stage, "f", stage)
        name = str(getattr(function, "__name__", type(function).__name__))
        is_webdatasets = getattr(function, "__module__", "") == "webdataset.filters"
        if not is_webdatasets or name not in _ONE_TO_ONE_STAGES:
            return "slice" if name == "islice" else name.lstrip("_")
    if pipeline.repetitions != 1 and not (may_go_on and has_own_epochs(pipeline)):
        return "repeat or with_epoch"
    return None


def has_own_epochs(pipeline: Any) -> bool:
    """Whether `with_epoch` has given its passes a length."""
    return bool(pipeline.repetitions == sys.maxsize and pipeline.nsamples > 0)


def calling_frames(*packages: str) -> Iterator[FrameType]:
    """Those of this thread's frames that run code of these modules or packages, the innermost first.

    It is only for an adapter whose framework has no hook for a documented use.
    """
    frame: FrameType | None = sys._getframe(1)
    while frame:
        if f"{frame.f_globals.get('__name__')}.".startswith(tuple(f"{each}." for each in packages)):
            yield frame
        frame = frame.f_back


def is_starting_a_process() -> bool:
    """Whether something is being pickled for a process that multiprocessing spawns."""
    return get_spawning_popen() is not None


def store_of_default_group() -> Any:
    return torch.distributed.distributed_c10d._get_default_store()


@contextmanager
def as_accelerates_loader(gradient_state: Any, loader: object) -> Iterator[None]:
    """Accelerate reads `end_of_dataloader` and `remainder` from the loader that was last added."""
    gradient_state._add_dataloader(loader)
    try:
        yield
    finally:
        if vars(gradient_state):  # or Accelerate has been reset meanwhile
            gradient_state._remove_dataloader(loader)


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
