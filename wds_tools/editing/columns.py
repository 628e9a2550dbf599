"""The step `add_columns`: new metadata, joined to the clips by their id or by another column."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from wds_tools.dataset.cells import repeated_values
from wds_tools.dataset.table import CLIP_COLUMNS
from wds_tools.editing.draft import Draft
from wds_tools.editing.user_tables import UserTable, comparable_keys
from wds_tools.errors import DataError
from wds_tools.format.edits import ADD_COLUMNS
from wds_tools.format.metadata import MAX_COLUMNS
from wds_tools.units import counted, some


def add_columns(draft: Draft, table: UserTable, on: str, replace: bool) -> None:
    _check_names(draft, table, replace)
    stored = joining_column(draft, on, f"Rename that column of {table.name} to one of these, and pass it as --on.")
    keys = comparable_keys(table, stored.type)
    _refuse_repeats(table, on, keys)
    positions = pc.index_in(stored, value_set=keys, skip_nulls=True)
    is_matched = np.asarray(positions.is_valid())
    if not is_matched.any():
        raise DataError(
            f"No row of {table.name} matches a clip. Its {on} has values such as {table.keys[:3].to_pylist()!r:.200}, "
            f"and the dataset's {stored[:1000].unique()[:3].to_pylist()!r:.200}. Check the values, and --on."
        )
    positions = positions.drop_null()
    rows = {split.name: split.rows[mask] for split, mask in draft.by_written_split(is_matched)}

    kinds = {name: kind for name, (_, kind) in table.columns.items()}
    names = some([f"{name} ({kind})" if isinstance(kind, str) else name for name, kind in kinds.items()])
    summary = f"Added {names} to {counted(len(positions), 'clip')}."
    if without_row := len(stored) - len(positions):
        summary += f" Left null in {counted(without_row, 'clip')} without a row."
    if without_clip := len(table.keys) - np.count_nonzero(np.bincount(positions)):
        summary += f" Left out {counted(int(without_clip), 'row')} without a clip."
    values = {f"meta:{name}": column.take(positions) for name, (column, _) in table.columns.items()}
    draft.add(ADD_COLUMNS, summary, rows=rows, values=values, columns=kinds)
    draft.lines += [*table.notes, *_stray_text_warnings(table)]


def _stray_text_warnings(table: UserTable) -> Iterator[str]:
    """One cell such as n/a makes a whole column of scores text."""
    for name, (values, kind) in table.columns.items():
        if kind in ("text", "json"):
            is_number = pc.match_substring_regex(values, r"^-?(0|[1-9]\d*)([.,]\d+)?([eE][+-]?\d+)?$")
            others = pc.indices_nonzero(pc.invert(is_number).fill_null(False))
            if 0 < 2 * len(others) <= len(values) - values.null_count:
                row = others[0].as_py()
                cell = f"{table.origin(row)} has {values[row].as_py()!r:.60}"
                yield (
                    f"Warning: {name} was added as {kind}, because {cell}. "
                    "If it should be numbers, mend or empty such cells, and add it again with --replace."
                )


def joining_column(draft: Draft, name: str, advice: str = "") -> Any:
    """One value for each clip that is in a split, written split after written split."""
    known = [*CLIP_COLUMNS, *draft.splits[0].table.metadata_names().values()]
    if name not in known:
        raise ValueError(f"The dataset has no column {name!r}, only: {some(known, 40)}. {advice}".rstrip())
    values = pa.concat_arrays([split.column(name) for split in draft.splits])
    if pa.types.is_nested(values.type) or values.type == pa.null():
        raise ValueError(f"{name} is a column of {draft.columns.get(name)}. Choose one that has a number or a text.")
    return values


def _check_names(draft: Draft, table: UserTable, replace: bool) -> None:
    if not len(table.keys):
        raise DataError(f"{table.name} has no rows. Export it again.")
    if not table.columns:
        raise DataError(f"{table.name} has no column to add, only the one that names the clips.")
    existing = [name for name in table.columns if name in draft.columns]
    if references := [name for name in existing if name in draft.splits[0].table.info.references]:
        raise ValueError(f"{some(references)} holds the numbers of shared rows, and cannot be replaced. Rename it.")
    if existing and not replace:
        raise ValueError(
            f"The dataset already has the column {some(existing)}. Rename it, or pass --replace (replace=True) "
            "to replace all of its values."
        )
    if len(draft.columns.keys() | table.columns.keys()) > MAX_COLUMNS:
        raise DataError(f"A dataset can have {MAX_COLUMNS:,} metadata columns. Add fewer, or drop some first.")


def _refuse_repeats(table: UserTable, on: str, keys: Any) -> None:
    repeated = repeated_values(keys)
    if len(repeated):
        rows = pc.indices_nonzero(pc.equal(keys, repeated[0]).fill_null(False))[:2].to_pylist()
        raise DataError(
            f"{table.name}, {' and '.join(map(table.origin, rows))}: {on} {repeated[0].as_py()!r:.200} is repeated "
            f"({counted(len(repeated), 'value')} in all). Keep one row for each."
        )
