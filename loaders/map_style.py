"""`as_map`: a dataset's examples one by one, for a trainer that brings its own sampler and collate function."""

import operator
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch.utils.data import Dataset

from loaders.order.base import Selection
from loaders.planning.field import Built
from loaders.recipes.base import Recipe
from loaders.schedules.shared_epoch import SharedEpoch
from loaders.schedules.split import SplitSchedule
from wds_tools.units import require_integer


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


def _item(plan: dict[str, Any], batch: dict[str, Any], recipe: Recipe) -> dict[str, Any]:
    """A list has an item for each example, except in a Built value, where it may be part of the nesting."""
    item = {}
    for name, value in batch.items():
        is_built = isinstance(plan.get(name), Built)
        if is_built and not getattr(recipe, "has_batch_axis", True):
            item[name] = value
        elif isinstance(value, list) and len(value) == 1 and not is_built:
            item[name] = value[0]
        else:
            item[name] = _without_batch_axis(value)
    # Metadata differs from clip to clip in ways that torch cannot collate.
    return {name: value for name, value in item.items() if name != "meta" and value is not None}


class MapStyle(Dataset[dict[str, Any]]):
    """Item i is row i of `ShardDataset.examples()`, with the draws that it has in the dataset's epoch."""

    def __init__(self, schedule: SplitSchedule, shared_epoch: SharedEpoch) -> None:
        if schedule.catalog().settings.weights is not None:
            raise ValueError(
                "as_map() leaves the choice of examples to your sampler, so it cannot be used with weights. "
                "Give the column from examples() to torch's WeightedRandomSampler."
            )
        self._schedule = schedule
        self._recipe = schedule.catalog().settings.recipe
        self._shared_epoch = shared_epoch

    def __len__(self) -> int:
        return len(self._schedule.catalog().examples)

    def set_epoch(self, epoch: int) -> None:
        """The same as the dataset's. Draws follow the epoch, also in running workers."""
        require_integer("epoch", epoch, 0)
        self._shared_epoch.announce(int(epoch))

    def _plan(self, number: int) -> dict[str, Any]:
        number = operator.index(number)
        if not -len(self) <= number < len(self):
            raise IndexError(f"There are {len(self):,} examples, so no example {number}.")
        numbers = np.array([number % len(self)])
        selection = Selection(numbers=numbers, filler=np.zeros(1, bool), epoch=self._shared_epoch.epoch_now())
        return self._schedule.catalog().plan(selection, may_pack=False)

    def __getitem__(self, number: int) -> dict[str, Any]:
        plan = self._plan(number)
        return _item(plan, self._schedule.read_now(plan), self._recipe)

    def __getitems__(self, numbers: Sequence[int]) -> list[dict[str, Any]]:
        """A DataLoader asks for a whole batch in this way, so its requests to a store overlap."""
        plans = list(map(self._plan, numbers))
        batches = self._schedule.read_each(plans)
        return [_item(plan, batch, self._recipe) for plan, batch in zip(plans, batches, strict=True)]
