"""`skip_bad`: choosing the good example that takes the place of a batch's damaged ones."""

from collections.abc import Callable
from dataclasses import replace

import numpy as np

from loaders.examples.order_inputs import OrderInputs
from loaders.examples.settings import Settings
from loaders.order.base import Selection
from loaders.order.cursor import Batching
from loaders.order.hashing import key_of, shuffled

_MOST_TRIES = 64  # among the examples outside the batch, each of which has to be read


class StandIns:
    """The choice depends on the batch and on the damage alone, so it is the same in every process and every run."""

    def __init__(self, order_inputs: OrderInputs, settings: Settings, batching: Batching) -> None:
        self._settings = settings
        self._count = order_inputs.count
        self._buckets = order_inputs.buckets(batching).of_examples if batching.bucket else None
        self._tokens = order_inputs.tokens(packed=batching.pack) if batching.max_tokens else None
        self._is_wanted = None if order_inputs.weights is None else order_inputs.weights > 0

    def mended(self, selection: Selection, is_damaged: np.ndarray, is_good: Callable[[int], bool]) -> Selection | None:
        """The batch without its damaged examples, or None if no good one was found. `is_good` reads an example."""
        fits = self._fitting(selection, is_damaged)
        good_places = np.flatnonzero(~is_damaged)
        in_batch = selection.numbers[good_places]
        in_batch = in_batch[fits[in_batch]]
        stand_in = int(in_batch[0]) if len(in_batch) else self._search(fits, selection, is_good)
        if stand_in is not None:
            return _replaced(selection, is_damaged, stand_in)
        if len(good_places):  # a pack that has no room for any other example
            return selection.take(good_places)

        # Nothing of the batch's shape is good. One example of another shape takes the least memory.
        stand_in = self._search(self._wanted(), selection, is_good)
        if stand_in is None:
            return None
        filled = _replaced(selection, is_damaged, stand_in)
        return filled if self._settings.even else filled.take(np.array([0]))

    def _wanted(self) -> np.ndarray:
        return np.ones(self._count, bool) if self._is_wanted is None else self._is_wanted.copy()

    def _fitting(self, selection: Selection, is_damaged: np.ndarray) -> np.ndarray:
        """True for the examples that would keep the batch in its bucket and within its budget."""
        fits = self._wanted()
        if self._buckets is not None:
            fits &= self._buckets == self._buckets[selection.numbers[0]]
        budget = self._settings.max_tokens
        if self._tokens is None or budget is None:
            return fits
        if self._settings.pack:
            used = int(self._tokens[selection.numbers[~is_damaged]].sum())
            most_tokens = (budget - used) // int(is_damaged.sum())
        else:
            most_tokens = budget // len(is_damaged)
        return fits & (self._tokens <= np.int64(most_tokens))

    def _search(self, allowed: np.ndarray, selection: Selection, is_good: Callable[[int], bool]) -> int | None:
        candidates = np.flatnonzero(allowed)
        key = key_of(self._settings.seed, "stand-in", selection.epoch, int(selection.numbers[0]))
        tried = candidates[shuffled(len(candidates), key, 0, min(len(candidates), _MOST_TRIES))]
        return next(filter(is_good, tried.tolist()), None)


def _replaced(selection: Selection, is_damaged: np.ndarray, stand_in: int) -> Selection:
    """A stand-in from the same batch also takes its copy number, and so the very draws that were found to be good."""
    numbers = np.where(is_damaged, stand_in, selection.numbers)
    copies = selection.copies
    if copies is not None:
        own_copies = copies[(selection.numbers == stand_in) & ~is_damaged]
        copies = np.where(is_damaged, own_copies[0] if len(own_copies) else 0, copies)
    return replace(selection, numbers=numbers, filler=selection.filler | is_damaged, copies=copies)
