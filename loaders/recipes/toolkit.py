"""Small functions that recipes and parts are made of. `loaders.parts` offers some of them to users."""

import numbers
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from loaders.order.codes import by_chunks
from loaders.order.draws import Draws
from loaders.planning.bounds import Bounds
from loaders.planning.dtypes import pad_bits, torch_dtype
from loaders.planning.field import Field, in_its_tensor_table
from loaders.planning.placement import place
from loaders.recipes.base import Examples, Index
from wds_tools.dataset.table import Table
from wds_tools.errors import DataError
from wds_tools.format.files import SHARED
from wds_tools.format.tensors import TensorType
from wds_tools.format.timing import TimeAxis
from wds_tools.units import require_integer, some

REFERENCES = ("first", "random", "before")
NUMBER_TYPES = {"int": np.int64, "uint": np.uint64, "float": np.float64, "bool": np.bool_}


def window_counts(steps: np.ndarray, length: int, stride: int) -> np.ndarray:
    """How many windows fit in each clip."""
    return np.maximum((steps - length) // stride + 1, 0)


def every_window(clips: np.ndarray, counts: np.ndarray, length: int, stride: int) -> Examples:
    windows_before = np.cumsum(counts) - counts
    number_in_clip = np.arange(counts.sum()) - np.repeat(windows_before, counts)
    start = number_in_clip * stride
    return Examples(np.repeat(clips, counts), start, start + length)


def time_axis(table: Table, tensor: str, rows: np.ndarray) -> int:
    """The tensor's time axis in the first of `rows` that gives it one, or else 0."""
    axes = by_chunks(partial(table.over_time, lambda time: time[tensor].axis if tensor in time else -1), rows)
    first_timed = (axes >= 0).argmax()
    return max(int(axes[first_timed]), 0)


def shape_codes(table: Table, tensor: str, rows: np.ndarray, *, padded: bool = False) -> list[np.ndarray]:
    """Arrays that are all equal for two clips if their tensors stack: a list for `shapes`.

    Args:
        table: `index.table`, or a shared table.
        tensor: The tensor's name.
        rows: Each example's row there.
        padded: Whether the time axis, or else axis 0, may differ.
    """
    axis = time_axis(table, tensor, rows)
    codes: dict[Any, int] = {}

    def code_of_other_axes(tensor_type: TensorType | None) -> int:
        others = None
        if tensor_type:
            dtype, shape = tensor_type
            others = (dtype, len(shape), shape[:axis], shape[axis + 1 :])
        return codes.setdefault(others, len(codes))

    other_axes = by_chunks(partial(table.over_types, tensor, code_of_other_axes), rows)
    if padded:
        return [other_axes]
    return [other_axes, whole_lengths(table, tensor, rows, axis), whole_lengths(table, tensor, rows)]


def whole_lengths(table: Table, tensor: str, rows: np.ndarray, axis: int | None = None) -> np.ndarray:
    """`table.lengths`, in few bytes for each row."""
    return by_chunks(lambda chunk: table.lengths(tensor, chunk, axis), rows)


def main_tensor(table: Table, rows: np.ndarray, preferred: Sequence[str] = ()) -> str:
    """The one whose steps count a clip's time. Without that, the first of `preferred`, or the one with most axes."""
    candidates = [*table.time_axes(rows), *(name for name in preferred if name in table.tensors)]
    if candidates:
        return candidates[0]

    def axes_and_size(name: str) -> tuple[int, int]:
        (tensor_type,), _ = table.stored(name).types.distinct(table.table_storing(name).first[:1])
        return (len(tensor_type.shape), tensor_type.size) if tensor_type else (0, 0)

    return max(table.tensors, key=axes_and_size)


def chosen(draw: Draws, name: str, drawn: np.ndarray, limits: Any) -> np.ndarray:
    """What `fetch` gave for `name` if it did, checked to be below `limits`, or else `drawn`."""
    values = draw.given_each(name)
    if values is None:
        return drawn
    for value, limit in zip(values, np.broadcast_to(limits, len(drawn)).tolist(), strict=True):
        if not isinstance(value, numbers.Real) or not 0 <= float(value) < limit:
            raise ValueError(f"{name} must be from 0 to {limit - 1} for this clip, got {value!r}")
    return np.array(values, np.int64)


def type_codes(table: Table, tensor: str, rows: np.ndarray, *, free_axes: slice = slice(0)) -> np.ndarray:
    """Equal for two clips if their untimed tensors have the same dtype and shape, apart from `free_axes`."""
    codes: dict[Any, int] = {}

    def code(tensor_type: TensorType | None) -> int:
        if not tensor_type:
            return -1
        shape = list(tensor_type.shape)
        del shape[free_axes]
        return codes.setdefault((tensor_type.dtype, len(tensor_type.shape), *shape), len(codes))

    return by_chunks(partial(table.over_types, tensor, code), rows)


def repeated(clips: np.ndarray, counts: np.ndarray) -> Examples:
    """Each clip as often as `counts` says, each time with a key of its own."""
    listed_before = np.cumsum(counts) - counts
    return Examples(clips.repeat(counts), repeat=np.arange(counts.sum()) - listed_before.repeat(counts))


def column(table: Table, name: str, rows: np.ndarray) -> np.ndarray | list[Any]:
    """Metadata for a batch: numbers as an array, and anything else as a list.

    Args:
        table: `index.table`, or a shared table.
        name: The column. If it has numbers, and nulls anywhere, it is float64 in every batch, with NaN for them.
        rows: Each example's row there.
    """
    values = table.values(name, rows)
    dtype = NUMBER_TYPES.get(str(table.info.columns[name]))
    if dtype is None:
        return values
    return np.array(values, np.float64 if table.has_nulls(name) else dtype)


def padded(field: Field, length: int | None, mask: str) -> Field:
    """The field with its first axis padded or cut.

    Args:
        field: Any Field.
        length: What to pad or cut to, or None for the batch's longest.
        mask: The key of a bool mask to add.
    """
    return replace(field, pad_to={**field.pad_to, 0: length}, masks={**field.masks, mask: 0})


def dropped(draw: Draws, name: str, rate: float) -> np.ndarray:
    """A bool for each example, to pass as a Field's `blank`.

    Args:
        draw: What `plan` was given.
        name: The draw's name, by which `fetch` can fix it.
        rate: The probability of true.
    """
    drawn = draw.uniform(name) < rate
    given = draw.given_each(name)
    return drawn if given is None else np.array(given, bool)


def joined_table(index: Index, column_name: str) -> Table:
    references = index.table.info.references
    if column_name not in references:
        raise ValueError(
            f"{column_name!r} cannot be joined. The columns that refer to a shared table are: "
            f"{some(list(references)) or 'none'}. DatasetWriter declares them with references=."
        )
    return index.shared(references[column_name].removeprefix(SHARED))


def joined_rows(
    index: Index, column_name: str, clips: np.ndarray, draw: Draws, null: int | None = None
) -> tuple[Table, np.ndarray]:
    """The shared table that a column refers to, and each clip's row there. From a list of rows, one is drawn.

    Args:
        index: What `plan` was given.
        column_name: The column that refers to the table.
        clips: Each example's row of the split.
        draw: What `plan` was given.
        null: The row for a clip that refers to none.
    """
    table = joined_table(index, column_name)
    values = index.table.values(column_name, clips)
    if isinstance(index.table.info.columns[column_name], list):
        counts = np.array([len(rows or ()) for rows in values])
        picks = draw.below(column_name, counts).tolist()
        values = [rows[pick] if rows else None for rows, pick in zip(values, picks, strict=True)]
    if None in values and null is None:
        clip = index.table.ids(clips)[values.index(None)]
        raise DataError(f"Clip {clip} has no {column_name}. Name a row to use instead with null=, or use where.")
    rows = np.array([null if row is None else row for row in values], np.int64)
    return table, chosen(draw, column_name, rows, len(table))


def reference_steps(kind: str, steps: np.ndarray, start: np.ndarray, draw: Draws) -> np.ndarray:
    """One step of each clip.

    Args:
        kind: The "first", a "random" one, or one at or "before" the window's start.
        steps: Each clip's length.
        start: The first step of each window.
        draw: What `plan` was given.
    """
    counts = {"first": np.ones_like(steps), "random": steps, "before": start + 1}[kind]
    return chosen(draw, "reference_start", draw.below("reference_start", counts), steps)


def checked_patch(patch: Sequence[int]) -> tuple[int, ...]:
    if not isinstance(patch, Sequence) or not patch:
        raise ValueError(
            f"patch needs a size for each of the main tensor's last axes, such as (1, 2, 2), got {patch!r}"
        )
    for size in patch:
        require_integer("each size in patch", size, 1)
    return tuple(map(int, patch))


def patch_tokens(
    table: Table, tensor: str, rows: np.ndarray, patch: Sequence[int], steps: np.ndarray | None = None
) -> np.ndarray:
    """The product of a tensor's last axes, each divided by its patch and rounded up: an array for `tokens`.

    Args:
        table: `index.table`, or a shared table.
        tensor: The tensor's name.
        rows: Each example's row there.
        patch: The size of a token along those axes.
        steps: The length of its time axis, if that is not the whole clip's.
    """
    columns = [rows] if steps is None else [rows, steps]
    return by_chunks(partial(_patch_tokens, table, tensor, patch), *columns).astype(np.int64)


def _patch_tokens(
    table: Table, tensor: str, patch: Sequence[int], rows: np.ndarray, steps: np.ndarray | None = None
) -> np.ndarray:
    ranks = _checked_ranks(table, tensor, patch, rows)
    time_axes = table.over_time(lambda time: time[tensor].axis if tensor in time else -1, rows)
    whole = table.lengths(tensor, rows) if steps is None else steps
    tokens = np.ones(len(rows), np.int64)
    for axis, size in enumerate(patch, -len(patch)):
        lengths = table.over_types(tensor, partial(_length_along, axis), rows)
        tokens *= -(-np.where(time_axes == ranks + axis, whole, lengths) // size)
    return tokens


def step_tokens(table: Table, rows: np.ndarray, patch: Sequence[int] | None, steps: np.ndarray) -> np.ndarray:
    """Those of so many steps of the main tensor. Without a patch, a step is one token."""
    return patch_tokens(table, main_tensor(table, rows), rows, patch, steps) if patch else steps.astype(np.int64)


def latent_tokens(
    table: Table, tensor: str, rows: np.ndarray, patch: Sequence[int] | None, steps: np.ndarray | None = None
) -> np.ndarray:
    """`patch_tokens`. Without a patch, a token is one place in `[C, ...]`, or one row of a matrix."""
    if patch is not None:
        return patch_tokens(table, tensor, rows, checked_patch(patch), steps)
    ranks = by_chunks(partial(_checked_ranks, table, tensor, ()), rows)
    tokens = np.empty(len(rows), np.int64)
    for rank in np.unique(ranks).tolist():
        own = ranks == rank
        own_steps = None if steps is None else steps[own]
        if rank > 2:
            tokens[own] = patch_tokens(table, tensor, rows[own], [1] * (rank - 1), own_steps)
        else:
            tokens[own] = whole_lengths(table, tensor, rows[own]) if own_steps is None else own_steps
    return tokens


def window_lengths(table: Table, tensor: str, rows: np.ndarray, steps: int | None) -> np.ndarray:
    """The most items that a window of `steps` has of the tensor. One without a time axis is whole."""
    whole = whole_lengths(table, tensor, rows).astype(np.int64)
    if steps is None:
        return whole

    def most(time: dict[str, TimeAxis]) -> int:
        if tensor not in time:
            return np.iinfo(np.int32).max
        return -(-time[tensor].a * steps // time[tensor].c) + max(time[tensor].surplus, 0)

    return np.minimum(whole, by_chunks(partial(table.over_time, most), rows))


def field_lengths(field: Field) -> np.ndarray:
    """Each example's length along its time axis, or else axis 0, if it were not padded."""
    unpadded = in_its_tensor_table(replace(field, as_list=True))
    placement, _ = place(field.tensor, unpadded, 0, Bounds([len(field.rows)]), False)
    return placement.stacking.kept[:, time_axis(field.table, field.tensor, np.asarray(field.rows))]


def items_a_step(table: Table, tensor: str, rows: np.ndarray) -> np.ndarray:
    """For each clip, if that is a whole number. Otherwise it raises."""

    def whole_number(time: dict[str, TimeAxis]) -> int:
        return time[tensor].a // time[tensor].c if tensor in time and not time[tensor].a % time[tensor].c else 0

    table.stored(tensor)  # refuses a name that the table lacks
    counts = by_chunks(partial(table.over_time, whole_number), rows)
    if not counts.all():
        (row,) = rows[[counts.argmin()]]
        time = table.time(row).get(tensor)
        has = f"{time.a / time.c:.4g} items a step" if time else "no time axis"
        raise ValueError(
            f"{tensor} has {has} in clip {table.ids([row])[0]}, so it cannot have one entry for each step. That needs "
            "a time axis with a whole number of items a step. Take it as a plain timed tensor instead."
        )
    return counts


def check_pad_value(table: Table, tensor: str, rows: np.ndarray, pad_value: float) -> None:
    if pad_value != 0 and len(rows):
        types, _ = table.stored(tensor).types.distinct(table.table_storing(tensor).first[rows])
        for tensor_type in filter(None, types):
            pad_bits(pad_value, torch_dtype(tensor_type.dtype), tensor)


def list_lengths(table: Table, name: str, rows: np.ndarray) -> np.ndarray:
    """Of a column of lists, in which null counts as empty."""
    values = table.column(name, rows)
    if pa.types.is_null(values.type):
        return np.zeros(len(rows), np.int64)
    if not pa.types.is_large_list(values.type):
        raise ValueError(f"The column {name} must hold lists, but clip {table.ids(rows[:1])[0]} has a {values.type}.")
    return np.asarray(pc.list_value_length(values).fill_null(0))


def check_patch_fits(table: Table, tensor: str, rows: np.ndarray, patch: Sequence[int]) -> None:
    by_chunks(partial(_checked_ranks, table, tensor, patch), rows)


def _checked_ranks(table: Table, tensor: str, patch: Sequence[int], rows: np.ndarray) -> np.ndarray:
    """How many axes the tensor has in each clip."""
    ranks = table.over_types(tensor, lambda tensor_type: len(tensor_type.shape) if tensor_type else 0, rows)
    if ranks.min() < len(patch):
        clip = table.ids(rows[[ranks.argmin()]])[0]
        raise ValueError(
            f"patch={tuple(patch)} has {len(patch)} sizes, but {tensor} of clip {clip} has {ranks.min()} axes."
        )
    return ranks


def _length_along(axis: int, tensor_type: TensorType | None) -> int:
    return tensor_type.shape[axis] if tensor_type and len(tensor_type.shape) >= -axis else 0
