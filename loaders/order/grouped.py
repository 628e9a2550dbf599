"""Grouping by buckets and token budgets: a step takes examples of one shape and of about one length."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial

import numpy as np

from loaders.order.arranging import Shuffle
from loaders.order.base import OrderSteps
from loaders.order.codes import by_chunks, in_pieces, joint_codes, lined_up
from loaders.order.dealing import Dealing, Share
from loaders.order.sampling import Candidates, Line

# Lengths that agree in this many leading bits, which is within about 6%, are shuffled together.
_CLASS_BITS = 5


@dataclass(frozen=True, kw_only=True)
class LengthGroups:
    """Places lined up by bucket, and then by falling length. Those of one group are interchangeable."""

    edges: np.ndarray  # the place where each group begins, and then the length of the line
    bucket: np.ndarray  # of each group
    batch_size: np.ndarray  # of each group

    def group_at(self, place: int) -> int:
        return int(np.searchsorted(self.edges, place, "right")) - 1

    def in_small_buckets(self, world_size: int) -> int:
        """How many places are in buckets that cannot fill one step."""
        firsts = np.flatnonzero(np.diff(self.bucket, prepend=-1))
        sizes = np.add.reduceat(np.diff(self.edges), firsts)
        return int(sizes[sizes < self.batch_size[firsts].astype(np.int64) * world_size].sum())


def _length_classes(tokens: np.ndarray) -> np.ndarray:
    """Each length with its low bits cleared. They are negated, so that the longest sort first."""
    lengths = np.maximum(tokens, 1).astype(np.int64)
    bit_lengths = np.frexp(lengths)[1]
    cleared = np.maximum(bit_lengths - _CLASS_BITS, 0)
    return -(lengths >> cleared << cleared)


def make_groups(
    sample: Candidates,
    buckets: np.ndarray,
    batch_sizes: np.ndarray,
    tokens: np.ndarray | None = None,
    max_tokens: int | None = None,
) -> tuple[Line, LengthGroups]:
    """`buckets` and `tokens` have a value for each of the candidates, and `batch_sizes` one for each bucket."""
    codes = buckets
    if tokens is not None:
        codes = joint_codes(len(buckets), [by_chunks(_length_classes, tokens), buckets])
    members = lined_up(codes)
    in_line = codes[members]
    starts = np.append(0, np.flatnonzero(in_line[1:] != in_line[:-1]) + 1)
    bucket = buckets[members[starts]]
    batch_size = batch_sizes[bucket]
    if tokens is not None and max_tokens:
        longest = np.maximum.reduceat(tokens[members], starts).astype(np.int64)
        batch_size = np.minimum(batch_size, np.maximum(max_tokens // np.maximum(longest, 1), 1))
    line = sample.lined_up(members, np.append(starts, len(codes)))
    has_places = line.sizes > 0
    edges = np.append(0, line.sizes[has_places].cumsum())
    return line, LengthGroups(edges=edges, bucket=bucket[has_places], batch_size=batch_size[has_places])


class GroupedSteps(OrderSteps):
    """Steps are fixed runs of the line. Each epoch shuffles within the groups, and then the steps.

    A step may run on into shorter groups, but it is sized for the one that it starts in. Progress counts steps, so it
    only means the same for the same global batch.
    """

    def __init__(self, groups: LengthGroups, shuffle: Shuffle, dealing: Dealing) -> None:
        self._groups = groups
        self._shuffle = shuffle
        self._dealing = dealing
        self._step_sizes = groups.batch_size.astype(np.int64) * dealing.world_size
        self._bucket_ends = groups.edges[np.searchsorted(groups.bucket, groups.bucket, "right")]
        self._first_places, step_counts = self._cut_into_steps()
        self._first_steps = step_counts.cumsum() - step_counts
        self._step_count = int(step_counts.sum())

    def _cut_into_steps(self) -> tuple[np.ndarray, np.ndarray]:
        """For each group: where the first step that starts in it does so, and how many steps start in it."""
        first_places = []
        step_counts = []
        place = 0
        for group, group_end in enumerate(self._groups.edges[1:].tolist()):
            step_size = int(self._step_sizes[group])
            bucket_end = int(self._bucket_ends[group])
            count = len(range(place, group_end, step_size))
            end = place + count * step_size
            if end > bucket_end and self._dealing.drop_last:
                count -= 1
            first_places.append(place)
            step_counts.append(count)
            place = min(end, bucket_end)
        return np.array(first_places, np.int64), np.array(step_counts, np.int64)

    def _arranged(self, epoch: int, part: range) -> np.ndarray:
        groups = self._groups
        places = []
        for group in range(groups.group_at(part[0]), groups.group_at(part[-1]) + 1):
            first, end = groups.edges[group : group + 2].tolist()
            within = range(max(part.start, first) - first, min(part.stop, end) - first)
            places.append(first + self._shuffle.run(end - first, within, "group", epoch, group))
        return np.concatenate(places)

    def _extents(self, runs: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """The group in which each of these runs starts, and its start and stop."""
        group = self._first_steps.searchsorted(runs, "right") - 1
        start = self._first_places[group] + (runs - self._first_steps[group]) * self._step_sizes[group]
        return group, start, np.minimum(start + self._step_sizes[group], self._bucket_ends[group])

    def left(self, consumed: int) -> int:
        return max(self._step_count - consumed, 0)

    def advance(self, consumed: int, steps: int) -> int:
        return consumed + steps

    def share(self, epoch: int, consumed: int, rank: int) -> Share:
        (run,) = self._shuffle.run(self._step_count, range(consumed, consumed + 1), "steps", epoch)
        group, start, stop = self._extents(run)
        full_size = int(self._groups.batch_size[group])
        return self._dealing.deal(range(start, stop), rank, full_size, partial(self._arranged, epoch))

    def delivered(self, epoch: int, consumed: int) -> Iterator[np.ndarray]:
        edges = self._groups.edges
        for turns in in_pieces(min(consumed, self._step_count)):
            _, starts, stops = self._extents(np.sort(self._shuffle.at(self._step_count, turns, "steps", epoch)))
            for covered in _covered_by(starts, stops):
                groups = edges.searchsorted(covered, "right") - 1
                for own in np.split(covered, np.flatnonzero(np.diff(groups)) + 1):
                    group = self._groups.group_at(own[0])
                    first, end = edges[group : group + 2].tolist()
                    yield first + self._shuffle.at(end - first, own - first, "group", epoch, group)


def _covered_by(starts: np.ndarray, stops: np.ndarray) -> Iterator[np.ndarray]:
    """All numbers from each start up to its stop, a piece at a time."""
    ends = (stops - starts).cumsum()
    for piece in in_pieces(int(ends[-1])):
        run = ends.searchsorted(piece, "right")
        yield stops[run] - ends[run] + piece
