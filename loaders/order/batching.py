"""Dealing one step's examples out to the ranks."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from loaders.order.base import Cursor, Selection
from loaders.order.hashing import key_of, shuffled


def even_share(places: range, taker: int, takers: int) -> range:
    """Places are dealt in runs, the first taker first, as evenly as they go."""
    size, extra = divmod(len(places), takers)
    begin = taker * size + min(taker, extra)
    if taker < extra:
        size += 1
    return places[begin : begin + size]


@dataclass(frozen=True, kw_only=True)
class Batching:
    """The options that the orders of a single dataset share."""

    world_size: int
    seed: int | None  # None keeps the source's order
    drop_last: bool = False
    even: bool = False

    def permuted(self, count: int, places: range, *name: int | str) -> np.ndarray:
        """Some places of the permutation of `range(count)` that the seed and `name` choose."""
        if self.seed is None:
            return np.arange(places.start, places.stop)
        return shuffled(count, key_of(self.seed, *name), places.start, places.stop)

    def steps_for(self, left: int, step_size: int) -> int:
        complete, rest = divmod(max(left, 0), step_size)
        if rest and not self.drop_last:
            return complete + 1
        return complete

    def deal(
        self, cursor: Cursor, places: range, rank: int, full_size: int, examples_at: Callable[[range], np.ndarray]
    ) -> Selection:
        """One rank's batch from the step that has `places`. `full_size` is a batch's size in a complete step."""
        own = even_share(places, rank, self.world_size)
        size = full_size if self.even else max(len(own), 1)
        filler = np.arange(size) >= len(own)
        if len(own) == size:
            return Selection(numbers=examples_at(own), filler=filler, epoch=cursor.epoch)
        # Fillers repeat examples of this same step, so they have its shape and fit its token budget.
        first = own.start - places.start if own else rank
        wrapped = (first + np.arange(size)) % len(places)
        return Selection(numbers=examples_at(places)[wrapped], filler=filler, epoch=cursor.epoch)
