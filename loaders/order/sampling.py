"""The sampling stage: which examples an epoch or a leg has. weighted.py has the sample that goes by weight."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple, Protocol

import numpy as np


class Items(NamedTuple):
    """Examples, each as often as it is to come."""

    numbers: np.ndarray
    copies: np.ndarray | None = None  # which of its example's copies each is
    is_spare: np.ndarray | None = None  # true where a place is empty in this epoch, and `numbers` has a stand-in

    def take(self, places: np.ndarray) -> "Items":
        return Items(self.numbers[places], None if self.copies is None else self.copies[places])

    def real(self) -> "Items":
        """Without the spares, and in few bytes."""
        items = self if self.is_spare is None else self.take(~self.is_spare)
        is_small = items.numbers.max(initial=0) < 1 << 31
        return Items(items.numbers.astype(np.int32 if is_small else np.int64, copy=False), items.copies)

    def as_stored(self) -> "Items":
        if self.copies is None:
            return Items(np.sort(self.numbers))
        bits = int(self.copies.max(initial=0)).bit_length()
        both = self.numbers.astype(np.int64) << bits | self.copies  # sorting one array is several times quicker
        both.sort()
        copies = (both & (1 << bits) - 1).astype(self.copies.dtype, copy=False)
        both >>= bits
        return Items(both.astype(self.numbers.dtype, copy=False), copies)

    @staticmethod
    def joined(parts: Sequence["Items"]) -> "Items":
        copies = [part.copies for part in parts if part.copies is not None]
        return Items(np.concatenate([part.numbers for part in parts]), np.concatenate(copies) if copies else None)


class Line(Protocol):
    """Places that hold examples, group after group."""

    @property
    def sizes(self) -> np.ndarray:
        """How many places each group has."""

    @property
    def count(self) -> int: ...

    def at(self, places: np.ndarray, epoch: int) -> Items: ...


class Candidates(Protocol):
    """Candidates for an order. Grouping looks at their buckets and tokens, and then has them lined up."""

    @property
    def count(self) -> int: ...

    def pick(self, trait: np.ndarray) -> np.ndarray:
        """Of an array with a value for each example, the values of the candidates."""

    def lined_up(self, members: np.ndarray | None, edges: np.ndarray) -> Line:
        """`members` are the candidates in their new order, or None for their own. Groups lie between two `edges`."""


@dataclass(frozen=True)
class FixedLine:
    """It is the same in every epoch."""

    items: Items | None  # None if each place holds the example of its own number
    sizes: np.ndarray

    @property
    def count(self) -> int:
        return int(self.sizes.sum())

    def at(self, places: np.ndarray, epoch: int) -> Items:
        return Items(places) if self.items is None else self.items.take(places)


@dataclass(frozen=True)
class Everything:
    """Each example once."""

    count: int

    def pick(self, trait: np.ndarray) -> np.ndarray:
        return trait

    def lined_up(self, members: np.ndarray | None, edges: np.ndarray) -> Line:
        return FixedLine(None if members is None else Items(members), np.diff(edges))


@dataclass(frozen=True)
class Leftovers:
    """What the earlier legs of an epoch have not delivered."""

    items: Items

    @property
    def count(self) -> int:
        return len(self.items.numbers)

    def pick(self, trait: np.ndarray) -> np.ndarray:
        return trait[self.items.numbers]

    def lined_up(self, members: np.ndarray | None, edges: np.ndarray) -> Line:
        return FixedLine(self.items if members is None else self.items.take(members), np.diff(edges))
