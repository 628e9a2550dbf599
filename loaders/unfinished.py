"""Tensors that still need padding or widening, so that only stored bytes have to cross the bus. Plain torch."""

import math
from dataclasses import dataclass, replace
from typing import Any

import torch

from loaders.fields import Shape


@dataclass(frozen=True)
class Unfinished:
    values: torch.Tensor

    def finish(self) -> torch.Tensor:
        """The batch's tensor, on the device where `values` is."""
        raise NotImplementedError

    def with_values(self, values: torch.Tensor) -> Any:
        return replace(self, values=values)


@dataclass(frozen=True)
class Packed(Unfinished):
    """`values` holds the examples end to end, each of its own shape."""

    kept: list[Shape]
    shape: Shape
    dtype: torch.dtype
    pad_value: float

    def finish(self) -> torch.Tensor:
        count = len(self.kept)
        if set(self.kept) == {self.shape}:
            return self.values.view(count, *self.shape).to(self.dtype)
        batch = torch.full((count, *self.shape), self.pad_value, dtype=self.dtype, device=self.values.device)
        if len(set(self.kept)) == 1:
            batch[(slice(None), *map(slice, self.kept[0]))] = self.values.view(count, *self.kept[0])
            return batch
        for example, kept, values in zip(
            batch, self.kept, self.values.split(list(map(math.prod, self.kept))), strict=True
        ):
            example[tuple(map(slice, kept))] = values.view(kept)
        return batch


@dataclass(frozen=True)
class Mask(Unfinished):
    """`values` holds each example's length."""

    width: int
    dtype: torch.dtype

    def finish(self) -> torch.Tensor:
        return (torch.arange(self.width, device=self.values.device) < self.values[:, None]).to(self.dtype)
