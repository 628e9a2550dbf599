"""Small steps that several recipes share."""

from typing import Any

import numpy as np

from loaders.order.draws import Draws
from loaders.recipes.base import Examples
from wds_tools.dataset.table import Table
from wds_tools.format.tensors import TensorType


def window_counts(steps: np.ndarray, length: int, stride: int) -> np.ndarray:
    """How many windows fit in each clip."""
    return np.maximum((steps - length) // stride + 1, 0)


def every_window(clips: np.ndarray, counts: np.ndarray, length: int, stride: int) -> Examples:
    windows_before = np.cumsum(counts) - counts
    number_in_clip = np.arange(counts.sum()) - np.repeat(windows_before, counts)
    start = number_in_clip * stride
    return Examples(np.repeat(clips, counts), start, start + length)


def time_axis(table: Table, tensor: str, rows: np.ndarray) -> int:
    """The tensor's time axis in the first of `rows` that gives it one, or else 0."""
    axes = table.over_time(lambda time: time[tensor].axis if tensor in time else -1, rows)
    first_timed = (axes >= 0).argmax()
    return max(int(axes[first_timed]), 0)


def shape_codes(table: Table, tensor: str, rows: np.ndarray, *, padded: bool) -> list[np.ndarray]:
    """Arrays that are all equal for two clips if their tensors stack. `padded` frees the time axis, or else axis 0."""
    axis = time_axis(table, tensor, rows)
    codes: dict[Any, int] = {}

    def code_of_other_axes(tensor_type: TensorType | None) -> int:
        others = None
        if tensor_type:
            dtype, shape = tensor_type
            others = (dtype, len(shape), shape[:axis], shape[axis + 1 :])
        return codes.setdefault(others, len(codes))

    other_axes = table.over_types(tensor, code_of_other_axes, rows)
    if padded:
        return [other_axes]
    return [other_axes, table.lengths(tensor, rows, axis), table.lengths(tensor, rows)]


def chosen(draw: Draws, name: str, drawn: np.ndarray, limits: Any) -> np.ndarray:
    """What `fetch` gave for `name` if it did, checked to be below `limits`, or else `drawn`."""
    value = draw.given(name)
    if value is None:
        return drawn
    if not 0 <= value < np.min(limits):
        raise ValueError(f"{name} must be from 0 to {np.min(limits) - 1} for this clip, got {value}")
    return np.full(len(drawn), int(value))
