"""Metadata columns that hold the numbers of shared rows."""

from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from wds_tools.dataset.table import Table


def flat_numbers(values: Any) -> tuple[np.ndarray, np.ndarray]:
    """Each number in an Arrow array of numbers or of lists, and the position of the value that holds it."""
    positions = np.arange(len(values))
    while pa.types.is_large_list(values.type):
        positions = positions[np.asarray(pc.list_parent_indices(values))]
        values = pc.list_flatten(values)
    if not pa.types.is_integer(values.type):
        return positions[:0], positions[:0]
    return np.asarray(values.drop_null()), positions[np.asarray(values.is_valid())]


def references(table: Table, column: str) -> tuple[np.ndarray, np.ndarray]:
    """Each shared row that a column names, and the clip that names it."""
    return flat_numbers(table.column(column, np.arange(len(table))))
