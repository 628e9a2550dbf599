"""How long each clip's window is, and where it may start."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from loaders.order.codes import runs_from
from loaders.recipes.toolkit import list_lengths, window_counts
from wds_tools.dataset.references import flat_numbers
from wds_tools.dataset.table import Table
from wds_tools.errors import DataError


class _Shots(NamedTuple):
    """Arrays with a value for each shot, clip after clip. Every clip has at least one."""

    owner: np.ndarray  # its clip's place among the clips
    start: np.ndarray
    stop: np.ndarray


def _shots(table: Table, clips: np.ndarray, column: str | None) -> _Shots:
    steps = table.steps(clips)
    everyone = np.arange(len(clips))
    if column is None or not list_lengths(table, column, clips).any():
        return _Shots(everyone, np.zeros_like(steps), steps)

    values = table.column(column, clips)
    if not pa.types.is_integer(values.type.value_type):
        raise ValueError(
            f"cuts={column!r} must hold lists of whole steps, but holds lists of {values.type.value_type}."
        )
    cuts, owners = flat_numbers(values)
    if len(odd := np.flatnonzero((cuts < 0) | (cuts > steps[owners]))):
        owner = owners[odd[0]]
        raise DataError(
            f"Clip {table.ids(clips[[owner]])[0]} has a cut at step {cuts[odd[0]]} in {column}, but only "
            f"{steps[owner]} steps. Cuts count steps, not frames. Mend them with shardify add --replace."
        )

    # Clips are laid end to end with a step between them, so that one sort puts each clip's cuts in order.
    origins = (steps + 1).cumsum() - (steps + 1)
    starts = np.sort(np.concatenate([origins, origins[owners] + cuts.astype(np.int64)]), kind="stable")
    owner = everyone.repeat(np.bincount(owners, minlength=len(clips)) + 1)
    start = starts - origins[owner]
    is_last = np.append(owner[1:] != owner[:-1], True)
    return _Shots(owner, start, np.where(is_last, steps[owner], np.roll(start, -1)))


@dataclass(frozen=True, kw_only=True)
class WindowRule:
    lengths: tuple[int, ...]  # rising
    stride: int
    step: int
    cuts: str | None

    def covered_by(self, length: int | np.ndarray) -> np.ndarray:
        """How many of a clip's steps a window reaches over."""
        return (np.asarray(length) - 1) * self.step + 1


class Starts:
    """The windows of some clips. The public arrays have a value for each clip."""

    def __init__(self, rule: WindowRule, table: Table, clips: np.ndarray) -> None:
        self._stride = rule.stride
        self._shots = shots = _shots(table, clips, rule.cuts)
        self._first_shots = shots.owner.searchsorted(np.arange(len(clips)))
        self._first_starts = shots.start + -shots.start % rule.stride
        rooms = shots.stop - self._first_starts

        lengths = np.array(rule.lengths)
        fitting = rule.covered_by(lengths).searchsorted(np.maximum.reduceat(rooms, self._first_shots), "right")
        self.length = lengths[np.maximum(fitting - 1, 0)]
        self.covered = rule.covered_by(self.length)

        self._shot_counts = window_counts(rooms, self.covered[shots.owner], rule.stride)
        if rule.cuts is None:  # a clip that is too short has one window, which is padded
            self._shot_counts = np.maximum(self._shot_counts, 1)
        self.counts = np.add.reduceat(self._shot_counts, self._first_shots)

    def at(self, numbers: np.ndarray) -> np.ndarray:
        """For each clip, the start of its window of that number."""
        ends = self._shot_counts.cumsum()
        befores = ends - self._shot_counts
        overall = befores[self._first_shots] + numbers
        shots = ends.searchsorted(overall, "right")
        return self._first_starts[shots] + (overall - befores[shots]) * self._stride

    def every(self) -> np.ndarray:
        """The start of each window, clip after clip."""
        numbers = runs_from(np.zeros_like(self._shot_counts), self._shot_counts)
        return self._first_starts.repeat(self._shot_counts) + numbers * self._stride

    def crosses_a_cut(self, start: np.ndarray) -> np.ndarray:
        shots = self._shots
        own_start = start[shots.owner]
        is_within = (shots.start <= own_start) & (own_start + self.covered[shots.owner] <= shots.stop)
        return ~np.logical_or.reduceat(is_within, self._first_shots)
