"""The schedule of a mix."""

from bisect import bisect_right
from collections.abc import Sequence
from itertools import accumulate
from typing import Any

import numpy as np
import xxhash

from loaders.order.base import Cursor, Order, Selection
from loaders.order.mixed import MixedOrder
from loaders.order.turns import Turns, shares
from loaders.reading.file_reader import Reader
from loaders.recipes.base import with_own_keys
from loaders.schedules.base import Schedule
from loaders.schedules.damage import Damage
from loaders.schedules.ranks import Rank
from loaders.schedules.released_spelling import spell_version_1 as listed

SOURCE = "__source__"


class MixedSchedule(Schedule):
    """Each of its parts stays on the revision that was opened."""

    is_shuffled = True
    revision = 1

    def __init__(self, parts: Sequence[Schedule], turns: Turns) -> None:
        super().__init__()
        self.turns: Turns = turns
        self.is_remote = any(part.is_remote for part in parts)
        self._sources = [source for part in parts for source in part.sources()]  # a part may be a mix itself
        self._first_sources = tuple(accumulate((len(part.sources()) for part in parts[:-1]), initial=0))
        self._parts = parts
        self._orders: dict[int, Order] = {}

    def sources(self) -> list[Schedule]:
        return self._sources

    def rank(self) -> Rank:
        ranks = {part.rank() for part in self._parts}
        if len(ranks) > 1:
            found = sorted(map(tuple, ranks))
            raise ValueError(f"The datasets of a Mix must agree on (rank, world_size), but have {found}.")
        return ranks.pop()

    def order(self, revision: int = 0) -> Order:
        world_size = self.rank().world_size
        if world_size not in self._orders:
            orders = tuple(part.order() for part in self._parts)
            self._orders[world_size] = MixedOrder(orders=orders, first_sources=self._first_sources, turns=self.turns)
        return self._orders[world_size]

    def recipe_plan(self, selection: Selection, revision: int) -> tuple[dict[str, Any], Reader]:
        plan, reader = self._sources[selection.source].recipe_plan(selection, 0)
        part = bisect_right(self._first_sources, selection.source) - 1
        return with_own_keys(plan, {SOURCE: np.full(len(selection.numbers), part, np.int64)}), reader

    def skips_damage(self, source: int) -> bool:
        return self._sources[source].skips_damage(source)

    def without_damage(self, selection: Selection, revision: int) -> tuple[Selection, tuple[Damage, ...]]:
        return self._sources[selection.source].without_damage(selection, 0)

    def report(self, damage: Damage) -> None:
        self._sources[damage.source].report(damage)

    def description(self, revision: int, state_version: int) -> dict[str, Any]:
        """Its parts have spelled their settings already, so every version lists them in the same way."""
        parts = [part.description(0, state_version) for part in self._parts]
        joined = {name: listed([part[name] for part in parts]) for name in parts[0]}

        weights = listed(list(map(str, shares(self.turns.first_weights))))
        sizes = listed([(part.advance(Cursor(), 1).consumed, part.steps(Cursor())) for part in self._parts])
        digest = xxhash.xxh3_64_hexdigest(joined["steps"].encode())
        return joined | {
            "seed": f"{self.turns.seed} over {joined['seed']}",
            "steps": f"{self.turns.epoch_steps} with weights {weights}; global batches and lengths {sizes}; {digest}",
        }
