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
    """Takes each step from one of several datasets, as in `Mix([images, videos], [3, 1], steps=1000)`.

    It stands wherever a dataset does. Each dataset cycles through its own epochs, and one that stands twice gets two
    orders. A batch gains `__source__`, an int64 for each example: the place of its dataset in the list.

    Args:
        datasets: ShardDatasets, or other mixes. A resumed run may have more at the end, and then its weights hold.
        weights: The datasets' shares of the steps, which hold in every epoch. A state has those that were set later, so
            give a resumed run its first ones.
        steps: The length of an epoch.
        seed: It fixes the order of the datasets' turns.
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
        """Change the shares from the next pass on, for every loader. Each dataset goes on from where it was.

        Weights that are set during a pass wait for the end of its epoch, also if that pass is resumed. Loading a state
        replaces any earlier weights, and a later call wins, so to change them in mid-epoch, load a state and then call
        this. It is refused for a mix inside another mix, and under torchdata's StatefulDataLoader if that has workers
        or is about to load a state.

        Args:
            weights: One for each dataset.
        """
        if self.schedule.is_in_a_mix:
            raise ValueError(_NESTED)
        self.epochs.choose_weights(_checked(weights, len(self.schedule.parts)))
