"""Metadata columns that hold the numbers of shared rows."""

from collections.abc import Iterable
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from wds_tools.dataset.opened import Dataset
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


def rows_referred_to(clips: Table, rows: np.ndarray, shared: Table) -> np.ndarray:
    """The rows of `shared` that these rows of a split name."""
    found = [np.zeros(0, np.int64)]
    for column, target in clips.info.references.items():
        if target == shared.name:
            numbers, users = references(clips, column)
            found.append(numbers[np.isin(users, rows) & (numbers >= 0) & (numbers < len(shared))])
    return np.concatenate(found)


def abandoned_rows(dataset: Dataset, shared: Table, kept: Iterable[tuple[Table, np.ndarray]]) -> np.ndarray:
    """The rows of `shared` that clips once had, but that none of the `kept` rows of the splits uses."""
    is_abandoned = np.zeros(len(shared), bool)
    for written in map(dataset.written_table, dataset.manifest.written_splits):
        is_abandoned[rows_referred_to(written, np.arange(len(written)), shared)] = True
    for edit in dataset.manifest.edits:
        for column in (name for name, table in edit.references.items() if table == shared.name):
            numbers, _ = flat_numbers(dataset.edit_file(edit).column(f"meta:{column}"))
            is_abandoned[numbers[(numbers >= 0) & (numbers < len(shared))]] = True
    for split, rows in kept:
        is_abandoned[rows_referred_to(split, rows, shared)] = False
    return np.flatnonzero(is_abandoned)
