"""A list of tensors that lie end to end in one buffer. It is made last, so that the buffer travels as one tensor."""

from collections.abc import Sequence
from functools import partial

import numpy as np
import torch

from loaders.planning.blocks import strides_of
from loaders.planning.field import Built
from loaders.planning.stacking import Shape


def views(shapes: Sequence[Shape], values: torch.Tensor) -> list[torch.Tensor]:
    offset = values.storage_offset()
    tensors = []
    for shape in shapes:
        size, *strides = strides_of(shape, 1)
        tensors.append(values.as_strided(shape, strides, offset))
        offset += size
    return tensors


def listed(values: object, shapes: Sequence[Shape]) -> Built:
    """`values` is what will be a flat tensor."""
    return Built(values, partial(views, shapes))


def is_listed(value: Built) -> bool:
    return isinstance(value.by, partial) and value.by.func is views


def listed_rows(values: object, lengths: np.ndarray) -> Built:
    return listed(values, [(length,) for length in lengths.tolist()])


def rejoined(items: list[object]) -> Built | None:
    """The inverse of `views`, or None if these are not views that fill one buffer."""
    tensors = [item for item in items if type(item) is torch.Tensor and item.layout == torch.strided]
    if len(items) < 2 or len(tensors) < len(items):
        return None
    first = tensors[0]
    offset = 0
    for tensor in tensors:
        is_alike = tensor.dtype == first.dtype and tensor.is_contiguous() and not tensor.requires_grad
        is_next = tensor.untyped_storage() is first.untyped_storage() and tensor.storage_offset() == offset
        if not (is_alike and is_next):
            return None
        offset += tensor.numel()
    return listed(first.as_strided((offset,), (1,), 0), [tuple(tensor.shape) for tensor in tensors])
