"""Orders that are put together by hand, over numbers that stand for examples."""

import numpy as np

from loaders.order.arranging import Shuffle
from loaders.order.base import Order
from loaders.order.blocks import BlockSteps
from loaders.order.dealing import Dealing
from loaders.order.grouped import GroupedSteps, make_groups
from loaders.order.packed import PackedSteps, make_packs
from loaders.order.plain import PlainSteps
from loaders.order.sampling import Everything


def plain(count, batch_size, seed, sample=None, **dealing):
    line = (sample or Everything(count)).lined_up(None, np.array([0, count]))
    return Order(line=line, steps=PlainSteps(line.count, batch_size, Shuffle(seed), Dealing(**dealing)))


def grouped(buckets, batch_sizes, tokens, max_tokens, seed, **dealing):
    line, groups = make_groups(Everything(len(buckets)), buckets, batch_sizes, tokens, max_tokens)
    return Order(line=line, steps=GroupedSteps(groups, Shuffle(seed), Dealing(**dealing)))


def packed(tokens, max_tokens, max_count, seed, **dealing):
    line, packs = make_packs(Everything(len(tokens)), tokens, max_tokens, max_count)
    return Order(line=line, steps=PackedSteps(packs, Shuffle(seed), Dealing(**dealing)))


def in_blocks(lanes, batch_size, seed, **dealing):
    line = Everything(lanes.examples).lined_up(None, np.array([0, lanes.examples]))
    return Order(line=line, steps=BlockSteps(lanes, batch_size, seed, Dealing(**dealing)))


def batch(order, step, rank=0, epoch=0, consumed=0):
    return order.select(epoch, order.steps.share(epoch, order.steps.advance(consumed, step), rank))


def batches(order, rank=0, epoch=0, consumed=0):
    return [batch(order, step, rank, epoch, consumed) for step in range(order.steps.left(consumed))]
