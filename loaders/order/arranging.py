"""The arranging stage: shuffling places, or leaving them as they are. blocks.py shuffles them in blocks instead."""

from dataclasses import dataclass

import numpy as np

from loaders.order.hashing import key_of, shuffled, shuffled_at


@dataclass(frozen=True)
class Shuffle:
    """Each `name` chooses another permutation of `range(count)`."""

    seed: int | None  # None keeps the source's order

    def key(self, *name: int | str) -> int | None:
        return None if self.seed is None else key_of(self.seed, *name)

    def run(self, count: int, places: range, *name: int | str) -> np.ndarray:
        """Neighbouring places of the permutation. Those around them are worked out too, for the next steps."""
        key = self.key(*name)
        return np.arange(places.start, places.stop) if key is None else shuffled(count, key, places.start, places.stop)

    def at(self, count: int, places: np.ndarray, *name: int | str) -> np.ndarray:
        key = self.key(*name)
        return places if key is None else shuffled_at(count, key, places)
