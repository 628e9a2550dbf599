"""The examples of one revision of one split: their order, their keys, and the recipe's plan for some of them."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np
import pyarrow as pa

from loaders.order.base import Cursor, Order, Selection
from loaders.order.batching import Batching
from loaders.order.draws import Draws, repeat_numbers
from loaders.recipes.base import WINDOW, Examples, Index, Recipe, with_batch_keys
from loaders.recipes.packing import packed_plan, packed_tokens
from loaders.schedules.ordering import choose_ordering
from loaders.schedules.settings import Settings
from loaders.schedules.stand_ins import StandIns
from loaders.schedules.traits import Traits
from wds_tools.dataset.opened import Dataset
from wds_tools.dataset.where import select_clips
from wds_tools.format.keys import make_key, stem_of
from wds_tools.units import counted

REPEAT_MARK = "#"  # no stem has it


class Catalog:
    def __init__(self, dataset: Dataset, settings: Settings) -> None:
        self.settings = settings
        self.index = Index(dataset, settings.split)
        self.fingerprint = dataset.fingerprint
        self._orders: dict[int, Order] = {}

        clips = select_clips(self.index.table, settings.where)
        if settings.where:  # Arrow would keep what filtering took, which may be 100s of MB
            pa.default_memory_pool().release_unused()
        self.examples = settings.recipe.examples(self.index, clips) if len(clips) else Examples(clips)
        self._repeats = repeat_numbers(self.examples.columns())
        # The copies that weights make are numbered after the recipe's own repeats.
        own_repeats = [each for each in (self._repeats, self.examples.repeat) if each is not None]
        self.repeats_a_copy = 1 + max((int(each.max(initial=0)) for each in own_repeats), default=0)

        traits = Traits(self.index, self.examples, settings)
        self.ordering = choose_ordering(traits, settings)
        self.stand_ins = StandIns(traits, settings) if settings.skip_bad else None
        self._packed_tokens = traits.tokens if settings.pack else None

    def order(self, world_size: int) -> Order:
        if world_size not in self._orders:
            order = self._make_order(world_size)
            if not order.steps(Cursor()):
                raise self._no_batches(world_size)
            self._orders[world_size] = order
        return self._orders[world_size]

    def _make_order(self, world_size: int) -> Order:
        settings = self.settings
        seed = settings.seed if settings.shuffle else None
        batching = Batching(world_size=world_size, seed=seed, drop_last=settings.drop_last, even=settings.even)
        return self.ordering.order(batching)

    def _no_batches(self, world_size: int) -> ValueError:
        settings = self.settings
        if not len(self.examples):
            why = "check where and the recipe"
        elif not self.ordering.count:
            why = f"their weights in {settings.weights!r} round to 0, so scale them to about 1"
        else:
            size = "a batch" if settings.pack or callable(settings.batch_size) else settings.batch_size
            why = f"drop_last drops them all, as no step of {size} x {counted(world_size, 'rank')} is full"
        examples = counted(len(self.examples), "example")
        return ValueError(f"An epoch of {settings.split} would have no batches. It has {examples}: {why}.")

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
        if are_whole_samples or (self.index.is_adopted and not self.index.has_adopted_columns):
            return stored_keys
        stems = stored_keys if self.index.is_adopted else map(stem_of, stored_keys)
        return list(map(make_key, stems, examples.starts().tolist(), examples.stops(table).tolist()))

    def _with_copies(self, repeats: np.ndarray | None, copies: np.ndarray | None) -> np.ndarray | None:
        if copies is None:
            return repeats
        return copies * self.repeats_a_copy + (0 if repeats is None else repeats)

    def keys_of(self, selection: Selection) -> list[str]:
        return self._keys_of_copies(self.examples.take(selection.numbers), selection.copies)

    def _keys_of_copies(self, examples: Examples, copies: np.ndarray | None) -> list[str]:
        if copies is None:
            return self.keys(examples)
        return self.keys(replace(examples, repeat=self._with_copies(examples.repeat, copies)))

    def _draws(self, examples: Examples, epoch: int, repeats: np.ndarray | None, given: Mapping[str, Any]) -> Draws:
        rows = self.index.table.written_rows(examples.clip)
        return Draws(self.settings.seed, epoch, rows, examples.starts(), given, repeats)

    def _recipe_plan(
        self, recipe: Recipe, examples: Examples, draws: Draws, tokens: np.ndarray | None
    ) -> dict[str, Any]:
        """With each example's `tokens`, the batch is packed."""
        if tokens is None:
            return dict(recipe.plan(self.index, examples, draws))
        return packed_plan(recipe, self.index, examples, draws, tokens)

    def plan(self, selection: Selection, *, may_pack: bool = True) -> dict[str, Any]:
        """The recipe's plan for one batch of an epoch, with the keys that every batch has."""
        recipe = self.settings.recipe
        examples = self.examples.take(selection.numbers)
        repeats = None if self._repeats is None else self._repeats[selection.numbers]
        draws = self._draws(examples, selection.epoch, self._with_copies(repeats, selection.copies), {})
        tokens = self._packed_tokens[selection.numbers] if self._packed_tokens is not None and may_pack else None
        plan = self._recipe_plan(recipe, examples, draws, tokens)
        # A drawn window keeps its example's key, so that keys are unique in an epoch.
        plan.pop(WINDOW, None)
        keys = self._keys_of_copies(examples, selection.copies)
        return with_batch_keys(plan, keys, self.index.table.ids(examples.clip), selection.filler)

    def plan_chosen(
        self, examples: Examples, copies: np.ndarray, epoch: int, recipe: Recipe, given: Mapping[str, Any]
    ) -> dict[str, Any]:
        """The plan for `fetch`, whose caller has `given` some of the draws."""
        draws = self._draws(examples, epoch, self._with_copies(examples.repeat, copies), given)
        tokens = packed_tokens(recipe, self.index, examples) if self.settings.pack else None
        plan = self._recipe_plan(recipe, examples, draws, tokens)
        if draws.unused:
            name = min(draws.unused)
            raise ValueError(f"{type(recipe).__name__} has no draw or option {name!r} here. See docs/layouts.md.")
        window = plan.pop(WINDOW, None)
        if given and window:
            keys = self.keys(Examples(examples.clip, *window))
        else:
            keys = self._keys_of_copies(examples, copies)
        return with_batch_keys(plan, keys, self.index.table.ids(examples.clip), np.zeros(len(examples), bool))
