"""Fields that have one entry for each step: `aligned` ones, and those that name their `steps`.

Where a step has k > 1 items, the time axis becomes two: steps, and the k slots of each.
"""

from bisect import bisect_right
from itertools import repeat
from typing import NamedTuple

import numpy as np

from loaders.planning import blocks
from loaders.planning import copy_plan as column
from loaders.planning.field import Field
from loaders.planning.windows import Stretches, items_at

_NO_ITEM = -1


class Entries(NamedTuple):
    windows: Stretches
    axis: int
    slots: int  # of each entry
    steps: np.ndarray  # by example and entry
    counts: np.ndarray  # how many entries each example has

    def as_windows(self) -> Stretches:
        """For stacking, to which an entry is one item."""
        return self.windows._replace(start_item=np.zeros_like(self.counts), stop_item=self.counts)


class _Runs(NamedTuple):
    """Arrays with a value for each run of slots in one entry whose items follow each other, or which have none."""

    example: np.ndarray
    entry: np.ndarray
    slot: np.ndarray
    length: np.ndarray
    item: np.ndarray

    def take(self, chosen: np.ndarray) -> "_Runs":
        return _Runs(*(values[chosen] for values in self))


def find_entries(field: Field, windows: Stretches | None) -> Entries:
    if windows is None:
        raise ValueError(f"{field.tensor} has no time axis, so it has no steps. Convert it with --time-axis.")
    a, _, c = windows.pace[:, :3].T
    slots = a // c
    if (a % c).any() or slots.min() < 1 or slots.min() != slots.max() or windows.axis.min() != windows.axis.max():
        clips = field.table.ids(windows.row[:8])
        raise ValueError(f"{field.tensor} needs one whole number of items a step, but has not in the clips {clips}.")

    if field.steps is None:
        counts = -((windows.start_step - windows.stop_step) // field.step)
        steps = windows.start_step[:, None] + field.step * np.arange(counts.max())
    else:
        steps = np.asarray(field.steps)
        if steps.ndim != 2 or len(steps) != len(windows.row) or steps.dtype.kind not in "iu":
            raise ValueError(f"steps needs a row of whole numbers for each example, got {field.steps!r:.200}.")
        counts = np.full(len(steps), steps.shape[1])
    return Entries(windows, int(windows.axis[0]), int(slots[0]), steps.astype(np.int64), counts)


def _items(entries: Entries) -> np.ndarray:
    """By example, entry and slot. A causal first step has fewer items than slots, and they are repeated."""
    pace = entries.windows.pace[:, None, :]
    a, b, c, all_steps, all_items = np.moveaxis(pace, -1, 0)
    steps = entries.steps
    first = np.maximum((a * steps + b) // c, 0)
    count = np.maximum((a * (steps + 1) + b) // c, 0) - first
    items = first[..., None] + np.arange(entries.slots) * count[..., None] // entries.slots
    has_items = (steps >= 0) & (steps < all_steps) & (count > 0)
    return np.where(has_items[..., None] & (items < all_items[..., None]), items, _NO_ITEM)


def _runs(entries: Entries, filled: np.ndarray) -> _Runs:
    items = _items(entries)
    goes_on = np.where(items[..., :-1] == _NO_ITEM, items[..., 1:] == _NO_ITEM, np.diff(items) == 1)
    begins_run = np.concatenate([np.ones((*items.shape[:2], 1), bool), ~goes_on], axis=2)
    example, entry, slot = begins_run.nonzero()
    length = np.diff(np.flatnonzero(begins_run), append=begins_run.size)
    runs = _Runs(example, entry, slot, length, items[example, entry, slot])
    return runs.take((entry < filled[example, entries.axis]) & (filled.min(axis=1) > 0)[example])


def _place_runs(entries: Entries, runs: _Runs, filled: np.ndarray, targets: blocks.Targets) -> tuple[np.ndarray, ...]:
    """The extents of each run, and where it begins in its output."""
    extents = filled[runs.example]
    extents[:, entries.axis] = 1
    strides = targets.strides[runs.example]
    starts = targets.offsets[runs.example] + runs.entry * strides[:, entries.axis]
    if entries.slots > 1:
        extents[:, entries.axis + 1] = runs.length
        starts += runs.slot * strides[:, entries.axis + 1]
    return extents, starts


def _samples_at(field: Field, rows: np.ndarray, steps: np.ndarray) -> np.ndarray:
    table = field.table
    if table.has_whole_clips:
        return table.first[rows]
    within_clip = table.first[rows].tolist(), table.first[rows + 1].tolist()
    return np.array(list(map(bisect_right, repeat(table.start.data), steps.tolist(), *within_clip)), np.int64) - 1


class Stepwise:
    """The copies and fills within `filled`, which says how many entries of each example are wanted."""

    def __init__(self, field: Field, entries: Entries, filled: np.ndarray, targets: blocks.Targets) -> None:
        self._field = field
        self._entries = entries
        self._filled = filled
        self._targets = targets
        runs = _runs(entries, filled)
        self._with_items = runs.take(runs.item != _NO_ITEM)
        self._empty = runs.take(runs.item == _NO_ITEM)

    @property
    def has_empty_slots(self) -> bool:
        return bool(len(self._empty.example))

    def fills(self, bits: int) -> blocks.Fills:
        extents, starts = _place_runs(self._entries, self._empty, self._filled, self._targets)
        return blocks.fills_at(self._targets, bits, self._empty.example, starts, extents)

    def copies(self) -> blocks.Copies:
        field, entries, runs = self._field, self._entries, self._with_items
        if not len(runs.example):
            return blocks.NO_COPIES
        table, axis = field.table, entries.axis
        samples = _samples_at(field, entries.windows.row[runs.example], entries.steps[runs.example, runs.entry])
        pace = entries.windows.pace[runs.example]
        first_items = items_at(pace, table.start[samples])

        stored_axes = self._filled.shape[1] - (entries.slots > 1)
        stored = blocks.sources_of(field, samples, self._targets, stored_axes)
        if (stored.shapes[:, axis] != items_at(pace, table.stop[samples]) - first_items).any():
            raise blocks.damaged_index(field)
        first_bytes = (runs.item - first_items) * stored.strides[:, axis]
        if entries.slots > 1:
            stored = stored._replace(strides=np.insert(stored.strides, axis, 0, axis=1))

        extents, starts = _place_runs(entries, runs, self._filled, self._targets)
        rows = blocks.copy_rows(self._targets, runs.example, extents, stored)
        rows[:, column.SOURCE] = first_bytes
        rows[:, column.TARGET] = starts
        return blocks.Copies(runs.example, samples, rows)
