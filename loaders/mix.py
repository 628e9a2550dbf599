"""Mix: several datasets as one."""

import math
from collections.abc import Sequence
from fractions import Fraction
from functools import lru_cache
from typing import Any

import numpy as np
import xxhash

from loaders.assembly import Located
from loaders.batches import Batches
from loaders.hashing import key_of, shuffled
from loaders.position import Place
from loaders.state import describe
from wds_tools.units import require_integer

_BLOCK_STEPS = 1024


def _quotas(weights: tuple[Fraction, ...], steps: int) -> np.ndarray:
    """How many of the first `steps` steps each dataset has had. No count ever falls as `steps` rises."""
    counts, rest = [], sum(weights)
    for weight in weights:
        counts.append(math.floor(steps * weight / rest + Fraction(1, 2)) if weight else 0)
        steps, rest = steps - counts[-1], rest - weight
    return np.array(counts)


@lru_cache(16)
def _block(weights: tuple[Fraction, ...], seed: int, start: int, stop: int) -> list[tuple[int, int]]:
    """For each step from `start` to `stop`: its dataset, and how many steps that dataset has had before."""
    before = _quotas(weights, start)
    owners = np.repeat(np.arange(len(weights)), _quotas(weights, stop) - before)
    steps = []
    for owner in owners[shuffled(stop - start, key_of("mix", seed, start), 0, stop - start)].tolist():
        steps.append((owner, int(before[owner])))
        before[owner] += 1
    return steps


class Mix(Batches):
    """Epochs of `steps` steps, each from one dataset, in proportion to `weights`.

    Every dataset cycles through its own epochs, and carries on where it was when the mix's next epoch begins.
    """

    def __init__(self, datasets: Sequence[Batches], weights: Sequence[float], *, steps: int, seed: int = 0) -> None:
        super().__init__()
        self._datasets, weights = list(datasets), [float(weight) for weight in weights]
        require_integer("steps", steps, 1)
        require_integer("seed", seed, -(1 << 63))
        if (
            len(weights) != len(self._datasets)
            or not all(0 <= weight < math.inf for weight in weights)
            or not any(weights)
        ):
            raise ValueError(f"Mix needs a weight for each dataset, none negative and not all 0, got {weights}")
        for dataset in self._datasets:
            if not isinstance(dataset, Batches) or len(dataset.pipeline) > 1 or dataset.repetitions != 1:
                raise ValueError("Mix takes ShardDatasets without stages. Chain the stages on the Mix instead.")
        self._weights = tuple(Fraction(repr(weight)) for weight in weights)
        self._steps, self._seed = int(steps), int(seed)

    def _steps_after(self, place: Place) -> int:
        return max(self._steps - place.consumed, 0)

    def _advance(self, place: Place, steps: int) -> Place:
        return place._replace(consumed=place.consumed + steps)

    def _plan(self, place: Place, step: int) -> Located:
        epoch_start, (number, offset) = place.epoch * self._steps, divmod(place.consumed + step, _BLOCK_STEPS)
        start = epoch_start + number * _BLOCK_STEPS
        owner, had = _block(self._weights, self._seed, start, min(start + _BLOCK_STEPS, epoch_start + self._steps))[
            offset
        ]
        dataset = self._datasets[owner]
        epoch, own_step = divmod(had, dataset._steps_after(Place()))
        return dataset._plan(Place(epoch), own_step)

    def _run(self, revision: int) -> dict[str, Any]:
        runs = [dataset._run(0) for dataset in self._datasets]
        sizes = [(dataset._advance(Place(), 1).consumed, len(dataset)) for dataset in self._datasets]
        each = {
            name: describe([run[name] for run in runs]) for name in ("dataset", "split", "recipe", "where", "shuffle")
        }
        digest = xxhash.xxh3_64_hexdigest(describe([run["steps"] for run in runs]).encode())
        shares = describe([str(weight / sum(self._weights)) for weight in self._weights])
        steps = f"{self._steps} with weights {shares}; global batches and lengths {describe(sizes)}; {digest}"
        return each | {"seed": f"{self._seed} over {describe([run['seed'] for run in runs])}", "steps": steps}

    def _revision(self) -> int:
        return 1

    def _ranks(self) -> tuple[int, int]:
        ranks = {dataset._ranks() for dataset in self._datasets}
        if len(ranks) > 1:
            raise ValueError(f"The datasets of a Mix must agree on (rank, world_size), but have {sorted(ranks)}.")
        return ranks.pop()

    def _is_remote(self) -> bool:
        return any(dataset._is_remote() for dataset in self._datasets)

    def _is_shuffled(self) -> bool:
        return True
