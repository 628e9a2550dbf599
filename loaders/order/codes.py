"""Arrays with a value for each of many millions of examples, made a chunk at a time and kept in few bytes."""

from collections.abc import Callable, Iterator, Sequence

import numpy as np

CHUNK = 1 << 20
_PIECE = 1 << 14
_WIDEST_TABLE = 1 << 22
_SIGNED_TYPES = (np.int8, np.int16, np.int32, np.int64)


def in_pieces(stop: int) -> Iterator[np.ndarray]:
    """The numbers below `stop`, in pieces that fit the processor's cache."""
    return (np.arange(start, min(start + _PIECE, stop)) for start in range(0, stop, _PIECE))


def runs_from(starts: np.ndarray, lengths: np.ndarray) -> np.ndarray:
    """For each start, so many numbers from it up. The runs lie end to end."""
    before = lengths.cumsum() - lengths
    return np.arange(lengths.sum()) + (starts - before).repeat(lengths)


def narrowed(values: np.ndarray) -> np.ndarray:
    """Whole numbers in the smallest signed type that holds them."""
    reach = max(int(values.max(initial=0)), -int(values.min(initial=0)))
    return values.astype(next(each for each in _SIGNED_TYPES if reach <= np.iinfo(each).max), copy=False)


def by_chunks(function: Callable[..., np.ndarray], *columns: np.ndarray) -> np.ndarray:
    """`narrowed(function(*columns))`, for a function that treats each row by itself. Its temporaries stay small."""
    results = []
    for start in range(0, max(len(columns[0]), 1), CHUNK):
        chunks = [column[start : start + CHUNK] for column in columns]
        results.append(narrowed(function(*chunks)))
    return np.concatenate(results)


def _ranks(values: np.ndarray) -> np.ndarray:
    """The place of each value among the different values, in rising order."""
    if values.dtype.kind not in "biu" or values.min() < -_WIDEST_TABLE or values.max() > _WIDEST_TABLE:
        return by_chunks(np.unique(values).searchsorted, values)
    least = int(values.min())
    is_present = np.zeros(int(values.max()) - least + 1, bool)
    for start in range(0, len(values), CHUNK):
        is_present[values[start : start + CHUNK].astype(np.int64) - least] = True
    rank_of = is_present.cumsum() - 1
    return by_chunks(lambda chunk: rank_of[chunk.astype(np.int64) - least], values)


def _paired(major: np.ndarray, minor: np.ndarray) -> np.ndarray:
    radix = int(minor.max()) + 1
    return by_chunks(lambda high, low: high.astype(np.int64) * radix + low, major, minor)


def joint_codes(count: int, columns: Sequence[np.ndarray]) -> np.ndarray:
    """Numbers from 0 up that are equal where all the columns are. They sort as `np.lexsort(columns)` does."""
    joint = np.zeros(count, np.int8)
    for column in columns:
        if column.min() != column.max():
            joint = _ranks(_paired(_ranks(column), joint))
    return joint


def lined_up(codes: np.ndarray) -> np.ndarray:
    """The rows by rising code, and otherwise in their own order."""
    rows = codes.argsort(kind="stable")
    return rows.astype(np.int32) if len(rows) < 1 << 31 else rows
