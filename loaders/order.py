"""Which examples each rank gets at each step. Integer arithmetic only."""

from dataclasses import dataclass

import numpy as np

from loaders.hashing import key_of, shuffled

# Lengths within about 6% of each other are shuffled together.
_CLASS_BITS = 5


@dataclass(frozen=True, kw_only=True)
class Groups:
    """Examples lined up by bucket, then by falling length. Those of one group are interchangeable."""

    members: np.ndarray
    edges: np.ndarray
    bucket: np.ndarray  # of each group
    longest: np.ndarray  # of each group


def make_groups(count: int, shapes: list[np.ndarray], tokens: np.ndarray | None) -> Groups:
    shapes = [each for each in shapes if each.min() != each.max()]
    lengths = np.ones(count, np.int64) if tokens is None else np.maximum(tokens, 1).astype(np.int64)
    dropped = np.maximum(np.frexp(lengths)[1] - _CLASS_BITS, 0)
    classes = -(lengths >> dropped << dropped)
    members: np.ndarray = np.lexsort([classes, *shapes]).astype(np.int32 if count < 1 << 31 else np.int64)
    new_bucket = np.zeros(count, bool)
    for each in shapes:
        new_bucket[1:] |= np.diff(each[members]) != 0
    starts = np.flatnonzero(new_bucket | (np.diff(classes[members], prepend=0) != 0))
    longest = np.maximum.reduceat(lengths[members], starts)
    return Groups(
        members=members, edges=np.append(starts, count), bucket=np.cumsum(new_bucket[starts]), longest=longest
    )


def rank_share(start: int, stop: int, rank: int, world_size: int) -> tuple[int, int]:
    """A step's places are dealt in runs, rank 0 first, as evenly as they go."""
    size, extra = divmod(stop - start, world_size)
    begin = start + rank * size + min(rank, extra)
    return begin, begin + size + (rank < extra)


@dataclass(frozen=True, kw_only=True)
class PlainOrder:
    """One shuffle of everything. Progress counts examples, so it means the same for any batch size."""

    count: int
    batch_size: int
    world_size: int
    drop_last: bool
    seed: int | None  # None keeps the source's order

    def steps_after(self, consumed: int) -> int:
        left, size = max(self.count - consumed, 0), self.batch_size * self.world_size
        return left // size if self.drop_last else -(-left // size)

    def advance(self, consumed: int, steps: int) -> int:
        return min(consumed + steps * self.batch_size * self.world_size, self.count)

    def batch(self, epoch: int, consumed: int, step: int, rank: int) -> tuple[np.ndarray, bool]:
        """The examples of one batch, and whether it is a filler."""
        start, stop = self._places(epoch, consumed, step)
        begin, end = rank_share(start, stop, rank, self.world_size)
        if begin == end:
            begin = start + rank % (stop - start)
            return self._examples(epoch, begin, begin + 1), True
        return self._examples(epoch, begin, end), False

    def _places(self, epoch: int, consumed: int, step: int) -> tuple[int, int]:
        return self.advance(consumed, step), self.advance(consumed, step + 1)

    def _examples(self, epoch: int, begin: int, end: int) -> np.ndarray:
        return self._permuted(self.count, begin, end, "examples", epoch)

    def _permuted(self, count: int, begin: int, end: int, *name: int | str) -> np.ndarray:
        return np.arange(begin, end) if self.seed is None else shuffled(count, key_of(self.seed, *name), begin, end)


@dataclass(frozen=True, kw_only=True)
class GroupedOrder(PlainOrder):
    """Steps are fixed runs of the lined-up examples. Each epoch shuffles within groups, and then the steps."""

    groups: Groups
    steps: np.ndarray  # [step, 2]: start and stop

    @classmethod
    def over(cls, plain: PlainOrder, groups: Groups, max_tokens: int | None) -> "GroupedOrder":
        runs, place = [np.empty((0, 2), np.int64)], 0
        bucket_ends = groups.edges[np.searchsorted(groups.bucket, groups.bucket, "right")]
        for end, longest, bucket_end in zip(
            groups.edges[1:].tolist(), groups.longest.tolist(), bucket_ends.tolist(), strict=True
        ):
            if place < end:
                # A step may run on into shorter groups, but is sized for the one that it starts in.
                size = plain.world_size * min(
                    plain.batch_size, max(1, max_tokens // longest) if max_tokens else plain.batch_size
                )
                starts = np.arange(place, end, size)
                steps = np.stack([starts, np.minimum(starts + size, bucket_end)], 1)
                runs.append(steps[steps[:, 1] - starts == size] if plain.drop_last else steps)
                place = int(steps[-1, 1])
        return cls(**vars(plain), groups=groups, steps=np.concatenate(runs))

    def steps_after(self, consumed: int) -> int:
        return max(len(self.steps) - consumed, 0)

    def advance(self, consumed: int, steps: int) -> int:
        return consumed + steps

    def _places(self, epoch: int, consumed: int, step: int) -> tuple[int, int]:
        (number,) = self._permuted(len(self.steps), consumed + step, consumed + step + 1, "steps", epoch)
        return self.steps.item(number, 0), self.steps.item(number, 1)

    def _examples(self, epoch: int, begin: int, end: int) -> np.ndarray:
        edges, places = self.groups.edges, []
        group = int(np.searchsorted(edges, begin, "right")) - 1
        while begin < end:
            first, last = edges.item(group), edges.item(group + 1)
            places.append(
                first + self._permuted(last - first, begin - first, min(end, last) - first, "group", epoch, group)
            )
            begin, group = last, group + 1
        return self.groups.members[np.concatenate(places)]
