"""The rows of a CopyPlan's copies and fills, for one field."""

from dataclasses import dataclass
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from loaders.planning import copy_plan as column
from loaders.planning.bounds import Bounds
from loaders.planning.copy_plan import new_blocks
from loaders.planning.field import Field
from loaders.planning.stacking import Shape
from loaders.planning.windows import Windows, cut_into_pieces
from wds_tools.errors import DataError
from wds_tools.format.tensors import Dtype, FortranType


@dataclass(slots=True)
class Targets:
    """Where a field's examples go. The arrays have a row for each example."""

    output: int
    width: int  # of a value there, in bytes
    offsets: np.ndarray  # in the output of the example's own batch
    strides: np.ndarray
    sizes: np.ndarray  # in bytes


class Fills(NamedTuple):
    examples: np.ndarray  # for each row, the example that it is for
    rows: np.ndarray


@lru_cache(4096)
def strides_of(shape: Shape, width: int) -> Shape:
    """Of a C-ordered array, in bytes, with the size of the whole array in front."""
    strides = [width]
    for size in reversed(shape):
        strides.insert(0, strides[0] * size)
    return tuple(strides)


def lay_out(output: int, room: np.ndarray, width: int, bounds: Bounds) -> Targets:
    """Each batch's examples lie end to end, and each has the shape that `room` gives it."""
    reaches = width * room[:, ::-1].cumprod(axis=1)[:, ::-1]
    strides = np.full_like(room, width)
    strides[:, :-1] = reaches[:, 1:]
    sizes = reaches[:, 0]
    offsets = sizes.cumsum() - sizes
    return Targets(output, width, offsets - offsets[bounds.firsts][bounds.batch_of], strides, sizes)


def _damaged_index(field: Field) -> DataError:
    return DataError(f"The index of {field.table.name} contradicts itself on {field.tensor}. Run shardify validate.")


def _shapes_and_strides(field: Field, samples: np.ndarray, dtype: Dtype, axes: int) -> tuple[np.ndarray, np.ndarray]:
    """The shape and the strides of the tensor in each sample."""
    types, type_of = field.table.stored(field.tensor).types.distinct(samples)
    by_type = []
    for tensor_type in types:
        if not tensor_type or tensor_type.dtype != dtype or max(len(tensor_type.shape), 1) != axes:
            raise _damaged_index(field)
        shape = tensor_type.shape or (1,)
        if isinstance(tensor_type, FortranType):
            strides = strides_of(shape[::-1], dtype.width)[:0:-1]
        else:
            strides = strides_of(shape, dtype.width)[1:]
        by_type.append(shape + strides)
    table = np.array(by_type).take(type_of, axis=0)
    return table[:, :axes], table[:, axes:]


def _copies(
    targets: Targets, dtype: Dtype, examples: np.ndarray, extents: np.ndarray, source_strides: np.ndarray
) -> np.ndarray:
    copies = new_blocks(*extents.shape)
    copies[:, column.OUTPUT] = targets.output
    copies[:, column.WIDTH] = dtype.width
    copies[:, column.TARGET] = targets.offsets[examples]
    copies[:, column.EXTENTS] = extents
    copies[:, column.SOURCE_STRIDES] = source_strides
    copies[:, column.TARGET_STRIDES] = targets.strides.take(examples, axis=0)
    return copies


def whole_copies(
    field: Field, dtype: Dtype, samples: np.ndarray, examples: np.ndarray, kept: np.ndarray, targets: Targets
) -> np.ndarray:
    """A copy for each of `examples`, from the start of its sample."""
    _, source_strides = _shapes_and_strides(field, samples, dtype, kept.shape[1])
    return _copies(targets, dtype, examples, kept.take(examples, axis=0), source_strides)


def window_copies(
    field: Field, dtype: Dtype, windows: Windows, examples: np.ndarray, kept: np.ndarray, targets: Targets
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """For each sample that the windows of `examples` touch: its example, its number, and the copy from it."""
    if len(examples) < len(kept):
        windows = windows.take(examples)
    kept_items = kept[examples, windows.axis]
    pieces = cut_into_pieces(field.table, windows, kept_items, field.step)
    stored_shapes, source_strides = _shapes_and_strides(field, pieces.sample, dtype, kept.shape[1])
    along_time = (np.arange(len(pieces.sample)), pieces.axis)
    # Either fault would leave part of the batch unwritten, or written from the wrong bytes.
    if (stored_shapes[along_time] != pieces.stored_items).any() or pieces.items.sum() != kept_items.sum():
        raise _damaged_index(field)

    owners = examples[pieces.example]
    extents = kept[owners]
    extents[along_time] = pieces.items
    first_bytes = pieces.source_item * source_strides[along_time]
    source_strides[along_time] *= field.step
    copies = _copies(targets, dtype, owners, extents, source_strides)
    copies[:, column.SOURCE] = first_bytes
    copies[:, column.TARGET] += pieces.target_item * targets.strides[owners, pieces.axis]
    return owners, pieces.sample, copies


def _fills(targets: Targets, bits: int, starts: np.ndarray, extents: np.ndarray, strides: np.ndarray) -> np.ndarray:
    fills = new_blocks(*extents.shape)
    fills[:, column.OUTPUT] = targets.output
    fills[:, column.WIDTH] = targets.width
    fills[:, column.SOURCE] = bits
    fills[:, column.TARGET] = starts
    fills[:, column.EXTENTS] = extents
    fills[:, column.TARGET_STRIDES] = strides
    return fills


def padding_fills(kept: np.ndarray, room: np.ndarray, targets: Targets, bits: int) -> Fills:
    """For all of `room` that lies outside `kept`: one for each example and each axis along which it is short."""
    missing = room - kept
    examples, axes = missing.nonzero()
    # Earlier axes have fills of their own, so this one covers only what they kept.
    is_earlier = np.arange(room.shape[1]) < axes[:, None]
    extents = np.where(is_earlier, kept[examples], room[examples])
    extents[np.arange(len(axes)), axes] = missing[examples, axes]
    starts = targets.offsets[examples] + kept[examples, axes] * targets.strides[examples, axes]
    return Fills(examples, _fills(targets, bits, starts, extents, targets.strides[examples]))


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
