"""Shared memory through which a process and its DataLoader workers tell each other a few numbers."""

import os
from typing import Any

import numpy as np
import torch

from loaders.order.base import Cursor, Mixture


class SharedNumbers:
    """Numbers that a process posts and its DataLoader workers read, even workers that started earlier."""

    def __init__(self, count: int) -> None:
        self._owner = os.getpid()
        self._shared = torch.zeros(count, dtype=torch.int64).share_memory_()
        self._posted_here = [0] * count
        self._last_reader = 0

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.__dict__ = state
        self._shared.share_memory_()  # a plain pickle has made a private copy

    def post(self, *values: int) -> None:
        if self._owner != os.getpid():  # a rank that was forked from a launcher must not write on its siblings' numbers
            self._owner = os.getpid()
            self._shared = self._shared.clone().share_memory_()
        self._posted_here = list(values)
        self.reply(*values)

    def reply(self, *values: int) -> None:
        """For a worker to tell its parent, and the workers that come after it."""
        self.in_place()[:] = values

    def in_place(self) -> np.ndarray:
        """The shared memory itself, for workers that each write a part of their own."""
        return self._shared.numpy()

    def current(self) -> list[int]:
        return list(self._shared.tolist())

    def at_pass_start(self) -> list[int]:
        """For a worker. Its first pass goes by what stood when it was started, however long it took to boot."""
        is_first_pass = self._last_reader != os.getpid()
        self._last_reader = os.getpid()
        return self._posted_here if is_first_pass else self.current()


class SharedCursor:
    """Where a pass starts, and a number that tells that pass from others. Only a mix has any `weight_count`."""

    def __init__(self, weight_count: int) -> None:
        self._weight_count = weight_count
        self._numbers = SharedNumbers(5 + 2 * weight_count)

    def post(self, number: int, cursor: Cursor) -> None:
        mixture = cursor.mixture or Mixture((0.0,) * self._weight_count, 0, (0,) * self._weight_count)
        weight_bits = np.array(mixture.weights, np.float64).view(np.int64).tolist()
        place = (cursor.epoch, cursor.consumed, cursor.revision)
        self._numbers.post(number, *place, mixture.since, *mixture.had, *weight_bits)

    def current(self) -> tuple[int, Cursor]:
        return self._decoded(self._numbers.current())

    def at_pass_start(self) -> tuple[int, Cursor]:
        return self._decoded(self._numbers.at_pass_start())

    def _decoded(self, numbers: list[int]) -> tuple[int, Cursor]:
        number, epoch, consumed, revision, since, *rest = numbers
        had = tuple(rest[: self._weight_count])
        weights = tuple(np.array(rest[self._weight_count :], np.int64).view(np.float64).tolist())
        mixture = Mixture(weights, since, had) if any(weights) else None
        return number, Cursor(epoch, consumed, revision, mixture)
