"""`pad` and `dropout` of `Windows`, and the masks that go with them. A tensor's stored NAME_mask is its mask."""

from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import torch

from loaders.planning.dtypes import CARRIERS
from loaders.planning.field import Built, Field
from loaders.planning.nesting import map_nested
from loaders.recipes.toolkit import padded


def _fields_in(values: Mapping[str, Any]) -> dict[str, Field]:
    return {name: value for name, value in values.items() if isinstance(value, Field)}


def with_pads(values: Mapping[str, Any], pad: Mapping[str, int | None]) -> dict[str, Any]:
    fields = _fields_in(values)
    for name in (name for name in pad if name in fields):
        field = fields[name]
        mask = f"{name}_mask"
        length = pad[name] or field.pad_to.get(0)
        if mask in fields and _is_mask_of(field, fields[mask]):
            # A mask made from the stored length would call the encoder's own padding real.
            fields[name] = replace(field, pad_to={**field.pad_to, 0: length})
            fields[mask] = replace(fields[mask], pad_to={0: length}, pad_value=0, dtype=torch.bool)
        else:
            fields[name] = padded(field, length, mask)
    return {**values, **fields}


def _is_mask_of(field: Field, mask: Field) -> bool:
    """Whether it has one value for each item of the field's first axis."""
    axes = mask.table.over_types(mask.tensor, lambda kind: len(kind.shape) if kind else 0, mask.rows)
    items, values = [each.table.lengths(each.tensor, each.rows, 0) for each in (field, mask)]
    return bool((axes == 1).all()) and np.array_equal(items, values)


def hides_a_tensor(values: Mapping[str, Any]) -> bool:
    """Whether a stored NAME_mask was found to be no mask. Among fewer examples, it might be one."""
    fields = _fields_in(values)
    return any(f"{name}_mask" in fields and f"{name}_mask" in field.masks for name, field in fields.items())


def blanked(values: np.ndarray | list[Any], is_dropped: np.ndarray) -> np.ndarray | list[Any]:
    if isinstance(values, np.ndarray):
        return np.where(is_dropped.reshape(-1, *[1] * (values.ndim - 1)), values.dtype.type(0), values)
    kept = list(values)
    for place in np.flatnonzero(is_dropped):
        kept[place] = "" if isinstance(kept[place], str) else None
    return kept


def with_blanks(field: Field, is_blank: np.ndarray) -> Field:
    return replace(field, blank=is_blank if field.blank is None else is_blank | np.asarray(field.blank, bool))


def with_drops(values: Mapping[str, Any], drops: Mapping[str, np.ndarray], *, is_packed: bool) -> dict[str, Any]:
    """A dropped tensor is not read. Its mask is false, whether it is the stored NAME_mask or one that is added."""
    fields = _fields_in(values)
    tensors = dict(values)
    for name, is_dropped in drops.items():
        mask = f"{name}_mask"
        if mask in fields and mask not in drops:
            tensors[mask] = replace(with_blanks(fields[mask], is_dropped), pad_value=0)
        if name not in fields:
            continue
        field = tensors[name] = with_blanks(fields[name], is_dropped)
        if mask not in values and not field.masks and not name.endswith("_mask"):
            field.masks = {mask: next(iter(field.pad_to), 0)}
        if is_packed:  # nothing is padded, so its blank rows are all that the pad_value is for
            field.pad_value = 0
        elif field.pad_value != 0:
            tensors[name] = Built((is_dropped, field), _zeroed)
    return tensors


def without_examples(values: Mapping[str, Any], is_dropped: np.ndarray) -> dict[str, Any]:
    """A part's values other than its Fields, with zeros or nothing for the dropped examples."""
    emptied = dict(values)
    for name, value in values.items():
        if isinstance(value, np.ndarray | list):
            emptied[name] = blanked(value, is_dropped)
        elif isinstance(value, Built):
            emptied[name] = map_nested(value, Field, partial(with_blanks, is_blank=is_dropped))
    return emptied


def _zeroed(pair: tuple[torch.Tensor, torch.Tensor]) -> torch.Tensor:
    is_dropped, tensor = pair
    bits = tensor.view(CARRIERS.get(tensor.dtype.itemsize, tensor.dtype))
    bits.masked_fill_(is_dropped.view(-1, *[1] * (tensor.ndim - 1)), 0)
    return tensor
