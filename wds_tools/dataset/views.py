"""The tables of a format 2 dataset as its users see them, built from the written tables and the edits in force."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from wds_tools.dataset.edit_files import take_or_null
from wds_tools.dataset.edited_table import EditedTable
from wds_tools.dataset.index_cache import cached_columns
from wds_tools.dataset.picks import NOTHING, Picks
from wds_tools.dataset.table import WRITTEN_ROW, WRITTEN_SPLIT, Table
from wds_tools.errors import DataError
from wds_tools.format.edits import Edit
from wds_tools.format.index import SAMPLE_COLUMNS
from wds_tools.format.manifest import TableInfo
from wds_tools.format.metadata import arrow_type

if TYPE_CHECKING:
    from wds_tools.dataset.opened import Dataset

_MAX_GAPS_A_ROW = 1 << 16  # more than there are ranks


def is_undone(dataset: "Dataset", written: Table) -> np.ndarray:
    """For each row, whether a revert took back the revision that wrote it."""
    return np.isin(written.revisions(), list(dataset.manifest.overlay.undone))


def splits_now(dataset: "Dataset", written_split: str) -> Any:
    """For each row of a written split, the split that it is in now. Null if it was dropped or undone."""
    written = dataset.written_table(written_split)
    placement = dataset.manifest.overlay.placement
    names = [written_split]
    codes = np.zeros(len(written), np.int32)
    if placement:
        file = dataset.edit_file(placement)
        positions = file.positions(written_split, np.arange(len(written)))
        splits = file.column("split")
        names += splits.dictionary.to_pylist()
        is_listed = positions >= 0
        listed_codes = np.asarray(splits.indices.fill_null(-1))[positions[is_listed]]
        codes[is_listed] = np.where(listed_codes < 0, -1, listed_codes + 1)
    codes[is_undone(dataset, written)] = -1
    return pa.DictionaryArray.from_arrays(pa.array(codes, mask=codes < 0), names)


def shared_row_numbers(written: Table) -> np.ndarray:
    """The number by which clips refer to each row of a shared table."""
    numbers = np.arange(len(written))
    revisions = written.revisions()
    for revision in written.info.numbered_by_id:
        rows = np.flatnonzero(revisions == revision)
        ids = written.ids(rows)
        if not ids or not all(each.isdecimal() and int(each) < _MAX_GAPS_A_ROW * len(written) for each in ids):
            raise DataError(f"The ids in {written.name} are not the row numbers that they should be. Write it again.")
        numbers[rows] = list(map(int, ids))
        numbers[rows[-1] + 1 :] = numbers[rows].max() + 1 + np.arange(len(written) - rows[-1] - 1)
    return numbers


def numbered_view(dataset: "Dataset", name: str) -> Table:
    """A shared table whose rows stand at their numbers, with a blank at each number that no rank gave out."""
    info = dataset.manifest.tables[name]

    def columns() -> Iterator[tuple[str, Any]]:
        written = dataset.written_table(name)
        numbers = shared_row_numbers(written)
        rows = np.full(numbers.max() + 1, NOTHING)
        rows[numbers] = np.arange(len(written))
        picks = Picks([written], np.where(rows == NOTHING, NOTHING, 0), rows)
        return picks.columns(written.tensors, _plain_columns(info))

    return Table(name, info, cached_columns(("numbered", info), info.samples, dataset.cache_dir, columns))


def _plain_columns(info: TableInfo) -> list[str]:
    return [*SAMPLE_COLUMNS, *(f"meta:{name}" for name in info.columns)]


class SplitView:
    """Builds one split. With `is_placed` false it keeps every row of the written split, dropped and moved ones too."""

    def __init__(self, dataset: "Dataset", split: str, *, is_placed: bool = True) -> None:
        self._dataset = dataset
        self._split = split
        self._overlay = overlay = dataset.manifest.overlay
        self._sources = dataset.manifest.sources_of(split) if is_placed else [split]
        infos = [dataset.manifest.tables[name] for name in self._sources]
        self._info = replace(infos[0], shards=tuple(shard for info in infos for shard in info.shards), index=())
        has_undone = any(shard.revision in overlay.undone for shard in self._info.shards)
        self._keeps_all_rows = not is_placed or not (overlay.placement or has_undone)
        rows_key = None if self._keeps_all_rows else (overlay.placement, sorted(overlay.undone))
        self._key = (split, [info.index for info in infos], self._info.columns, rows_key)

    def table(self) -> Table:
        overlay = self._overlay
        if self._keeps_all_rows:
            index = self._dataset.written_table(self._split).index
        else:
            index = self._cached("rows", self._placed_columns)
        index = index.select([column for column in index.column_names if not self._is_hidden(column)])
        placed = Table(self._split, self._info, index)
        columns = overlay.visible_columns(self._info.columns)
        references = {
            name: table for name, table in self._info.references.items() if name not in overlay.hidden_columns
        }
        return EditedTable(
            self._split,
            replace(self._info, columns=columns, references=references),
            index,
            {name: partial(self._added_column, placed, name, edit) for name, edit in overlay.columns.items()},
            {name: self._holder(placed, name, edits) for name, edits in overlay.tensors.items()},
        )

    def _cached(self, what: object, columns: Callable[[], Iterator[tuple[str, Any]]]) -> Any:
        if self._dataset.is_draft:  # each step of an edit would leave a file behind
            return pa.table(dict(columns()))
        return cached_columns((self._key, what), self._info.samples, self._dataset.cache_dir, columns)

    def _is_hidden(self, column: str) -> bool:
        part, has_name, name = column.partition(":")
        if part == "meta":
            return name in self._overlay.hidden_columns or name in self._overlay.columns
        return bool(has_name) and name in self._overlay.hidden_tensors

    def _placed_columns(self) -> Iterator[tuple[str, Any]]:
        tables = list(map(self._dataset.written_table, self._sources))
        kept = []
        for name in self._sources:
            is_here = pc.equal(splits_now(self._dataset, name), self._split)
            kept.append(np.flatnonzero(np.asarray(is_here.fill_null(False))))
        sources = np.arange(len(kept), dtype=np.int32).repeat([len(rows) for rows in kept])
        rows = np.concatenate(kept)
        picks = Picks(tables, sources, rows)
        tensors = list(dict.fromkeys(name for table in tables for name in table.tensors))
        yield from picks.columns(tensors, _plain_columns(self._info))
        yield WRITTEN_SPLIT, pa.array(sources.repeat(picks.counts))
        yield WRITTEN_ROW, pa.array(rows.repeat(picks.counts))

    def _values_in(self, edit: Edit, column: str, placed: Table) -> Any:
        """For each row, its value in the edit's file, or null."""
        file = self._dataset.edit_file(edit)
        written_rows = placed.written_rows(np.arange(len(placed)))
        sources = np.zeros(len(placed), np.int32)
        if not self._keeps_all_rows:
            sources = np.asarray(placed.array(WRITTEN_SPLIT))[placed.first[:-1]]
        positions = [file.positions(name, written_rows[sources == n]) for n, name in enumerate(self._sources)]
        return take_or_null(file.column(column), np.concatenate(positions))

    def _added_column(self, placed: Table, name: str, edit: Edit) -> Any:
        def columns() -> Iterator[tuple[str, Any]]:
            values = self._values_in(edit, f"meta:{name}", placed)
            if values.type != arrow_type(edit.columns[name]):
                values = values.cast(arrow_type(edit.columns[name]))
            if not placed.has_whole_clips:
                values = values.take(np.arange(len(placed)).repeat(np.diff(placed.first)))
            yield name, values

        return self._cached((name, edit.file), columns).column(0).chunk(0)

    def _holder(self, placed: Table, tensor: str, edits: list[Edit]) -> Table:
        infos = [self._dataset.manifest.tables[edit.table] for edit in edits]
        is_also_stored = tensor in placed.tensors
        shards = [shard for info in infos for shard in info.shards]
        if is_also_stored:
            shards = [*self._info.shards, *shards]

        def columns() -> Iterator[tuple[str, Any]]:
            tables = [self._dataset.written_table(edit.table) for edit in edits]
            candidates = [np.asarray(self._values_in(edit, "added_row", placed).fill_null(NOTHING)) for edit in edits]
            for edit, table, rows in zip(edits, tables, candidates, strict=True):
                if rows.max() >= len(table):
                    raise self._dataset.edit_file(edit).damage()
            if is_also_stored:
                tables = [placed, *tables]
                candidates = [np.arange(len(placed)), *candidates]
            picks = Picks(tables, *_first_that_has(tensor, tables, candidates))
            yield from picks.columns([tensor], [name for name in SAMPLE_COLUMNS if name != "clip"], keep_empty=True)
            yield "clip", placed.array("clip").take(placed.first[:-1].repeat(picks.counts))

        key = (tensor, is_also_stored, [edit.file for edit in edits], [info.index for info in infos])
        return Table(self._split, TableInfo(shards=tuple(shards)), self._cached(key, columns))


def _first_that_has(tensor: str, tables: list[Table], candidates: list[np.ndarray]) -> tuple[np.ndarray, np.ndarray]:
    """For each clip, the table to read `tensor` from, and its row there. One that only declares it is a last resort."""
    sources = np.full(len(candidates[0]), NOTHING)
    rows = np.zeros(len(sources), np.int64)
    is_settled = np.zeros(len(sources), bool)
    for number, (table, their_rows) in enumerate(zip(tables, candidates, strict=True)):
        open_clips = np.flatnonzero(~is_settled & (their_rows != NOTHING))
        sources[open_clips] = number
        rows[open_clips] = their_rows[open_clips]
        is_settled[open_clips] = table.stores(tensor, their_rows[open_clips])
    return sources, rows
