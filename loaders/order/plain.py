"""The default grouping: each step takes the next places of one shuffle of everything."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from loaders.order.ahead import BatchesAhead
from loaders.order.arranging import Shuffle
from loaders.order.base import OrderSteps
from loaders.order.codes import in_pieces
from loaders.order.dealing import Dealing, Share


@dataclass(frozen=True)
class PlainSteps(OrderSteps):
    """Progress counts places, so it means the same for any batch size and any number of ranks."""

    count: int
    batch_size: int
    shuffle: Shuffle
    dealing: Dealing

    @property
    def _step_size(self) -> int:
        return self.batch_size * self.dealing.world_size

    @cached_property
    def _ahead(self) -> BatchesAhead:
        return BatchesAhead(self.count, self._step_size)

    def _full_batch(self, epoch: int, consumed: int, rank: int) -> np.ndarray:
        def arranged(places: np.ndarray) -> np.ndarray:
            return self.shuffle.at(self.count, places, "examples", epoch)

        places = self._ahead.known(epoch, consumed, rank)
        if places is None:
            own = consumed + rank * self.batch_size + np.arange(self.batch_size)
            places = self._ahead.work_out(epoch, consumed, rank, own, arranged)
        return places

    def left(self, consumed: int) -> int:
        return self.dealing.steps_for(self.count - consumed, self._step_size)

    def advance(self, consumed: int, steps: int) -> int:
        return min(consumed + steps * self._step_size, self.count)

    def share(self, epoch: int, consumed: int, rank: int) -> Share:
        if self._ahead.is_full(consumed):
            return Share(self._full_batch(epoch, consumed, rank), np.zeros(self.batch_size, bool))

        def arranged(part: range) -> np.ndarray:
            return self.shuffle.run(self.count, part, "examples", epoch)

        return self.dealing.deal(range(consumed, self.advance(consumed, 1)), rank, self.batch_size, arranged)

    def delivered(self, epoch: int, consumed: int) -> Iterator[np.ndarray]:
        for piece in in_pieces(min(consumed, self.count)):
            yield self.shuffle.at(self.count, piece, "examples", epoch)
