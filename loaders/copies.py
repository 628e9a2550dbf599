"""Copying with torch on a thread that is one of many."""

import ctypes
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache

import torch


@cache
def _thread_limiter() -> Callable[[int], object]:
    """OpenMP's setting is for one thread, whereas `torch.set_num_threads` would also reach the user's."""
    try:
        return ctypes.PyDLL(torch._C.__file__).omp_set_num_threads
    except (OSError, AttributeError):
        return lambda count: None


@contextmanager
def lone_copies() -> Iterator[None]:
    """Copies in this block wake no team of threads, and may write to tensors that were made in inference mode."""
    threads, limit = torch.get_num_threads(), _thread_limiter()
    limit(1)
    try:
        with torch.inference_mode():
            yield
    finally:
        limit(threads)
