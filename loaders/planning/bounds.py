"""Several batches are planned in one pass, as if they were one. Bounds say which examples belong to which."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate
from typing import Any

import numpy as np


class UnevenError(Exception):
    """These batches cannot be planned together. Each by itself may be fine."""


@dataclass(frozen=True)
class ForEachBatch:
    """A value of a plan that belongs to a batch as a whole, and not to each of its examples."""

    values: Sequence[Any]


class Bounds:
    def __init__(self, sizes: Sequence[int]) -> None:
        self.sizes = sizes
        self.count = len(sizes)
        self.edges = [0, *accumulate(sizes)]
        self.firsts = np.array(self.edges[:-1])
        self.batch_of = np.arange(self.count).repeat(sizes)  # for each example

    def examples_of(self, batch: int) -> slice:
        return slice(self.edges[batch], self.edges[batch + 1])

    def edges_in(self, sorted_batches: np.ndarray) -> list[int]:
        """Where each batch begins in a sorted array of their numbers, and then its length."""
        return list(sorted_batches.searchsorted(np.arange(self.count + 1)).tolist())
