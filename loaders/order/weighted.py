"""The order of `weights`: another order, run over a line in which each example stands about as often as its weight.

Think of the examples as stretches of a tape, each as long as its weight. An epoch marks the tape at steps of 1, from a
random offset. A stretch of length w then has w marks on average, and never more than ⌈w⌉ or fewer than ⌊w⌋.
"""

from dataclasses import dataclass, replace
from fractions import Fraction
from itertools import pairwise

import numpy as np

from loaders.order.base import Cursor, Order, Selection
from loaders.order.codes import CHUNK
from loaders.order.hashing import key_of, scramble

MAX_TOTAL = 1 << 32  # of the weights, so that the tape's length fits in int64
_ONE = 1 << 30  # lengths are whole numbers of this many parts, so that every machine gets the same result
# An epoch shuffles the stretches within runs of this many. Otherwise weights of 0.5 would only ever give two subsets.
_RUN = 16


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


class Tape:
    """`weights` are those of `members`, or of all examples in turn. Each bucket, between two `edges`, is rounded."""

    def __init__(self, weights: np.ndarray, members: np.ndarray | None, edges: np.ndarray) -> None:
        self._members = members
        self._lengths = np.empty(len(weights), np.int64)
        for start in range(0, len(weights), CHUNK):
            rows = slice(start, start + CHUNK)
            self._lengths[rows] = np.rint(weights[rows if members is None else members[rows]] * float(_ONE))
        buckets = list(pairwise(edges.tolist()))
        self.marks = np.array([_round_sum(self._lengths[start:stop]) for start, stop in buckets])  # in each bucket
        run_starts = np.concatenate([np.arange(start, stop, _RUN) for start, stop in buckets])
        self._run_edges = np.append(run_starts, len(weights))
        self._run_places = np.append(0, np.add.reduceat(self._lengths, run_starts).cumsum())

    def at(self, marks: np.ndarray, key: int, *, is_shuffled: bool) -> tuple[np.ndarray, np.ndarray]:
        """The example under each of these marks, and how many earlier marks it has. `key` stands for the epoch."""
        places = marks.astype(np.int64) * _ONE + key % _ONE
        runs = self._run_places.searchsorted(places, "right") - 1
        within_run = places - self._run_places[runs]

        stretches = self._run_edges[runs, None] + np.arange(_RUN)
        if is_shuffled:
            stretches = np.take_along_axis(stretches, scramble(stretches.astype(np.uint64), key).argsort(axis=1), 1)
        is_in_run = stretches < self._run_edges[runs + 1, None]
        lengths = self._lengths.take(stretches, mode="clip") * is_in_run
        ends = lengths.cumsum(axis=1)
        hit = np.arange(len(marks)), (ends > within_run[:, None]).argmax(axis=1)
        copies = (within_run - ends[hit] + lengths[hit]) // _ONE
        return stretches[hit] if self._members is None else self._members[stretches[hit]], copies


@dataclass(frozen=True, kw_only=True)
class WeightedOrder:
    """Its steps and its progress are those of `of_marks`, whose examples are the tape's marks."""

    of_marks: Order
    tape: Tape
    seed: int
    is_shuffled: bool

    @property
    def name(self) -> str:
        return f"weighted 1 over {self.of_marks.name}"

    def steps(self, cursor: Cursor) -> int:
        return self.of_marks.steps(cursor)

    def examples(self, cursor: Cursor, step: int, rank: int) -> Selection:
        selection = self.of_marks.examples(cursor, step, rank)
        key = key_of(self.seed, "weights", cursor.epoch)
        numbers, copies = self.tape.at(selection.numbers, key, is_shuffled=self.is_shuffled)
        return replace(selection, numbers=numbers, copies=copies)

    def advance(self, cursor: Cursor, steps: int) -> Cursor:
        return self.of_marks.advance(cursor, steps)
