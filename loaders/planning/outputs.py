"""What each output of a CopyPlan holds once the plan has run. These stand in a planned batch for its tensors."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from loaders.planning.field import Field
from loaders.planning.stacking import Shape


@dataclass(slots=True, kw_only=True)
class Stacked:
    """The finished tensor."""

    output: int
    dtype: torch.dtype
    shape: Shape


@dataclass(slots=True, kw_only=True)
class Unpadded:
    """The examples' stored values, end to end. They are still to be padded, converted, or both."""

    output: int
    stored_dtype: torch.dtype
    dtype: torch.dtype
    shape: Shape  # of the finished tensor
    kept: np.ndarray | None  # each example's own shape; None if there is no padding
    pad_bits: int


@dataclass(slots=True, kw_only=True)
class Encoded:
    """Encoded members, end to end, for the field's `decode`. The arrays have a value for each member."""

    output: int
    field: Field
    decode: Callable[[memoryview, str], Any]
    count: int  # of examples, some of which may have no member
    examples: np.ndarray
    samples: np.ndarray
    offsets: np.ndarray
    sizes: np.ndarray
