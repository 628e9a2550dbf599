"""The examples of one revision of one split: their order, their keys, and the recipe's plan for some of them."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from loaders.order.base import Cursor, Order, Selection
from loaders.order.batching import Batching
from loaders.order.draws import Draws, repeat_numbers
from loaders.order.grouped import GroupedOrder, Groups, make_groups
from loaders.order.plain import PlainOrder
from loaders.recipes.base import WINDOW, Examples, Index, Recipe, with_batch_keys
from wds_tools.dataset.opened import Dataset
from wds_tools.dataset.where import Condition, select_clips
from wds_tools.format.keys import make_key, stem_of
from wds_tools.format.manifest import ADOPTED
from wds_tools.units import counted

REPEAT_MARK = "#"  # no stem has it


@dataclass(frozen=True, kw_only=True)
class Settings:
    """The arguments of a ShardDataset that decide its batches."""

    split: str
    recipe: Recipe
    batch_size: int
    shuffle: bool
    seed: int
    drop_last: bool
    even: bool
    bucket: bool
    max_tokens: int | None
    where: Sequence[Condition] | None

    @property
    def is_grouped(self) -> bool:
        return self.bucket or self.max_tokens is not None


class Catalog:
    def __init__(self, dataset: Dataset, settings: Settings) -> None:
        self.settings = settings
        self.index = Index(dataset, settings.split)
        self.fingerprint = dataset.fingerprint
        self._is_adopted = dataset.layout == ADOPTED
        self._orders: dict[int, Order] = {}

        if hasattr(settings.recipe, "check_batch_size"):
            settings.recipe.check_batch_size(settings.batch_size)
        clips = select_clips(self.index.table, settings.where)
        self.examples = settings.recipe.examples(self.index, clips) if len(clips) else Examples(clips)
        self._repeats = repeat_numbers(self.examples.columns())
        self._groups: Groups | None = None
        if settings.is_grouped and len(self.examples):
            self._groups = self._make_groups()

    def _ask_recipe(self, method: str, option: str) -> Any:
        recipe = self.settings.recipe
        if not hasattr(recipe, method):
            raise ValueError(f"{option} needs a recipe with a {method}() method; {recipe} has none.")
        return getattr(recipe, method)(self.index, self.examples)

    def _make_groups(self) -> Groups:
        shapes = self._ask_recipe("shapes", "bucket=True") if self.settings.bucket else []
        tokens = self._ask_recipe("tokens", "max_tokens") if self.settings.max_tokens else None
        return make_groups(len(self.examples), shapes, tokens)

    def order(self, world_size: int) -> Order:
        if world_size not in self._orders:
            order = self._make_order(world_size)
            if not order.steps(Cursor()):
                raise self._no_batches(world_size)
            self._orders[world_size] = order
        return self._orders[world_size]

    def _make_order(self, world_size: int) -> Order:
        settings = self.settings
        batching = Batching(
            batch_size=settings.batch_size,
            world_size=world_size,
            seed=settings.seed if settings.shuffle else None,
            drop_last=settings.drop_last,
            even=settings.even,
        )
        if self._groups:
            return GroupedOrder(self._groups, batching, settings.max_tokens)
        return PlainOrder(len(self.examples), batching)

    def _no_batches(self, world_size: int) -> ValueError:
        why = "check where and the recipe"
        if len(self.examples):
            step = f"{self.settings.batch_size} x {counted(world_size, 'rank')}"
            why = f"drop_last drops them all, as no step of {step} is full"
        examples = counted(len(self.examples), "example")
        return ValueError(f"An epoch of {self.settings.split} would have no batches. It has {examples}: {why}.")

    def keys(self, examples: Examples) -> list[str]:
        keys = self._span_keys(examples)
        if examples.repeat is None:
            return keys
        repeats = examples.repeat.tolist()
        return [f"{key}{REPEAT_MARK}{repeat}" if repeat else key for key, repeat in zip(keys, repeats, strict=True)]

    def _span_keys(self, examples: Examples) -> list[str]:
        table = self.index.table
        stored_keys = table.keys(examples.clip)
        are_whole_samples = table.has_whole_clips and examples.start is None and examples.stop is None
        if self._is_adopted or are_whole_samples:
            return stored_keys
        stems = map(stem_of, stored_keys)
        return list(map(make_key, stems, examples.starts().tolist(), examples.stops(table).tolist()))

    def plan(self, selection: Selection) -> dict[str, Any]:
        """The recipe's plan for one batch of an epoch, with the keys that every batch has."""
        examples = self.examples.take(selection.numbers)
        repeats = None if self._repeats is None else self._repeats[selection.numbers]
        rows = self.index.table.written_rows(examples.clip)
        draws = Draws(self.settings.seed, selection.epoch, rows, examples.starts(), {}, repeats)
        plan = dict(self.settings.recipe.plan(self.index, examples, draws))
        # A drawn window keeps its example's key, so that keys are unique in an epoch.
        plan.pop(WINDOW, None)
        return with_batch_keys(plan, self.keys(examples), self.index.table.ids(examples.clip), selection.filler)

    def plan_chosen(self, example: Examples, epoch: int, recipe: Recipe, given: Mapping[str, Any]) -> dict[str, Any]:
        """The plan for `fetch`, whose caller has `given` some of the draws."""
        rows = self.index.table.written_rows(example.clip)
        draws = Draws(self.settings.seed, epoch, rows, example.starts(), given, example.repeat)
        plan = dict(recipe.plan(self.index, example, draws))
        if draws.unused:
            name = min(draws.unused)
            raise ValueError(f"{type(recipe).__name__} has no draw or option {name!r} here. See docs/layouts.md.")
        window = plan.pop(WINDOW, None)
        named = Examples(example.clip, *window) if given and window else example
        return with_batch_keys(plan, self.keys(named), self.index.table.ids(example.clip), np.zeros(1, bool))
