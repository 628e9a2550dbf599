"""A Cursor as JSON, in which every value that has its default is left out."""

import dataclasses
from collections.abc import Mapping
from typing import Any

from loaders.order.cursor import Anchor, Batching, Cursor, Leg, Mixture
from loaders.state.saved import NOT_A_STATE, as_count, as_list, as_weights, count_in


def to_json(value: Any) -> Any:
    if isinstance(value, tuple):
        return list(map(to_json, value))
    if not dataclasses.is_dataclass(value):
        return value
    fields = (field for field in dataclasses.fields(value) if getattr(value, field.name) != field.default)
    return {field.name: to_json(getattr(value, field.name)) for field in fields}


def as_object(value: object) -> Mapping[str, Any]:
    if not isinstance(value, Mapping):
        raise ValueError(NOT_A_STATE)
    return value


def cursor_from(value: object) -> Cursor:
    values = as_object(value)
    anchors = tuple(map(_anchor_from, as_list(values.get("anchors", []))))
    return Cursor(
        epoch=count_in(values, "epoch", 0),
        consumed=count_in(values, "consumed", 0),
        revision=count_in(values, "revision", 0),
        batching=None if anchors else _batching_from(values.get("batching")),
        earlier_legs=tuple(map(_leg_from, as_list(values.get("earlier_legs", [])))),
        variant=count_in(values, "variant", 0),
        mixture=_mixture_from(values["mixture"], len(anchors)) if "mixture" in values else None,
        anchors=anchors,
    )


def _anchor_from(value: object) -> Anchor:
    values = as_object(value)
    return Anchor(count_in(values, "turns_taken"), cursor_from(values.get("cursor")))


def _mixture_from(value: object, count: int) -> Mixture:
    values = as_object(value)
    turns_taken = tuple(map(as_count, as_list(values.get("turns_taken"), count)))
    return Mixture(as_weights(values.get("weights"), count), count_in(values, "since"), turns_taken)


def _leg_from(value: object) -> Leg:
    values = as_object(value)
    return Leg(
        revision=as_count(values.get("revision"), 1),
        batching=_batching_from(values.get("batching")),
        consumed=count_in(values, "consumed"),
        steps=count_in(values, "steps"),
    )


def _batching_from(value: object) -> Batching:
    values = as_object(value)
    size = values.get("batch_size", 1)
    limits = {name: as_count(values[name], 1) for name in ("world_size", "max_tokens", "lanes") if name in values}
    flags = {name: values.get(name) is True for name in ("bucket", "pack", "drop_last", "rounds_weights")}
    sizes = tuple(as_count(each, 1) for each in size) if isinstance(size, list) else as_count(size, 1)
    options: dict[str, Any] = limits | flags
    return Batching(batch_size=sizes, **options)
