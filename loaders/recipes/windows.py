"""Windows along time, for any dataset that has a time axis."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from loaders.fields import Field
from loaders.hashing import Draws
from loaders.recipes.base import Examples, Index, beside, chosen, every_window, shape_codes, window_counts
from wds_tools.units import require_integer


@dataclass(frozen=True)
class Windows:
    """`length` steps of the main tensor, and the same stretch of time from the others. None takes whole clips."""

    length: int | None = None
    stride: int = 1
    random_start: bool = True
    pad_value: float = 0

    def __post_init__(self) -> None:
        require_integer("length", 1 if self.length is None else self.length, 1)
        require_integer("stride", self.stride, 1)

    def _counts(self, steps: np.ndarray) -> np.ndarray:
        return window_counts(steps, self.length, self.stride).clip(1) if self.length else np.ones_like(steps)

    def examples(self, index: Index, clips: np.ndarray) -> Examples:
        if self.length is None:
            return Examples(clips)
        timed = index.table.over_time(len, clips)
        if not timed.all():
            clip = index.table.ids(clips[[timed.argmin()]])[0]
            raise ValueError(f"Clip {clip} has no time axis to take a window from. Convert it with --time-axis.")
        if self.random_start:
            return Examples(clips)
        return every_window(clips, self._counts(index.table.steps(clips)), self.length, self.stride)

    def shapes(self, index: Index, examples: Examples) -> list[np.ndarray]:
        table, codes = index.table, []
        for name in table.tensors:
            timed = table.over_time(lambda time, name=name: name in time, examples.clip)  # type: ignore[misc]
            codes += shape_codes(table, name, examples.clip, padded=bool(timed.any()))
        return codes

    def tokens(self, index: Index, examples: Examples) -> np.ndarray:
        return np.full(len(examples), self.length) if self.length else index.table.steps(examples.clip)

    def plan(self, index: Index, examples: Examples, draw: Draws) -> dict[str, Any]:
        table, clips = index.table, examples.clip
        steps, start = table.steps(clips), examples.starts()
        if self.random_start:
            start = draw.below("start", self._counts(steps)) * self.stride
        start = chosen(draw, "start", start, np.maximum(steps - (self.length or 1), 0) + 1)
        stop = start + self.length if self.length else steps
        time = {name: axis for row in clips.tolist() for name, axis in table.time(row).items()}
        tensors = {name: Field(table, clips, name) for name in table.tensors if any(table.has(name, clips))}
        for number, (name, axis) in enumerate(time.items()):
            wanted = tensors[name]
            wanted.start, wanted.stop, wanted.pad_value = start, stop, self.pad_value
            wanted.pad_to = {axis.axis: None if number else self.length}
            wanted.mask, wanted.length = (None, f"{name}_length") if number else ("mask", None)
        own = {"meta": table.meta(clips)} | ({"start": start, "__window__": (start, stop)} if time else {})
        return beside(own, tensors.items(), [each.mask or each.length or "" for each in tensors.values()])
