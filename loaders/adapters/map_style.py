"""`as_map`: a dataset's examples or batches by their numbers, for a trainer that brings its own sampler."""

import operator
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch.utils.data import Dataset

from loaders.adapters.accelerate import PreparedEpochs
from loaders.epochs import Epochs
from loaders.order.base import Selection
from loaders.order.cursor import Cursor
from loaders.pipeline import read_each, read_now, read_step
from loaders.planning.field import Built
from loaders.ranks import Rank
from loaders.recipes.recipe import Recipe
from loaders.schedule import Step
from loaders.split_schedule import SplitSchedule
from wds_tools.units import require_integer

_FRESH_EPOCHS = 1 << 62


def _without_batch_axis(value: Any) -> Any:
    """Of a batch of one. torch cannot collate None, so such values are left out."""
    if isinstance(value, Mapping):
        values = {name: _without_batch_axis(each) for name, each in value.items()}
        return {name: each for name, each in values.items() if each is not None}
    if isinstance(value, torch.Tensor):
        return value[0] if value.shape[:1] == (1,) else value
    if not isinstance(value, list | tuple):
        return value
    is_nesting = len(value) != 1 or isinstance(value[0], torch.Tensor | Mapping | list | tuple)
    return [_without_batch_axis(each) for each in value] if is_nesting else value[0]


def _is_meta(name: str, value: Any) -> bool:
    """The clip's own, or a partner's."""
    return name == "meta" or (name.endswith(".meta") and isinstance(value, dict))


def _item(plan: dict[str, Any], batch: dict[str, Any], recipe: Recipe) -> dict[str, Any]:
    """A list has an item for each example, except in a Built value, where it may be part of the nesting."""
    item = {}
    for name, value in batch.items():
        is_built = isinstance(plan.get(name), Built)
        if is_built and not recipe.has_batch_axis:
            item[name] = value
        elif isinstance(value, list) and len(value) == 1 and not is_built:
            item[name] = value[0]
        else:
            item[name] = _without_batch_axis(value)
    # Metadata differs from clip to clip in ways that torch cannot collate.
    return {name: value for name, value in item.items() if not _is_meta(name, value) and value is not None}


class _ByNumber(Dataset[dict[str, Any]]):
    def __init__(self, schedule: SplitSchedule, epochs: Epochs) -> None:
        self._schedule = schedule
        self._epochs = epochs
        self._prepared = PreparedEpochs(epochs)

    def set_epoch(self, epoch: int) -> None:
        """The same as the dataset's. From now on draws follow the epoch, also in running workers."""
        require_integer("epoch", epoch, 0)
        self._prepared.choose(int(epoch))

    def _chosen_epoch(self) -> int | None:
        outlook = self._epochs.outlook
        return outlook.standing.start.epoch if outlook.epoch_calls else None

    def _epoch_of_draws(self) -> int:
        """Until one is chosen, each item has its own, from torch's generator."""
        epoch = self._chosen_epoch()
        return int(torch.randint(_FRESH_EPOCHS, ())) if epoch is None else epoch


def _checked(number: int, count: int, noun: str) -> int:
    number = operator.index(number)
    if not -count <= number < count:
        raise IndexError(f"There are {count:,} {noun}, so no item {number}.")
    return number % count


class MapOfExamples(_ByNumber):
    """Item i is row i of `ShardDataset.examples()`."""

    def __init__(self, schedule: SplitSchedule, epochs: Epochs) -> None:
        if schedule.settings.weights is not None:
            raise ValueError(
                "as_map() leaves the choice of examples to your sampler, so it cannot be used with weights. "
                "Give the column from examples() to torch's WeightedRandomSampler, or pass batches=True."
            )
        super().__init__(schedule, epochs)

    def __len__(self) -> int:
        return len(self._schedule.catalog().examples)

    def _plan(self, number: int) -> dict[str, Any]:
        numbers = np.array([_checked(number, len(self), "examples")])
        selection = Selection(numbers=numbers, filler=np.zeros(1, bool), epoch=self._epoch_of_draws())
        return self._schedule.catalog().plan(selection, may_pack=False)

    def __getitem__(self, number: int) -> dict[str, Any]:
        plan = self._plan(number)
        return _item(plan, read_now(self._schedule, plan), self._schedule.catalog().recipe)

    def __getitems__(self, numbers: Sequence[int]) -> list[dict[str, Any]]:
        """A DataLoader asks for a whole batch in this way, so its requests to a store overlap."""
        plans = list(map(self._plan, numbers))
        batches = read_each(self._schedule, plans)
        recipe = self._schedule.catalog().recipe
        return [_item(plan, batch, recipe) for plan, batch in zip(plans, batches, strict=True)]


class MapOfBatches(_ByNumber):
    """Item i is batch i of the epoch for a single rank. Until an epoch is chosen, the batches are those of epoch 0."""

    def __len__(self) -> int:
        return self._schedule.epoch_steps(1)

    def __getitem__(self, number: int) -> dict[str, Any]:
        schedule = self._schedule
        cursor = schedule.settled(Cursor(self._chosen_epoch() or 0), 1)
        step = schedule.steps_after(cursor, Rank(0, 1))(_checked(number, schedule.length(cursor), "batches"))
        selection = replace(step.selection, epoch=self._epoch_of_draws())
        return read_step(schedule, Step(schedule, step.catalog, selection, schedule.reader))
