"""Turning receipts into a revision: one set of columns, shards numbered without gaps, the index and the card."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from wds_tools.dataset.opened import Dataset
from wds_tools.errors import DataError
from wds_tools.format.card import dataset_card
from wds_tools.format.files import CARD, StoredFile, family, index_path, shard_path, unstaged_path
from wds_tools.format.index import AUDIO, encode_index, join_rows
from wds_tools.format.manifest import Manifest, TableInfo
from wds_tools.format.metadata import Columns, ColumnTypes, check_appendable
from wds_tools.format.tensors import parse_type
from wds_tools.processes import map_threads
from wds_tools.writing.receipts import Receipt
from wds_tools.writing.shard_run import up_to_date
from wds_tools.writing.transaction import Transaction

Receipts = Mapping[str, Sequence[Receipt]]  # by table, in order


def commit_receipts(transaction: Transaction, planned: Manifest, receipts: Receipts) -> Manifest:
    """`planned` is the next revision without the receipts' shards."""
    tables = {}
    members: set[str] = set()
    moves: dict[str, str] = {}
    for name, info in planned.tables.items():
        filled = [receipt for receipt in receipts.get(name, ()) if len(receipt.rows)]
        columns = _final_columns(planned, receipts, name)
        if filled:
            filled = _with_columns(transaction, filled, info.columns, columns)
            shards, shard_moves = _listed_shards(planned, name, filled)
            rows = _numbered_rows(filled, columns, shards, len(info.shards))
            index = write_index(transaction, name, planned.revision, rows)
            moves |= shard_moves
            moves[transaction.files.place(index.path)] = index.path
            info = replace(info, shards=(*info.shards, *shards), index=(*info.index, index))
            if not family(name):
                members |= _members_in(rows)
        if info.shards:
            tables[name] = _described(info, columns)
    manifest = replace(planned, tables=tables)
    if not manifest.splits:
        skipped = [line for each in receipts.values() for receipt in each for line in receipt.skipped]
        raise DataError("Every clip was left out, so there is no dataset. " + " ".join(skipped[:3]))
    if manifest.revision > 1 and transaction.base:
        card = next_card(Dataset(transaction.store, transaction.base), manifest, members)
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


def _described(info: TableInfo, columns: Columns) -> TableInfo:
    references = {column: table for column, table in info.references.items() if column in columns}
    return replace(info, columns=columns, references=references)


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


def write_index(transaction: Transaction, table: str, revision: int, rows: Any) -> StoredFile:
    path = index_path(table, revision)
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
