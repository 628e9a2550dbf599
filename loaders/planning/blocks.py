"""The rows of a CopyPlan's copies and fills, for one field."""

from dataclasses import dataclass
from functools import lru_cache
from typing import NamedTuple

import numpy as np
import torch

from loaders.planning import copy_plan as column
from loaders.planning.bounds import Bounds
from loaders.planning.copy_plan import new_blocks
from loaders.planning.dtypes import torch_dtype
from loaders.planning.field import Field
from loaders.planning.stacking import Shape
from loaders.planning.windows import Stretches, cut_into_pieces
from wds_tools.errors import DataError
from wds_tools.format.tensors import Dtype, FortranType


@dataclass(slots=True)
class Targets:
    """Where a field's examples go. The arrays have a row for each example."""

    output: int
    dtype: torch.dtype  # that the kernel writes
    offsets: np.ndarray  # in the output of the example's own batch
    strides: np.ndarray
    sizes: np.ndarray  # in bytes


class Fills(NamedTuple):
    examples: np.ndarray  # for each row, the example that it is for
    rows: np.ndarray


class Copies(NamedTuple):
    examples: np.ndarray  # for each row, the example that it is for
    samples: np.ndarray  # and the sample that it reads
    rows: np.ndarray


class Sources(NamedTuple):
    """How a tensor lies in each of some samples."""

    widths: np.ndarray  # of a stored value, in bytes
    conversions: np.ndarray  # that give the type which is written
    shapes: np.ndarray  # before any shrinking
    strides: np.ndarray


_WIDENINGS = {"F16": column.FROM_FLOAT16, "BF16": column.FROM_BFLOAT16}
NO_COPIES = Copies(np.empty(0, np.int64), np.empty(0, np.int64), column.NO_BLOCKS)


@lru_cache(4096)
def strides_of(shape: Shape, width: int) -> Shape:
    """Of a C-ordered array, in bytes, with the size of the whole array in front."""
    strides = [width]
    for size in reversed(shape):
        strides.insert(0, strides[0] * size)
    return tuple(strides)


def lay_out(output: int, room: np.ndarray, dtype: torch.dtype, bounds: Bounds) -> Targets:
    """Each batch's examples lie end to end, and each has the shape that `room` gives it."""
    width = dtype.itemsize
    reaches = width * room[:, ::-1].cumprod(axis=1)[:, ::-1]
    strides = np.full_like(room, width)
    strides[:, :-1] = reaches[:, 1:]
    sizes = reaches[:, 0]
    offsets = sizes.cumsum() - sizes
    return Targets(output, dtype, offsets - offsets[bounds.firsts][bounds.batch_of], strides, sizes)


def damaged_index(field: Field) -> DataError:
    return DataError(f"The index of {field.table.name} contradicts itself on {field.tensor}. Run shardify validate.")


@lru_cache(64)
def conversion_between(stored: Dtype, written: torch.dtype) -> int | None:
    """None if the kernel has none."""
    if torch_dtype(stored) == written:
        return column.AS_STORED
    return _WIDENINGS.get(stored.label) if written == torch.float32 else None


def sources_of(field: Field, samples: np.ndarray, targets: Targets, axes: int) -> Sources:
    types, type_of = field.table.stored(field.tensor).types.distinct(samples)
    by_type = []
    for tensor_type in types:
        conversion = conversion_between(tensor_type.stored.dtype, targets.dtype) if tensor_type else None
        if conversion is None or max(len(tensor_type.shape), 1) != axes:
            raise damaged_index(field)
        shape = tensor_type.shape or (1,)
        width = tensor_type.stored.dtype.width
        if isinstance(tensor_type, FortranType):
            strides = strides_of(shape[::-1], width)[:0:-1]
        else:
            strides = strides_of(shape, width)[1:]
        by_type.append((width, conversion, *shape, *strides))
    table = np.array(by_type).take(type_of, axis=0)
    return Sources(table[:, 0], table[:, 1], table[:, 2 : axes + 2], table[:, axes + 2 :])


def copy_rows(targets: Targets, examples: np.ndarray, extents: np.ndarray, sources: Sources) -> np.ndarray:
    """Each goes from the start of its source to the start of its example."""
    rows = new_blocks(*extents.shape)
    rows[:, column.OUTPUT] = targets.output
    rows[:, column.WIDTH] = sources.widths
    rows[:, column.CONVERSION] = sources.conversions
    rows[:, column.TARGET] = targets.offsets[examples]
    rows[:, column.EXTENTS] = extents
    rows[:, column.SOURCE_STRIDES] = sources.strides
    rows[:, column.TARGET_STRIDES] = targets.strides.take(examples, axis=0)
    return rows


def whole_copies(field: Field, first_samples: np.ndarray, kept: np.ndarray, targets: Targets) -> Copies:
    """A copy for each example that has something to read, from the start of its sample."""
    examples = np.flatnonzero(kept.all(axis=1))
    if not len(examples):
        return NO_COPIES
    samples = first_samples[examples]
    sources = sources_of(field, samples, targets, kept.shape[1])
    return Copies(examples, samples, copy_rows(targets, examples, kept.take(examples, axis=0), sources))


def window_copies(field: Field, windows: Stretches, kept: np.ndarray, targets: Targets) -> Copies:
    """A copy for each sample that a window touches."""
    examples = np.flatnonzero(kept.all(axis=1))
    if not len(examples):
        return NO_COPIES
    if len(examples) < len(kept):
        windows = windows.take(examples)
    kept_items = kept[examples, windows.axis]
    pieces = cut_into_pieces(field.table, windows, kept_items, field.step)
    sources = sources_of(field, pieces.sample, targets, kept.shape[1])
    along_time = (np.arange(len(pieces.sample)), pieces.axis)

    # Either fault would leave part of the batch unwritten, or written from the wrong bytes.
    if (sources.shapes[along_time] != pieces.stored_items).any() or pieces.items.sum() != kept_items.sum():
        raise damaged_index(field)

    owners = examples[pieces.example]
    extents = kept[owners]
    extents[along_time] = pieces.items
    first_bytes = pieces.source_item * sources.strides[along_time]
    sources.strides[along_time] *= field.step

    rows = copy_rows(targets, owners, extents, sources)
    rows[:, column.SOURCE] = first_bytes
    rows[:, column.TARGET] += pieces.target_item * targets.strides[owners, pieces.axis]
    return Copies(owners, pieces.sample, rows)


def fills_at(targets: Targets, bits: int, examples: np.ndarray, starts: np.ndarray, extents: np.ndarray) -> Fills:
    rows = new_blocks(*extents.shape)
    rows[:, column.OUTPUT] = targets.output
    rows[:, column.WIDTH] = targets.dtype.itemsize
    rows[:, column.SOURCE] = bits
    rows[:, column.TARGET] = starts
    rows[:, column.EXTENTS] = extents
    rows[:, column.TARGET_STRIDES] = targets.strides[examples]
    return Fills(examples, rows)


def padding_fills(kept: np.ndarray, room: np.ndarray, targets: Targets, bits: int) -> Fills:
    """For all of `room` that lies outside `kept`: one for each example and each axis along which it is short."""
    missing = room - kept
    examples, axes = missing.nonzero()
    # Earlier axes have fills of their own, so this one covers only what they kept.
    is_earlier = np.arange(room.shape[1]) < axes[:, None]
    extents = np.where(is_earlier, kept[examples], room[examples])
    extents[np.arange(len(axes)), axes] = missing[examples, axes]
    starts = targets.offsets[examples] + kept[examples, axes] * targets.strides[examples, axes]
    return fills_at(targets, bits, examples, starts, extents)


def byte_copies(output: int, sizes: np.ndarray, offsets: np.ndarray) -> np.ndarray:
    """Copies of encoded members, each whole."""
    copies = new_blocks(len(sizes), 1)
    copies[:, column.OUTPUT] = output
    copies[:, column.WIDTH] = 1
    copies[:, column.TARGET] = offsets
    copies[:, column.EXTENTS] = sizes[:, None]
    copies[:, column.SOURCE_STRIDES] = 1
    copies[:, column.TARGET_STRIDES] = 1
    return copies
