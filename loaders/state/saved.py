"""What a state says of a Loader, and checks on the values in one. A state comes from a file, so it is not trusted."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from loaders.order.cursor import Cursor, Weights
from loaders.order.turns import are_usable

NOT_A_STATE = "This is not a loader's state. Pass what state_dict() returned, unchanged."


class TrainerEpoch(NamedTuple):
    """The epoch that Lightning last began, and the Loader's epoch at that time."""

    number: int
    own: int


class NextWeights(NamedTuple):
    """What `set_weights` asked for, while no pass has begun with it."""

    weights: Weights
    wait: bool = False  # for the end of the pass that was under way, even if that pass is resumed


class Saved(NamedTuple):
    cursor: Cursor
    next_weights: NextWeights | None = None
    trainer_epoch: TrainerEpoch | None = None


def as_count(value: object, least: int = 0) -> int:
    if type(value) is not int or not least <= value < 1 << 62:
        raise ValueError(NOT_A_STATE)
    return value


def count_in(values: Mapping[str, Any], name: str, default: int | None = None) -> int:
    return as_count(values.get(name, default))


def as_list(value: object, length: int | None = None) -> list[Any]:
    if not isinstance(value, list | tuple) or length not in (None, len(value)):
        raise ValueError(NOT_A_STATE)
    return list(value)


def as_weights(value: object, count: int) -> Weights:
    weights = as_list(value, count)
    if not all(type(weight) in (int, float) for weight in weights) or not are_usable(weights):
        raise ValueError(NOT_A_STATE)
    return tuple(map(float, weights))
