"""Choosing a dataset's order. Each class here works out what one kind of order needs, once for any number of ranks."""

import warnings
from typing import Protocol

import numpy as np
import xxhash

from loaders.order.base import Order
from loaders.order.batching import Batching
from loaders.order.blocks import BlockOrder
from loaders.order.grouped import GroupedOrder, make_groups
from loaders.order.lanes import make_lanes
from loaders.order.packed import PackedOrder, Packs
from loaders.order.plain import PlainOrder
from loaders.order.weighted import Tape, WeightedOrder
from loaders.schedules.bucket_sizes import SizeOfShape
from loaders.schedules.settings import Settings
from loaders.schedules.traits import Traits
from wds_tools.units import counted, some


class Ordering(Protocol):
    count: int  # of examples in an epoch, with their weighted repeats

    def order(self, batching: Batching) -> Order: ...

    def what_fixes_steps(self, world_size: int) -> str:
        """The settings that must stay the same for a cursor to keep its meaning. States hold this text."""


class _Plain:
    def __init__(self, count: int, batch_size: int) -> None:
        self.count = count
        self._batch_size = batch_size

    def order(self, batching: Batching) -> Order:
        return PlainOrder(self.count, self._batch_size, batching)

    def what_fixes_steps(self, world_size: int) -> str:
        return "any"

    def weighted(self, weights: np.ndarray) -> Tape:
        """From now on its examples are the marks of the tape that it returns."""
        tape = Tape(weights, None, np.array([0, self.count]))
        self.count = int(tape.marks.sum())
        return tape


class _Grouped:
    def __init__(self, traits: Traits, settings: Settings) -> None:
        self.count = traits.count
        self._settings = settings
        self._batch_sizes = traits.batch_sizes
        self._groups = make_groups(traits.bucket_of_each(), traits.batch_sizes, traits.tokens, settings.max_tokens)

    def order(self, batching: Batching) -> Order:
        return GroupedOrder(self._groups, batching)

    def what_fixes_steps(self, world_size: int) -> str:
        settings = self._settings
        text = f"bucket={settings.bucket}, drop_last={settings.drop_last}"
        if isinstance(settings.batch_size, SizeOfShape):
            sizes = (self._batch_sizes * world_size).tolist()
            digest = xxhash.xxh3_64_hexdigest(f"{sizes} {self._groups.edges.tolist()}".encode())
            text += f", batch_size gives global batches of {some(sizes)} ({digest})"
        else:
            text += f", global batch {settings.batch_size * world_size}"
        if settings.max_tokens:
            text += f", max_tokens {settings.max_tokens}, world_size {world_size}"
        return text

    def weighted(self, weights: np.ndarray) -> Tape:
        """From now on its examples are the marks of the tape that it returns."""
        tape = Tape(weights, self._groups.members, self._groups.edges)
        self._groups = self._groups.resized(tape.marks)
        self.count = int(tape.marks.sum())
        return tape


class _Weighted:
    def __init__(self, of_marks: _Plain | _Grouped, weights: np.ndarray, settings: Settings) -> None:
        self._tape = of_marks.weighted(weights)
        self._of_marks = of_marks
        self._settings = settings
        self.count = of_marks.count

    def order(self, batching: Batching) -> Order:
        of_marks = self._of_marks.order(batching)
        is_shuffled = batching.seed is not None
        return WeightedOrder(of_marks=of_marks, tape=self._tape, seed=self._settings.seed, is_shuffled=is_shuffled)

    def what_fixes_steps(self, world_size: int) -> str:
        return f"{self._of_marks.what_fixes_steps(world_size)}, weights={self._settings.weights!r}"


class _Packed:
    def __init__(self, traits: Traits, tokens: np.ndarray, max_tokens: int, batch_size: int) -> None:
        self.count = traits.count
        self._packs = Packs(tokens, max_tokens, batch_size)
        self._limits = f"pack=True, max_tokens {max_tokens}, batch_size {batch_size}"
        if oversized := int((tokens > max_tokens).sum()):
            warnings.warn(
                f"max_tokens={max_tokens} is too small for {counted(oversized, 'example')}, and each will be a batch "
                f"of its own. Clip {traits.clip_of(tokens.argmax())} has {tokens.max()} tokens. Raise max_tokens, or "
                "leave them out with where.",
                stacklevel=6,
            )

    def order(self, batching: Batching) -> Order:
        return PackedOrder(self._packs, batching)

    def what_fixes_steps(self, world_size: int) -> str:
        return self._limits


class _InBlocks:
    def __init__(self, traits: Traits, lanes: int, seed: int, batch_size: int) -> None:
        self.count = traits.count
        self._lanes = make_lanes(traits.bytes_before_each(), lanes, seed)
        self._batch_size = batch_size

    def order(self, batching: Batching) -> Order:
        lanes, world_size = self._lanes.count, batching.world_size
        if lanes % world_size:
            raise ValueError(
                f'shuffle="blocks" gives each rank whole lanes, but lanes={lanes} cannot be divided between '
                f"{world_size} ranks. Pass lanes={lanes + -lanes % world_size}, or another multiple of every world "
                "size that this run may have."
            )
        return BlockOrder(self._lanes, self._batch_size, batching)

    def what_fixes_steps(self, world_size: int) -> str:
        return f"lanes={self._lanes.count}"


def choose_ordering(traits: Traits, settings: Settings) -> Ordering:
    if not traits.count:
        return _Plain(0, 1)
    if hasattr(settings.recipe, "check_batch_size"):
        for size in set(traits.batch_sizes.tolist()):
            settings.recipe.check_batch_size(size)
    first_size = int(traits.batch_sizes[0])
    if settings.lanes:
        return _InBlocks(traits, settings.lanes, settings.seed, first_size)
    if settings.pack and settings.max_tokens and traits.tokens is not None:
        return _Packed(traits, traits.tokens, settings.max_tokens, first_size)
    is_grouped = settings.bucket or settings.max_tokens is not None
    unweighted = _Grouped(traits, settings) if is_grouped else _Plain(traits.count, first_size)
    return unweighted if traits.weights is None else _Weighted(unweighted, traits.weights, settings)
