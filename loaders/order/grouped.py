"""The order of buckets and token budgets: a step takes examples of one shape and of about one length."""

from dataclasses import dataclass
from functools import partial

import numpy as np

from loaders.order.base import Cursor, Selection
from loaders.order.batching import Batching

# Lengths that agree in this many leading bits, which is within about 6%, are shuffled together.
_CLASS_BITS = 5


@dataclass(frozen=True, kw_only=True)
class Groups:
    """Examples lined up by bucket, and then by falling length. Those of one group are interchangeable."""

    members: np.ndarray  # the example at each place in the line
    edges: np.ndarray  # the place where each group begins, and then the length of the line
    bucket: np.ndarray  # of each group
    longest: np.ndarray  # of each group

    def group_at(self, place: int) -> int:
        return int(np.searchsorted(self.edges, place, "right")) - 1


def _length_classes(lengths: np.ndarray) -> np.ndarray:
    """Each length with its low bits cleared. They are negated, so that the longest sort first."""
    bit_lengths = np.frexp(lengths)[1]
    cleared = np.maximum(bit_lengths - _CLASS_BITS, 0)
    return -(lengths >> cleared << cleared)


def make_groups(count: int, shapes: list[np.ndarray], tokens: np.ndarray | None) -> Groups:
    """Examples share a bucket if they agree in every array of `shapes`."""
    shapes = [codes for codes in shapes if codes.min() != codes.max()]
    lengths = np.ones(count, np.int64) if tokens is None else np.maximum(tokens, 1).astype(np.int64)
    classes = _length_classes(lengths)
    members: np.ndarray = np.lexsort([classes, *shapes])
    if count < 1 << 31:
        members = members.astype(np.int32)

    begins_bucket = np.zeros(count, bool)
    for codes in shapes:
        begins_bucket[1:] |= np.diff(codes[members]) != 0
    begins_class = np.diff(classes[members], prepend=0) != 0
    starts = np.flatnonzero(begins_bucket | begins_class)
    return Groups(
        members=members,
        edges=np.append(starts, count),
        bucket=np.cumsum(begins_bucket[starts]),
        longest=np.maximum.reduceat(lengths[members], starts),
    )


class GroupedOrder:
    """Steps are fixed runs of the line. Each epoch shuffles within the groups, and then the steps.

    Progress counts steps, so a cursor only means the same for the same global batch.
    """

    name = "grouped 1"

    def __init__(self, groups: Groups, batching: Batching, max_tokens: int | None) -> None:
        self._groups = groups
        self._batching = batching
        self._max_tokens = max_tokens
        self._runs = self._cut_into_steps()

    def _batch_size(self, group: int) -> int:
        """A step may run on into shorter groups, but it is sized for the one that it starts in."""
        if not self._max_tokens:
            return self._batching.batch_size
        fitting = max(self._max_tokens // self._groups.longest.item(group), 1)
        return min(fitting, self._batching.batch_size)

    def _cut_into_steps(self) -> np.ndarray:
        """A row for each step: the places where it starts and stops."""
        groups = self._groups
        bucket_ends = groups.edges[np.searchsorted(groups.bucket, groups.bucket, "right")]
        runs = [np.empty((0, 2), np.int64)]
        place = 0
        for group, group_end in enumerate(groups.edges[1:].tolist()):
            if place >= group_end:
                continue
            step_size = self._batching.world_size * self._batch_size(group)
            starts = np.arange(place, group_end, step_size)
            stops = np.minimum(starts + step_size, bucket_ends[group])
            place = int(stops[-1])
            steps = np.stack([starts, stops], axis=1)
            if self._batching.drop_last:
                steps = steps[stops - starts == step_size]
            runs.append(steps)
        return np.concatenate(runs)

    def _examples_at(self, epoch: int, places: range) -> np.ndarray:
        groups = self._groups
        shuffled_places = []
        for group in range(groups.group_at(places[0]), groups.group_at(places[-1]) + 1):
            first, end = groups.edges[group : group + 2].tolist()
            within = range(max(places.start, first) - first, min(places.stop, end) - first)
            shuffled_places.append(first + self._batching.permuted(end - first, within, "group", epoch, group))
        return groups.members[np.concatenate(shuffled_places)]

    def steps(self, cursor: Cursor) -> int:
        return max(len(self._runs) - cursor.consumed, 0)

    def examples(self, cursor: Cursor, step: int, rank: int) -> Selection:
        turn = cursor.consumed + step
        (run,) = self._batching.permuted(len(self._runs), range(turn, turn + 1), "steps", cursor.epoch)
        start, stop = self._runs[run].tolist()
        full_size = self._batch_size(self._groups.group_at(start))
        examples_at = partial(self._examples_at, cursor.epoch)
        return self._batching.deal(cursor, range(start, stop), rank, full_size, examples_at)

    def advance(self, cursor: Cursor, steps: int) -> Cursor:
        return Cursor(cursor.epoch, cursor.consumed + steps, cursor.revision)
