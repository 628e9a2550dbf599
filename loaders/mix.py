"""Mix: several datasets as one."""

from collections.abc import Mapping, Sequence

from loaders.batches import Batches
from loaders.mix_schedule import MixSchedule
from loaders.order.cursor import Weights
from loaders.order.turns import Turns, are_usable
from wds_tools.units import require_integer

_NESTED = "The weights of a Mix inside another Mix cannot be changed. Put all the datasets in one Mix."


def _checked(weights: Sequence[float], count: int) -> Weights:
    if isinstance(weights, Mapping):  # its keys would be taken for the weights
        raise ValueError(f"Mix needs a weight for each dataset, as a list in their order, got {weights}")
    numbers = [float(weight) for weight in weights]
    if len(numbers) != count or not are_usable(numbers):
        raise ValueError(f"Mix needs a weight for each dataset, none negative and not all 0, got {numbers}")
    return tuple(numbers)


class Mix(Batches):
    """Epochs of `steps` steps, each from one dataset, in proportion to `weights`.

    Every dataset cycles through its own epochs, and carries on where it was when the mix's next epoch begins.
    """

    schedule: MixSchedule

    def __init__(self, datasets: Sequence[Batches], weights: Sequence[float], *, steps: int, seed: int = 0) -> None:
        datasets = list(datasets)
        require_integer("steps", steps, 1)
        require_integer("seed", seed, -(1 << 63))
        turns = Turns(first_weights=_checked(weights, len(datasets)), epoch_steps=int(steps), seed=int(seed))
        for dataset in datasets:
            if not isinstance(dataset, Batches) or dataset.has_stages:
                raise ValueError("Mix takes ShardDatasets without stages. Chain the stages on the Mix instead.")
            if dataset.epochs.current.mixture or dataset.epochs.outlook.next_weights:
                raise ValueError(_NESTED)
        for dataset in datasets:
            dataset.schedule.is_in_a_mix = True
        super().__init__(MixSchedule([dataset.schedule for dataset in datasets], turns))

    def set_weights(self, weights: Sequence[float]) -> None:
        """They hold from the next pass on, for every loader of this mix. Each dataset goes on from where it was."""
        if self.schedule.is_in_a_mix:
            raise ValueError(_NESTED)
        self.epochs.choose_weights(_checked(weights, len(self.schedule.parts)))
