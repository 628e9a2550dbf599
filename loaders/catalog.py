"""The examples of one revision of one split, and their order."""

from collections.abc import Sequence
from dataclasses import dataclass, fields, is_dataclass, replace
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from loaders.hashing import Draws
from loaders.order import GroupedOrder, Groups, PlainOrder, make_groups
from loaders.recipes.base import Examples, Index, Recipe
from wds_tools.dataset import Dataset
from wds_tools.format.keys import make_key, split_key, stem_of
from wds_tools.format.manifest import ADOPTED
from wds_tools.table import Table
from wds_tools.units import counted, some

Condition = tuple[str, str, Any]


@dataclass(frozen=True, kw_only=True)
class Settings:
    split: str
    recipe: Recipe
    batch_size: int
    shuffle: bool
    seed: int
    drop_last: bool
    bucket: bool
    max_tokens: int | None
    where: Sequence[Condition] | None


def _select(table: Table, where: Sequence[Any] | None) -> np.ndarray:
    rows = np.arange(len(table), dtype=table.first.dtype)
    if not where:
        return rows
    try:
        conditions = [each for part in where for each in ([part] if isinstance(part[0], str) else part)]
        columns = table.clips([column for column, _, _ in conditions]).append_column("__row__", pa.array(rows))
        return np.array(columns.filter(pq.filters_to_expression(list(where)))["__row__"])
    except (pa.ArrowException, TypeError, ValueError, IndexError) as error:
        reason = str(error).partition("\n")[0].rstrip(".")
        raise ValueError(
            f'where={where!r} cannot be used: {reason}. It should look like [("fps", ">=", 24)].'
        ) from None


class Catalog:
    def __init__(self, dataset: Dataset, settings: Settings) -> None:
        self.settings, self.index = settings, Index(dataset, settings.split)
        self._adopted = dataset.layout == ADOPTED
        clips = _select(self.index.table, settings.where)
        self.examples = settings.recipe.examples(self.index, clips) if len(clips) else Examples(clips)
        self._groups = self._make_groups() if len(self.examples) and (settings.bucket or settings.max_tokens) else None
        self._orders: dict[int, PlainOrder] = {}

    def _make_groups(self) -> Groups:
        def ask(method: str, option: str) -> Any:
            if not hasattr(self.settings.recipe, method):
                raise ValueError(f"{option} needs a recipe with a {method}() method; {self.settings.recipe} has none.")
            return getattr(self.settings.recipe, method)(self.index, self.examples)

        shapes = ask("shapes", "bucket=True") if self.settings.bucket else []
        return make_groups(
            len(self.examples), shapes, ask("tokens", "max_tokens") if self.settings.max_tokens else None
        )

    def order(self, world_size: int) -> PlainOrder:
        if world_size not in self._orders:
            settings, count = self.settings, len(self.examples)
            order = PlainOrder(
                count=count,
                batch_size=settings.batch_size,
                world_size=world_size,
                drop_last=settings.drop_last,
                seed=settings.seed if settings.shuffle else None,
            )
            order = GroupedOrder.over(order, self._groups, settings.max_tokens) if self._groups else order
            if not order.steps_after(0):
                size = f"{settings.batch_size} x {counted(world_size, 'rank')}"
                why = (
                    f"drop_last drops them all, as no step of {size} is full" if count else "check where and the recipe"
                )
                raise ValueError(
                    f"An epoch of {settings.split} would have no batches. It has {counted(count, 'example')}: {why}."
                )
            self._orders[world_size] = order
        return self._orders[world_size]

    def keys(self, examples: Examples) -> list[str]:
        keys = self.index.table.keys(examples.clip)
        if self._adopted:
            return keys
        stops = self.index.table.steps(examples.clip) if examples.stop is None else examples.stop
        return list(map(make_key, map(stem_of, keys), examples.starts().tolist(), stops.tolist()))

    def plan(
        self, examples: Examples, epoch: int, *, filler: bool = False, recipe: Any = None, given: Any = None
    ) -> dict[str, Any]:
        recipe, given = recipe or self.settings.recipe, given or {}
        draws = Draws(self.settings.seed, epoch, examples.clip, examples.starts(), given)
        plan = recipe.plan(self.index, examples, draws)
        if draws.unused:
            raise ValueError(
                f"{type(recipe).__name__} has no draw or option {min(draws.unused)!r} here. See docs/layouts.md."
            )
        # A drawn window keeps its example's key, so keys are unique in an epoch. A chosen one is named for itself.
        window = plan.pop("__window__", None)
        named = Examples(examples.clip, *window) if given and window else examples
        flags = np.full(len(examples), filler)
        return plan | {"__key__": self.keys(named), "clip": self.index.table.ids(examples.clip), "__filler__": flags}

    def plan_one(self, clip: str, epoch: int, given: dict[str, Any]) -> dict[str, Any]:
        """The plan for `fetch`. Names in `given` that are options of the recipe replace them; the rest are draws."""
        recipe: Any = self.settings.recipe
        if is_dataclass(recipe):
            options = {each.name: given.pop(each.name) for each in fields(recipe) if each.name in given}
            recipe = replace(recipe, **options)  # type: ignore[type-var]
        row, by_key = self._find(clip)
        rows = np.array([row])
        candidates = recipe.examples(self.index, rows)
        keys = self.keys(candidates)
        if by_key and clip not in keys and not self.index.table.rows_where("key", lambda each: pc.equal(each, clip)):
            raise ValueError(
                f"{clip} is no example of this recipe, which has: {some(keys, 5) or 'none'} for that clip."
            )
        chosen = candidates.take(np.array([keys.index(clip) if clip in keys else 0])) if keys else Examples(rows)
        return self.plan(chosen, epoch, recipe=recipe, given=given)

    def _find(self, clip: str) -> tuple[int, bool]:
        table = self.index.table
        rows = table.rows_where("clip", lambda ids: pc.equal(ids, clip))
        if len(rows) > 1:
            raise ValueError(f"{len(rows)} clips have the id {clip!r}. Fetch one by its key: {some(table.keys(rows))}.")
        if rows:
            return rows[0], False
        if parts := split_key(clip):
            rows = table.rows_where("key", lambda keys: pc.starts_with(keys, f"{parts[0]}__000000-"))
            for row, key in zip(rows, table.keys(rows), strict=True) if rows else ():
                if stem_of(key) == parts[0]:
                    return row, True
        raise ValueError(f"The {table.name} split has no clip or key {clip!r}. See clips(), or try another split.")
