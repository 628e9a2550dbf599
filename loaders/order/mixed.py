"""The order of a mix: each step comes from one of several orders, in proportion to their weights."""

import math
from dataclasses import dataclass, replace
from fractions import Fraction
from functools import lru_cache

import numpy as np

from loaders.order.base import Cursor, Order, Selection
from loaders.order.hashing import key_of, shuffled

_BLOCK_STEPS = 1024  # turns are shuffled within blocks of this many steps
Weights = tuple[Fraction, ...]


def _quotas(weights: Weights, steps: int) -> np.ndarray:
    """How many of the first `steps` steps each order has had. No count ever falls as `steps` rises."""
    counts = []
    weight_left = sum(weights)
    for weight in weights:
        count = math.floor(steps * weight / weight_left + Fraction(1, 2)) if weight else 0
        counts.append(count)
        steps -= count
        weight_left -= weight
    return np.array(counts)


@lru_cache(16)
def _turns(weights: Weights, seed: int, start: int, stop: int) -> list[tuple[int, int]]:
    """For each step from `start` to `stop`: whose turn it is, and how many turns that order has had before."""
    had = _quotas(weights, start)
    owners = np.repeat(np.arange(len(weights)), _quotas(weights, stop) - had)
    permutation = shuffled(stop - start, key_of("mix", seed, start), 0, stop - start)
    turns = []
    for owner in owners[permutation].tolist():
        turns.append((owner, int(had[owner])))
        had[owner] += 1
    return turns


@dataclass(frozen=True, kw_only=True)
class MixedOrder:
    """Progress counts steps. Each order cycles through its own epochs, whatever the epoch of the mix."""

    orders: tuple[Order, ...]
    first_sources: tuple[int, ...]  # the number of each order's first dataset, as it may be a mix itself
    weights: Weights
    epoch_steps: int
    seed: int

    name = "mixed 1"

    def steps(self, cursor: Cursor) -> int:
        return max(self.epoch_steps - cursor.consumed, 0)

    def examples(self, cursor: Cursor, step: int, rank: int) -> Selection:
        epoch_start = cursor.epoch * self.epoch_steps
        block, within_block = divmod(cursor.consumed + step, _BLOCK_STEPS)
        start = epoch_start + block * _BLOCK_STEPS
        stop = min(start + _BLOCK_STEPS, epoch_start + self.epoch_steps)
        owner, had = _turns(self.weights, self.seed, start, stop)[within_block]

        order = self.orders[owner]
        own_epoch, own_step = divmod(had, order.steps(Cursor()))
        selection = order.examples(Cursor(own_epoch), own_step, rank)
        return replace(selection, source=self.first_sources[owner] + selection.source)

    def advance(self, cursor: Cursor, steps: int) -> Cursor:
        return Cursor(cursor.epoch, cursor.consumed + steps, cursor.revision)
