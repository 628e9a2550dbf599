"""The default order: one shuffle of everything."""

from dataclasses import dataclass, replace

import numpy as np

from loaders.order.base import Cursor, Selection
from loaders.order.batching import Batching


@dataclass(frozen=True)
class PlainOrder:
    """Progress counts examples, so a cursor means the same for any batch size and any number of ranks."""

    count: int
    batch_size: int
    batching: Batching

    name = "plain 1"

    @property
    def _step_size(self) -> int:
        return self.batch_size * self.batching.world_size

    def steps(self, cursor: Cursor) -> int:
        return self.batching.steps_for(self.count - cursor.consumed, self._step_size)

    def examples(self, cursor: Cursor, step: int, rank: int) -> Selection:
        def examples_at(places: range) -> np.ndarray:
            return self.batching.permuted(self.count, places, "examples", cursor.epoch)

        start = cursor.consumed + step * self._step_size
        stop = min(start + self._step_size, self.count)
        return self.batching.deal(cursor, range(start, stop), rank, self.batch_size, examples_at)

    def advance(self, cursor: Cursor, steps: int) -> Cursor:
        return replace(cursor, consumed=min(cursor.consumed + steps * self._step_size, self.count))
