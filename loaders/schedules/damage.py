"""`skip_bad`: telling damage from an outage, finding a batch's damaged examples, and counting them."""

import warnings
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from loaders.order.base import Selection
from loaders.schedules.ranks import this_worker
from loaders.schedules.shared_numbers import SharedNumbers
from wds_tools.errors import BeingReplacedError, DataError, StoreError
from wds_tools.processes import PerProcess

_ROWS = 1024  # one for each worker that shares a tally


@dataclass(frozen=True)
class Damage:
    source: int  # in a mix, the number of its dataset
    epoch: int  # of that dataset
    example: int
    key: str
    reason: str


class Mended(NamedTuple):
    """A batch on its way to the process that counts damage."""

    batch: Any
    damages: tuple[Damage, ...]


def _causes(error: BaseException | None) -> Iterator[BaseException]:
    while error:
        yield error
        error = error.__cause__


def is_damage(error: Exception) -> bool:
    """Whether the bytes arrived and were wrong. A decoder may also fail for want of a library or of a file."""
    if not isinstance(error, DataError) or isinstance(error, StoreError | BeingReplacedError):
        return False
    for cause in _causes(error):
        if isinstance(cause, ImportError) or (isinstance(cause, OSError) and cause.errno):
            return False
    return True


def find_damage(selection: Selection, read: Callable[[Selection], object]) -> dict[int, str]:
    """What is wrong, by place in the batch. Halving keeps the reads few when one of many examples is damaged."""
    reasons = {}
    suspects = [np.arange(len(selection.numbers))]
    while suspects:
        places = suspects.pop()
        try:
            read(selection.take(places))
        except DataError as error:
            if not is_damage(error):
                raise
            if len(places) == 1:
                reasons[int(places[0])] = str(error)
            else:
                suspects += reversed(np.array_split(places, 2))
    return reasons


class Tally:
    """The damaged examples of one dataset that this rank has been handed in each epoch.

    A Loader counts in the training process. A stock loader's workers count for themselves, and add up their counts.
    """

    def __init__(self, limit: int) -> None:
        self._limit = limit
        self._seen: PerProcess[dict[tuple[int, ...], set[int]]] = PerProcess(dict)
        self._counts = SharedNumbers(_ROWS * 4) if limit else None

    def _count_with(self, damage: Damage, rank: int) -> int:
        number, workers = this_worker()
        this_pass = (rank, damage.epoch, workers)
        seen = self._seen.get().setdefault(this_pass, set())
        seen.add(damage.example)
        if workers <= 1 or self._counts is None:
            return len(seen)
        rows = self._counts.in_place().reshape(_ROWS, 4)  # a pass's rank, epoch and workers; and a count
        rows[(rank * workers + number) % _ROWS] = (*this_pass, len(seen))
        return int(rows[(rows[:, :3] == this_pass).all(axis=1), 3].sum())

    def report(self, damage: Damage, rank: int) -> None:
        count = self._count_with(damage, rank)
        if count > self._limit:
            raise DataError(
                f"{damage.key} is damaged example number {count} of rank {rank} in epoch {damage.epoch}, and "
                f"skip_bad={self._limit} allows no more. {damage.reason}"
            )
        warnings.warn(
            f"Skipped {damage.key}, which is damaged ({count} of skip_bad={self._limit} for rank {rank} in epoch "
            f"{damage.epoch}). {damage.reason}",
            stacklevel=1,
        )
