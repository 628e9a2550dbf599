"""Loader states: small, JSON-safe, and refused by a run that they do not fit."""

import dataclasses
from collections.abc import Mapping
from typing import Any

import xxhash

from loaders.position import Place

STATE_VERSION = 1
_LONGEST_SETTING = 400
_COUNTING_STAGES = {"_map", "_map_dict", "_map_tuple", "_to_tuple", "_rename"}


def describe(value: Any) -> str:
    """Text that is the same for equal settings in every process and release."""
    text = _spelled(value)
    return text if len(text) <= _LONGEST_SETTING else f"{text[:100]}...{xxhash.xxh3_64_hexdigest(text.encode())}"


def _spelled(value: Any) -> str:
    if isinstance(value, list | tuple):
        return f"[{', '.join(map(_spelled, value))}]"
    if isinstance(value, set | frozenset):
        return _spelled(sorted(value, key=repr))
    if isinstance(value, float) and value.is_integer():
        return str(int(value))
    if callable(value) and not hasattr(value, "plan"):
        return "<function>"
    if not hasattr(value, "plan"):
        return "<object>" if " at 0x" in str(value) else str(value)
    if dataclasses.is_dataclass(value):
        # Defaults are left out, so that a recipe can gain an option without orphaning saved states.
        pairs = [(each.name, getattr(value, each.name), each.default) for each in dataclasses.fields(value)]
        settings = {name: item for name, item, default in pairs if _spelled(item) != _spelled(default)}
    else:
        settings = {name: item for name, item in getattr(value, "__dict__", {}).items() if not name.startswith("_")}
    return f"{type(value).__name__}({', '.join(f'{name}={_spelled(item)}' for name, item in settings.items())})"


def make_state(run: Mapping[str, Any], place: Place) -> dict[str, Any]:
    return {"version": STATE_VERSION, **run, **place._asdict()}


def place_in(state: Any) -> Place:
    version = state.get("version") if isinstance(state, Mapping) else None
    if type(version) is int and version > STATE_VERSION:
        raise ValueError(f"The state has version {version}, but this release reads {STATE_VERSION}. Upgrade wds-tools.")
    values = [state.get(name) for name in Place._fields] if version == STATE_VERSION else [None]
    if not all(type(value) is int and 0 <= value < 1 << 62 for value in values):
        raise ValueError("This is not a loader's state. Pass what state_dict() returned, unchanged.")
    return Place(*values)  # type: ignore[arg-type]


def check_same_run(state: Mapping[str, Any], run: Mapping[str, Any]) -> None:
    differences = [
        f"{name} is {str(state.get(name))[:_LONGEST_SETTING]} in the state but {value} here"
        for name, value in run.items()
        if state.get(name) != value
    ]
    if differences:
        raise ValueError(
            f"The state belongs to another run: {'; '.join(differences)}. "
            "Use the saved run's settings, or start afresh with set_epoch()."
        )


def uncounted_stage(pipeline: Any) -> str | None:
    """The first of webdataset's stages after which one batch in is not one batch out."""
    for stage in pipeline.pipeline[1:]:
        function = getattr(stage, "f", stage)
        name = getattr(function, "__name__", type(function).__name__)
        if name not in _COUNTING_STAGES or getattr(function, "__module__", "") != "webdataset.filters":
            return "slice" if name == "islice" else str(name).lstrip("_")
    return None if pipeline.repetitions == 1 else "repeat or with_epoch"


def require_counted(*pipelines: Any) -> None:
    for stage in filter(None, map(uncounted_stage, pipelines)):
        raise ValueError(
            f"There is no exact position after the stage {stage}. Use only map, map_dict, map_tuple, to_tuple and "
            "rename; the dataset's own shuffle, where and batch_size do the rest."
        )
