"""States: a cursor, and a description of its run. They are small, JSON-safe, and refused by any other run."""

import re
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from loaders import compat
from loaders.order.base import Cursor, Mixture, Weights
from loaders.order.turns import are_usable
from loaders.schedules.base import Schedule
from loaders.schedules.position import NextWeights
from loaders.schedules.spelling import LONGEST_TEXT

STATE_VERSION = 2
_GLOBAL_BATCH = re.compile(r"global batch (\d{1,18})(?:$|, weights=)")
_NOT_A_STATE = "This is not a loader's state. Pass what state_dict() returned, unchanged."


def _description(schedule: Schedule, revision: int, version: int) -> dict[str, Any]:
    description = schedule.description(revision, version)
    if version == 1:  # it did not name its order
        return description
    return description | {"order": schedule.order(revision).name}


def make_state(schedule: Schedule, cursor: Cursor, next_weights: NextWeights | None = None) -> dict[str, Any]:
    state = {
        "version": STATE_VERSION,
        **_description(schedule, cursor.revision, STATE_VERSION),
        "epoch": cursor.epoch,
        "consumed": cursor.consumed,
        "revision": cursor.revision or schedule.revision,
    }
    if mixture := cursor.mixture:
        state |= {"weights": list(mixture.weights), "weights_since": mixture.since, "had": list(mixture.had)}
    if next_weights:
        state |= {"next_weights": list(next_weights.weights), "next_weights_wait": next_weights.wait}
    return state


def count_in(state: Mapping[str, Any], name: str, default: int | None = None) -> int:
    return _count(state.get(name, default))


def _count(value: object) -> int:
    if type(value) is not int or not 0 <= value < 1 << 62:
        raise ValueError(_NOT_A_STATE)
    return value


def _list_in(state: Mapping[str, Any], name: str, schedule: Schedule) -> list[Any]:
    """It has a value for each dataset of the mix."""
    values = state.get(name)
    if (
        schedule.turns is None
        or not isinstance(values, list | tuple)
        or len(values) != len(schedule.turns.first_weights)
    ):
        raise ValueError(_NOT_A_STATE)
    return list(values)


def _weights_in(state: Mapping[str, Any], name: str, schedule: Schedule) -> Weights:
    weights = _list_in(state, name, schedule)
    if not all(type(weight) in (int, float) for weight in weights) or not are_usable(weights):
        raise ValueError(_NOT_A_STATE)
    return tuple(map(float, weights))


def _mixture_in(state: Mapping[str, Any], schedule: Schedule) -> Mixture | None:
    if "weights" not in state:
        return None
    had = tuple(map(_count, _list_in(state, "had", schedule)))
    return Mixture(_weights_in(state, "weights", schedule), count_in(state, "weights_since"), had)


def next_weights_in(state: Mapping[str, Any], schedule: Schedule) -> NextWeights | None:
    if "next_weights" not in state:
        return None
    return NextWeights(_weights_in(state, "next_weights", schedule), bool(state.get("next_weights_wait")))


def cursor_in(state: Any, schedule: Schedule) -> Cursor:
    """Where `state` stands, if it belongs to the schedule's run."""
    if not isinstance(state, Mapping) or count_in(state, "version") == 0:
        raise ValueError(_NOT_A_STATE)
    version = state["version"]
    if version > STATE_VERSION:
        raise ValueError(f"The state has version {version}, but this release reads {STATE_VERSION}. Upgrade wds-tools.")
    cursor = Cursor(count_in(state, "epoch"), count_in(state, "consumed"), count_in(state, "revision"))
    # A revision that this dataset lacks is compared with the opened one, so that the message shows both.
    if cursor.revision >= schedule.revision:
        cursor = replace(cursor, revision=0)
    description = _description(schedule, cursor.revision, version)
    require_same(state, description, _batch_size_advice(state, description, schedule.rank().world_size))
    return replace(cursor, mixture=_mixture_in(state, schedule))


def _batch_size_advice(state: Mapping[str, Any], description: Mapping[str, Any], world_size: int) -> str:
    """For a run with buckets that is resumed on another number of ranks."""
    saved, here = (_GLOBAL_BATCH.search(str(each.get("steps"))) for each in (state, description))
    if not saved or not here or saved[1] == here[1]:
        return ""
    batch_size, rest = divmod(int(saved[1]), world_size)
    way_out = f"so use a number of ranks that divides {saved[1]}" if rest else f"so pass batch_size={batch_size}"
    return f"Buckets need batch_size x world_size to stay {saved[1]}, {way_out}. "


def require_same(state: Mapping[str, Any], description: Mapping[str, Any], advice: str = "") -> None:
    differences = []
    for name, value in description.items():
        if state.get(name) != value:
            differences.append(f"{name} is {state.get(name)!s:.{LONGEST_TEXT}} in the state but {value} here")
    if differences:
        raise ValueError(
            f"The state belongs to another run: {'; '.join(differences)}. {advice}"
            "Use the saved run's settings, or start afresh with set_epoch()."
        )


def require_counted(*pipelines: Any) -> None:
    """Refuse pipelines in which the number of batches that came out does not tell the position."""
    for pipeline in pipelines:
        if stage := compat.uncounted_stage(pipeline):
            raise ValueError(
                f"There is no exact position after the stage {stage}. Use only map, map_dict, map_tuple, to_tuple and "
                "rename; the dataset's own shuffle, where and batch_size do the rest."
            )
