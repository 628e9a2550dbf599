"""A field's placement: the copies and fills that make its output, whichever samples they are to read."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from loaders.planning import blocks
from loaders.planning import copy_plan as column
from loaders.planning.copy_plan import NO_BLOCKS
from loaders.planning.dtypes import pad_bits, torch_dtype
from loaders.planning.field import Field, checked_rows
from loaders.planning.outputs import Packed, Stacked
from loaders.planning.stacking import Stacking, stack
from loaders.planning.windows import Windows, find_windows

_WIDENINGS = {
    (torch.float16, torch.float32): column.FROM_FLOAT16,
    (torch.bfloat16, torch.float32): column.FROM_BFLOAT16,
}
_MOST_REMEMBERED = 128
_remembered: dict[Any, "Placement"] = {}


@dataclass(frozen=True, slots=True, kw_only=True)
class Placement:
    """Several batches may share one, so its arrays are never written to."""

    result: Stacked | Packed
    size: int  # of the output, in bytes
    stacking: Stacking
    fills: np.ndarray
    copies: np.ndarray
    examples: np.ndarray  # for each copy, the example that it is for
    spans: np.ndarray | int  # for each copy, the place of its sample among those of the example's clip


def place(name: str, field: Field, output: int, stored_bytes_only: bool) -> tuple[Placement, np.ndarray]:
    """The field's placement, and the sample that each of its copies reads."""
    rows = checked_rows(field)
    first_samples = field.table.first[rows]
    windows = find_windows(field, rows, first_samples)
    if windows is None:
        placement = _placement_of_whole_tensors(name, field, first_samples, output, stored_bytes_only)
    else:
        placement = _placement(name, field, first_samples, windows, output, stored_bytes_only)
    return placement, first_samples[placement.examples] + placement.spans


def _placement_of_whole_tensors(
    name: str, field: Field, first_samples: np.ndarray, output: int, stored_bytes_only: bool
) -> Placement:
    """Without windows, a placement depends only on shapes and options, which often repeat from batch to batch."""
    types, type_of = field.table.stored(field.tensor).types.distinct(first_samples)
    blank = None if field.blank is None else tuple(np.asarray(field.blank, bool).ravel().tolist())
    options = (tuple(field.pad_to.items()), field.pad_value, field.dtype, field.optional, field.as_list, blank)
    byte_orders = tuple(map(type, types))  # a FortranType equals its twin
    key = (tuple(types), byte_orders, type_of.tobytes(), options, output, stored_bytes_only)
    placement = _remembered.get(key)
    if placement is None:
        if len(_remembered) >= _MOST_REMEMBERED:
            _remembered.clear()
        placement = _remembered[key] = _placement(name, field, first_samples, None, output, stored_bytes_only)
    return placement


def _without_blanks(field: Field, stacking: Stacking) -> tuple[np.ndarray, bool]:
    """What is to be read of each example, and whether that leaves anything to pad."""
    if field.blank is None:
        return stacking.kept, stacking.is_padded
    is_blank = np.asarray(field.blank, bool)
    if is_blank.shape != (len(stacking.kept),):
        raise ValueError(f"blank must be true or false for each row of {field.tensor}, got {field.blank!r:.200}.")
    if not is_blank.any():
        return stacking.kept, stacking.is_padded
    return stacking.kept * ~is_blank[:, None], True


def _conversion(stored_dtype: torch.dtype, dtype: torch.dtype, is_padded: bool, stored_bytes_only: bool) -> int | None:
    """How the kernel turns stored values into the finished tensor. None if that is left to torch."""
    if stored_bytes_only and (is_padded or dtype != stored_dtype):
        return None
    if dtype == stored_dtype:
        return column.AS_STORED
    return _WIDENINGS.get((stored_dtype, dtype))


def _flat_result(targets: blocks.Targets, written_dtype: torch.dtype, dtype: torch.dtype) -> Stacked | Packed:
    """The examples of a list, end to end."""
    shape = (targets.size // targets.width,)
    if written_dtype == dtype:
        return Stacked(output=targets.output, dtype=dtype, shape=shape)
    return Packed(output=targets.output, stored_dtype=written_dtype, dtype=dtype, shape=shape, kept=None, pad_bits=0)


def _placement(
    name: str, field: Field, first_samples: np.ndarray, windows: Windows | None, output: int, stored_bytes_only: bool
) -> Placement:
    stacking = stack(field, first_samples, windows)
    kept, is_padded = _without_blanks(field, stacking)
    stored_dtype = torch_dtype(stacking.dtype)
    dtype = field.dtype or stored_dtype
    conversion = _conversion(stored_dtype, dtype, is_padded and not field.as_list, stored_bytes_only)
    padding = pad_bits(field.pad_value, dtype, name) if is_padded and not field.as_list else 0
    shape = (len(kept), *stacking.shape)

    result: Stacked | Packed
    fills = NO_BLOCKS
    if field.as_list:
        written_dtype = stored_dtype if conversion is None else dtype
        targets = blocks.packed_targets(output, stacking.kept, written_dtype.itemsize)
        result = _flat_result(targets, written_dtype, dtype)
        if field.blank is not None and np.any(field.blank):
            fills = blocks.blank_fills(field.blank, targets, pad_bits(field.pad_value, written_dtype, name))
    elif conversion is None:
        targets = blocks.packed_targets(output, kept, stored_dtype.itemsize)
        own_shapes = kept if is_padded else None
        result = Packed(
            output=output, stored_dtype=stored_dtype, dtype=dtype, shape=shape, kept=own_shapes, pad_bits=padding
        )
    else:
        example_shape = stacking.shape or (1,)
        targets = blocks.stacked_targets(output, len(kept), example_shape, dtype.itemsize)
        result = Stacked(output=output, dtype=dtype, shape=shape)
        if is_padded:
            fills = blocks.padding_fills(kept, example_shape, targets, padding)

    examples = kept.min(axis=1).nonzero()[0]  # those that have something to read
    spans: np.ndarray | int = 0
    if not len(examples):
        copies = NO_BLOCKS
    elif windows is None:
        copies = blocks.whole_copies(field, stacking.dtype, first_samples[examples], examples, kept, targets)
    else:
        examples, samples, copies = blocks.window_copies(field, stacking.dtype, windows, examples, kept, targets)
        spans = samples - first_samples[examples]
    if conversion:
        copies[:, column.CONVERSION] = conversion
    return Placement(
        result=result, size=targets.size, stacking=stacking, fills=fills, copies=copies, examples=examples, spans=spans
    )
