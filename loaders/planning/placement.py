"""A field's placement: the copies and fills that make its output in each batch, whichever samples they are to read."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch

from loaders.planning import blocks
from loaders.planning.bounds import Bounds
from loaders.planning.dtypes import pad_bits, torch_dtype
from loaders.planning.field import Field, checked_rows, is_stepwise
from loaders.planning.outputs import Stacked, Unpadded
from loaders.planning.shrunk import Shrunk
from loaders.planning.stacking import Stacking, stack
from loaders.planning.stepwise import Entries, Stepwise, find_entries
from loaders.planning.windows import Stretches, find_windows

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
    is_finished: bool  # by the kernel, so that nothing is left for torch to do
    pad_bits: int
    sizes: list[int]  # of each batch's output, in bytes
    filled: np.ndarray  # a row for each example: how much of its room is its own, which is none if it is blank
    written: np.ndarray  # the same for what the kernel writes
    fills: list[blocks.Fills]
    copies: np.ndarray
    examples: np.ndarray  # for each copy, the example that it is for
    spans: np.ndarray  # for each copy, the place of its sample among those of the example's clip

    def _shape(self, batch: int) -> tuple[int, ...]:
        if self.is_list:
            return (self.sizes[batch] // self.written_dtype.itemsize,)
        return self.bounds.sizes[batch], *self.stacking.shapes[batch]

    def result(self, batch: int) -> Stacked | Unpadded:
        """What one batch's output holds. For a list, that is its examples end to end."""
        if self.is_finished:
            return Stacked(output=self.output, dtype=self.dtype, shape=self._shape(batch))
        examples = self.bounds.examples_of(batch)
        written = self.written[examples]
        is_padded = not self.is_list and not np.array_equal(written, self.stacking.room[examples])
        return Unpadded(
            output=self.output,
            stored_dtype=self.written_dtype,
            dtype=self.dtype,
            shape=self._shape(batch),
            kept=written if is_padded else None,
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
    padding = (repr(field.pad_to), *map(type, field.pad_to.values()), field.pad_value)
    options = (padding, field.dtype, field.optional, field.as_list, blank)
    how_stored = tuple((type(each), each and each.stored) for each in types)  # which a type's equality leaves out
    key = (tuple(types), how_stored, type_of.tobytes(), options, output, stored_bytes_only)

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


def _written_dtype(field: Field, stacking: Stacking, shrunk: Shrunk, stored_bytes_only: bool) -> torch.dtype:
    """What the kernel writes. If that is not the field's dtype, torch converts it."""
    given = torch_dtype(stacking.dtype)
    wanted = field.dtype or given
    if not stored_bytes_only:
        return given if blocks.conversion_between(stacking.dtype, wanted) is None else wanted
    narrow = shrunk.one_stored_dtype()
    rounds_padding = field.pad_value != 0 and (field.as_list or is_stepwise(field))
    return torch_dtype(narrow) if narrow and wanted == torch.float32 and not rounds_padding else given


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
    shrunk = Shrunk(field, first_samples)
    dtype = field.dtype or torch_dtype(stacking.dtype)
    written_dtype = _written_dtype(field, stacking, shrunk, stored_bytes_only)

    # What torch converts, it also pads. So does a device, and there trimmed rows are padding too, if that is zeros.
    kernel_pads = field.as_list or entries is not None or (written_dtype == dtype and not stored_bytes_only)
    copied = filled
    if shrunk.has_trimmed and not kernel_pads and windows is None and field.pad_value == 0:
        copied = shrunk.without_trimmed_rows(filled)
    is_padded = not np.array_equal(copied, room)
    written = room if kernel_pads else copied
    targets = blocks.lay_out(output, written, written_dtype, bounds)

    def padding() -> int:
        return pad_bits(field.pad_value, written_dtype if kernel_pads else dtype, name)

    fills = [blocks.padding_fills(filled, room, targets, padding())] if is_padded and kernel_pads else []
    if entries:
        stepwise = Stepwise(field, entries, filled, targets)
        copies = stepwise.copies()
        if stepwise.has_empty_slots:
            fills.append(stepwise.fills(padding()))
    elif windows is None:
        copies = blocks.whole_copies(field, first_samples, copied, targets)
    else:
        copies = blocks.window_copies(field, windows, filled, targets)
    if shrunk.has_trimmed and len(copies.rows):
        copies, zeros = shrunk.with_zeros(copies, targets, 1 if windows is None else field.step)
        fills.append(zeros)

    return Placement(
        output=output,
        bounds=bounds,
        stacking=stacking,
        dtype=dtype,
        written_dtype=written_dtype,
        is_list=field.as_list,
        is_finished=written_dtype == dtype and (kernel_pads or not is_padded),
        pad_bits=padding() if is_padded else 0,
        sizes=np.add.reduceat(targets.sizes, bounds.firsts).tolist(),
        filled=filled,
        written=written,
        fills=fills,
        copies=copies.rows,
        examples=copies.examples,
        spans=copies.samples - first_samples[copies.examples],
    )
