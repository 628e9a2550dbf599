"""Time axes: how the tensors of a clip keep pace with its main one."""

import json
import math
import re
from collections.abc import Mapping, Sequence
from functools import lru_cache
from typing import Any, NamedTuple

from wds_tools.errors import DataError


class TimeAxis(NamedTuple):
    """Main step t begins at index `max(0, (a·t + b) // c)` along `axis` of tensor `name`."""

    name: str
    axis: int
    a: int = 1
    b: int = 0
    c: int = 1

    @property
    def counts_steps(self) -> bool:
        """Whether it has one item for each step, as a main tensor does."""
        return self.a == self.c and not self.b

    def as_rule(self) -> str:
        """As a user would give it to --time-axis."""
        return f"{self.name}={self.axis}:causal{self.a}" if self.b else f"{self.name}={self.axis}"

    def at(self, step: Any) -> Any:
        """The index at which `step` begins. Takes an int or an array."""
        index = (self.a * step + self.b) // self.c
        return index * (index > 0)


def time_to_text(time: Sequence[TimeAxis]) -> str:
    return _time_text(tuple(time))


@lru_cache(256)
def _time_text(time: tuple[TimeAxis, ...]) -> str:
    return json.dumps([each._asdict() for each in time], separators=(",", ":"))


def time_from_json(items: Any) -> tuple[TimeAxis, ...]:
    if not isinstance(items, list):
        raise DataError("time must be a list")
    axes = []
    for item in items:
        match item:
            case {"name": str(name), "axis": int(axis), "a": int(a), "b": int(b), "c": int(c)} if min(axis, a) >= 0 < c:
                axes.append(TimeAxis(name, axis, a, b, c))
            case _:
                raise DataError("each item of time needs a name and whole numbers axis, a, b and c")
    return tuple(axes)


class TimeRule(NamedTuple):
    """What a user says of one tensor. `causal` is 0 when it keeps pace in proportion to its length."""

    name: str
    axis: int
    causal: int


TimeOption = Sequence[str] | Mapping[str, int | str]


def time_texts(option: TimeOption) -> tuple[str, ...]:
    if isinstance(option, Mapping):
        return tuple(f"{name}={axis}" for name, axis in option.items())
    return (option,) if isinstance(option, str) else tuple(option)


def parse_time_rules(option: TimeOption) -> tuple[TimeRule, ...]:
    rules = []
    for text in time_texts(option):
        match = re.fullmatch(r"(.+)=(-?\d+)(?::causal([1-9]\d*))?", text)
        if not match:
            raise ValueError(f"Time axis {text!r} should look like video=1 or actions=0:causal4.")
        rules.append(TimeRule(match[1], int(match[2]), int(match[3] or 0)))
    if len({rule.name for rule in rules}) < len(rules):
        raise ValueError("A tensor has one time axis, but one is named twice.")
    if rules and rules[0].causal:
        raise ValueError(f"{rules[0].name} is named first, so it is the main tensor and cannot be causal.")
    return tuple(rules)


def resolve_time(rules: Sequence[TimeRule], shapes: Mapping[str, tuple[int, ...]]) -> tuple[TimeAxis, ...]:
    """The time axes of a clip with these tensors. It has none if it lacks every tensor named."""
    present = [rule for rule in rules if rule.name in shapes]
    if present and present[0] is not rules[0]:
        raise DataError(f"it has {present[0].name} but not the main tensor, {rules[0].name}. Check --time-axis")
    axes = []
    steps = 0
    for rule in present:
        shape = shapes[rule.name]
        if not -len(shape) <= rule.axis < len(shape):
            raise DataError(f"{rule.name} has shape {list(shape)}, so no axis {rule.axis}. Check --time-axis")
        length = shape[rule.axis]
        steps = steps or length  # the main tensor comes first
        if not steps:
            raise DataError(f"the main tensor, {rule.name}, is empty along its time axis")
        axes.append(TimeAxis(rule.name, rule.axis % len(shape), *_pace(rule, length, steps)))
    return tuple(axes)


def _pace(rule: TimeRule, length: int, steps: int) -> tuple[int, int, int]:
    """A TimeAxis's a, b and c, for a tensor of `length` items beside a main one of `steps`."""
    if not rule.causal:
        common = math.gcd(length, steps)
        return length // common, 0, steps // common
    needed = rule.causal * (steps - 1) + 1
    if length != needed:
        raise DataError(f"{rule.name} has {length} items, but causal{rule.causal} needs {needed} beside {steps} steps")
    return rule.causal, 1 - rule.causal, 1
