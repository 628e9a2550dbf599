"""`shuffle="blocks"` with `bucket=True`: each bucket is read in blocks, and the buckets take turns at random."""

from collections.abc import Iterator
from itertools import pairwise

import numpy as np

from loaders.order.base import OrderSteps
from loaders.order.blocks import OPEN_BLOCKS, BlockSteps
from loaders.order.codes import lined_up
from loaders.order.dealing import Dealing, Share
from loaders.order.grouped import LengthGroups
from loaders.order.hashing import key_of, scramble
from loaders.order.lanes import make_lanes


class BucketBlockSteps(OrderSteps):
    """Progress counts steps. A bucket gets its share of the open blocks and of the lanes, or a lane a rank."""

    def __init__(self, groups: LengthGroups, bytes_before: np.ndarray, lanes: int, seed: int, dealing: Dealing) -> None:
        """`bytes_before` has the stored bytes of all places before each one, and then those of all."""
        self._groups = groups
        self._seed = seed
        self._buckets = []
        for bucket, (first, end) in enumerate(pairwise(groups.edges.tolist())):
            share = (end - first) / (len(bytes_before) - 1)
            own_lanes = max(round(share * lanes / dealing.world_size), 1) * dealing.world_size
            own_seed = key_of(seed, "bucket", bucket)
            dealt = make_lanes(bytes_before[first : end + 1] - bytes_before[first], own_lanes, own_seed)
            open_blocks = max(round(share * OPEN_BLOCKS), 1)
            self._buckets.append(BlockSteps(dealt, int(groups.batch_size[bucket]), own_seed, dealing, open_blocks))
        self._step_counts = np.array([bucket.left(0) for bucket in self._buckets])
        self._step_count = int(self._step_counts.sum())
        self._turns: dict[int, tuple[np.ndarray, np.ndarray]] = {}

    def _turns_in(self, epoch: int) -> tuple[np.ndarray, np.ndarray]:
        """For each step: its bucket, and how many steps that bucket has had before."""
        turns = self._turns.get(epoch)
        if turns is None:
            numbers = np.arange(self._step_count)
            in_order = np.arange(len(self._buckets), dtype=np.int32).repeat(self._step_counts)
            owners = in_order[scramble(numbers.astype(np.uint64), key_of(self._seed, "turns", epoch)).argsort()]
            turns_taken = np.empty_like(numbers)
            turns_taken[lined_up(owners)] = numbers - (self._step_counts.cumsum() - self._step_counts)[in_order]
            turns = owners, turns_taken
            self._turns = {epoch: turns}
        return turns

    def left(self, consumed: int) -> int:
        return max(self._step_count - consumed, 0)

    def advance(self, consumed: int, steps: int) -> int:
        return consumed + steps

    def share(self, epoch: int, consumed: int, rank: int) -> Share:
        owners, turns_taken = self._turns_in(epoch)
        bucket = self._buckets[owners[consumed]]
        places, filler = bucket.share(epoch, bucket.advance(0, int(turns_taken[consumed])), rank)
        return Share(self._groups.edges[owners[consumed]] + places, filler)

    def delivered(self, epoch: int, consumed: int) -> Iterator[np.ndarray]:
        owners, _ = self._turns_in(epoch)
        for number, steps in enumerate(np.bincount(owners[:consumed]).tolist()):
            bucket = self._buckets[number]
            for places in bucket.delivered(epoch, bucket.advance(0, steps)):
                yield self._groups.edges[number] + places

    def runs_around(self, places: np.ndarray) -> list[tuple[int, int]]:
        number = self._groups.group_at(places[0])
        first = int(self._groups.edges[number])
        return [(first + start, first + stop) for start, stop in self._buckets[number].runs_around(places - first)]
