"""Putting an order's stages together. Each grouping here does its costly work once, for any number of ranks."""

from abc import ABC, abstractmethod

import numpy as np

from loaders.examples.order_inputs import OrderInputs
from loaders.order.arranging import Shuffle
from loaders.order.base import OrderSteps
from loaders.order.blocks import BlockSteps
from loaders.order.bucket_blocks import BucketBlockSteps
from loaders.order.cursor import Batching
from loaders.order.dealing import Dealing
from loaders.order.grouped import GroupedSteps, make_groups
from loaders.order.lanes import make_lanes
from loaders.order.packed import PackedSteps, make_packs
from loaders.order.plain import PlainSteps
from loaders.order.sampling import Candidates, FixedLine, Line


class Grouping(ABC):
    line: Line

    @abstractmethod
    def steps(self, shuffle: Shuffle, dealing: Dealing) -> OrderSteps: ...


def _in_one_group(sample: Candidates) -> Line:
    return sample.lined_up(None, np.array([0, sample.count]))


class _Nothing(Grouping):
    line = FixedLine(None, np.zeros(1, np.int64))

    def steps(self, shuffle: Shuffle, dealing: Dealing) -> OrderSteps:
        return PlainSteps(0, 1, shuffle, dealing)


class _Plain(Grouping):
    def __init__(self, sample: Candidates, batch_size: int) -> None:
        self.line = _in_one_group(sample)
        self._batch_size = batch_size

    def steps(self, shuffle: Shuffle, dealing: Dealing) -> OrderSteps:
        return PlainSteps(self.line.count, self._batch_size, shuffle, dealing)


class _InBlocks(Grouping):
    def __init__(self, sample: Candidates, order_inputs: OrderInputs, lanes: int, batch_size: int, seed: int) -> None:
        self.line = _in_one_group(sample)
        self._lanes = make_lanes(order_inputs.bytes_before_each(sample.pick(order_inputs.examples.clip)), lanes, seed)
        self._batch_size = batch_size
        self._seed = seed

    def steps(self, shuffle: Shuffle, dealing: Dealing) -> OrderSteps:
        return BlockSteps(self._lanes, self._batch_size, self._seed, dealing)


class Grouped(Grouping):
    def __init__(self, sample: Candidates, order_inputs: OrderInputs, batching: Batching) -> None:
        buckets, self.batch_sizes = order_inputs.buckets(batching)
        tokens = sample.pick(order_inputs.tokens(packed=False)) if batching.max_tokens else None
        own_buckets = sample.pick(buckets)
        self.line, self.groups = make_groups(sample, own_buckets, self.batch_sizes, tokens, batching.max_tokens)

    def steps(self, shuffle: Shuffle, dealing: Dealing) -> OrderSteps:
        return GroupedSteps(self.groups, shuffle, dealing)


class _GroupedInBlocks(Grouped):
    def __init__(
        self, sample: Candidates, order_inputs: OrderInputs, batching: Batching, lanes: int, seed: int
    ) -> None:
        super().__init__(sample, order_inputs, batching)
        in_line = self.line.at(np.arange(self.line.count), 0).numbers
        self._bytes_before = order_inputs.bytes_before_each(order_inputs.examples.clip[in_line])
        self._lanes = lanes
        self._seed = seed

    def steps(self, shuffle: Shuffle, dealing: Dealing) -> OrderSteps:
        return BucketBlockSteps(self.groups, self._bytes_before, self._lanes, self._seed, dealing)


class _Packed(Grouping):
    def __init__(self, sample: Candidates, order_inputs: OrderInputs, max_tokens: int, batch_size: int) -> None:
        self.line, self._packs = make_packs(
            sample, sample.pick(order_inputs.tokens(packed=True)), max_tokens, batch_size
        )

    def steps(self, shuffle: Shuffle, dealing: Dealing) -> OrderSteps:
        return PackedSteps(self._packs, shuffle, dealing)


def choose_grouping(sample: Candidates, order_inputs: OrderInputs, batching: Batching, seed: int) -> Grouping:
    if not sample.count:
        return _Nothing()
    if batching.is_grouped and batching.lanes:
        return _GroupedInBlocks(sample, order_inputs, batching, batching.lanes, seed)
    if batching.is_grouped:
        return Grouped(sample, order_inputs, batching)

    assert isinstance(batching.batch_size, int)  # a function needs buckets
    if batching.lanes:
        return _InBlocks(sample, order_inputs, batching.lanes, batching.batch_size, seed)
    if batching.pack and batching.max_tokens:
        return _Packed(sample, order_inputs, batching.max_tokens, batching.batch_size)
    return _Plain(sample, batching.batch_size)


def order_name(batching: Batching, *, is_weighted: bool) -> str:
    """What a state calls the order. Each number in it is the version of a stage."""
    if batching.lanes:
        return "blocks 1 in buckets 1" if batching.bucket else "blocks 1"
    if batching.pack:
        name = "packed 1"
    elif batching.is_grouped:
        name = "grouped 1"
    else:
        name = "plain 1"
    return f"weighted 1 over {name}" if is_weighted else name
