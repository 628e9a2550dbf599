"""Taking the Fields out of a plan's Built values, so that the planner sees one flat batch."""

from collections.abc import Callable, Hashable, Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from loaders.planning.field import Built, Field

_PLAIN_VALUES = {str, bytes, int, float, bool, type(None)}


@dataclass(frozen=True, slots=True)
class Placeholder:
    """Stands in a Built for a Field or an array, and is its key in the flat batch."""

    number: int


def map_nested(item: Any, wanted: type | tuple[type, ...], function: Callable[[Any], Any]) -> Any:
    """`item`, with `function` applied to every `wanted` in its mappings, lists, tuples and Built values."""
    if type(item) in _PLAIN_VALUES:
        return item
    if isinstance(item, wanted):
        return function(item)
    if isinstance(item, Mapping):
        return {name: map_nested(value, wanted, function) for name, value in item.items()}
    if isinstance(item, Built):
        return replace(item, parts=map_nested(item.parts, wanted, function))
    if not isinstance(item, list | tuple):
        return item
    values = [map_nested(value, wanted, function) for value in item]
    is_named_tuple = hasattr(item, "_fields")
    return type(item)(*values) if is_named_tuple else type(item)(values)


def flattened(plan: Mapping[str, Any]) -> dict[Hashable, Any]:
    """The plan with a key for each Placeholder. A Field that stands in several places has one, and so is read once."""
    parts: dict[int, Placeholder] = {}
    flat: dict[Hashable, Any] = {}

    def part_for(value: Field | np.ndarray) -> Placeholder:
        part = parts.setdefault(id(value), Placeholder(len(parts)))
        flat[part] = value
        return part

    for name, value in plan.items():
        flat[name] = map_nested(value, (Field, np.ndarray), part_for) if isinstance(value, Built) else value
    return flat


def nested(flat: dict[Any, Any]) -> dict[str, Any]:
    """The inverse of `flattened`, whatever has since been put in the Fields' places."""
    return {name: _with_parts(flat, value) for name, value in flat.items() if not isinstance(name, Placeholder)}


def _with_parts(flat: dict[Any, Any], value: Any) -> Any:
    """It is no closure, as one that calls itself would keep the batch until the garbage collector runs."""
    if not isinstance(value, Built):
        return value
    return map_nested(value, Placeholder, lambda part: _with_parts(flat, flat[part]))


def built(value: Built) -> Any:
    """The finished value, once its parts are tensors."""
    parts = map_nested(value.parts, Built, built)
    return value.by(parts) if value.by else parts
