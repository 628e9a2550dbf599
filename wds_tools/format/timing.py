"""Time axes: how the tensors of a clip keep pace with its main one."""

import json
from collections.abc import Sequence
from functools import lru_cache
from typing import Any, NamedTuple

from wds_tools.errors import DataError


class TimeAxis(NamedTuple):
    """Main step t begins at index `max(0, (a·t + b) // c)` of a tensor. For most, `TimeAxis("video", 1)` says all.

    Args:
        name: The tensor's.
        axis: Which of its axes is time.
        a: With `c`, its items for each step.
        b: The offset, which is -3 for frames beside latents that a causal encoder made of 4 frames each.
        c: The divisor.
        surplus: How many more items the tensor has than that gives for the clip's end, or fewer if it is negative.
            Further items belong to the last step.
        rule: What followed the axis in `--time-axis`, such as `causal4:rate=16`, if a, b and c do not tell it.
    """

    name: str
    axis: int
    a: int = 1
    b: int = 0
    c: int = 1
    surplus: int = 0
    rule: str = ""

    @property
    def counts_steps(self) -> bool:
        """Whether it has one item for each step, as a main tensor does."""
        return self.a == self.c and not self.b and not self.surplus

    def as_rule(self) -> str:
        """As a user would give it to --time-axis."""
        rule = self.rule or (f"causal{self.a}" if self.b else "")
        return f"{self.name}={self.axis}:{rule}" if rule else f"{self.name}={self.axis}"

    def as_json(self) -> dict[str, Any]:
        """Without the fields of format 3, unless it needs them."""
        return {name: value for name, value in self._asdict().items() if value or name not in ("surplus", "rule")}

    def at(self, step: int) -> int:
        """The index at which `step` begins, if the clip goes on that far."""
        return max((self.a * step + self.b) // self.c, 0)

    def length(self, steps: int) -> int:
        """In a clip of that many steps."""
        return self.at(steps) + self.surplus

    def within(self, step: int, steps: int) -> int:
        """`at`, in a clip of that many steps."""
        return self.length(steps) if step >= steps else min(self.at(step), self.length(steps))


def time_to_text(time: Sequence[TimeAxis]) -> str:
    return _time_text(tuple(time))


@lru_cache(256)
def _time_text(time: tuple[TimeAxis, ...]) -> str:
    return json.dumps([each.as_json() for each in time], separators=(",", ":"))


def time_from_json(items: Any) -> tuple[TimeAxis, ...]:
    if not isinstance(items, list):
        raise DataError("time must be a list")
    return tuple(map(_axis_from_json, items))


def _axis_from_json(item: Any) -> TimeAxis:
    match item:
        case {"name": str(name), "axis": int(axis), "a": int(a), "b": int(b), "c": int(c)} if min(axis, a) >= 0 < c:
            surplus = item.get("surplus", 0)
            rule = item.get("rule", "")
            if type(surplus) is int and isinstance(rule, str):
                return TimeAxis(name, axis, a, b, c, surplus, rule)
    raise DataError("each item of time needs a name and whole numbers axis, a, b and c")
