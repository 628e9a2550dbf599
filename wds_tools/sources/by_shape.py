"""`repack --by-shape`: keys that sort clips so that those of one bucket lie together, whatever the recipe pads."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np

from wds_tools.dataset.table import Table
from wds_tools.format.timing import TimeAxis


def largest_first(tables: Sequence[Table]) -> list[str]:
    sizes: dict[str, int] = {}
    for table in tables:
        for name in table.tensors:
            sizes[name] = sizes.get(name, 0) + int(table.stored(name).size.sum())
    return sorted(sizes, key=lambda name: -sizes[name])


def _time_axis(tensor: str, time: dict[str, TimeAxis]) -> int:
    return time[tensor].axis if tensor in time else -1


def shape_keys(table: Table, rows: np.ndarray, tensors: Sequence[str]) -> list[tuple[Any, ...]]:
    """The axes that recipes pad, which are time and the first one, count for least in each tensor."""
    columns = []
    for name in tensors:
        if name not in table.tensors:
            columns.append([()] * len(rows))
            continue
        distinct, codes = table.stored(name).types.distinct(table.table_storing(name).first[rows])
        types = [distinct[code] for code in codes.tolist()]
        axes = table.over_time(partial(_time_axis, name), rows).tolist()
        lengths = table.lengths(name, rows).tolist()
        keys: list[Any] = []
        for kind, axis, length in zip(types, axes, lengths, strict=True):
            others = [size for number, size in enumerate(kind.shape) if number != max(axis, 0)] if kind else []
            keys.append((kind.dtype.name, others, length) if kind else ())
        columns.append(keys)
    return list(zip(*columns, strict=True)) or [()] * len(rows)
