"""All randomness, as arithmetic on a key. Saved states rely on these exact values: never change them."""

from functools import lru_cache
from typing import Any

import numpy as np
import xxhash

_BLOCK = 1024
_ROUNDS = 6
_U = np.uint64
_GOLDEN, _FIRST, _SECOND = _U(0x9E3779B97F4A7C15), _U(0xBF58476D1CE4E5B9), _U(0x94D049BB133111EB)


def key_of(*parts: int | str) -> int:
    """Parts are hashed together, so seed 1's first epoch has nothing to do with seed 0's second."""
    return xxhash.xxh3_64_intdigest("/".join(map(str, parts)).encode())


def scramble(values: np.ndarray, key: Any) -> np.ndarray:
    """SplitMix64's output function, on uint64."""
    x = values * _GOLDEN + _U(key)
    x = (x ^ (x >> _U(30))) * _FIRST
    x = (x ^ (x >> _U(27))) * _SECOND
    return x ^ (x >> _U(31))


def shuffled(count: int, key: int, start: int, stop: int) -> np.ndarray:
    """Places `start` to `stop` of a permutation of `range(count)`, at a cost that does not grow with `count`."""
    blocks = [_block(count, key, number) for number in range(start // _BLOCK, (stop - 1) // _BLOCK + 1)]
    joined = blocks[0] if len(blocks) == 1 else np.concatenate([np.empty(0, np.int64), *blocks])
    return joined[start % _BLOCK :][: stop - start]


@lru_cache(256)
def _block(count: int, key: int, number: int) -> np.ndarray:
    places = np.arange(number * _BLOCK, min((number + 1) * _BLOCK, count), dtype=_U)
    if count <= _BLOCK:  # a Feistel network this narrow would favour some orders
        return np.argsort(scramble(places, key), kind="stable")
    # The network permutes the next power of two. What lands beyond `count` goes through it again.
    outside = np.arange(len(places))
    while len(outside):
        places[outside] = _feistel(places[outside], (count - 1).bit_length(), key)
        outside = outside[places[outside] >= count]
    return places.astype(np.int64)


def _feistel(values: np.ndarray, bits: int, key: int) -> np.ndarray:
    low, high = bits // 2, bits - bits // 2
    left, right = values >> _U(low), values & _U((1 << low) - 1)
    for round_key in scramble(np.arange(_ROUNDS, dtype=_U), key):
        left, right = right, left ^ (scramble(right, round_key) >> _U(64 - high))
        low, high = high, low
    return (left << _U(low)) | right


class Draws:
    """Random values for a batch's examples, each fixed by the seed, the epoch, the example and the draw's name."""

    def __init__(self, seed: int, epoch: int, clip: np.ndarray, start: np.ndarray, given: dict[str, Any]) -> None:
        self._key, self._clip, self._start = (seed, epoch), clip, start
        self._examples: np.ndarray | None = None
        self._given, self.unused = given, set(given)

    def uniform(self, name: str) -> np.ndarray:
        """Floats in [0, 1)."""
        if self._examples is None:
            self._examples = scramble(self._clip.astype(_U), 0) + self._start.astype(_U)
        return (scramble(self._examples, key_of("draw", *self._key, name)) >> _U(11)) * 2.0**-53

    def below(self, name: str, counts: Any) -> np.ndarray:
        """Integers from 0 up to `counts`, which is one number or one for each example."""
        return (self.uniform(name) * counts).astype(np.int64)

    def given(self, name: str) -> Any:
        """What the caller of `fetch` chose for `name`, or None."""
        self.unused.discard(name)
        return self._given.get(name)
