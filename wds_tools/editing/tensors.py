"""The step `add_tensors`: another dataset's tars are copied in unchanged, and their clips joined to ours by id."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from wds_tools.dataset.cells import repeated_values
from wds_tools.dataset.draft import Draft, ShardCopy, WrittenSplit
from wds_tools.dataset.opened import Dataset
from wds_tools.dataset.picks import Picks
from wds_tools.dataset.table import Table
from wds_tools.editing.dropping import check_main_tensors
from wds_tools.editing.shared_tables import bring_references
from wds_tools.errors import DataError
from wds_tools.format.edits import ADD_TENSORS, HIDE
from wds_tools.format.files import ADDED, StoredFile, index_path, shard_path
from wds_tools.format.index import ABSENT, SAMPLE_COLUMNS, encode_index, join_rows, needs_format_3
from wds_tools.format.manifest import ADOPTED, TableInfo
from wds_tools.format.tensors import parse_type
from wds_tools.units import counted, show_size, some
from wds_tools.writing.assembly import with_shard_numbers


class _Clips:
    """A dataset's clips in all of its splits, as one list."""

    def __init__(self, url: str, splits: Sequence[WrittenSplit]) -> None:
        self.url = url
        self.splits = splits
        self.ids = pa.concat_arrays([split.column("clip") for split in splits])
        self.steps = np.concatenate([split.table.steps(split.rows) for split in splits])
        self.split_of = np.arange(len(splits)).repeat([len(split.rows) for split in splits])
        self.rows = np.concatenate([split.rows for split in splits])
        if repeated := repeated_values(self.ids).to_pylist():
            raise DataError(f"{url} has several clips with one id, so they cannot be joined by it: {some(repeated)}.")

    def stores(self, tensor: str) -> np.ndarray:
        return np.concatenate([split.table.stores(tensor, split.rows) for split in self.splits])

    def knows(self, tensor: str) -> np.ndarray:
        """True also where the source only declared the tensor."""
        parts = []
        for split in self.splits:
            has = split.table.has(tensor, split.rows) if tensor in split.table.tensors else [None] * len(split.rows)
            parts.append(np.array([each is not None for each in has], bool))
        return np.concatenate(parts)

    def is_timed(self, tensor: str) -> np.ndarray:
        parts = [split.table.over_time(lambda time: tensor in time, split.rows) for split in self.splits]
        return np.concatenate(parts) > 0

    def checksums(self, tensor: str) -> np.ndarray:
        """One number for each clip, which is equal where the same bytes are stored in the same spans."""
        parts = []
        for split in self.splits:
            sums = np.zeros(len(split.table), np.uint64)
            if tensor in split.table.tensors:
                sums = np.add.reduceat(
                    split.table.stored(tensor).checksum, split.table.table_storing(tensor).first[:-1]
                )
            parts.append(sums[split.rows])
        return np.concatenate(parts)

    def named(self, chosen: np.ndarray) -> str:
        return f"{counted(int(chosen.sum()), 'clip')}, such as {some(self.ids.filter(chosen)[:3].to_pylist())}"


def add_tensors(draft: Draft, source: Dataset, replaces: bool) -> None:
    other = Draft(source)
    _check_usable(draft.base, source, other)
    theirs = _Clips(source.store.url, other.splits)
    our_ids = pa.concat_arrays([split.column("clip") for split in draft.splits])
    partners = np.asarray(pc.index_in(our_ids, value_set=theirs.ids).fill_null(-1))
    has_new_references = bring_references(draft, other, partners, replaces)
    if other.tensors:
        _add_own_tensors(draft, other, theirs, partners, replaces)
    elif not has_new_references:
        raise DataError(
            f"{theirs.url} has no tensor in its clips, and no new shared rows. For metadata, use --columns."
        )


def _add_own_tensors(draft: Draft, other: Draft, theirs: _Clips, partners: np.ndarray, replaces: bool) -> None:
    source = other.dataset
    if replaces and (existing := [name for name in other.tensors if name in draft.tensors]):
        draft.add(HIDE, f"Dropped the old {some(existing)}.", tensors=tuple(existing))
    ours = _Clips(draft.base.store.url, draft.splits)
    gains = np.logical_or.reduce([_gaining(name, ours, theirs, partners) for name in other.tensors])

    table, copies, added_rows = _added_table(draft, source, theirs, partners[gains])
    draft.copies += copies
    summary = f"Added {some(other.tensors)} to {counted(int(gains.sum()), 'clip')}"
    summary += f", in {counted(len(copies), 'shard')} of {show_size(table.info.size)}."
    if unused := len(theirs.ids) - np.count_nonzero(partners >= 0):
        summary += f" Left out {counted(int(unused), 'clip')} that the dataset does not have."
    rows = {split.name: split.rows[own_gains] for split, own_gains in draft.by_written_split(gains)}
    values = {"added_row": added_rows}
    draft.add(
        ADD_TENSORS, summary, rows=rows, values=values, added=[table], table=table.name, tensors=tuple(other.tensors)
    )
    check_main_tensors(draft)


def _check_usable(dataset: Dataset, source: Dataset, other: Draft) -> None:
    url = source.store.url
    if source.layout == ADOPTED:
        raise ValueError(f"{url} only points at adopted tars. Run shardify repack on it, and add the result.")
    if dataset.layout == ADOPTED and not dataset.manifest.adoption:
        raise ValueError("Tensors can be added to adopted tars only if shardify index was given --columns.")
    if source.manifest.overlay.tensors:
        raise ValueError(f"{url} has added tensors itself. Run shardify repack on it, and add the result.")
    if source.manifest.tables[source.manifest.written_splits[0]].columns_since:
        raise ValueError(f"An append has brought new columns to {url}. Run shardify repack on it, and add the result.")
    for table in (split.table for split in other.splits):
        for name in table.tensors:
            types = table.stored(name).types
            texts = {types.text(code) for code in range(types.count)} - {"", ABSENT}
            if not all(map(parse_type, texts)):
                raise ValueError(f"{name} in {url} is encoded audio, not a tensor. Drop it there first.")


def _gaining(name: str, ours: _Clips, theirs: _Clips, partners: np.ndarray) -> np.ndarray:
    """Which of our clips get the tensor. Those that have it keep it, and then the other dataset must agree."""
    has_partner = partners >= 0
    has = ours.stores(name)
    both = has & has_partner & theirs.stores(name)[partners]
    gains = ~has & has_partner & theirs.knows(name)[partners]
    disagrees = both.any() and (ours.checksums(name)[both] != theirs.checksums(name)[partners[both]]).any()
    if has.all() or disagrees:
        raise ValueError(
            f"The dataset already has the tensor {name}. Give the new one another name, or pass --replace "
            "(replace=True) to replace it in every clip."
        )
    uncovered = ~gains & ~ours.knows(name)
    if uncovered.any() or not gains.any():
        raise DataError(
            f"{theirs.url} has no {name} for {ours.named(uncovered if uncovered.any() else ~has)}. "
            "It must cover every clip that lacks one: write those too, or drop them first."
        )
    misfits = gains & theirs.is_timed(name)[partners] & (ours.steps != theirs.steps[partners])
    if misfits.any():
        first = int(np.flatnonzero(misfits)[0])
        raise DataError(
            f"{name} in {theirs.url} does not have the steps of {ours.named(misfits)}: {theirs.steps[partners[first]]} "
            f"against {ours.steps[first]} in the first. Write it with as many, or without a time axis."
        )
    return gains


def _added_table(draft: Draft, source: Dataset, theirs: _Clips, used: np.ndarray) -> tuple[Table, list[ShardCopy], Any]:
    """The shards that hold the `used` clips as a table of ours, and the row there of each of those clips."""
    added_before = sum(each.startswith(ADDED) for each in draft.dataset.manifest.tables)
    name = f"{ADDED}{added_before + 1}"
    tables = [source.written_table(split.name) for split in theirs.splits]
    copies: list[ShardCopy] = []
    kept_rows: list[np.ndarray] = []
    added_rows = np.zeros(len(used), np.int64)
    for number, table in enumerate(tables):
        is_here = theirs.split_of[used] == number
        wanted_rows = theirs.rows[used[is_here]]
        shard_of_row = table.shard[table.first[:-1]]
        needed = np.unique(shard_of_row[wanted_rows])
        rows = np.flatnonzero(np.isin(shard_of_row, needed))
        added_rows[is_here] = sum(map(len, kept_rows)) + np.searchsorted(rows, wanted_rows)
        kept_rows.append(rows)
        for shard in needed.tolist():
            path = shard_path(name, len(copies))
            copies.append(ShardCopy(store=source.store, file=table.info.shards[shard], path=path))

    shards = tuple(replace(copy.file, path=copy.path, revision=draft.revision) for copy in copies)
    columns = tables[0].info.columns
    picks = Picks(tables, np.arange(len(tables)).repeat(list(map(len, kept_rows))), np.concatenate(kept_rows))
    tensors = list(dict.fromkeys(tensor for table in tables for tensor in table.tensors))
    index = pa.table(dict(picks.columns(tensors, [*SAMPLE_COLUMNS, *(f"meta:{column}" for column in columns)])))
    index = with_shard_numbers(index, shards)
    path = index_path(name, draft.revision)
    draft.files[path] = bytes(encode_index(join_rows([index], columns)))
    file = StoredFile.holding(draft.files[path], path=path, rows=len(index), revision=draft.revision)
    info = TableInfo(columns=columns, shards=shards, index=(file,), has_format_3_samples=needs_format_3(index))
    return Table(name, info, index), copies, added_rows
