"""The part of `add_tensors` that brings another dataset's shared tables along, with the columns that refer to them."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from wds_tools.dataset.draft import Draft, ShardCopy
from wds_tools.dataset.opened import Dataset
from wds_tools.dataset.table import Table
from wds_tools.errors import DataError
from wds_tools.format.edits import ADD_COLUMNS
from wds_tools.format.files import SHARED, StoredFile, index_path, shard_path
from wds_tools.format.index import encode_index, needs_format_3
from wds_tools.format.manifest import TableInfo
from wds_tools.format.metadata import Columns, arrow_type
from wds_tools.names import free_name
from wds_tools.units import counted, some
from wds_tools.writing.assembly import with_shard_numbers


def bring_references(draft: Draft, other: Draft, partners: np.ndarray, replaces: bool) -> bool:
    """`partners` has each of our clips' place among the other's, or -1. Returns whether anything was new."""
    theirs = other.splits[0].table.info.references
    places = pa.array(partners, mask=partners < 0)
    source = other.dataset
    homes: dict[str, str] = {}  # our names for their tables
    values = {}
    for column, table in theirs.items():
        new = other.values_of(column).take(places)
        if not source.has_table(table):
            continue
        is_same_table = _is_start_of(draft, column, source.manifest.tables[table])
        if column in draft.columns and not replaces:
            new = _filled(draft, column, new, source.store.url, is_same_table)
        elif (partners < 0).any():
            raise DataError(
                f"{source.store.url} has no {column} for {counted(int((partners < 0).sum()), 'clip')}. It must cover "
                "every clip: write those too, or drop them first."
            )
        if column in draft.columns and is_same_table and new.equals(draft.values_of(column)):
            continue
        _refuse_written(draft, column, source.store.url)
        values[column] = new
        if table not in homes:
            homes[table] = _references(draft)[column] if is_same_table else _free_table(draft, table, homes)
    if not values:
        return False

    tables = [_copied_table(draft, source, table, home) for table, home in homes.items()]
    kinds: Columns = {column: other.columns[column] for column in values}
    references = {column: homes[theirs[column]] for column in values}
    draft.add(
        ADD_COLUMNS,
        f"Added {some([f'{column}, which refers to {table}' for column, table in references.items()])}.",
        rows={split.name: split.rows for split in draft.splits},
        values={f"meta:{column}": own.cast(arrow_type(kinds[column])) for column, own in values.items()},
        added=tables,
        columns=kinds,
        references=references,
    )
    return True


def _references(draft: Draft) -> dict[str, str]:
    return draft.splits[0].table.info.references


def _checksums(shards: Sequence[StoredFile]) -> list[str]:
    return [shard.checksum for shard in shards]


def _is_start_of(draft: Draft, column: str, theirs: TableInfo) -> bool:
    """Whether our column refers to their table, as it was before they appended to it or as it is."""
    if column not in _references(draft):
        return False
    ours = draft.dataset.manifest.tables.get(_references(draft)[column], TableInfo())
    is_start = _checksums(ours.shards) == _checksums(theirs.shards[: len(ours.shards)])
    return is_start and ours.columns == theirs.columns


def _filled(draft: Draft, column: str, new: Any, url: str, is_same_table: bool) -> Any:
    """Our values, with theirs for the clips that have none. Where both have one, they must agree."""
    old = draft.values_of(column)
    has_both = pc.and_(old.is_valid(), new.is_valid())
    if not is_same_table or not old.filter(has_both).equals(new.filter(has_both)):
        _refuse_written(draft, column, url)
        raise ValueError(
            f"The dataset already has the column {column}, with other rows than {url}. To fill it for appended clips, "
            "append them to the dataset that it came from, and add that. To replace it, pass --replace (replace=True)."
        )
    return pc.coalesce(old, new)


def _refuse_written(draft: Draft, column: str, url: str) -> None:
    """Appended clips would go on numbering the table that the tars name."""
    manifest = draft.dataset.manifest
    if column in manifest.tables[manifest.written_splits[0]].references:
        raise ValueError(
            f"The dataset's tars have their own references in {column}, which cannot be replaced. Write {url} with "
            f"another name for that column, or leave it behind with: shardify drop {url} --columns {column}"
        )


def _free_table(draft: Draft, name: str, homes: dict[str, str]) -> str:
    taken = {table.removeprefix(SHARED) for table in (*draft.dataset.manifest.tables, *homes.values())}
    return SHARED + free_name(name.removeprefix(SHARED), taken)


def _copied_table(draft: Draft, source: Dataset, name: str, home: str) -> Table:
    """Their table under our name `home`. Only the shards that it lacks there are copied."""
    theirs = source.written_table(name)
    ours = draft.dataset.manifest.tables.get(home, TableInfo(columns=theirs.info.columns))
    if len(ours.shards) == len(theirs.info.shards):
        return draft.dataset.written_table(home)

    shards = []
    for number, file in list(enumerate(theirs.info.shards))[len(ours.shards) :]:
        shards.append(replace(file, path=shard_path(home, number), revision=draft.revision))
        draft.copies.append(ShardCopy(store=source.store, file=file, path=shards[-1].path))
    new_rows = theirs.index.slice(ours.samples)
    path = index_path(home, draft.revision)
    draft.files[path] = bytes(encode_index(with_shard_numbers(new_rows, shards, len(ours.shards))))
    index = StoredFile.holding(draft.files[path], path=path, rows=len(new_rows), revision=draft.revision)
    info = replace(
        ours,
        shards=(*ours.shards, *shards),
        index=(*ours.index, index),
        numbered_by_id=ours.numbered_by_id + ((draft.revision,) if theirs.info.numbered_by_id else ()),
        has_format_3_samples=ours.has_format_3_samples or needs_format_3(new_rows),
    )
    return Table(home, info, theirs.index)
