"""What a recipe asks for, and which stored bytes that comes to."""

from bisect import bisect_right
from collections.abc import Callable, Mapping
from dataclasses import KW_ONLY, dataclass, field
from typing import Any, NamedTuple

import numpy as np
import torch

from wds_tools.errors import DataError
from wds_tools.format.tensors import Dtype, TensorType
from wds_tools.table import Rows, Table

Shape = tuple[int, ...]


@dataclass
class Field:
    """One tensor of a batch: `tensor` of each of `rows`, stacked. docs/extending.md explains each option."""

    table: Table
    rows: Rows
    tensor: str
    _: KW_ONLY
    start: Any = None
    stop: Any = None
    pad_to: Mapping[int, int | None] = field(default_factory=dict)
    pad_value: float = 0
    dtype: torch.dtype | None = None
    mask: str | None = None
    mask_dtype: torch.dtype = torch.bool
    length: str | None = None
    blank: Rows | None = None
    optional: bool = False
    decode: Callable[[memoryview, str], Any] | None = None


class Piece(NamedTuple):
    """`length` items from `source` of one stored tensor go to `target` of an example, along the time axis."""

    sample: int
    kind: TensorType
    axis: int | None = None
    source: int = 0
    target: int = 0
    length: int = 0


@dataclass
class Cut:
    wanted: Field
    dtype: Dtype
    shape: Shape  # of each example once padded
    kept: list[Shape]  # of each example before padding
    pieces: list[list[Piece]]


def torch_dtype(dtype: Dtype) -> torch.dtype:
    if not hasattr(torch, dtype.name):
        raise ValueError(f"torch {torch.__version__} has no {dtype.name}. Upgrade torch.")
    return getattr(torch, dtype.name)


def each_row(value: Any, count: int, default: int) -> list[int]:
    if isinstance(value, np.ndarray | list):
        return list(np.asarray(value).tolist())
    return [default if value is None else int(value)] * count


def cut_field(wanted: Field) -> Cut:
    table, rows = wanted.table, np.asarray(wanted.rows).tolist()
    stored, firsts = table.stored(wanted.tensor), table.first.data
    if rows and not 0 <= min(rows) <= max(rows) < len(table):
        raise DataError(f"A clip refers to a row that {table.name} does not have. Run shardify validate.")
    kinds: list[TensorType | None] = []
    pieces: list[list[Piece]] = []
    starts, stops = each_row(wanted.start, len(rows), 0), each_row(wanted.stop, len(rows), 1 << 62)
    type_of, code, begins, ends = stored.types.value, stored.code, table.start.data, table.stop.data
    for row, start, stop in zip(rows, starts, stops, strict=True):
        first, end = firsts[row], firsts[row + 1]
        kind = type_of(code[first])
        time = kind and table.time(row).get(wanted.tensor)
        if not time:
            kinds.append(kind)
            pieces.append([Piece(first, kind)] if kind else [])
            continue
        if start < 0:
            raise ValueError(f"A window of {wanted.tensor} cannot start at step {start}.")
        stop = min(stop, ends[end - 1])
        low, high, parts = time.at(min(start, stop)), time.at(stop), []
        for sample in range(bisect_right(begins, start, first, end) - 1, end):
            if begins[sample] >= stop:
                break
            begin = time.at(begins[sample])
            left, right = max(low, begin), min(high, time.at(ends[sample]))
            parts.append(Piece(sample, type_of(code[sample]), time.axis, left - begin, left - low, right - left))
        kinds.append(TensorType(kind.dtype, (*kind.shape[: time.axis], high - low, *kind.shape[time.axis + 1 :])))
        pieces.append(parts)
    dtype, shape = _common_type(wanted, kinds)
    kept_of = {kind: _kept(kind, shape) for kind in set(kinds)}
    return Cut(wanted, dtype, shape, [kept_of[kind] for kind in kinds], pieces)


def _kept(kind: TensorType | None, shape: Shape) -> Shape:
    return tuple(map(min, kind.shape, shape)) if kind and len(kind.shape) == len(shape) else (0,) * len(shape)


def _common_type(wanted: Field, kinds: list[TensorType | None]) -> tuple[Dtype, Shape]:
    distinct = dict.fromkeys(kinds)
    if len(distinct) == 1 and kinds[0] and not wanted.pad_to:
        return kinds[0]
    present = [kind for kind in distinct if kind]
    if not present:
        raise DataError(f"{wanted.table.name}: clip {wanted.table.ids(wanted.rows)[0]} has no tensor {wanted.tensor}.")
    # An empty tensor that is to be padded may have any dtype and width: it adds nothing.
    telling = [kind for kind in present if kind.size or not wanted.pad_to] or present[:1]
    model = telling[0]
    if any(not -len(model.shape) <= axis < len(model.shape) for axis in wanted.pad_to):
        raise ValueError(f"{wanted.tensor} is {model.shown()}, so it cannot be padded along {list(wanted.pad_to)}.")
    padded = {axis % len(model.shape): size for axis, size in wanted.pad_to.items()}

    def fixed(kind: TensorType) -> tuple[Any, ...]:
        return kind.dtype, *(None if axis in padded else size for axis, size in enumerate(kind.shape))

    odd: list[TensorType | None] = [kind for kind in telling[1:] if fixed(kind) != fixed(model)]
    if odd := odd + [None] * (None in distinct and not wanted.optional):
        ids = wanted.table.ids(wanted.rows)
        raise ValueError(
            f"{wanted.tensor} is {model.shown()} in clip {ids[kinds.index(model)]} but "
            f"{odd[0].shown() if odd[0] else 'absent'} in clip {ids[kinds.index(odd[0])]}, so they cannot "
            "share a batch. Pass bucket=True to keep them apart, or have the recipe pad it, as in "
            f"TensorRows(pad=[{wanted.tensor!r}])."
        )
    shape = list(model.shape)
    for axis, size in padded.items():
        shape[axis] = max(kind.shape[axis] for kind in telling) if size is None else size
    return model.dtype, tuple(shape)
