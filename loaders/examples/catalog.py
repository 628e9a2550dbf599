"""The examples of one revision of one split: their order, their keys, and the recipe's plan for some of them."""

import warnings
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np
import pyarrow as pa

from loaders.examples.blocks import require_stored_by_shape
from loaders.examples.bucket_sizes import SizeOfShape
from loaders.examples.order_inputs import OrderInputs
from loaders.examples.ordering import Grouped, Grouping, choose_grouping
from loaders.examples.settings import Settings
from loaders.order.arranging import Shuffle
from loaders.order.base import Order, Selection
from loaders.order.codes import CHUNK
from loaders.order.cursor import Batching
from loaders.order.dealing import Dealing
from loaders.order.draws import Draws, repeat_numbers
from loaders.order.hashing import key_of, scramble
from loaders.order.sampling import Candidates, Everything, Items
from loaders.order.weighted import ByWeight
from loaders.planning.bounds import UnevenError
from loaders.recipes.base import Examples, Index, RecipePlan, with_batch_keys
from loaders.recipes.packing import packed_plan
from loaders.recipes.recipe import Recipe, completed
from wds_tools.dataset.opened import Dataset
from wds_tools.format.keys import make_key, stem_of
from wds_tools.units import counted

REPEAT_MARK = "#"  # no stem has it


class Catalog:
    def __init__(self, dataset: Dataset, settings: Settings) -> None:
        self.settings = settings
        self.recipe = completed(settings.recipe)
        self.revision = dataset.revision
        self.index = Index(dataset, settings.split, settings.where)
        self._written_splits = dataset.manifest.sources_of(settings.split)
        self._groupings: dict[tuple[Batching, int], Grouping] = {}
        self._orders: dict[tuple[Batching, int], Order] = {}

        clips = self.index.selected
        if settings.where:  # Arrow would keep what filtering took, which may be 100s of MB
            pa.default_memory_pool().release_unused()
        self.examples = self.recipe.examples(self.index, clips) if len(clips) else Examples(clips)
        self._repeats = repeat_numbers(self.examples.columns())
        # The copies that weights make are numbered after the recipe's own repeats.
        own_repeats = [each for each in (self._repeats, self.examples.repeat) if each is not None]
        self.repeats_a_copy = 1 + max((int(each.max(initial=0)) for each in own_repeats), default=0)
        self.order_inputs = OrderInputs(self.index, self.examples, self.recipe, settings.weights)

    def batching(self, world_size: int) -> Batching:
        """What the settings ask for."""
        settings = self.settings
        size = settings.batch_size
        if isinstance(size, SizeOfShape):
            shapes = self.order_inputs.main_shapes.distinct if len(self.examples) else []
            batch_size: int | tuple[int, ...] = tuple(map(size, shapes))
        else:
            batch_size = size
        return Batching(
            world_size=world_size,
            batch_size=batch_size,
            max_tokens=settings.max_tokens,
            lanes=settings.lanes_for(world_size),
            bucket=settings.bucket,
            pack=settings.pack,
            drop_last=settings.drop_last,
        )

    def check_settings(self) -> None:
        """Refuse now what would fail later. It also does the costly work, once, before workers would each do it."""
        batching = self.batching(1)
        if not len(self.examples):
            return
        for size in set(np.atleast_1d(batching.batch_size).tolist()):
            self.recipe.check_batch_size(size)
        if batching.lanes and batching.bucket:
            require_stored_by_shape(self.index, self.examples.clip, self.order_inputs.buckets(batching).of_examples)
        self.grouping(batching)
        if batching.pack and batching.max_tokens:
            self._warn_of_oversized(batching.max_tokens)

    def _warn_of_oversized(self, max_tokens: int) -> None:
        tokens = self.order_inputs.tokens(packed=True)
        if oversized := int((tokens > np.int64(max_tokens)).sum()):
            warnings.warn(
                f"max_tokens={max_tokens} is too small for {counted(oversized, 'example')}, and each will be a batch "
                f"of its own. Clip {self.order_inputs.clip_of(tokens.argmax())} has {tokens.max()} tokens. "
                "Raise max_tokens, "
                "or leave them out with where.",
                stacklevel=5,
            )

    def _seed(self, variant: int) -> int:
        return key_of(self.settings.seed, "variant", variant) if variant else self.settings.seed

    def grouping(self, batching: Batching, variant: int = 0) -> Grouping:
        """Of a whole epoch."""
        key = replace(batching, world_size=1, drop_last=False), variant
        if key not in self._groupings:
            seed = self._seed(variant)
            sample: Candidates = Everything(len(self.examples))
            if self.order_inputs.weights is not None:
                rounds = batching.rounds_weights or not (batching.is_grouped or batching.pack)
                is_shuffled = self.settings.shuffle
                sample = ByWeight(
                    weights=self.order_inputs.weights, seed=seed, is_shuffled=is_shuffled, always_rounds=rounds
                )
            self._groupings[key] = choose_grouping(sample, self.order_inputs, batching, seed)
        return self._groupings[key]

    def order(self, batching: Batching, variant: int = 0) -> Order:
        """Of a whole epoch."""
        if (batching, variant) not in self._orders:
            order = self._order_of(self.grouping(batching, variant), batching, variant, self._seed(variant))
            self._orders[batching, variant] = order
            self._warn_of_small_buckets(self.grouping(batching, variant), batching)
        return self._orders[batching, variant]

    def _warn_of_small_buckets(self, grouping: Grouping, batching: Batching) -> None:
        if not batching.drop_last or not isinstance(grouping, Grouped):
            return
        if 0 < (count := grouping.groups.in_small_buckets(batching.world_size)) < grouping.line.count:
            warnings.warn(
                f"With drop_last, no epoch has {counted(count, 'example')} of {self.settings.split}, whose shapes are "
                f"too rare to fill a step on {counted(batching.world_size, 'rank')}. To keep them, use even=True.",
                stacklevel=2,
            )

    def later_order(self, sample: Candidates, batching: Batching, variant: int, leg: int) -> Order:
        seed = key_of(self._seed(variant), "leg", leg)
        return self._order_of(choose_grouping(sample, self.order_inputs, batching, seed), batching, variant, seed)

    def _order_of(self, grouping: Grouping, batching: Batching, variant: int, seed: int) -> Order:
        dealing = Dealing(batching.world_size, batching.drop_last, self.settings.even)
        steps = grouping.steps(Shuffle(seed if self.settings.shuffle else None), dealing)
        return Order(line=grouping.line, steps=steps, variant=variant, keeps_spares=dealing.even or dealing.drop_last)

    def no_batches(self, batching: Batching) -> ValueError:
        settings = self.settings
        if not len(self.examples):
            why = "check where and the recipe"
        elif not self.grouping(batching).line.count:
            why = f"their weights in {settings.weights!r} round to 0, so scale them to about 1"
        else:
            size = "a batch" if settings.pack or callable(settings.batch_size) else settings.batch_size
            why = f"drop_last drops them all, as no step of {size} x {counted(batching.world_size, 'rank')} is full"
        examples = counted(len(self.examples), "example")
        return ValueError(f"An epoch of {settings.split} would have no batches. It has {examples}: {why}.")

    def identities(self, items: Items) -> np.ndarray:
        """A number for each that is the same in every revision. That of a whole clip of train is its written row."""
        of_splits = np.array([0 if name == "train" else key_of(name) >> 1 for name in self._written_splits])
        identities = np.empty(len(items.numbers), np.int64)
        for start in range(0, len(identities), CHUNK):
            part = slice(start, start + CHUNK)
            numbers = items.numbers[part]
            clips = self.examples.clip[numbers]
            own = self.index.table.written_rows(clips) + of_splits[self.index.table.written_splits(clips)]
            columns = (self.examples.start, self.examples.stop, self._repeats)
            details = [None if column is None else column[numbers] for column in columns]
            for kind, detail in enumerate([*details, None if items.copies is None else items.copies[part]]):
                if detail is not None:
                    mixed = scramble(scramble(own.astype(np.uint64), kind) + detail.astype(np.uint64), kind)
                    own = np.where(detail > 0, mixed.astype(np.int64), own)
            identities[part] = own
        return identities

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

    def _draws(
        self, examples: Examples, seed: int, epoch: int, repeats: np.ndarray | None, given: Mapping[str, Any]
    ) -> Draws:
        rows = self.index.table.written_rows(examples.clip)
        return Draws(seed, epoch, rows, examples.starts(), given, repeats)

    def _recipe_plan(
        self, recipe: Recipe, examples: Examples, draws: Draws, tokens: list[np.ndarray] | None
    ) -> RecipePlan:
        """With the `tokens` of each batch's examples, the batches are packed."""
        if tokens is None:
            return RecipePlan.of(recipe.plan(self.index, examples, draws))
        return packed_plan(recipe, self.index, examples, draws, tokens)

    def plan(self, *batches: Selection, may_pack: bool = True) -> dict[str, Any]:
        """The recipe's plan for a batch of an epoch, with the keys that every batch has.

        Several batches get one plan for all their examples, or else an UnevenError.
        """
        selection = Selection.joined(batches) if len(batches) > 1 else batches[0]
        examples = self.examples.take(selection.numbers)
        if len(batches) > 1 and not self.index.table.are_alike(examples.clip):
            raise UnevenError

        repeats = None if self._repeats is None else self._repeats[selection.numbers]
        repeats = self._with_copies(repeats, selection.copies)
        draws = self._draws(examples, self._seed(selection.variant), selection.epoch, repeats, {})
        tokens = None
        if self.settings.pack and may_pack:
            tokens = [self.order_inputs.tokens(packed=True)[batch.numbers] for batch in batches]
        plan = self._recipe_plan(self.recipe, examples, draws, tokens)
        if len(batches) > 1 and not plan.is_by_example:
            raise UnevenError

        # A drawn window keeps its example's key, so that keys are unique in an epoch.
        keys = self._keys_of_copies(examples, selection.copies)
        return with_batch_keys(plan, keys, self.index.table.ids(examples.clip), selection.filler)

    def plan_chosen(
        self, examples: Examples, copies: np.ndarray, epoch: int, recipe: Recipe, given: Mapping[str, Any]
    ) -> dict[str, Any]:
        """The plan for `fetch`, whose caller has `given` some of the draws."""
        draws = self._draws(examples, self.settings.seed, epoch, self._with_copies(examples.repeat, copies), given)
        tokens = [np.asarray(recipe.packed_tokens(self.index, examples))] if self.settings.pack else None
        plan = self._recipe_plan(recipe, examples, draws, tokens)
        if draws.unused:
            name = type(self.settings.recipe).__name__
            raise ValueError(f"{name} has no draw or option {min(draws.unused)!r} here. See docs/layouts.md.")
        if given and plan.window:
            keys = self.keys(Examples(examples.clip, *plan.window))
        else:
            keys = self._keys_of_copies(examples, copies)
        return with_batch_keys(plan, keys, self.index.table.ids(examples.clip), np.zeros(len(examples), bool))
