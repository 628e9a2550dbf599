"""The order of buckets and token budgets: a step takes examples of one shape and of about one length."""

from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from loaders.order.base import Cursor, Selection
from loaders.order.batching import Batching
from loaders.order.codes import by_chunks, joint_codes, lined_up

# Lengths that agree in this many leading bits, which is within about 6%, are shuffled together.
_CLASS_BITS = 5


@dataclass(frozen=True, kw_only=True)
class Groups:
    """Examples lined up by bucket, and then by falling length. Those of one group are interchangeable."""

    members: np.ndarray | None  # the example at each place in the line, or None if it is the place's own number
    edges: np.ndarray  # the place where each group begins, and then the length of the line
    bucket: np.ndarray  # of each group
    batch_size: np.ndarray  # of each group

    def group_at(self, place: int) -> int:
        return int(np.searchsorted(self.edges, place, "right")) - 1

    def resized(self, sizes: np.ndarray) -> "Groups":
        """The same groups with these numbers of places in them. Empty ones are left out."""
        kept = sizes > 0
        edges = np.append(0, sizes[kept].cumsum())
        return Groups(members=None, edges=edges, bucket=self.bucket[kept], batch_size=self.batch_size[kept])


def _length_classes(tokens: np.ndarray) -> np.ndarray:
    """Each length with its low bits cleared. They are negated, so that the longest sort first."""
    lengths = np.maximum(tokens, 1).astype(np.int64)
    bit_lengths = np.frexp(lengths)[1]
    cleared = np.maximum(bit_lengths - _CLASS_BITS, 0)
    return -(lengths >> cleared << cleared)


def make_groups(
    buckets: np.ndarray, batch_sizes: np.ndarray, tokens: np.ndarray | None = None, max_tokens: int | None = None
) -> Groups:
    """`buckets` and `tokens` have a value for each example, and `batch_sizes` one for each bucket."""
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
    return Groups(members=members, edges=np.append(starts, len(codes)), bucket=bucket, batch_size=batch_size)


class GroupedOrder:
    """Steps are fixed runs of the line. Each epoch shuffles within the groups, and then the steps.

    A step may run on into shorter groups, but it is sized for the one that it starts in. Progress counts steps, so a
    cursor only means the same for the same global batch.
    """

    name = "grouped 1"

    def __init__(self, groups: Groups, batching: Batching) -> None:
        self._groups = groups
        self._batching = batching
        self._bucket_ends = groups.edges[np.searchsorted(groups.bucket, groups.bucket, "right")]
        self._first_places, step_counts = self._cut_into_steps()
        self._first_steps = step_counts.cumsum() - step_counts
        self._step_count = int(step_counts.sum())

    def _step_size(self, group: int) -> int:
        return int(self._groups.batch_size[group]) * self._batching.world_size

    def _cut_into_steps(self) -> tuple[np.ndarray, np.ndarray]:
        """For each group: where the first step that starts in it does so, and how many steps start in it."""
        first_places = []
        step_counts = []
        place = 0
        for group, group_end in enumerate(self._groups.edges[1:].tolist()):
            step_size = self._step_size(group)
            bucket_end = int(self._bucket_ends[group])
            count = len(range(place, group_end, step_size))
            end = place + count * step_size
            if end > bucket_end and self._batching.drop_last:
                count -= 1
            first_places.append(place)
            step_counts.append(count)
            place = min(end, bucket_end)
        return np.array(first_places, np.int64), np.array(step_counts, np.int64)

    def _examples_at(self, epoch: int, places: range) -> np.ndarray:
        groups = self._groups
        shuffled_places = []
        for group in range(groups.group_at(places[0]), groups.group_at(places[-1]) + 1):
            first, end = groups.edges[group : group + 2].tolist()
            within = range(max(places.start, first) - first, min(places.stop, end) - first)
            shuffled_places.append(first + self._batching.permuted(end - first, within, "group", epoch, group))
        joined = np.concatenate(shuffled_places)
        return joined if groups.members is None else groups.members[joined]

    def steps(self, cursor: Cursor) -> int:
        return max(self._step_count - cursor.consumed, 0)

    def examples(self, cursor: Cursor, step: int, rank: int) -> Selection:
        turn = cursor.consumed + step
        (run,) = self._batching.permuted(self._step_count, range(turn, turn + 1), "steps", cursor.epoch)
        group = int(self._first_steps.searchsorted(run, "right")) - 1
        start = int(self._first_places[group] + (run - self._first_steps[group]) * self._step_size(group))
        stop = min(start + self._step_size(group), int(self._bucket_ends[group]))
        full_size = int(self._groups.batch_size[group])
        examples_at = partial(self._examples_at, cursor.epoch)
        return self._batching.deal(cursor, range(start, stop), rank, full_size, examples_at)

    def advance(self, cursor: Cursor, steps: int) -> Cursor:
        return replace(cursor, consumed=cursor.consumed + steps)
