"""Steps: history and memory, from outside the window."""

import operator
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from loaders.order.draws import Draws
from loaders.planning.field import Field
from loaders.recipes import toolkit
from loaders.recipes.parts.base import Host, Part, Window
from wds_tools.units import require_integer

_MOST_STEPS = 4096
_FARTHEST = 1 << 31


@dataclass(frozen=True)
class Steps(Part):
    """Some steps of a tensor, along its time axis. It adds NAME, int64 NAME_steps and bool NAME_mask.

    A step outside the clip is the recipe's `pad_value`, and its mask is false. A tensor that has k > 1 items a step
    gives `[steps, k]`, as with `aligned`. For example, `Steps("video", [-8, -2, -1])` is a history of three steps.

    Args:
        tensor: Its name in the dataset.
        offsets: The steps, counted from the window's start.
        before: In place of `offsets`, draw up to this many different steps from before the window. They come in
            rising order, and are padded at the front, where NAME_steps is -1.
    """

    plans_by_example = True

    tensor: str
    offsets: Sequence[int] | None = None
    before: int | None = None

    def __post_init__(self) -> None:
        if (self.offsets is None) == (self.before is None):
            raise ValueError("Steps needs either offsets, such as [-2, -1], or before=3.")
        if self.before is not None:
            require_integer("before", self.before, 1)
        else:
            object.__setattr__(self, "offsets", _checked_offsets(self.offsets))
        if not 0 < self._count <= _MOST_STEPS:
            raise ValueError(f"Steps takes from 1 to {_MOST_STEPS:,} steps, got {self._count:,}.")

    @property
    def _count(self) -> int:
        return self.before or len(self.offsets or ())

    def usable_clips(self, host: Host, clips: np.ndarray) -> np.ndarray:
        toolkit.items_a_step(host.table, self.tensor, clips)
        toolkit.check_pad_value(host.table, self.tensor, clips, host.pad_value)
        return clips

    def tensors(self, host: Host) -> list[str]:
        return []  # it has a fixed length, and a mask of its own

    def shapes(self, host: Host, clips: np.ndarray) -> list[np.ndarray]:
        codes = toolkit.shape_codes(host.table, self.tensor, clips, padded=True)
        return [*codes, toolkit.items_a_step(host.table, self.tensor, clips)]

    def most_tokens(self, host: Host, clips: np.ndarray, key: str) -> np.ndarray:
        patch = host.patch if self.tensor == toolkit.main_tensor(host.table, clips) else None
        return toolkit.step_tokens(host.table, clips, patch, np.full(len(clips), self._count))

    def plan(self, host: Host, window: Window) -> dict[str, Any]:
        if self.before:
            steps = _different_steps(window.draw, host.name, self.before, window.start)
        else:
            steps = window.start[:, None] + np.array(self.offsets)
        return {
            host.name: Field(host.table, window.clips, self.tensor, steps=steps, pad_value=host.pad_value),
            f"{host.name}_steps": steps,
            f"{host.name}_mask": (steps >= 0) & (steps < host.table.steps(window.clips)[:, None]),
        }


def _checked_offsets(offsets: Any) -> tuple[int, ...]:
    try:
        numbers = tuple(map(operator.index, offsets))
    except TypeError:
        raise ValueError(f"offsets must be whole numbers, such as [-2, -1], got {offsets!r:.200}") from None
    if any(abs(number) > _FARTHEST for number in numbers):
        raise ValueError(f"offsets may be {_FARTHEST:,} steps from the window at most, got {offsets!r:.200}")
    return numbers


def _different_steps(draw: Draws, name: str, count: int, limits: np.ndarray) -> np.ndarray:
    """For each example, `count` steps below its limit, and -1 for each that it lacks. This is Floyd's sampling."""
    steps = np.full((len(limits), count), -1)
    for place in range(count):
        highest = limits - count + place
        drawn = draw.below(f"{name}/{place}", np.maximum(highest + 1, 1))
        is_taken = (steps == drawn[:, None]).any(axis=1)
        steps[:, place] = np.where(highest < 0, -1, np.where(is_taken, highest, drawn))
    return np.sort(steps, axis=1)
