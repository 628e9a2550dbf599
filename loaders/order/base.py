"""What every order has in common: the cursor that it is asked about, and the answer that it gives."""

from dataclasses import dataclass, replace
from typing import Protocol

import numpy as np

Weights = tuple[float, ...]


@dataclass(frozen=True, slots=True)
class Mixture:
    """The weights of a mix, and where its datasets stood when those came into force."""

    weights: Weights
    since: int  # a step of the mix, counted from the start of epoch 0
    had: tuple[int, ...]  # how many steps each dataset had given by then


@dataclass(frozen=True, slots=True)
class Cursor:
    """A place in an order. It is all that a state holds, besides the description of its run."""

    epoch: int = 0
    consumed: int = 0  # progress through the epoch, in the order's own unit
    revision: int = 0  # 0 stands for the revision that was opened
    mixture: Mixture | None = None  # only for a mix whose weights have been changed

    def at_epoch(self, epoch: int) -> "Cursor":
        """The start of another epoch, which is on the revision that was opened."""
        return Cursor(epoch, mixture=self.mixture)


@dataclass(frozen=True, kw_only=True, slots=True)
class Selection:
    """The examples of one rank's batch."""

    numbers: np.ndarray  # their places in their dataset's list of examples
    filler: np.ndarray  # true for those that only fill the batch up
    epoch: int  # their dataset's epoch, which fixes their draws
    source: int = 0  # in a mix, the number of their dataset
    copies: np.ndarray | None = None  # with weights, which of its example's copies in the epoch each is, from 0

    def take(self, places: np.ndarray) -> "Selection":
        copies = None if self.copies is None else self.copies[places]
        return replace(self, numbers=self.numbers[places], filler=self.filler[places], copies=copies)


class Order(Protocol):
    """An order keeps no state, so any step of any epoch costs the same."""

    @property
    def name(self) -> str:
        """What a state calls this order. The number in it is its version."""

    def steps(self, cursor: Cursor) -> int:
        """How many steps are left in the cursor's epoch. It is the same on every rank."""

    def examples(self, cursor: Cursor, step: int, rank: int) -> Selection:
        """What `rank` gets, `step` steps after the cursor."""

    def advance(self, cursor: Cursor, steps: int) -> Cursor:
        """The cursor `steps` steps later, in the same epoch."""
