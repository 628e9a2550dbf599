"""Whether a field's examples can be stacked, and the shape that they then have."""

from dataclasses import dataclass
from operator import itemgetter

import numpy as np

from loaders.planning.bounds import Bounds, UnevenError
from loaders.planning.field import AtLeast, Field, checked_rows, in_its_tensor_table
from loaders.planning.windows import Stretches, find_windows
from wds_tools.dataset.table import distinct
from wds_tools.errors import DataError
from wds_tools.format.tensors import Dtype, TensorType

Shape = tuple[int, ...]


@dataclass(slots=True)
class Stacking:
    """The arrays have a row for each example, in which a scalar counts as shape [1]."""

    dtype: Dtype  # as stored
    shapes: list[Shape]  # for each batch: that of one example, once it is padded or cut
    room: np.ndarray  # the example's batch's shape
    kept: np.ndarray  # how much of that is its own values

    def with_axis(self, axis: int, size: int) -> "Stacking":
        """With a further axis, which no example is short of."""
        shapes = [(*shape[:axis], size, *shape[axis:]) for shape in self.shapes]
        room, kept = (np.insert(each, axis, size, axis=1) for each in (self.room, self.kept))
        return Stacking(self.dtype, shapes, room, kept)

    def own_shapes(self, examples: slice) -> list[Shape]:
        return list(map(tuple, self.kept[examples, : len(self.shapes[0])].tolist()))


@dataclass(slots=True)
class _ExampleTypes:
    """What each example has before it is padded. None stands for an example without the tensor."""

    field: Field
    types: list[TensorType | None]  # each only once, in the order in which they come
    type_of: np.ndarray  # for each example, a place in `types`

    def clip_with(self, tensor_type: TensorType | None) -> str:
        example = self.type_of.tolist().index(self.types.index(tensor_type))
        return self.field.table.ids(self.field.rows)[example]


def _with_length(tensor_type: TensorType | None, axis: int, length: int) -> TensorType | None:
    if not tensor_type or not tensor_type.shape or tensor_type.shape[axis] == length:
        return tensor_type
    shape = list(tensor_type.shape)
    shape[axis] = length
    return TensorType(tensor_type.dtype, tuple(shape))


def _example_types(field: Field, first_samples: np.ndarray, windows: Stretches | None) -> _ExampleTypes:
    stored_types = field.table.stored(field.tensor).types
    if windows is None:
        return _ExampleTypes(field, *stored_types.distinct(first_samples))
    codes = stored_types.codes[first_samples]
    lengths = windows.lengths(field.step)
    cuts, cut_of = distinct(list(zip(codes.tolist(), windows.axis.tolist(), lengths.tolist(), strict=True)))
    types = [_with_length(stored_types.value(code), axis, length) for code, axis, length in cuts]
    return _ExampleTypes(field, types, cut_of)


def _mismatch(examples: _ExampleTypes, model: TensorType, odd: TensorType | None) -> ValueError:
    name = examples.field.tensor
    advice = (
        "Pass bucket=True to keep them apart, or have the recipe pad it, as in "
        f"TensorRows(pad=[{name!r}]) or Windows(pad={{{name!r}: None}})."
    )
    if examples.field.as_list:
        advice = "A list needs one dtype and one number of axes. Keep them apart with bucket=True, or with where."
    return ValueError(
        f"{name} is {model.shown()} in clip {examples.clip_with(model)} but "
        f"{odd.shown() if odd else 'absent'} in clip {examples.clip_with(odd)}, so they cannot share a batch. {advice}"
    )


def _padded_axes(field: Field, model: TensorType) -> dict[int, int | None]:
    """`pad_to`, with no axis counted from the end."""
    axes = len(model.shape)
    if any(not -axes <= axis < axes for axis in field.pad_to):
        raise ValueError(f"{field.tensor} is {model.shown()}, so it cannot be padded along {list(field.pad_to)}.")
    if any(size is not None and size < 0 for size in field.pad_to.values()):
        raise ValueError(f"{field.tensor} cannot be padded to a negative size: pad_to is {dict(field.pad_to)}.")
    sizes = {axis % axes: size for axis, size in field.pad_to.items()}
    return dict.fromkeys(range(axes)) | sizes if field.as_list else sizes


def _padded_size(longest: int, size: int | None) -> int:
    if size is None:
        return longest
    return max(longest, int(size)) if isinstance(size, AtLeast) else int(size)


def _common_type(examples: _ExampleTypes) -> TensorType:
    field = examples.field
    present = [each for each in examples.types if each]
    if not present:
        raise DataError(f"{field.table.name}: clip {examples.clip_with(None)} has no tensor {field.tensor}.")
    if field.pad_to:
        # An empty tensor that is to be padded adds nothing, so it may have any dtype and any width.
        present = [each for each in present if 0 not in each.shape] or present[:1]
    model = present[0]
    padded_axes = _padded_axes(field, model)
    fixed_axes = [axis for axis in range(len(model.shape)) if axis not in padded_axes]
    fixed_sizes = itemgetter(*fixed_axes) if fixed_axes else len
    for other in present[1:]:
        is_alike = other.dtype == model.dtype and len(other.shape) == len(model.shape)
        if not is_alike or fixed_sizes(other.shape) != fixed_sizes(model.shape):
            raise _mismatch(examples, model, other)
    if None in examples.types and not field.optional:
        raise _mismatch(examples, model, None)

    shape = list(map(max, zip(*(each.shape for each in present), strict=True)))
    for axis, size in padded_axes.items():
        shape[axis] = _padded_size(shape[axis], size)
    return TensorType(model.dtype, tuple(shape))


def _own_shape(tensor_type: TensorType | None, axes: int) -> Shape:
    if not tensor_type or len(tensor_type.shape) != axes:
        return (0,) * max(axes, 1)
    return tensor_type.shape or (1,)


def stack(field: Field, first_samples: np.ndarray, windows: Stretches | None, bounds: Bounds) -> Stacking:
    """Raises if the examples of a batch differ in a way that the field does not pad."""
    if bounds.count > 1:
        return _stack_together(field, first_samples, windows, bounds)
    examples = _example_types(field, first_samples, windows)
    dtype, shape = _common_type(examples)
    own_shapes = [_own_shape(tensor_type, len(shape)) for tensor_type in examples.types]
    room = np.array([shape or (1,)]).repeat(len(first_samples), axis=0)
    kept = np.minimum(np.array(own_shapes)[examples.type_of], room)
    return Stacking(dtype, [shape], room, kept)


def _stack_together(field: Field, first_samples: np.ndarray, windows: Stretches | None, bounds: Bounds) -> Stacking:
    """It takes the usual case alone: every example has values, of one dtype and one number of axes."""
    types, type_of = field.table.stored(field.tensor).types.distinct(first_samples)
    if None in types or len({(each.dtype, len(each.shape)) for each in types}) > 1:
        raise UnevenError
    model = types[0]
    own = np.array([each.shape or (1,) for each in types]).take(type_of, axis=0)
    if windows is not None:
        own[np.arange(len(own)), windows.axis] = windows.lengths(field.step)
    if not own.all():
        raise UnevenError

    longest = np.maximum.reduceat(own, bounds.firsts)
    padded_axes = _padded_axes(field, model)
    differs = (own != longest.repeat(bounds.sizes, axis=0)).any(axis=0)
    if any(axis not in padded_axes for axis in np.flatnonzero(differs).tolist()):
        raise UnevenError
    for axis, size in padded_axes.items():
        if size is not None:
            longest[:, axis] = np.maximum(longest[:, axis], size) if isinstance(size, AtLeast) else size

    shapes = list(map(tuple, longest[:, : len(model.shape)].tolist()))
    room = longest.repeat(bounds.sizes, axis=0)
    return Stacking(model.dtype, shapes, room, np.minimum(own, room))


def example_shapes(field: Field) -> list[Shape]:
    """Each example's shape if it were a batch by itself. It is () for one that lacks the tensor."""
    field = in_its_tensor_table(field)
    rows = checked_rows(field)
    first_samples = field.table.first[rows]
    examples = _example_types(field, first_samples, find_windows(field, rows, first_samples))
    by_type = []
    for tensor_type in examples.types:
        sizes = _padded_axes(field, tensor_type) if tensor_type else {}
        own_shape = tensor_type.shape if tensor_type else ()
        by_type.append(tuple(_padded_size(size, sizes.get(axis) or None) for axis, size in enumerate(own_shape)))
    return [by_type[number] for number in examples.type_of.tolist()]
