"""`skip_bad`: telling damage from an outage, finding a batch's damaged examples, and counting them."""

import warnings
from collections.abc import Callable, Iterator
from dataclasses import dataclass

import numpy as np

from loaders.order.base import Selection
from loaders.ranks import this_worker
from loaders.sharing import SharedValue
from wds_tools.errors import BeingReplacedError, DataError, StoreError
from wds_tools.processes import PerProcess


@dataclass(frozen=True)
class Damage:
    source: int  # its dataset's place in the schedule's `sources`
    epoch: int  # of that dataset
    example: int
    key: str
    reason: str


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
        self._counts: SharedValue[dict[tuple[int, ...], int]] | None = SharedValue({}) if limit else None

    def _count_with(self, damage: Damage, rank: int) -> int:
        number, workers = this_worker()
        this_pass = (rank, damage.epoch, workers)
        seen = self._seen.get().setdefault(this_pass, set())
        seen.add(damage.example)
        if workers <= 1 or self._counts is None:
            return len(seen)
        with self._counts.locked():
            recent = {key: count for key, count in self._counts.get().items() if abs(key[1] - damage.epoch) < 2}
            counts = recent | {(*this_pass, number): len(seen)}
            self._counts.set(counts)
        return sum(count for key, count in counts.items() if key[:3] == this_pass)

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
