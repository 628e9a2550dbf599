"""All randomness, as arithmetic on a key. Saved states rely on these exact values: never change them."""

from functools import lru_cache

import numpy as np
import xxhash

_BLOCK = 1024  # places of a permutation that are worked out together
_ROUNDS = 6
_SQUARE_ROUNDS = 4
_U64 = np.uint64
_GOLDEN_RATIO = _U64(0x9E3779B97F4A7C15)
_FIRST_MULTIPLIER = _U64(0xBF58476D1CE4E5B9)
_SECOND_MULTIPLIER = _U64(0x94D049BB133111EB)


def key_of(*parts: int | str) -> int:
    """Parts are hashed together, so seed 1's first epoch has nothing to do with seed 0's second."""
    return xxhash.xxh3_64_intdigest("/".join(map(str, parts)).encode())


def scramble(values: np.ndarray, key: int | np.ndarray) -> np.ndarray:
    """SplitMix64's output function, on uint64."""
    mixed = values * _GOLDEN_RATIO + _U64(key)
    mixed ^= mixed >> _U64(30)
    mixed *= _FIRST_MULTIPLIER
    mixed ^= mixed >> _U64(27)
    mixed *= _SECOND_MULTIPLIER
    mixed ^= mixed >> _U64(31)
    return mixed


def shuffled(count: int, key: int, start: int, stop: int) -> np.ndarray:
    """Places `start` to `stop` of a permutation of `range(count)`, at a cost that does not grow with `count`.

    The result may be a view of a cached array, so it must not be written to.
    """
    if start >= stop:
        return np.empty(0, np.int64)
    first_block, skipped = divmod(start, _BLOCK)
    last_block = (stop - 1) // _BLOCK
    blocks = [_block(count, key, number) for number in range(first_block, last_block + 1)]
    joined = blocks[0] if len(blocks) == 1 else np.concatenate(blocks)
    return joined[skipped : skipped + stop - start]


@lru_cache(256)
def _block(count: int, key: int, number: int) -> np.ndarray:
    return shuffled_at(count, key, np.arange(number * _BLOCK, min((number + 1) * _BLOCK, count)))


def shuffled_at(count: int, key: int, places: np.ndarray) -> np.ndarray:
    """Any places of the permutation that `shuffled` gives."""
    if count <= _BLOCK:  # a Feistel network this narrow would favour some orders
        return np.argsort(scramble(np.arange(count, dtype=_U64), key), kind="stable")[places]

    places = places.astype(_U64)
    # The network permutes the next power of two. What lands beyond `count` goes through it again.
    bits = (count - 1).bit_length()
    outside = np.arange(len(places))
    while len(outside):
        places[outside] = _feistel(places[outside], bits, key)
        outside = outside[places[outside] >= count]
    return places.astype(np.int64)


def _feistel(values: np.ndarray, bits: int, key: int) -> np.ndarray:
    """A permutation of the numbers of `bits` bits. For an odd `bits`, the halves swap widths each round."""
    right_bits = bits // 2
    left_bits = bits - right_bits
    left = values >> _U64(right_bits)
    right = values & _U64((1 << right_bits) - 1)
    for round_key in scramble(np.arange(_ROUNDS, dtype=_U64), key):
        noise = scramble(right, round_key) >> _U64(64 - left_bits)
        left, right = right, left ^ noise
        left_bits, right_bits = right_bits, left_bits
    return (left << _U64(right_bits)) | right


def shuffled_places(places: np.ndarray, counts: np.ndarray, keys: np.ndarray) -> np.ndarray:
    """Where each place goes under a permutation of its own: that of `range(count)` which its uint64 key chooses.

    It is a Feistel network on the rows and columns of a square. What lands beyond `count` goes through it again.
    """
    results = places.astype(_U64)
    limits = counts.astype(_U64)
    sides = np.ceil(np.sqrt(counts)).astype(_U64)
    round_keys = scramble(np.arange(_SQUARE_ROUNDS, dtype=_U64)[:, None], keys)
    outside = np.arange(len(places))
    while len(outside):
        side = sides[outside]
        row, column = np.divmod(results[outside], side)
        for round_key in round_keys[:, outside]:
            row, column = column, (row + scramble(column, round_key) % side) % side
        results[outside] = row * side + column
        outside = outside[results[outside] >= limits[outside]]
    return results.astype(np.int64)
