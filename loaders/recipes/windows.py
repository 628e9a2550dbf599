"""Windows along time, for any dataset that has a time axis."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from loaders.order.draws import Draws
from loaders.planning.dtypes import pad_bits, torch_dtype
from loaders.planning.field import Field
from loaders.recipes.base import WINDOW, Examples, Index, with_stored_tensors
from loaders.recipes.parts import chosen, every_window, shape_codes, window_counts
from wds_tools.dataset.table import Table
from wds_tools.units import require_integer


@dataclass(frozen=True)
class Windows:
    """`length` steps of the main tensor, and the same stretch of time from the others. None takes whole clips."""

    length: int | None = None
    stride: int = 1
    random_start: bool = True
    pad_value: float = 0

    def __post_init__(self) -> None:
        if self.length is not None:
            require_integer("length", self.length, 1)
        require_integer("stride", self.stride, 1)

    def _counts(self, steps: np.ndarray) -> np.ndarray:
        """How many starts each clip has. A clip that is too short has one, and is padded."""
        if self.length is None:
            return np.ones_like(steps)
        return np.maximum(window_counts(steps, self.length, self.stride), 1)

    def examples(self, index: Index, clips: np.ndarray) -> Examples:
        if self.length is None:
            return Examples(clips)
        table = index.table
        timed_tensors = table.over_time(len, clips)
        if not timed_tensors.all():
            clip = table.ids(clips[[timed_tensors.argmin()]])[0]
            raise ValueError(f"Clip {clip} has no time axis to take a window from. Convert it with --time-axis.")
        steps = table.steps(clips)
        if self.pad_value != 0:
            self._check_pad_value(table, clips[steps < self.length])
        if self.random_start:
            return Examples(clips)
        return every_window(clips, self._counts(steps), self.length, self.stride)

    def _check_pad_value(self, table: Table, short_clips: np.ndarray) -> None:
        """Their main tensor is sure to be padded, so a bad value is refused now and not hours into an epoch."""
        if not len(short_clips):
            return
        main = next(iter(table.time_axes(short_clips)))
        types, _ = table.stored(main).types.distinct(table.holder(main).first[short_clips])
        for tensor_type in filter(None, types):
            pad_bits(self.pad_value, torch_dtype(tensor_type.dtype), main)

    def shapes(self, index: Index, examples: Examples) -> list[np.ndarray]:
        table = index.table
        codes = []
        for name in table.tensors:
            is_timed = table.over_time(lambda time, name=name: name in time, examples.clip)  # type: ignore[misc]
            codes += shape_codes(table, name, examples.clip, padded=bool(is_timed.any()))
        return codes

    def tokens(self, index: Index, examples: Examples) -> np.ndarray:
        if self.length is None:
            return index.table.steps(examples.clip)
        return np.full(len(examples), self.length)

    def _window(self, table: Table, examples: Examples, draw: Draws) -> tuple[np.ndarray, np.ndarray]:
        steps = table.steps(examples.clip)
        start = examples.starts()
        if self.random_start and self.length:
            start = draw.below("start", self._counts(steps)) * self.stride
        last_start = np.maximum(steps - (self.length or 1), 0)
        start = chosen(draw, "start", start, last_start + 1)
        return start, start + self.length if self.length else steps

    def plan(self, index: Index, examples: Examples, draw: Draws) -> dict[str, Any]:
        table, clips = index.table, examples.clip
        start, stop = self._window(table, examples, draw)
        tensors = {name: Field(table, clips, name) for name in table.tensors if any(table.has(name, clips))}
        own: dict[str, Any] = {"meta": table.meta(clips)}
        time_axes = table.time_axes(clips)
        for name, time in time_axes.items():
            field = tensors[name]
            field.start = start
            field.stop = stop
            field.pad_value = self.pad_value
            is_main = name == next(iter(time_axes))
            if is_main:
                field.pad_to = {time.axis: self.length}
                field.mask = "mask"
            else:
                field.pad_to = {time.axis: None}
                field.length = f"{name}_length"
        if time_axes:
            own |= {"start": start, WINDOW: (start, stop)}
        return with_stored_tensors(own, tensors)
