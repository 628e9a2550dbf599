"""Finding the clips that a user has listed, by their ids or by any key that stands for them."""

from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from wds_tools.dataset.draft import Draft
from wds_tools.dataset.extents import tensor_tables_of
from wds_tools.dataset.references import references
from wds_tools.dataset.table import Table
from wds_tools.editing.path_keys import rows_by_path
from wds_tools.editing.user_tables import UserTable, comparable_keys
from wds_tools.errors import DataError
from wds_tools.units import counted, some


def listed_rows(draft: Draft, listed: UserTable, *, takes_paths: bool) -> tuple[dict[str, np.ndarray], list[str]]:
    """The rows in each written split, dropped ones too, and notes for the summary.

    With `takes_paths`, `videos/abc.mp4` may stand for the clip `abc`.
    """
    wanted = comparable_keys(listed, pa.large_string()).drop_null().unique()
    chosen = {}
    found = []
    for split in draft.splits:
        ids = split.table.clip_column("clip")
        chosen[split.name] = np.flatnonzero(np.asarray(pc.is_in(ids, wanted)))
        found.append(ids.take(chosen[split.name]))
    unknown = wanted.filter(pc.invert(pc.is_in(wanted, pa.concat_arrays(found))))
    if len(unknown):
        unknown = _choose_by_keys(draft, unknown, chosen)
    if len(unknown) and takes_paths:
        unknown = unknown.filter(pc.invert(pc.is_in(unknown, _choose_by_paths(draft, wanted, listed.name, chosen))))
    if len(wanted) and len(unknown) == len(wanted):
        raise DataError(
            f"{listed.name} names no clip of the dataset. It has {wanted[:3].to_pylist()!r:.200}, and the dataset "
            f"has ids such as {draft.splits[0].table.ids([0])[0]!r}. Check the ids."
        )
    notes = []
    if len(unknown):
        notes.append(
            f"Warning: {counted(len(unknown), 'id')} matched no clip, such as {some(unknown[:5].to_pylist())}."
        )
    return chosen, [*notes, *listed.notes]


def _choose_by_keys(draft: Draft, keys: Any, chosen: dict[str, np.ndarray]) -> Any:
    """Add to `chosen` the clips that these keys stand for, and return the keys that stand for nothing.

    `validate` names keys: those of a clip's samples, of its added tensors, and of the shared rows that it uses.
    """
    found = []

    def rows_with_keys(table: Table) -> np.ndarray:
        found.append(table.array("key").filter(pc.is_in(table.array("key"), keys)))
        return np.array(table.rows_where("key", lambda stored: pc.is_in(stored, keys)), np.int64)

    dataset = draft.dataset
    for split in draft.splits:
        rows = list(map(rows_with_keys, tensor_tables_of(split.table)))
        for column, shared in split.table.info.references.items():
            if dataset.has_table(shared):
                numbers, users = references(split.table, column)
                rows.append(users[np.isin(numbers, rows_with_keys(dataset.table(shared)))])
        chosen[split.name] = np.unique(np.concatenate([chosen[split.name], *rows]))
    return keys.filter(pc.invert(pc.is_in(keys, pa.concat_arrays(found))))


def _choose_by_paths(draft: Draft, paths: Any, list_name: str, chosen: dict[str, np.ndarray]) -> Any:
    """Add to `chosen` the clips that these paths name, and return the paths that name one."""
    ids = [split.table.clip_column("clip") for split in draft.splits]
    positions = rows_by_path(pa.concat_arrays(ids), paths, list_name)
    by_split = np.split(np.asarray(positions.is_valid()), np.cumsum(list(map(len, ids)))[:-1])
    for split, is_named in zip(draft.splits, by_split, strict=True):
        chosen[split.name] = np.union1d(chosen[split.name], np.flatnonzero(is_named))
    return paths.take(positions.drop_null())
