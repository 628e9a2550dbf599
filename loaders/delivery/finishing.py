"""Padding and converting an Unpadded output with torch, on whichever device its values are.

It takes the same few operations whatever the batch size, as each is a launch on a GPU.
"""

import numpy as np
import torch

from loaders.planning.dtypes import CARRIERS
from loaders.planning.outputs import Unpadded


def unpadded_extents(unpadded: Unpadded) -> torch.Tensor | None:
    """How a padded output's examples lie in its values. None if it has no padding.

    The axes after the last one that is padded are the same in every example, and make up one row. For each example,
    the result has the number of its first row, and then its size along each of the other axes.
    """
    if unpadded.kept is None:
        return None
    has_values = unpadded.kept.min(axis=1) > 0
    is_padded = (unpadded.kept[has_values] != (unpadded.shape[1:] or (1,))).any(axis=0)
    axes = max(np.flatnonzero(is_padded), default=0) + 1
    sizes = unpadded.kept[:, :axes] * has_values[:, None]
    row_counts = sizes.prod(axis=1)
    return torch.from_numpy(np.column_stack([row_counts.cumsum() - row_counts, sizes]))


def finish(unpadded: Unpadded, values: torch.Tensor, extents: torch.Tensor | None, finished: torch.Tensor) -> None:
    """Write the batch's tensor into `finished`. `extents` is `unpadded_extents(unpadded)`, on the same device."""
    if extents is None:
        finished.copy_(values.view(unpadded.shape))
        return
    # As integers, because torch cannot index or fill every dtype.
    carrier = CARRIERS.get(unpadded.dtype.itemsize, unpadded.dtype)
    if not values.numel():
        finished.view(carrier).fill_(unpadded.pad_bits)
        return
    source_rows, is_real = _source_rows(extents, unpadded.shape[1:] or (1,))
    target = finished.view(carrier).view(len(source_rows), -1)
    rows = values.to(unpadded.dtype).view(carrier).view(-1, target.shape[1])
    torch.index_select(rows, 0, source_rows, out=target)
    target.masked_fill_(~is_real[:, None], unpadded.pad_bits)


def _source_rows(extents: torch.Tensor, shape: tuple[int, ...]) -> tuple[torch.Tensor, torch.Tensor]:
    """For each row of the finished tensor: the row of the values that it comes from, and whether there is one."""
    first_rows, *sizes = extents.unbind(1)
    row = torch.zeros_like(first_rows)
    is_real = torch.ones_like(first_rows, dtype=torch.bool)
    for own_size, padded_size in zip(sizes, shape, strict=False):
        # Both gain an axis, and each example's own size is broadcast over all but the first.
        own_size = own_size.view(-1, *[1] * row.ndim)
        place = torch.arange(padded_size, device=extents.device)
        row = row[..., None] * own_size + place
        is_real = is_real[..., None] & (place < own_size)
    row = (row.flatten(1) + first_rows[:, None]).flatten()
    is_real = is_real.flatten()
    return row * is_real, is_real
