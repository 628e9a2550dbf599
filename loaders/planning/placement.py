"""A field's placement: the copies and fills that make its output in each batch, whichever samples they are to read."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch

from loaders.planning import blocks
from loaders.planning import copy_plan as column
from loaders.planning.bounds import Bounds
from loaders.planning.dtypes import pad_bits, torch_dtype
from loaders.planning.field import Field, checked_rows, is_stepwise
from loaders.planning.outputs import Packed, Stacked
from loaders.planning.stacking import Stacking, stack
from loaders.planning.stepwise import Entries, Stepwise, find_entries
from loaders.planning.windows import Stretches, find_windows

_WIDENINGS = {
    (torch.float16, torch.float32): column.FROM_FLOAT16,
    (torch.bfloat16, torch.float32): column.FROM_BFLOAT16,
}
_MOST_REMEMBERED = 128
_remembered: dict[Any, "Placement"] = {}


@dataclass(frozen=True, slots=True, kw_only=True)
class Placement:
    """Several plans may share one, so its arrays are never written to."""

    output: int
    bounds: Bounds
    stacking: Stacking
    dtype: torch.dtype  # of the finished tensor
    written_dtype: torch.dtype  # by the kernel
    is_list: bool
    is_padded_by_kernel: bool
    is_finished: bool  # by the kernel, so that nothing is left for torch to do
    pad_bits: int
    sizes: list[int]  # of each batch's output, in bytes
    filled: np.ndarray  # a row for each example: how much of its room is read
    fills: list[blocks.Fills]
    copies: np.ndarray
    examples: np.ndarray  # for each copy, the example that it is for
    spans: np.ndarray  # for each copy, the place of its sample among those of the example's clip

    def _shape(self, batch: int) -> tuple[int, ...]:
        if self.is_list:
            return (self.sizes[batch] // self.written_dtype.itemsize,)
        return self.bounds.sizes[batch], *self.stacking.shapes[batch]

    def result(self, batch: int) -> Stacked | Packed:
        """What one batch's output holds. For a list, that is its examples end to end."""
        if self.is_finished:
            return Stacked(output=self.output, dtype=self.dtype, shape=self._shape(batch))
        examples = self.bounds.examples_of(batch)
        filled = self.filled[examples]
        is_padded = not self.is_padded_by_kernel and not np.array_equal(filled, self.stacking.room[examples])
        return Packed(
            output=self.output,
            stored_dtype=self.written_dtype,
            dtype=self.dtype,
            shape=self._shape(batch),
            kept=filled if is_padded else None,
            pad_bits=self.pad_bits,
        )

    def finishing_bytes(self) -> np.ndarray | int:
        """For each batch, the memory that torch needs to finish its output."""
        if self.is_finished:
            return 0
        shapes = self.stacking.kept if self.is_list else self.stacking.room
        return np.add.reduceat(shapes.prod(axis=1), self.bounds.firsts) * self.dtype.itemsize


def place(
    name: str, field: Field, output: int, bounds: Bounds, stored_bytes_only: bool
) -> tuple[Placement, np.ndarray]:
    """The field's placement, and the sample that each of its copies reads."""
    rows = checked_rows(field)
    first_samples = field.table.first[rows]
    windows = find_windows(field, rows, first_samples)
    if windows is None and bounds.count == 1 and not is_stepwise(field):
        placement = _remembered_placement(name, field, first_samples, output, bounds, stored_bytes_only)
    else:
        placement = _placement(name, field, first_samples, windows, output, bounds, stored_bytes_only)
    return placement, first_samples[placement.examples] + placement.spans


def _remembered_placement(
    name: str, field: Field, first_samples: np.ndarray, output: int, bounds: Bounds, stored_bytes_only: bool
) -> Placement:
    """Without windows, a placement depends only on shapes and options, which often repeat from batch to batch."""
    types, type_of = field.table.stored(field.tensor).types.distinct(first_samples)
    blank = None if field.blank is None else tuple(np.asarray(field.blank, bool).ravel().tolist())
    options = (
        repr(field.pad_to),
        *map(type, field.pad_to.values()),
        field.pad_value,
        field.dtype,
        field.optional,
        field.as_list,
        blank,
    )
    byte_orders = tuple(map(type, types))  # a FortranType equals its twin
    key = (tuple(types), byte_orders, type_of.tobytes(), options, output, stored_bytes_only)

    placement = _remembered.get(key)
    if placement is None:
        if len(_remembered) >= _MOST_REMEMBERED:
            _remembered.clear()
        placement = _remembered[key] = _placement(name, field, first_samples, None, output, bounds, stored_bytes_only)
    return placement


def _without_blanks(field: Field, kept: np.ndarray) -> np.ndarray:
    """What is to be read of each example."""
    if field.blank is None:
        return kept
    is_blank = np.asarray(field.blank, bool)
    if is_blank.shape != (len(kept),):
        raise ValueError(f"blank must be true or false for each row of {field.tensor}, got {field.blank!r:.200}.")
    return kept * ~is_blank[:, None]


def _conversion(stored_dtype: torch.dtype, dtype: torch.dtype, is_padded: bool, stored_bytes_only: bool) -> int | None:
    """How the kernel turns stored values into the finished tensor. None if that is left to torch."""
    if stored_bytes_only and (is_padded or dtype != stored_dtype):
        return None
    if dtype == stored_dtype:
        return column.AS_STORED
    return _WIDENINGS.get((stored_dtype, dtype))


def _stack_entries(field: Field, first_samples: np.ndarray, entries: Entries, bounds: Bounds) -> Stacking:
    stacking = stack(replace(field, step=1), first_samples, entries.as_windows(), bounds)
    return stacking.with_axis(entries.axis + 1, entries.slots) if entries.slots > 1 else stacking


def _placement(
    name: str,
    field: Field,
    first_samples: np.ndarray,
    windows: Stretches | None,
    output: int,
    bounds: Bounds,
    stored_bytes_only: bool,
) -> Placement:
    entries = find_entries(field, windows) if is_stepwise(field) else None
    stacking = _stack_entries(field, first_samples, entries, bounds) if entries else None
    stacking = stacking or stack(field, first_samples, windows, bounds)
    filled = _without_blanks(field, stacking.kept)
    room = stacking.kept if field.as_list else stacking.room
    is_padded = not np.array_equal(filled, room)

    stored_dtype = torch_dtype(stacking.dtype)
    dtype = field.dtype or stored_dtype
    kernel_must_pad = field.as_list or entries is not None
    conversion = _conversion(stored_dtype, dtype, is_padded and not kernel_must_pad, stored_bytes_only)
    written_dtype = stored_dtype if conversion is None else dtype
    kernel_pads = kernel_must_pad or conversion is not None
    targets = blocks.lay_out(output, room if kernel_pads else filled, written_dtype.itemsize, bounds)

    def padding() -> int:
        return pad_bits(field.pad_value, written_dtype if kernel_pads else dtype, name)

    fills = [blocks.padding_fills(filled, room, targets, padding())] if is_padded and kernel_pads else []
    if entries:
        stepwise = Stepwise(field, entries, filled, targets)
        copies = stepwise.copies(stacking.dtype)
        if stepwise.has_empty_slots:
            fills.append(stepwise.fills(padding()))
    elif windows is None:
        copies = blocks.whole_copies(field, stacking.dtype, first_samples, filled, targets)
    else:
        copies = blocks.window_copies(field, stacking.dtype, windows, filled, targets)
    if conversion:
        copies.rows[:, column.CONVERSION] = conversion

    return Placement(
        output=output,
        bounds=bounds,
        stacking=stacking,
        dtype=dtype,
        written_dtype=written_dtype,
        is_list=field.as_list,
        is_padded_by_kernel=kernel_pads,
        is_finished=conversion is not None,
        pad_bits=padding() if is_padded else 0,
        sizes=np.add.reduceat(targets.sizes, bounds.firsts).tolist(),
        filled=filled,
        fills=fills,
        copies=copies.rows,
        examples=copies.examples,
        spans=copies.samples - first_samples[copies.examples],
    )
