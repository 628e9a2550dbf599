"""Sampling by `weights`: a line in which each example stands about as often as its weight.

Think of the examples as stretches of a tape, each as long as its weight. An epoch marks the tape at steps of 1, from a
random offset. A stretch of length w then has w marks on average, and never more than ⌈w⌉ or fewer than ⌊w⌋.

Every epoch must have the same number of places, so each group's tape has a whole length. Its stretches are changed a
little to fit. Where that would be more than a little, a spare stretch fills it up, and a mark there leaves its place
empty.

Every epoch has the same number of steps. To keep that number in a bucket whose weights add up to a fraction, one place
is empty in some epochs. Its batch is then one example shorter, or has a filler if that was its only one.
"""

from dataclasses import dataclass
from fractions import Fraction
from itertools import pairwise

import numpy as np

from loaders.order.codes import CHUNK
from loaders.order.hashing import key_of, scramble
from loaders.order.sampling import Items

MAX_TOTAL = 1 << 32  # of the weights, so that the tape's length fits in int64
_ONE = 1 << 30  # lengths are whole numbers of this many parts, so that every machine gets the same result
# An epoch shuffles the stretches within runs of this many. Otherwise weights of 0.5 would only ever give two subsets.
_RUN = 16
_ROUNDING_SHARE = 100  # stretches are changed by at most one part in this many


def _room(lengths: np.ndarray, *, to_grow: bool) -> np.ndarray:
    """How far each length is from the next whole number."""
    return (-lengths if to_grow else lengths) % _ONE


def _round_sum(lengths: np.ndarray) -> int:
    """Change the fractional `lengths` a little, in place, so that their sum is the nearest whole number."""
    total = int(lengths.sum())
    rounded = round(Fraction(total, _ONE))
    sign = 1 if rounded * _ONE > total else -1
    missing = abs(rounded * _ONE - total)
    if not missing:
        return rounded
    chunks = np.split(lengths, range(CHUNK, len(lengths), CHUNK))
    all_room = sum(int(_room(chunk, to_grow=sign > 0).sum()) for chunk in chunks)
    for chunk in chunks:
        chunk += sign * (_room(chunk, to_grow=sign > 0) * missing // all_room)
    # Those shares were rounded down, each by less than one part.
    missing = abs(rounded * _ONE - int(lengths.sum()))
    for chunk in chunks:
        movable = np.flatnonzero(_room(chunk, to_grow=sign > 0))[:missing]
        chunk[movable] += sign
        missing -= len(movable)
    return rounded


def _spare_length(lengths: np.ndarray) -> int:
    """0 for a group whose stretches can be made to fit."""
    total = int(lengths.sum())
    fits = min(total % _ONE, -total % _ONE) * _ROUNDING_SHARE <= total
    return 0 if fits else -total % _ONE


@dataclass(frozen=True, kw_only=True)
class ByWeight:
    weights: np.ndarray  # of each example
    seed: int
    is_shuffled: bool
    always_rounds: bool  # so that there are no spares

    @property
    def count(self) -> int:
        return len(self.weights)

    def pick(self, trait: np.ndarray) -> np.ndarray:
        return trait

    def lined_up(self, members: np.ndarray | None, edges: np.ndarray) -> "Tape":
        return Tape(self, members, edges)


class Tape:
    """A line whose places are marks."""

    def __init__(self, sample: ByWeight, members: np.ndarray | None, edges: np.ndarray) -> None:
        self._seed = sample.seed
        self._is_shuffled = sample.is_shuffled
        self._members = members
        self._lengths = np.empty(sample.count, np.int64)
        for start in range(0, sample.count, CHUNK):
            rows = slice(start, start + CHUNK)
            self._lengths[rows] = np.rint(sample.weights[rows if members is None else members[rows]] * float(_ONE))

        groups = list(pairwise(edges.tolist()))
        self._spares = np.zeros(len(groups), np.int64)
        self._stand_ins = np.zeros(len(groups), np.int64)  # the stretch that a spare's filler repeats
        self.sizes = np.zeros(len(groups), np.int64)
        for group, (start, stop) in enumerate(groups):
            lengths = self._lengths[start:stop]
            spare = self._spares[group] = 0 if sample.always_rounds else _spare_length(lengths)
            self.sizes[group] = (lengths.sum() + spare) // _ONE if spare else _round_sum(lengths)
            self._stand_ins[group] = start + lengths.argmax()
        self.count = int(self.sizes.sum())
        self._group_ends = self.sizes.cumsum()
        self._has_spares = bool(self._spares.any())

        run_starts = np.concatenate([np.arange(start, stop, _RUN) for start, stop in groups])
        run_lengths = np.add.reduceat(self._lengths, run_starts)
        run_lengths[run_starts.searchsorted(edges[1:]) - 1] += self._spares
        self._run_edges = np.append(run_starts, sample.count)
        self._run_points = np.append(0, run_lengths.cumsum())

    def _offsets(self, groups: np.ndarray, key: int) -> np.ndarray:
        """A group with a spare has its own, or all such groups would be short in the same epochs."""
        own = (scramble(groups.astype(np.uint64), key) % np.uint64(_ONE)).astype(np.int64)
        return np.where(self._spares[groups] > 0, own, key % _ONE)

    def _laid_out(self, runs: np.ndarray, key: int) -> tuple[np.ndarray, np.ndarray]:
        """A row for each run: its stretches in this epoch's order, and their lengths, which are 0 beyond its end."""
        stretches = self._run_edges[runs, None] + np.arange(_RUN)
        if self._is_shuffled:
            stretches = np.take_along_axis(stretches, scramble(stretches.astype(np.uint64), key).argsort(axis=1), 1)
        is_in_run = stretches < self._run_edges[runs + 1, None]
        return stretches, self._lengths.take(stretches, mode="clip") * is_in_run

    def at(self, places: np.ndarray, epoch: int) -> Items:
        """The example under each of these marks, and how many earlier marks it has."""
        key = key_of(self._seed, "weights", epoch)
        groups = self._group_ends.searchsorted(places, "right")
        points = places.astype(np.int64) * _ONE + (self._offsets(groups, key) if self._has_spares else key % _ONE)
        runs = self._run_points.searchsorted(points, "right") - 1
        within_run = points - self._run_points[runs]

        # Neighbouring places mostly lie in one run, which is then laid out only once.
        is_new_run = np.diff(runs, prepend=-1) != 0
        stretches, lengths = self._laid_out(runs[is_new_run], key)
        ends = lengths.cumsum(axis=1)
        row = is_new_run.cumsum() - 1

        hit = row, (ends[row] > within_run[:, None]).argmax(axis=1)
        marked = stretches[hit]
        copies = (within_run - ends[hit] + lengths[hit]) // _ONE
        is_spare = within_run >= ends[row, -1] if self._has_spares else None
        if is_spare is not None:
            marked[is_spare] = self._stand_ins[groups[is_spare]]
            copies[is_spare] = 0
        return Items(marked if self._members is None else self._members[marked], copies, is_spare)
