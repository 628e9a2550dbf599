"""The masks and the length that a field adds to its batch."""

from dataclasses import dataclass

import numpy as np
import torch

from loaders.planning.field import Field
from loaders.planning.placement import Placement


@dataclass(frozen=True, slots=True)
class Mask:
    placement: Placement
    axis: int
    dtype: torch.dtype
    real_lengths: np.ndarray  # of each example. A blank one may have none, and still take room

    def of_batch(self, batch: int) -> torch.Tensor:
        placement = self.placement
        examples = placement.bounds.examples_of(batch)
        places = np.arange(placement.stacking.room.item(examples.start, self.axis))
        is_real = places < self.real_lengths[examples, None]
        if placement.is_list:  # each example's is as long as that example, and they lie end to end
            is_real = is_real[places < placement.stacking.kept[examples, self.axis, None]]
        mask = torch.from_numpy(is_real)
        return mask if self.dtype == torch.bool else mask.to(self.dtype)

    def own_shapes(self, batch: int) -> list[tuple[int, ...]]:
        lengths = self.placement.stacking.kept[self.placement.bounds.examples_of(batch), self.axis]
        return [(length,) for length in lengths.tolist()]


def first_padded_axis(field: Field) -> int:
    return next(iter(field.pad_to), 0)


def masks_of(field: Field, placement: Placement) -> dict[str, Mask]:
    kept = placement.stacking.kept
    masks = {}
    if field.mask:
        axis = first_padded_axis(field)
        masks[field.mask] = Mask(placement, axis, field.mask_dtype, kept[:, axis])
    for key, axis in field.masks.items():
        masks[key] = Mask(placement, axis, torch.bool, placement.filled[:, axis])
    return masks
