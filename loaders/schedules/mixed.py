"""The schedule of a mix."""

from bisect import bisect_right
from collections.abc import Sequence
from dataclasses import replace
from itertools import accumulate
from typing import Any

import xxhash

from loaders.order.base import Cursor, Order, Selection
from loaders.order.mixed import MixedOrder, Weights
from loaders.reading.file_reader import Reader
from loaders.schedules.base import Schedule
from loaders.schedules.ranks import Rank
from loaders.schedules.released_spelling import spell_version_1 as listed


class MixedSchedule(Schedule):
    """Each of its parts stays on the revision that was opened."""

    is_shuffled = True
    revision = 1

    def __init__(self, parts: Sequence[Schedule], weights: Weights, steps: int, seed: int) -> None:
        super().__init__()
        self._seed = seed
        self.is_remote = any(part.is_remote for part in parts)
        *first_sources, self.source_count = accumulate((part.source_count for part in parts), initial=0)
        self._first_sources = tuple(first_sources)
        self._parts = parts
        self._weights = weights
        self._steps = steps
        self._orders: dict[int, Order] = {}

    def rank(self) -> Rank:
        ranks = {part.rank() for part in self._parts}
        if len(ranks) > 1:
            found = sorted(map(tuple, ranks))
            raise ValueError(f"The datasets of a Mix must agree on (rank, world_size), but have {found}.")
        return ranks.pop()

    def order(self, revision: int = 0) -> Order:
        world_size = self.rank().world_size
        if world_size not in self._orders:
            self._orders[world_size] = MixedOrder(
                orders=tuple(part.order() for part in self._parts),
                first_sources=self._first_sources,
                weights=self._weights,
                epoch_steps=self._steps,
                seed=self._seed,
            )
        return self._orders[world_size]

    def recipe_plan(self, selection: Selection, revision: int) -> tuple[dict[str, Any], Reader]:
        part = bisect_right(self._first_sources, selection.source) - 1
        own_selection = replace(selection, source=selection.source - self._first_sources[part])
        return self._parts[part].recipe_plan(own_selection, 0)

    def description(self, revision: int, state_version: int) -> dict[str, Any]:
        """Its parts have spelled their settings already, so every version lists them in the same way."""
        parts = [part.description(0, state_version) for part in self._parts]
        joined = {name: listed([part[name] for part in parts]) for name in parts[0]}

        shares = listed([str(weight / sum(self._weights)) for weight in self._weights])
        sizes = listed([(part.advance(Cursor(), 1).consumed, part.steps(Cursor())) for part in self._parts])
        digest = xxhash.xxh3_64_hexdigest(joined["steps"].encode())
        return joined | {
            "seed": f"{self._seed} over {joined['seed']}",
            "steps": f"{self._steps} with weights {shares}; global batches and lengths {sizes}; {digest}",
        }
