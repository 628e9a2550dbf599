"""The one planner. A recipe's Fields go in; a CopyPlan comes out, with what its outputs will hold."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from loaders.planning import copy_plan as column
from loaders.planning.blocks import byte_copies
from loaders.planning.copy_plan import NO_READS, CopyPlan, StoredField, join_blocks
from loaders.planning.field import Built, Field, checked_rows, in_its_holder, mask_and_length
from loaders.planning.lists import listed
from loaders.planning.nesting import Part, flattened
from loaders.planning.outputs import Encoded
from loaders.planning.placement import Placement, place
from loaders.planning.stacking import Shape, Stacking
from wds_tools.dataset.table import distinct
from wds_tools.errors import DataError


@dataclass(frozen=True, slots=True)
class BatchPlan:
    """It holds no memory for the batch yet."""

    values: dict[Any, Any]  # the flat batch, with a Stacked, Packed or Encoded in place of each Field
    copy_plan: CopyPlan
    output_sizes: list[int]
    decodes: bool


def plan_batch(recipe_plan: Mapping[str, Any], *, stored_bytes_only: bool = False) -> BatchPlan:
    """With `stored_bytes_only`, padding and widening are left for the device, so that less crosses the bus."""
    flat: Mapping[Any, Any] = flattened(recipe_plan)
    decodes = any(isinstance(value, Field) and value.decode for value in flat.values())
    planner = _Planner(stored_bytes_only and not decodes)  # decoding is done on the host, and so then is the rest
    values: dict[Any, Any] = {}
    for name, value in flat.items():
        if isinstance(value, np.ndarray):
            values[name] = torch.from_numpy(np.array(value))
        elif not isinstance(value, Field):
            values[name] = value
        elif value.decode:
            values[name] = planner.add_encoded(in_its_holder(value), value.decode)
        else:
            placement = planner.add_tensor(name if isinstance(name, str) else value.tensor, in_its_holder(value))
            if value.as_list:
                values[name] = _as_list(values, placement.result, placement.stacking.own_shapes())
                added = _listed_masks(values, value, placement.stacking)
            else:
                values[name] = placement.result
                added = _masks(value, placement.stacking)
            for key in added:
                if isinstance(recipe_plan.get(key), Field):
                    raise ValueError(f"The mask or length of {name} is called {key}, as a field is. Rename one.")
            values.update(added)
    return BatchPlan(values, planner.copy_plan(), planner.output_sizes, decodes)


def _as_list(values: dict[Any, Any], flat_tensor: Any, shapes: list[Shape]) -> Built:
    """The tensor goes into the batch as a part, of which the list is built."""
    part = Part(-len(values) - 1)  # the recipe's own parts count up from 0
    values[part] = flat_tensor
    return listed(part, shapes)


def _masks(field: Field, stacking: Stacking) -> dict[str, torch.Tensor]:
    """The masks and the length that a field adds to its batch."""
    shape = stacking.shape or (1,)
    added = {}
    if field.mask or field.length:
        axis = next(iter(field.pad_to), 0)
        added = mask_and_length(field, stacking.kept[:, axis], shape[axis])
    for key, axis in field.masks.items():
        is_real = np.arange(shape[axis]) < stacking.kept[:, axis, None]
        if field.blank is not None:
            is_real[np.asarray(field.blank, bool)] = False
        added[key] = torch.from_numpy(is_real)
    return added


def _listed_masks(values: dict[Any, Any], field: Field, stacking: Stacking) -> dict[str, Any]:
    """`_masks` for a field that is a list. Each example's mask is as long as that example."""
    added: dict[str, Any] = _masks(field, stacking)
    axes = dict(field.masks)
    if field.mask:
        axes[field.mask] = next(iter(field.pad_to), 0)
    for key, mask in added.items():
        if key in axes:
            lengths = stacking.kept[:, axes[key]]
            is_own = torch.from_numpy(np.arange(mask.shape[1]) < lengths[:, None])
            added[key] = _as_list(values, mask[is_own], [(length,) for length in lengths.tolist()])
    return added


class _Planner:
    """Collects the rows of one batch's fields. Each field gets an output of its own."""

    def __init__(self, stored_bytes_only: bool) -> None:
        self.output_sizes: list[int] = []
        self._stored_bytes_only = stored_bytes_only
        self._shards: dict[str, int] = {}
        self._fields: list[StoredField] = []
        self._reads: list[np.ndarray] = []
        self._copies: list[np.ndarray] = []
        self._fills: list[np.ndarray] = []

    def copy_plan(self) -> CopyPlan:
        reads = np.concatenate([NO_READS, *self._reads])
        return CopyPlan(list(self._shards), self._fields, reads, join_blocks(self._copies), join_blocks(self._fills))

    def add_tensor(self, name: str, field: Field) -> Placement:
        placement, samples = place(name, field, len(self.output_sizes), self._stored_bytes_only)
        self.output_sizes.append(placement.size)
        if len(placement.fills):
            self._fills.append(placement.fills)
        self._add_reads(field, samples, placement.copies)
        return placement

    def add_encoded(self, field: Field, decode: Callable[[memoryview, str], Any]) -> Encoded:
        """A negative row stands for an example that has no member."""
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
        output = len(self.output_sizes)
        self.output_sizes.append(int(sizes.sum()))
        self._add_reads(field, samples, byte_copies(output, sizes, offsets))
        return Encoded(
            output=output,
            field=field,
            decode=decode,
            count=len(rows),
            examples=examples,
            samples=samples,
            offsets=offsets,
            sizes=sizes,
        )

    def _add_reads(self, field: Field, samples: np.ndarray, copies: np.ndarray) -> None:
        """`copies` has a row for each of `samples`. A sample that comes several times is read once."""
        if not len(samples):
            return
        first_copies = np.arange(len(samples))
        copy_counts: Any = 1
        if len(set(samples.tolist())) < len(samples):
            different, read_of = distinct(samples.tolist())
            samples = np.array(different)
            copies = copies[read_of.argsort()]
            copy_counts = np.bincount(read_of)
            first_copies = copy_counts.cumsum() - copy_counts

        table = field.table
        stored = table.stored(field.tensor)
        shards, shard_of = distinct(table.shard[samples].tolist())
        numbers = [self._shards.setdefault(table.info.shards[shard].path, len(self._shards)) for shard in shards]
        reads = np.empty((len(samples), column.READ_COLUMNS), np.int64)
        reads[:, column.SHARD] = np.array(numbers)[shard_of]
        reads[:, column.OFFSET] = stored.offset[samples]
        reads[:, column.SIZE] = stored.size[samples]
        reads[:, column.CHECKSUM] = stored.checksum[samples]
        reads[:, column.FIRST_COPY] = first_copies + sum(map(len, self._copies))
        reads[:, column.COPY_COUNT] = copy_counts
        reads[:, column.FIELD] = len(self._fields)
        reads[:, column.SAMPLE] = samples
        self._fields.append(StoredField(table, field.tensor))
        self._reads.append(reads)
        self._copies.append(copies)
