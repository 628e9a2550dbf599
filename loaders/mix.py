"""Mix: several datasets as one."""

import math
from collections.abc import Sequence
from fractions import Fraction

from loaders.batches import Batches
from loaders.schedules.mixed import MixedSchedule
from wds_tools.units import require_integer


class Mix(Batches):
    """Epochs of `steps` steps, each from one dataset, in proportion to `weights`.

    Every dataset cycles through its own epochs, and carries on where it was when the mix's next epoch begins.
    """

    def __init__(self, datasets: Sequence[Batches], weights: Sequence[float], *, steps: int, seed: int = 0) -> None:
        datasets = list(datasets)
        weights = [float(weight) for weight in weights]
        require_integer("steps", steps, 1)
        require_integer("seed", seed, -(1 << 63))
        are_usable = any(weights) and all(0 <= weight < math.inf for weight in weights)
        if len(weights) != len(datasets) or not are_usable:
            raise ValueError(f"Mix needs a weight for each dataset, none negative and not all 0, got {weights}")
        for dataset in datasets:
            if not isinstance(dataset, Batches) or len(dataset.pipeline) > 1 or dataset.repetitions != 1:
                raise ValueError("Mix takes ShardDatasets without stages. Chain the stages on the Mix instead.")
        # From their decimal text, so that 0.3 and 0.1 are exactly 3 to 1.
        exact_weights = tuple(Fraction(repr(weight)) for weight in weights)
        parts = [dataset.schedule for dataset in datasets]
        super().__init__(MixedSchedule(parts, exact_weights, int(steps), int(seed)))
