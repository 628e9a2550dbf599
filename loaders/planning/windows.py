"""A field's window along time: which items of each clip it has, and which stored samples hold them."""

from bisect import bisect_left, bisect_right
from itertools import repeat
from typing import Any, NamedTuple

import numpy as np

from loaders.planning.field import Field
from wds_tools.dataset.table import Table, distinct
from wds_tools.format.tensors import TensorType
from wds_tools.format.timing import TimeAxis

_NO_END = 1 << 62


class Stretches(NamedTuple):
    """Arrays with a value for each example. Steps are the main tensor's, and items are along this tensor's axis."""

    row: np.ndarray
    axis: np.ndarray
    pace: np.ndarray  # five columns: a, b and c of the example's TimeAxis, and its whole clip's steps and items
    start_step: np.ndarray
    stop_step: np.ndarray
    start_item: np.ndarray
    stop_item: np.ndarray

    def take(self, examples: np.ndarray) -> "Stretches":
        return Stretches(*(values[examples] for values in self))

    def lengths(self, step: int) -> np.ndarray:
        """How many items each has, if only every `step`-th is taken."""
        return -((self.start_item - self.stop_item) // step)


class Pieces(NamedTuple):
    """Arrays with a value for each sample that a window touches."""

    example: np.ndarray
    sample: np.ndarray
    axis: np.ndarray
    stored_items: np.ndarray  # how many the sample should have along `axis`
    source_item: np.ndarray  # the first item to take, counted in the sample
    target_item: np.ndarray  # where that one goes, counted in the window
    items: np.ndarray


def items_at(pace: np.ndarray, steps: np.ndarray) -> np.ndarray:
    """TimeAxis.within, for a pace that may differ from one example to the next."""
    a, b, c, all_steps, all_items = np.moveaxis(pace, -1, 0)
    return np.where(steps >= all_steps, all_items, np.minimum(np.maximum((a * steps + b) // c, 0), all_items))


def _for_each_example(step: Any, count: int) -> np.ndarray:
    steps = np.asarray(step)
    if steps.size == 1:
        return np.full(count, min(int(steps.item()), _NO_END))
    if steps.shape != (count,) or steps.dtype.kind not in "biu":
        raise ValueError(f"start and stop must be a whole number, or one for each of {count} rows, got {step!r:.200}.")
    return steps.astype(np.int64)


def _axis_and_pace(time: TimeAxis | None, tensor_type: TensorType | None) -> tuple[int, ...]:
    """The last value says whether it is timed. If it is not, it counts as a single step that has all of axis 0."""
    if time and tensor_type:
        return time.axis, time.a, time.b, time.c, time.surplus, True
    length = tensor_type.shape[0] if tensor_type and tensor_type.shape else 1
    return 0, length, 0, 1, 0, False


def find_windows(field: Field, rows: np.ndarray, first_samples: np.ndarray) -> Stretches | None:
    """None if the tensor has no time axis in any of these clips."""
    table = field.table
    types = table.stored(field.tensor).types
    time_codes = table.times.codes[first_samples].tolist()
    if not any(field.tensor in table.times.value(code) for code in set(time_codes)):
        return None
    pairs, pair_of = distinct(list(zip(time_codes, types.codes[first_samples].tolist(), strict=True)))
    described = [_axis_and_pace(table.times.value(time).get(field.tensor), types.value(code)) for time, code in pairs]
    columns = np.array(described)[pair_of]
    axis, a, b, c, surplus, is_timed = columns.T
    steps = np.where(is_timed, table.steps(rows), 1)
    pace = np.column_stack([a, b, c, steps, np.maximum((a * steps + b) // c, 0) + surplus])

    stop = steps
    if field.stop is not None:
        stop = np.where(is_timed, np.minimum(steps, _for_each_example(field.stop, len(rows))), 1)
    start = is_timed * _for_each_example(0 if field.start is None else field.start, len(rows))
    if start.min() < 0:
        raise ValueError(f"A window of {field.tensor} cannot start at step {start.min()}.")
    start = np.minimum(start, stop)
    return Stretches(rows, axis, pace, start, stop, items_at(pace, start), items_at(pace, stop))


def _touched_samples(table: Table, windows: Stretches) -> tuple[np.ndarray, np.ndarray]:
    """The number of the example, and the sample, for each sample that a window touches."""
    first_samples = table.first[windows.row]
    if table.has_whole_clips:
        return np.arange(len(first_samples)), first_samples
    # Each clip's samples are sorted by their first step.
    sample_starts = repeat(table.start.data)
    within_clip = first_samples.tolist(), table.first[windows.row + 1].tolist()
    begins = np.array(list(map(bisect_right, sample_starts, windows.start_step.tolist(), *within_clip))) - 1
    ends = np.array(list(map(bisect_left, sample_starts, windows.stop_step.tolist(), *within_clip)))
    counts = ends - begins
    examples = np.arange(len(counts)).repeat(counts)
    pieces_before = counts.cumsum() - counts
    return examples, np.arange(len(examples)) + (begins - pieces_before)[examples]


def cut_into_pieces(table: Table, windows: Stretches, kept_items: np.ndarray, step: int) -> Pieces:
    """The pieces of the first `kept_items` items of each window, which lie `step` apart. No window may be empty."""
    examples, samples = _touched_samples(table, windows)
    pace = windows.pace[examples]
    sample_start = items_at(pace, table.start[samples])
    sample_stop = items_at(pace, table.stop[samples])
    window_start = windows.start_item[examples]

    # Counted in the window's own items, and rounded up to the next that it takes.
    start = np.maximum(-((window_start - sample_start) // step), 0)
    stop = np.minimum(-((window_start - sample_stop) // step), kept_items[examples])
    pieces = Pieces(
        example=examples,
        sample=samples,
        axis=windows.axis[examples],
        stored_items=sample_stop - sample_start,
        source_item=window_start + start * step - sample_start,
        target_item=start,
        items=stop - start,
    )
    if pieces.items.min() > 0:
        return pieces
    is_needed = pieces.items > 0
    return Pieces(*(values[is_needed] for values in pieces))
