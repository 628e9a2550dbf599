"""The dealing stage: sharing one step's places out to the ranks."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np


class Share(NamedTuple):
    """One rank's part of a step."""

    places: np.ndarray
    filler: np.ndarray  # true for those that only fill the batch up


def even_share(places: range, taker: int, takers: int) -> range:
    """Places are dealt in runs, the first taker first, as evenly as they go."""
    size, extra = divmod(len(places), takers)
    begin = taker * size + min(taker, extra)
    if taker < extra:
        size += 1
    return places[begin : begin + size]


@dataclass(frozen=True)
class Dealing:
    world_size: int
    drop_last: bool = False
    even: bool = False

    def steps_for(self, left: int, step_size: int) -> int:
        complete, rest = divmod(max(left, 0), step_size)
        if rest and not self.drop_last:
            return complete + 1
        return complete

    def deal(self, step: range, rank: int, full_size: int, arranged: Callable[[range], np.ndarray]) -> Share:
        """`arranged` gives the places for a part of `step`. `full_size` is a batch's size in a complete step."""
        own = even_share(step, rank, self.world_size)
        size = full_size if self.even else max(len(own), 1)
        filler = np.arange(size) >= len(own)
        if len(own) == size:
            return Share(arranged(own), filler)

        # Fillers repeat examples of this same step, so they have its shape and fit its token budget.
        first = own.start - step.start if own else rank
        return Share(arranged(step)[(first + np.arange(size)) % len(step)], filler)
