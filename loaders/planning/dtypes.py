"""Stored dtypes and bytes as torch's, and pad values as bits."""

import math
from functools import lru_cache

import numpy as np
import torch

from wds_tools.format.tensors import Dtype

# Integers that carry any values of each width untouched.
CARRIERS = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


def torch_dtype(dtype: Dtype) -> torch.dtype:
    if not hasattr(torch, dtype.name):
        raise ValueError(f"torch {torch.__version__} has no {dtype.name}. Upgrade torch.")
    return getattr(torch, dtype.name)


def as_tensor(buffer: np.ndarray, dtype: torch.dtype, shape: tuple[int, ...]) -> torch.Tensor:
    """A tensor on the buffer's bytes, which keeps the buffer alive."""
    if not len(buffer):
        return torch.empty(shape, dtype=dtype)
    return torch.frombuffer(buffer, dtype=dtype).view(shape)


def _holds(dtype: torch.dtype, value: float) -> bool:
    """Integers must be exact. A float may be rounded, but it may not overflow or vanish."""
    if dtype == torch.bool:
        return value == 1
    if not (dtype.is_floating_point or dtype.is_complex):
        limits = torch.iinfo(dtype)
        return limits.min <= value <= limits.max and value == int(value)
    held = torch.tensor(float(value), dtype=torch.float64).to(dtype).item().real
    if math.isnan(value):
        return math.isnan(held)
    if math.isinf(value):
        return held == value
    # Some float8 types saturate, so a finite result does not show that the value was in range.
    largest = torch.finfo(dtype).max * (1 + torch.finfo(dtype).eps / 2)
    return abs(value) <= largest and math.isfinite(held) and (held > 0) == (value > 0) and held != 0


@lru_cache(256)
def pad_bits(value: float, dtype: torch.dtype, name: str) -> int:
    """The bits of `value` in `dtype`, as a signed integer of that width. `name` is the tensor's, for the error."""
    if value == 0:
        return 0
    if dtype.itemsize not in CARRIERS or not _holds(dtype, value):
        shown = str(dtype).removeprefix("torch.")
        raise ValueError(f"{name} is {shown}, which cannot hold the pad_value {value}. Choose another.")
    if dtype.is_floating_point or dtype.is_complex:
        padding = torch.tensor([float(value)], dtype=torch.float64).to(dtype)
    else:
        padding = torch.tensor([int(value)], dtype=dtype)
    return int(padding.view(CARRIERS[dtype.itemsize]).item())
