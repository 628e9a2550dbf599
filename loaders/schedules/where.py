"""`where`: choosing a split's clips by their metadata."""

import warnings
from collections.abc import Sequence
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from wds_tools.names import free_name
from wds_tools.table import CLIP_COLUMNS, Table

Condition = tuple[str, str, Any]


def _conditions(where: Sequence[Any]) -> list[Condition]:
    """As in Parquet filters, `where` is a list of conditions, or a list of such lists of which one must hold."""
    conditions: list[Any] = []
    for part in where:
        conditions.extend([part] if isinstance(part[0], str) else part)
    return conditions


def _column(table: Table, name: str) -> Any:
    if name in CLIP_COLUMNS and name in table.info.columns:
        theirs = table.metadata_names()[name]
        warnings.warn(
            f"where names {name!r}, which is taken to be the metadata column. Write {theirs!r} for that, as clips() "
            f"does, or '__{name}__' for the dataset's own.",
            stacklevel=6,
        )
        return table.clip_column(theirs)
    unwrapped = name.removeprefix("__").removesuffix("__")
    if name == f"__{unwrapped}__" and unwrapped in CLIP_COLUMNS and name not in table.info.columns:
        return table.clip_column(unwrapped)
    return table.clip_column(name)


def select_clips(table: Table, where: Sequence[Any] | None) -> np.ndarray:
    """The rows of the split that `where` keeps."""
    rows = np.arange(len(table), dtype=table.first.dtype)
    if not where:
        return rows
    try:
        columns = {}
        for name, _, _ in _conditions(where):
            columns[name] = _column(table, name)
        row_name = free_name("row", columns)
        kept = pa.table(columns | {row_name: rows}).filter(pq.filters_to_expression(list(where)))
        return np.array(kept[row_name])
    except (pa.ArrowException, AttributeError, TypeError, ValueError, IndexError) as error:
        reason = str(error).partition("\n")[0].rstrip(".")
        raise ValueError(
            f'where={where!r:.400} cannot be used: {reason}. It should look like [("fps", ">=", 24)].'
        ) from None
