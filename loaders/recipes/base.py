"""The protocol between a recipe and the loader, and what recipes share."""

from collections.abc import Collection, Iterable
from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np

from loaders.hashing import Draws
from wds_tools.dataset import Dataset
from wds_tools.format.manifest import SHARED
from wds_tools.format.tensors import TensorType
from wds_tools.table import Table


class Index:
    """What a recipe may know: the split's table, and the shared ones."""

    def __init__(self, dataset: Dataset, split: str) -> None:
        self._dataset, self._split = dataset, split

    @property
    def table(self) -> Table:
        return self._dataset.table(self._split)

    def shared(self, name: str) -> Table:
        return self._dataset.table(SHARED + name)

    def require(
        self, recipe: object, layout: str, *, columns: Collection[str] = (), tensors: Collection[str] = ()
    ) -> None:
        if missing := {*columns} - {*self.table.info.columns} | {*tensors} - {*self.table.tensors}:
            raise ValueError(
                f"{type(recipe).__name__} is for the {layout} layout, but this dataset is {self._dataset.layout} "
                f"and has no {min(missing)}. Leave the recipe out to get the layout's own."
            )


@dataclass(frozen=True)
class Examples:
    """Each example's clip (a row of the split's table) and span. Without a span, it is the whole clip."""

    clip: np.ndarray
    start: np.ndarray | None = None
    stop: np.ndarray | None = None

    def __len__(self) -> int:
        return len(self.clip)

    def starts(self) -> np.ndarray:
        return np.zeros(len(self), np.int64) if self.start is None else self.start

    def take(self, numbers: np.ndarray) -> "Examples":
        start, stop = (None if each is None else each[numbers].astype(np.int64) for each in (self.start, self.stop))
        return Examples(self.clip[numbers].astype(np.int64), start, stop)


class Recipe(Protocol):
    """May also have `shapes`, for `bucket=True`, and `tokens`, for `max_tokens`. See docs/extending.md."""

    def examples(self, index: Index, clips: np.ndarray) -> Examples:
        """The examples that these rows of the split give."""

    def plan(self, index: Index, examples: Examples, draw: Draws) -> dict[str, Any]:
        """One batch: a Field for each stored tensor, and arrays or lists for the rest. Does no I/O."""


def window_counts(steps: np.ndarray, length: int, stride: int) -> np.ndarray:
    """How many windows fit in each clip."""
    return np.maximum((steps - length) // stride + 1, 0)


def every_window(clips: np.ndarray, counts: np.ndarray, length: int, stride: int) -> Examples:
    start = (np.arange(counts.sum()) - np.repeat(np.cumsum(counts) - counts, counts)) * stride
    return Examples(np.repeat(clips, counts), start, start + length)


def time_axis(table: Table, tensor: str, rows: np.ndarray) -> int:
    """The tensor's time axis in the first of `rows` that gives it one, or else 0."""
    axes = table.over_time(lambda time: time[tensor].axis if tensor in time else -1, rows)
    return max(int(axes[(axes >= 0).argmax()]), 0)


def shape_codes(table: Table, tensor: str, rows: np.ndarray, *, padded: bool) -> list[np.ndarray]:
    """Arrays that are all equal for two clips if their tensors stack. `padded` frees the time axis, or else axis 0."""
    axis, codes = time_axis(table, tensor, rows), {}  # type: ignore[var-annotated]

    def code(kind: TensorType | None) -> int:
        return int(
            codes.setdefault(
                kind and (kind.dtype, len(kind.shape), kind.shape[:axis], kind.shape[axis + 1 :]), len(codes)
            )
        )

    lengths = [] if padded else [table.lengths(tensor, rows, axis), table.lengths(tensor, rows)]
    return [table.over_types(tensor, code, rows), *lengths]


def beside(own: dict[str, Any], tensors: Iterable[tuple[str, Any]], reserved: Collection[str] = ()) -> dict[str, Any]:
    """Stored tensors and a recipe's own keys. A tensor whose name is taken gains an underscore."""
    taken = {*own, *reserved, "clip", "__key__", "__filler__"}
    return {name + "_" * (name in taken): value for name, value in tensors} | own


def chosen(draw: Draws, name: str, drawn: np.ndarray, limits: Any) -> np.ndarray:
    """What `fetch` gave for `name` if it did, checked to be below `limits`, or else `drawn`."""
    value = draw.given(name)
    if value is not None and not 0 <= value < np.min(limits):
        raise ValueError(f"{name} must be from 0 to {np.min(limits) - 1} for this clip, got {value}")
    return drawn if value is None else np.full(len(drawn), int(value))
