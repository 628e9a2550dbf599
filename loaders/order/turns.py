"""Whose turn each step of a mix is. It depends on the weights and the seed alone, not on the datasets or the ranks."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from fractions import Fraction
from functools import lru_cache

import numpy as np

from loaders.order.cursor import Cursor, Mixture, Weights
from loaders.order.hashing import key_of, shuffled

_BLOCK_STEPS = 1024  # turns are shuffled within blocks of this many steps


def are_usable(weights: Sequence[float]) -> bool:
    return any(weights) and all(0 <= weight < math.inf for weight in weights)


@lru_cache(16)
def shares(weights: Weights) -> tuple[Fraction, ...]:
    """They are taken from the weights' decimal text, so that 0.3 and 0.1 are exactly 3 to 1."""
    exact = [Fraction(repr(weight)) for weight in weights]
    total = sum(exact)
    return tuple(weight / total for weight in exact)


def _quotas(weights: Weights, steps: int) -> np.ndarray:
    """How many of the first `steps` steps each dataset has had. No count ever falls as `steps` rises."""
    counts = []
    share_left = Fraction(1)
    for share in shares(weights):
        count = math.floor(steps * share / share_left + Fraction(1, 2)) if share else 0
        counts.append(count)
        steps -= count
        share_left -= share
    return np.array(counts)


def _turns_before_block(mixture: Mixture, start: int) -> np.ndarray:
    return _quotas(mixture.weights, start - mixture.since) + mixture.turns_taken


@lru_cache(16)
def _block(mixture: Mixture, seed: int, start: int, stop: int) -> list[tuple[int, int]]:
    """For each step from `start` to `stop`: whose turn it is, and how many turns that dataset has had before."""
    turns_taken = _turns_before_block(mixture, start)
    owners = np.repeat(np.arange(len(turns_taken)), _turns_before_block(mixture, stop) - turns_taken)
    permutation = shuffled(stop - start, key_of("mix", seed, start), 0, stop - start)
    turns = []
    for owner in owners[permutation].tolist():
        turns.append((owner, int(turns_taken[owner])))
        turns_taken[owner] += 1
    return turns


@dataclass(frozen=True, kw_only=True)
class Turns:
    first_weights: Weights
    epoch_steps: int
    seed: int

    def step_of(self, cursor: Cursor) -> int:
        """Counted from the start of epoch 0."""
        return cursor.epoch * self.epoch_steps + cursor.consumed

    def in_force(self, cursor: Cursor) -> Mixture:
        """A cursor that has gone back to before its weights were set keeps them, and takes each dataset back too."""
        mixture = cursor.mixture or Mixture(self.first_weights, 0, (0,) * len(self.first_weights))
        step = self.step_of(cursor)
        if step >= mixture.since:
            return mixture
        turns_taken = np.maximum(np.array(mixture.turns_taken) - _quotas(mixture.weights, mixture.since - step), 0)
        return Mixture(mixture.weights, step, tuple(turns_taken.tolist()))

    def _block_around(self, mixture: Mixture, step: int) -> range:
        epoch_start = step - step % self.epoch_steps
        start = step - (step - epoch_start) % _BLOCK_STEPS
        return range(max(start, mixture.since), min(start + _BLOCK_STEPS, epoch_start + self.epoch_steps))

    def turn(self, cursor: Cursor, steps_later: int) -> tuple[int, int]:
        """Whose turn it is, and how many turns that dataset has had before."""
        mixture = self.in_force(cursor)
        step = self.step_of(cursor) + steps_later
        block = self._block_around(mixture, step)
        return _block(mixture, self.seed, block.start, block.stop)[step - block.start]

    def turns_taken(self, cursor: Cursor) -> tuple[int, ...]:
        """How many turns each dataset has had."""
        mixture = self.in_force(cursor)
        step = self.step_of(cursor)
        block = self._block_around(mixture, step)
        turns_taken = _turns_before_block(mixture, block.start)
        for owner, _ in _block(mixture, self.seed, block.start, block.stop)[: step - block.start]:
            turns_taken[owner] += 1
        return tuple(turns_taken.tolist())

    def reweighted(self, start: Cursor, weights: Weights | None, reached: Cursor) -> Cursor:
        """`start` with any new weights from there on. Each dataset goes on from where it was at `reached`."""
        in_force = self.in_force(start)
        if weights is None or shares(weights) == shares(in_force.weights):
            return replace(start, mixture=start.mixture and in_force)
        return replace(start, mixture=Mixture(weights, self.step_of(start), self.turns_taken(reached)))
