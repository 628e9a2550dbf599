"""Turning receipts into a revision: one set of columns, shards numbered without gaps, the index and the card."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from itertools import takewhile
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from wds_tools.dataset.index_files import decode_index
from wds_tools.dataset.opened import Dataset
from wds_tools.errors import DataError
from wds_tools.format.card import dataset_card
from wds_tools.format.files import CARD, StoredFile, family, index_path, joined_index_path, shard_path, unstaged_path
from wds_tools.format.index import AUDIO, encode_index, join_rows, needs_format_3
from wds_tools.format.manifest import Manifest, TableInfo
from wds_tools.format.metadata import Columns, ColumnTypes, check_appendable
from wds_tools.format.shrinking import largest_errors
from wds_tools.format.tensors import parse_type
from wds_tools.processes import map_threads
from wds_tools.writing.held_out import Move, place_appended
from wds_tools.writing.receipts import Receipt
from wds_tools.writing.shard_run import up_to_date
from wds_tools.writing.transaction import Transaction

_FILES_JOINED = 12
_MOST_SAMPLES_JOINED = 50_000  # in one of them. A larger file takes longer to decode than to ask for

Receipts = Mapping[str, Sequence[Receipt]]  # by table, in order


def commit_receipts(
    transaction: Transaction, planned: Manifest, receipts: Receipts, followed: Sequence[Move] = ()
) -> Manifest:
    """`planned` is the next revision without the receipts' shards. An append also makes the moves in `followed`."""
    base = transaction.base if planned.revision > 1 else None
    tables = {}
    members: set[str] = set()
    written_before = [file.path for file in planned.former_clips if file.revision == planned.revision]
    moves = {transaction.files.place(path): path for path in written_before}
    for name, info in planned.tables.items():
        filled = [receipt for receipt in receipts.get(name, ()) if len(receipt.rows)]
        columns = _final_columns(planned, receipts, name)
        if filled:
            filled = _with_columns(transaction, filled, info.columns, columns)
            shards, shard_moves = _listed_shards(planned, name, filled)
            rows = _numbered_rows(filled, columns, shards, len(info.shards))
            index = write_index(transaction, index_path(name, planned.revision), planned.revision, rows)
            moves |= shard_moves
            moves[transaction.files.place(index.path)] = index.path
            info = replace(info, shards=(*info.shards, *shards), index=(*info.index, index))
            errors = largest_errors(info.cast_errors, *(receipt.cast_errors for receipt in filled))
            info = replace(info, cast_errors=errors)
            if needs_format_3(rows):
                info = replace(info, has_format_3_samples=True)
            if not family(name):
                members |= _members_in(rows)
        if info.shards:
            tables[name] = _described(info, columns, _columns_since(base, name, columns))
    manifest = replace(planned, tables=tables)
    if not manifest.splits:
        skipped = [line for each in receipts.values() for receipt in each for line in receipt.skipped]
        raise DataError("Every clip was left out, so there is no dataset. " + " ".join(skipped[:3]))
    if base:
        joined = {name: _with_joined_index(transaction, name, info, manifest.revision) for name, info in tables.items()}
        manifest = replace(manifest, tables=joined)
        manifest = place_appended(transaction, manifest, followed)
        card = next_card(Dataset(transaction.store, base), manifest, members)
    else:
        card = dataset_card(manifest, sorted(members))
    transaction.commit(manifest, card, moves)
    return manifest


def next_card(before: Dataset, manifest: Manifest, new_members: Collection[str] = ()) -> bytes | None:
    """The card of the next revision, or None if somebody has written their own."""
    indexes = (before.written_table(split).index for split in before.manifest.written_splits)
    members = {member for rows in indexes for member in _members_in(rows)}
    if before.store.read_if_there(CARD) not in (None, dataset_card(before.manifest, sorted(members))):
        return None
    return dataset_card(manifest, sorted(members.union(new_members)))


def _final_columns(planned: Manifest, receipts: Receipts, table: str) -> Columns:
    """The plan's columns, unless clips brought more while they were written."""
    info = planned.tables[table]
    relatives = [name for name in planned.tables if family(name) == family(table)]
    states = [receipt.types for name in relatives for receipt in receipts.get(name, ()) if receipt.types]
    if not states:
        return info.columns
    types = ColumnTypes()
    for state in states:
        types.merge(state)
    if info.shards:
        check_appendable(info.columns, types.columns())
    return types.columns()


def _with_columns(transaction: Transaction, receipts: list[Receipt], planned: Columns, final: Columns) -> list[Receipt]:
    def update(receipt: Receipt) -> Receipt:
        return up_to_date(transaction.files, receipt, planned if receipt.columns is None else receipt.columns, final)

    return list(map_threads(update, receipts, 4))


def _columns_since(base: Manifest | None, table: str, columns: Columns) -> dict[str, int]:
    """For each column that the table's family has not had from the start, the revision that brought it."""
    relatives = [info for name, info in base.tables.items() if family(name) == family(table)] if base else []
    if base is None or not relatives:
        return {}
    new_columns = [name for name in columns if name not in relatives[0].columns]
    return relatives[0].columns_since | dict.fromkeys(new_columns, base.revision + 1)


def _described(info: TableInfo, columns: Columns, since: dict[str, int]) -> TableInfo:
    references = {column: table for column, table in info.references.items() if column in columns}
    return replace(info, columns=columns, references=references, columns_since=since)


def _listed_shards(planned: Manifest, table: str, receipts: list[Receipt]) -> tuple[list[StoredFile], dict[str, str]]:
    """The receipts' shards as the manifest will list them, and the renames that this takes."""
    written = [shard for receipt in receipts for shard in receipt.shards if shard.samples]
    moves = {}
    if not planned.holds_foreign_tars(table):
        paths = [shard.path for shard in written]
        moves = dict(zip(paths, _gapless_paths(table, len(planned.tables[table].shards), paths), strict=True))
    listed = [replace(shard, path=moves.get(shard.path, shard.path), revision=planned.revision) for shard in written]
    return listed, moves


def _gapless_paths(table: str, first: int, paths: list[str]) -> list[str]:
    """Where a number was left unused, the last shard takes it. The list keeps the source's order."""
    paths = list(map(unstaged_path, paths))
    wanted = dict.fromkeys(shard_path(table, first + number) for number in range(len(paths)))
    used = set(paths)
    gaps = [path for path in wanted if path not in used]
    beyond = [path for path in reversed(paths) if path not in wanted]
    moved = dict(zip(beyond, gaps, strict=True))
    return [moved.get(path, path) for path in paths]


def _numbered_rows(receipts: list[Receipt], columns: Columns, shards: list[StoredFile], first: int) -> Any:
    rows = join_rows([receipt.rows for receipt in receipts], columns)
    return with_shard_numbers(rows, shards, first)


def with_shard_numbers(rows: Any, shards: Sequence[StoredFile], first: int = 0) -> Any:
    numbers = np.repeat(np.arange(len(shards), dtype=np.int32) + first, [shard.samples for shard in shards])
    return rows.set_column(rows.schema.get_field_index("shard"), "shard", pa.array(numbers, pa.int32()))


def _with_joined_index(transaction: Transaction, table: str, info: TableInfo, revision: int) -> TableInfo:
    """Opening costs a request for each index file, so every run of small appends is stored once more as one file."""
    joined_until = max((file.revision for file in info.joined_index), default=0)
    latest_first = [file for file in reversed(info.index) if file.revision > joined_until]
    run = list(takewhile(lambda file: file.samples <= _MOST_SAMPLES_JOINED, latest_first))[::-1]
    if len(run) < _FILES_JOINED or run[-1].revision != revision:
        return info
    columns = decode_index(transaction.store, replace(info, index=tuple(run), joined_index=()))
    rows = join_rows([pa.table(dict(columns))], info.columns)
    joined = write_index(transaction, joined_index_path(table, run[0].revision, revision), revision, rows)
    return replace(info, joined_index=(*info.joined_index, joined))


def write_index(transaction: Transaction, path: str, revision: int, rows: Any) -> StoredFile:
    data = encode_index(rows)
    transaction.reserve([path])
    transaction.files.write(transaction.files.place(path), data)
    return StoredFile.holding(data, path=path, rows=len(rows), revision=revision)


def _members_in(rows: Any) -> set[str]:
    """The extensions of the members that follow the JSON in these samples."""
    if f"type:{AUDIO}" not in rows.schema.names:
        return {"safetensors"}
    types = pc.unique(rows[f"type:{AUDIO}"].cast(pa.string())).to_pylist()
    is_audio = {each: each not in ("", "absent") and not parse_type(each) for each in types}
    return {each if is_audio[each] else "safetensors" for each in types}
