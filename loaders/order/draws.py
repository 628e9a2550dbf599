"""The random values that a recipe draws for its examples. Released runs rely on them: never change them."""

import copy
from collections.abc import Mapping, Sequence
from itertools import pairwise
from typing import Any

import numpy as np

from loaders.order.hashing import key_of, scramble

_CHUNK = 1 << 20


class Draws:
    """Random values for a batch's examples, each fixed by the seed, the epoch, the example and the draw's name."""

    def __init__(
        self,
        seed: int,
        epoch: int,
        clip: np.ndarray,
        start: np.ndarray,
        given: Mapping[str, Any],
        repeat: np.ndarray | None = None,
    ) -> None:
        self._seed = seed
        self._epoch = epoch
        self._clip = clip
        self._start = start
        self._repeat = repeat
        self._identities: np.ndarray | None = None
        self._given = given
        self._prefix = ""
        self.unused = set(given)

    def within(self, name: str) -> "Draws":
        """Other draws for the same examples, whose names `fetch` takes as `name.DRAW`."""
        inner = copy.copy(self)
        inner.set_prefix(f"{self._prefix}{name}.")
        return inner

    def set_prefix(self, prefix: str) -> None:
        self._prefix = prefix

    def _identify(self) -> np.ndarray:
        """A number for each example, whatever batch it is in."""
        identities = scramble(self._clip.astype(np.uint64), 0) + self._start.astype(np.uint64)
        if self._repeat is None:
            return identities
        of_repeats = scramble(identities, 1) + self._repeat.astype(np.uint64)
        return np.where(self._repeat > 0, of_repeats, identities)

    def uniform(self, name: str) -> np.ndarray:
        """Floats in [0, 1)."""
        if self._identities is None:
            self._identities = self._identify()
        bits = scramble(self._identities, key_of("draw", self._seed, self._epoch, self._prefix + name))
        return (bits >> np.uint64(11)) * 2.0**-53

    def below(self, name: str, counts: Any) -> np.ndarray:
        """Integers from 0 up to `counts`, which is one number or one for each example."""
        return (self.uniform(name) * counts).astype(np.int64)

    def given(self, name: str) -> Any:
        """What the caller of `fetch` chose for `name`, or None."""
        self.unused.discard(self._prefix + name)
        return self._given.get(self._prefix + name)

    def given_each(self, name: str) -> list[Any] | None:
        """`given`, with a value for each example. The caller may have chosen one for all, or a list."""
        value = self.given(name)
        if value is None:
            return None
        if hasattr(value, "tolist"):  # an array or a tensor, such as a batch's own `start`
            value = value.tolist()
        if not isinstance(value, list | tuple | range):
            return [value] * len(self._clip)
        if len(value) != len(self._clip):
            raise ValueError(f"{name} has {len(value)} values for {len(self._clip)} clips. Give one, or one for each.")
        return list(value)


def _rises_strictly(columns: Sequence[np.ndarray]) -> bool:
    """Whether the rows are sorted and all different. It goes by chunks, as there may be many millions."""
    edges = [*range(0, len(columns[0]), _CHUNK), len(columns[0])]
    for begin, end in pairwise(edges):
        rises: Any = False
        for column in reversed(columns):
            chunk = column[begin : end + 1]
            rises = (chunk[1:] > chunk[:-1]) | ((chunk[1:] == chunk[:-1]) & rises)
        if not rises.all():
            return False
    return True


def repeat_numbers(columns: Sequence[np.ndarray]) -> np.ndarray | None:
    """For each row of `columns`, how many equal rows come before it. None if no row is repeated."""
    if _rises_strictly(columns):
        return None
    lined_up = np.lexsort(columns)  # stable, so equal rows stay in their order
    is_new = np.zeros(len(lined_up), bool)
    is_new[0] = True
    for column in columns:
        values = column[lined_up]
        is_new[1:] |= values[1:] != values[:-1]
    if is_new.all():
        return None
    places = np.arange(len(lined_up))
    first_equal = np.maximum.accumulate(places * is_new)
    repeats = np.empty(len(lined_up), np.uint32)
    repeats[lined_up] = places - first_equal
    return repeats
