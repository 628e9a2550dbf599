"""Bin packing, done on a histogram of lengths, so that its cost does not grow with the number of examples.

Nearly equal lengths form a class. A pattern says how many examples of each class one pack has, and many packs follow
it. Saved states rely on these exact patterns: a change needs a new version of the packed order.
"""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from loaders.order.hashing import key_of, scramble

_CLASS_WIDTH = 64  # lengths of one class differ by at most one part in this many
_CLASS_SHARE = 256  # a class ends once it has one in this many of the examples, so a common length is never rounded up
_LEAST_CLASS = 8
_PATTERN_SHARE = 128  # one pattern makes at most one in this many of the packs that are left
_GOOD_FIT = 256  # a pack is as good as full if it has only one part in this many left
_GOOD_PERCENT = 98  # of the fill that perfect packing would have
_ATTEMPTS = 4


class Pattern(NamedTuple):
    counts: np.ndarray  # for each class
    packs: int


def class_edges(sorted_lengths: np.ndarray) -> np.ndarray:
    """Where each class begins in `sorted_lengths`, and then their number."""
    count = len(sorted_lengths)
    enough = max(count // _CLASS_SHARE, _LEAST_CLASS)
    edges = [0]
    while edges[-1] < count:
        shortest = sorted_lengths[edges[-1]]
        last_needed = sorted_lengths[min(edges[-1] + enough, count) - 1]
        longest = shortest + min(shortest // _CLASS_WIDTH, last_needed - shortest)
        edges.append(int(sorted_lengths.searchsorted(longest, "right")))
    return np.array(edges)


class _Pack:
    """A pattern while it is being filled. `spare` is how many more it may take of each class."""

    def __init__(self, lengths: np.ndarray, spare: np.ndarray, max_tokens: int, max_count: int) -> None:
        self._lengths = lengths
        self._spare = spare.copy()
        self._places = max_count
        self.room = max_tokens
        self.counts = np.zeros(len(lengths), np.int64)

    def add(self, classes: np.ndarray | list[int]) -> None:
        counts = np.minimum(np.bincount(classes, minlength=len(self.counts)), self._spare)
        self.counts += counts
        self._spare -= counts
        self._places -= int(counts.sum())
        self.room -= int(counts @ self._lengths)

    def add_at_random(self, key: int) -> None:
        """Classes come as often as they are left. It stops while there is room to choose a last pair."""
        for turn in range(_ATTEMPTS):
            spare = int(self._spare.sum())
            if not spare:
                return
            mean = int(self._spare @ self._lengths) // spare
            count = min(self._places - 2, self.room // mean)
            if count <= 0:
                return
            classes = _drawn(self._spare, count, key_of(key, turn))
            rooms = self.room - self._lengths[classes].cumsum()
            self.add(classes[rooms >= mean * 3 // 2])

    def close(self, tolerance: int, slack: int, key: int) -> None:
        while self._places > 0 and len(classes := self._best_fit(tolerance, slack, key)):
            self.add(classes)

    def _best_fit(self, tolerance: int, slack: int, key: int) -> np.ndarray:
        """One class if it leaves at most `slack`, or else the one or two that fill the room best.

        Among fits within `tolerance` of the best, classes with many left are likelier.
        """
        firsts = np.flatnonzero((self._spare > 0) & (self._lengths <= self.room))
        if self._places == 1 or not len(firsts) or self.room - self._lengths[firsts[-1]] <= slack:
            return firsts[-1:]
        lengths = self._lengths[firsts]
        partners = lengths.searchsorted(self.room - lengths, "right") - 1
        partners -= (partners == np.arange(len(firsts))) & (self._spare[firsts] < 2)
        is_pair = partners >= 0
        filled = lengths + lengths[partners] * is_pair
        scarcest = np.minimum(self._spare[firsts], self._spare[firsts[np.where(is_pair, partners, -1)]])
        (chosen,) = _drawn(scarcest * (filled >= filled.max() - tolerance), 1, key)
        return firsts[[chosen, partners[chosen]] if is_pair[chosen] else [chosen]]


def _drawn(weights: np.ndarray, count: int, key: int) -> np.ndarray:
    ends = weights.cumsum()
    points = scramble(np.arange(count, dtype=np.uint64), key) % np.uint64(ends[-1])
    return ends.searchsorted(points.astype(np.int64), "right")


def make_patterns(lengths: np.ndarray, sizes: np.ndarray, max_tokens: int, max_count: int) -> list[Pattern]:
    """Patterns that use up classes of these `sizes`. `lengths` has the longest of each class, and rises.

    Where a pack holds only two or three examples, filling the first packs perfectly uses up the short ones that the
    rest would need. So if the result is poor, it is tried again with some slack.
    """
    fewest_possible = max(int(sizes @ lengths) // max_tokens, int(sizes.sum()) // max_count) + 1
    tries = []
    for slack in (0, max_tokens // 24, max_tokens // 12):
        tries.append(list(_patterns(lengths, sizes, max_tokens, max_count, slack)))
        if _count_packs(tries[-1]) * _GOOD_PERCENT <= fewest_possible * 100:
            break
    return min(tries, key=_count_packs)


def _count_packs(patterns: list[Pattern]) -> int:
    return sum(pattern.packs for pattern in patterns)


def _patterns(lengths: np.ndarray, sizes: np.ndarray, max_tokens: int, max_count: int, slack: int) -> Iterator[Pattern]:
    left = sizes.astype(np.int64)
    tolerance = max_tokens // _GOOD_FIT
    while examples_left := int(left.sum()):
        # The longest goes first, while there are still short ones to fill the gap beside it.
        longest = int(np.flatnonzero(left)[-1])
        packs_left = max(int(left @ lengths) // max_tokens, examples_left // max_count)
        packs = min(max(packs_left // _PATTERN_SHARE, 1), int(left[longest]))
        attempts = []
        for attempt in range(_ATTEMPTS):
            key = key_of("pattern", examples_left, attempt)
            pack = _Pack(lengths, left // packs, max_tokens, max_count)
            pack.add([longest])
            pack.add_at_random(key)
            pack.close(tolerance, slack, key)
            attempts.append(pack)
            if pack.room <= max(tolerance, slack):
                break
        best = min(attempts, key=lambda pack: pack.room)
        left -= best.counts * packs
        yield Pattern(best.counts, packs)
