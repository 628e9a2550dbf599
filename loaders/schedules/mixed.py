"""The schedule of a mix."""

from bisect import bisect_right
from collections.abc import Sequence
from dataclasses import replace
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
        *first_sources, self.source_count = accumulate((part.source_count for part in parts), initial=0)
        self._first_sources = tuple(first_sources)
        self._parts = parts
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
            orders = tuple(part.order() for part in self._parts)
            self._orders[world_size] = MixedOrder(orders=orders, first_sources=self._first_sources, turns=self.turns)
        return self._orders[world_size]

    def _part_of(self, source: int) -> tuple[int, int]:
        """The part that has this dataset, and the dataset's number within it. A part may be a mix itself."""
        part = bisect_right(self._first_sources, source) - 1
        return part, source - self._first_sources[part]

    def recipe_plan(self, selection: Selection, revision: int) -> tuple[dict[str, Any], Reader]:
        part, own_source = self._part_of(selection.source)
        plan, reader = self._parts[part].recipe_plan(replace(selection, source=own_source), 0)
        if self._parts[part].turns:  # the outermost mix names the source
            del plan[SOURCE]
        return with_own_keys(plan, {SOURCE: np.full(len(selection.numbers), part, np.int64)}), reader

    def skips_damage(self, source: int) -> bool:
        part, own_source = self._part_of(source)
        return self._parts[part].skips_damage(own_source)

    def without_damage(self, selection: Selection, revision: int) -> tuple[Selection, tuple[Damage, ...]]:
        part, own_source = self._part_of(selection.source)
        sound, damages = self._parts[part].without_damage(replace(selection, source=own_source), 0)
        damages = tuple(replace(damage, source=selection.source) for damage in damages)
        return replace(sound, source=selection.source), damages

    def report(self, damage: Damage) -> None:
        part, own_source = self._part_of(damage.source)
        self._parts[part].report(replace(damage, source=own_source))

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
