"""Working out a rank's next full batches together, as that costs little more than one."""

from collections.abc import Callable

import numpy as np

_PLACES = 4096


class BatchesAhead:
    """For an order whose progress counts places, of which each step takes `step_size`."""

    def __init__(self, count: int, step_size: int) -> None:
        self._count = count
        self._step_size = step_size
        self._batches: dict[tuple[int, int, int], np.ndarray] = {}  # by epoch, progress and rank

    def is_full(self, consumed: int) -> bool:
        return consumed + self._step_size <= self._count

    def known(self, epoch: int, consumed: int, rank: int) -> np.ndarray | None:
        return self._batches.get((epoch, consumed, rank))

    def work_out(
        self, epoch: int, consumed: int, rank: int, places: np.ndarray, arranged: Callable[[np.ndarray], np.ndarray]
    ) -> np.ndarray:
        """`arranged(places)`, where those are the rank's in this step. Each later step has them `step_size` further."""
        full_steps = range(consumed, self._count - self._step_size + 1, self._step_size)
        starts = full_steps[: max(_PLACES // len(places), 1)]
        unarranged = places + (np.array(starts) - consumed)[:, None]
        batches = arranged(unarranged.ravel()).reshape(len(starts), -1)
        self._batches = {(epoch, start, rank): batch for start, batch in zip(starts, batches, strict=True)}
        return batches[0]
