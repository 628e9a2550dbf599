"""The one planner. A recipe's Fields go in; a CopyPlan comes out for each batch, with what its outputs will hold."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import torch

from loaders.planning.blocks import byte_copies
from loaders.planning.bounds import Bounds, ForEachBatch, UnevenError
from loaders.planning.copy_plan import CopyPlan
from loaders.planning.field import Field, checked_rows, in_its_tensor_table
from loaders.planning.lists import listed
from loaders.planning.masks import first_padded_axis, masks_of
from loaders.planning.nesting import Placeholder, flattened
from loaders.planning.outputs import Encoded
from loaders.planning.placement import place
from loaders.planning.stacking import Shape
from loaders.planning.tables import PlanTables
from wds_tools.dataset.table import distinct
from wds_tools.errors import DataError

_DECODED_GROWTH = 4  # a guess at how much larger members become, for bounding memory

Maker = Callable[[int], Any]  # gives one value of a batch, given that batch's number


@dataclass(slots=True)
class BatchPlan:
    """It holds no memory for the batch yet."""

    copy_plan: CopyPlan
    output_sizes: Sequence[int]
    finishing_bytes: int  # what decoding, padding and converting on the host will take besides
    decodes: bool
    makers: Mapping[Any, Maker]
    number: int  # among the batches that were planned together

    def values(self) -> dict[Any, Any]:
        """The flat batch, with a Stacked, Unpadded or Encoded in place of each Field. Any thread may ask for it."""
        return {name: make(self.number) for name, make in self.makers.items()}


def plan_batch(recipe_plan: Mapping[str, Any], *, stored_bytes_only: bool = False) -> BatchPlan:
    """With `stored_bytes_only`, padding and widening are left for the device, so that less crosses the bus."""
    (plan,) = plan_batches(recipe_plan, Bounds([1]), stored_bytes_only=stored_bytes_only)
    return plan


def plan_batches(recipe_plan: Mapping[str, Any], bounds: Bounds, *, stored_bytes_only: bool = False) -> list[BatchPlan]:
    """`plan_batch`, for a recipe's plan that has the examples of several batches.

    Each of its Fields, arrays and lists must then have a row for each example. It may raise an UnevenError.
    """
    flat = flattened(recipe_plan)
    decodes = any(isinstance(value, Field) and value.decode for value in flat.values())
    planner = _Planner(bounds, stored_bytes_only and not decodes)  # decoding is on the host, and so then is the rest
    for name, value in flat.items():
        if not isinstance(value, Field):
            planner.add_value(name, value)
        elif value.decode:
            planner.add_encoded(name, in_its_tensor_table(value), value.decode)
        else:
            _refuse_clashes(name, value, recipe_plan)
            planner.add_tensor(name, in_its_tensor_table(value))
    return planner.batch_plans(decodes)


def _refuse_clashes(name: Any, field: Field, recipe_plan: Mapping[Any, Any]) -> None:
    for key in (field.length, field.mask, *field.masks):
        if isinstance(recipe_plan.get(key), Field):
            raise ValueError(f"The mask or length of {name} is called {key}, as a field is. Rename one.")


def _as_tensor_if_array(value: Any) -> Any:
    return torch.from_numpy(np.array(value)) if isinstance(value, np.ndarray) else value


def _own_rows(values: Any, bounds: Bounds, batch: int) -> Any:
    """A copy, so that no batch keeps or changes another's."""
    rows = values[bounds.examples_of(batch)]
    return rows.clone() if isinstance(rows, torch.Tensor) else _as_tensor_if_array(rows)


class _Planner:
    """Collects the values and the rows of all fields. Each field gets an output of its own."""

    def __init__(self, bounds: Bounds, stored_bytes_only: bool) -> None:
        self._bounds = bounds
        self._stored_bytes_only = stored_bytes_only
        self._tables = PlanTables()
        self._makers: dict[Any, Maker] = {}
        self._output_sizes: list[list[int]] = []  # by output, and then by batch
        self._finishing_bytes = np.zeros(bounds.count, np.int64)

    def batch_plans(self, decodes: bool) -> list[BatchPlan]:
        sizes = list(zip(*self._output_sizes, strict=True)) or [()] * self._bounds.count
        finishing_bytes = self._finishing_bytes.tolist()
        return [
            BatchPlan(copy_plan, sizes[number], finishing_bytes[number], decodes, self._makers, number)
            for number, copy_plan in enumerate(self._tables.copy_plans(self._bounds))
        ]

    def add_value(self, name: Any, value: Any) -> None:
        if isinstance(value, ForEachBatch):
            self._makers[name] = list(map(_as_tensor_if_array, value.values)).__getitem__
        elif self._bounds.count > 1 and isinstance(value, np.ndarray | torch.Tensor | list):
            self._makers[name] = partial(_own_rows, value, self._bounds)
        else:
            same_for_all = _as_tensor_if_array(value)
            self._makers[name] = lambda batch: same_for_all

    def add_tensor(self, name: Any, field: Field) -> None:
        bounds = self._bounds
        if bounds.count == 1:  # a field of a single batch may have any number of rows
            bounds = Bounds([np.size(field.rows)])
        shown_name = name if isinstance(name, str) else field.tensor
        placement, samples = place(shown_name, field, len(self._output_sizes), bounds, self._stored_bytes_only)

        self._output_sizes.append(placement.sizes)
        self._finishing_bytes += placement.finishing_bytes()
        self._tables.add_copies(field, samples, placement.copies, bounds.batch_of[placement.examples])
        for fills in placement.fills:
            self._tables.add_fills(fills.rows, bounds.batch_of[fills.examples])

        if field.as_list:
            self._add_list(name, placement.result, lambda n: placement.stacking.own_shapes(bounds.examples_of(n)))
        else:
            self._makers[name] = placement.result
        if field.length:
            self.add_value(field.length, placement.stacking.kept[:, first_padded_axis(field)])
        for key, mask in masks_of(field, placement).items():
            if field.as_list:
                self._add_list(key, mask.of_batch, mask.own_shapes)
            else:
                self._makers[key] = mask.of_batch

    def _add_list(self, name: Any, flat_tensor: Maker, shapes: Callable[[int], list[Shape]]) -> None:
        """The tensor goes into the batch as a part, of which the list is built."""
        part = Placeholder(-len(self._makers) - 1)  # the recipe's own parts count up from 0
        self._makers[part] = flat_tensor
        self._makers[name] = lambda batch: listed(part, shapes(batch))

    def add_encoded(self, name: Any, field: Field, decode: Callable[[memoryview, str], Any]) -> None:
        """A negative row stands for an example that has no member."""
        if self._bounds.count > 1:
            raise UnevenError
        table = field.table
        stored = table.stored(field.tensor)
        rows = checked_rows(field, may_be_negative=True)
        samples = table.first[np.maximum(rows, 0)]

        codes, code_of = distinct(stored.types.codes[samples].tolist())
        has_type = np.array([bool(stored.types.text(code)) for code in codes])
        is_present = has_type[code_of] & (rows >= 0)
        if not field.optional and not is_present.all():
            row = rows[is_present.argmin()]
            whose = f"clip {table.ids([row])[0]}" if row >= 0 else "an example"
            raise DataError(f"{table.name}: {whose} has no {field.tensor}.")

        examples = is_present.nonzero()[0]
        samples = samples[examples]
        sizes = stored.size[samples]
        offsets = sizes.cumsum() - sizes
        output = len(self._output_sizes)
        self._output_sizes.append([int(sizes.sum())])
        self._finishing_bytes += _DECODED_GROWTH * sizes.sum()
        self._tables.add_copies(field, samples, byte_copies(output, sizes, offsets), np.zeros_like(examples))
        encoded = Encoded(
            output=output,
            field=field,
            decode=decode,
            count=len(rows),
            examples=examples,
            samples=samples,
            offsets=offsets,
            sizes=sizes,
        )
        self.add_value(name, encoded)
