"""A parcel is a whole batch in one buffer, so that it crosses the bus to a device as one transfer."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from loaders import compat
from loaders.delivery.buffers import SMALL_BYTES, BufferPool
from loaders.delivery.finishing import finish
from loaders.delivery.plain_tensors import is_plain
from loaders.planning.dtypes import as_tensor
from loaders.planning.field import Built
from loaders.planning.lists import rejoined
from loaders.planning.nesting import built, map_nested
from loaders.planning.outputs import Unpadded
from loaders.planning.stacking import Shape

_ALIGNMENT = 256


@dataclass(frozen=True, slots=True)
class Placed:
    """Stands for a tensor that lies in a parcel's buffer."""

    offset: int
    dtype: torch.dtype
    shape: Shape
    stride: Shape | None = None  # for a memory format other than the usual one

    @property
    def size(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    def within(self, buffer: torch.Tensor) -> torch.Tensor:
        values = buffer[self.offset : self.offset + self.size].view(self.dtype)
        return values.view(self.shape) if self.stride is None else values.as_strided(self.shape, self.stride)


@dataclass(frozen=True, slots=True)
class Unfinished:
    """Stands for a tensor that the device is to pad or convert."""

    unpadded: Unpadded
    values: Placed
    extents: Placed | None


@dataclass(frozen=True, slots=True)
class Parcel:
    buffer: torch.Tensor  # of bytes, on a slot of a pool
    contents: Any  # the batch, with stand-ins for its tensors


_STAND_INS = (Placed, Unfinished, torch.Tensor)


def open_parcel(contents: Any, arrived: torch.Tensor) -> Any:
    """The batch on the device of `arrived`, which is a copy of its parcel's buffer.

    Each tensor or list gets memory of its own. Views of one buffer could not be saved, or changed in place under
    autograd.
    """

    def tensor_for(value: Placed | Unfinished | torch.Tensor) -> torch.Tensor:
        if isinstance(value, torch.Tensor):  # one that could not go into the parcel
            return value.to(arrived.device)
        if isinstance(value, Placed):
            return value.within(arrived).clone()
        finished = torch.empty(value.unpadded.shape, dtype=value.unpadded.dtype, device=arrived.device)
        extents = value.extents.within(arrived) if value.extents else None
        finish(value.unpadded, value.values.within(arrived), extents, finished)
        return finished

    def finished(value: Any) -> Any:
        if isinstance(value, Built):
            return built(map_nested(value, _STAND_INS, tensor_for))
        return tensor_for(value)

    return map_nested(contents, (*_STAND_INS, Built), finished)


class ParcelLayout:
    """Lays a parcel out. Reserve room and add tensors; then take its buffer, and seal it."""

    def __init__(self) -> None:
        self.size = 0
        self._added: list[tuple[Placed, torch.Tensor]] = []

    def reserve(self, dtype: torch.dtype, shape: Shape, stride: Shape | None = None) -> Placed:
        """Room for a tensor that the caller will write."""
        placed = Placed(self.size, dtype, shape, stride)
        self.size += placed.size + -placed.size % _ALIGNMENT
        return placed

    def add(self, item: Any) -> Any:
        """`item` with stand-ins for its tensors, which `seal` will copy in."""
        return map_nested(item, (torch.Tensor, list), self._add_tensor_or_list)

    def _add_tensor_or_list(self, value: torch.Tensor | list[Any]) -> Any:
        """Views of one buffer stay views of one buffer."""
        if isinstance(value, torch.Tensor):
            return self._add_tensor(value)
        whole = rejoined(value)
        return self.add(whole) if whole else type(value)(map(self.add, value))

    def _add_tensor(self, tensor: torch.Tensor) -> Placed | torch.Tensor:
        if not is_plain(tensor):
            return tensor
        stride = None if tensor.is_contiguous() else torch.empty_like(tensor, device="meta").stride()
        placed = self.reserve(tensor.dtype, tuple(tensor.shape), stride)
        self._added.append((placed, tensor))
        return placed

    def take_buffer(self, pool: BufferPool) -> np.ndarray:
        """Always a slot, however small the parcel is, because only a slot can be pinned."""
        return pool.take(max(self.size, SMALL_BYTES))[: max(self.size, _ALIGNMENT)]

    def seal(self, buffer: np.ndarray, contents: Any) -> Parcel:
        whole = as_tensor(buffer, torch.uint8, (len(buffer),))
        with compat.torch_on_this_thread_only():
            for placed, tensor in self._added:
                placed.within(whole).copy_(tensor)
        return Parcel(whole, contents)


def make_parcel(item: Any, pool: BufferPool) -> Parcel:
    """A parcel with copies of all the tensors in `item`."""
    layout = ParcelLayout()
    contents = layout.add(item)
    return layout.seal(layout.take_buffer(pool), contents)
