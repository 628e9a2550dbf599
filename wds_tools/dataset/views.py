"""The tables of a format 2 dataset as its users see them, built from the written tables and the edits in force."""

from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from wds_tools.dataset.edit_files import take_or_null
from wds_tools.dataset.edited_table import EditedTable
from wds_tools.dataset.index_cache import cached_columns
from wds_tools.dataset.picks import NOTHING, Picks
from wds_tools.dataset.stored import StoredRevision
from wds_tools.dataset.table import WRITTEN_ROW, WRITTEN_SPLIT, Table
from wds_tools.errors import DataError
from wds_tools.format.edits import Edit
from wds_tools.format.index import SAMPLE_COLUMNS
from wds_tools.format.manifest import TableInfo
from wds_tools.format.metadata import Columns, Type, arrow_type, as_type, common_type

_MAX_GAPS_A_ROW = 1 << 16  # more than there are ranks


def is_undone(dataset: StoredRevision, written: Table) -> np.ndarray:
    """For each row, whether a revert took back the revision that wrote it."""
    return np.isin(written.revisions(), list(dataset.manifest.overlay.undone))


def splits_now(dataset: StoredRevision, written_split: str) -> Any:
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


def numbered_view(dataset: StoredRevision, name: str) -> Table:
    """A shared table whose rows stand at their numbers, with a blank at each number that no rank gave out."""
    info = dataset.manifest.tables[name]

    def columns() -> Iterator[tuple[str, Any]]:
        written = dataset.written_table(name)
        numbers = shared_row_numbers(written)
        rows = np.full(numbers.max() + 1, NOTHING)
        rows[numbers] = np.arange(len(written))
        picks = Picks([written], np.where(rows == NOTHING, NOTHING, 0), rows)
        return picks.columns(written.tensors, _plain_columns(info))

    purpose = (dataset.store.url, name, "numbered")
    return Table(name, info, cached_columns(purpose, info, info.samples, dataset.cache_dir, columns))


def _plain_columns(info: TableInfo) -> list[str]:
    return [*SAMPLE_COLUMNS, *(f"meta:{name}" for name in info.columns)]


def _has_appended_values(dataset: StoredRevision, name: str, edit: Edit) -> bool:
    """Whether clips that were appended after an edit added this column have values of their own in it."""
    manifest = dataset.manifest
    is_in_tars = name in manifest.tables[manifest.written_splits[0]].columns
    if not is_in_tars or not manifest.is_written_after(edit.revision):
        return False
    for written in map(dataset.written_table, manifest.written_splits):
        rows = np.flatnonzero((written.revisions() > edit.revision) & ~is_undone(dataset, written))
        if written.column(name, rows).null_count < len(rows):
            return True
    return False


class SplitView:
    """Builds one split. With `is_placed` false it keeps every row of the written split, dropped and moved ones too."""

    def __init__(self, dataset: StoredRevision, split: str, *, is_placed: bool = True) -> None:
        self._dataset = dataset
        self._split = split
        self._has_fetched = False
        self._overlay = overlay = dataset.manifest.overlay
        self._sources = dataset.manifest.sources_of(split) if is_placed else [split]
        infos = [dataset.manifest.tables[name] for name in self._sources]
        self._info = replace(infos[0], shards=tuple(shard for info in infos for shard in info.shards), index=())
        has_undone = any(shard.revision in overlay.undone for shard in self._info.shards)
        self._keeps_all_rows = not is_placed or not (overlay.placement or has_undone)
        rows_key = None if self._keeps_all_rows else (overlay.placement, sorted(overlay.undone))
        self._key = ([info.index for info in infos], self._info.columns, rows_key)

    def table(self) -> Table:
        overlay = self._overlay
        if self._keeps_all_rows:
            index = self._dataset.written_table(self._split).index
        else:
            index = self._cached("rows", None, self._placed_columns)
        placed = Table(self._split, self._info, index)

        columns = self._visible_columns()
        references = {
            name: table
            for name, table in self._info.references.items()
            if name in columns and name not in overlay.hidden_columns
        }
        references |= overlay.added_references
        return EditedTable(
            self._split,
            replace(self._info, columns=columns, references=references),
            index.select([column for column in index.column_names if not self._is_hidden(column)]),
            {name: partial(self._added_column, placed, name, columns[name]) for name in overlay.columns},
            {name: self._tensor_table(placed, name, edits) for name, edits in overlay.tensors.items()},
        )

    def _visible_columns(self) -> Columns:
        columns = {}
        for name, kind in self._info.columns.items():
            since = self._info.columns_since.get(name)
            was_reverted = since is not None and not self._dataset.manifest.is_written_after(since - 1)
            if name not in self._overlay.hidden_columns and not was_reverted:
                columns[name] = kind
        for name, edit in self._overlay.columns.items():
            columns[name] = edit.columns[name]
            stored_kind = self._info.columns.get(name)
            if stored_kind != columns[name] and _has_appended_values(self._dataset, name, edit):
                columns[name] = common_type(columns[name], stored_kind)
        return columns

    def _cached(self, what: str, content: object, make: Callable[[], Iterator[tuple[str, Any]]]) -> Any:
        dataset = self._dataset

        def columns() -> Iterator[tuple[str, Any]]:
            self._fetch_together()
            return make()

        if dataset.is_draft:  # each step of an edit would leave a file behind
            return pa.table(dict(columns()))
        purpose = (dataset.store.url, self._split, self._keeps_all_rows, what)
        return cached_columns(purpose, (self._key, content), self._info.samples, dataset.cache_dir, columns)

    def _fetch_together(self) -> None:
        """From a store, get all the files that the view may need at once. After many edits there are many."""
        dataset = self._dataset
        if self._has_fetched or not dataset.store.remote:
            return
        self._has_fetched = True
        added = [edit for edits in self._overlay.tensors.values() for edit in edits]
        edits = [self._overlay.placement, *self._overlay.columns.values(), *added]
        loads: list[Callable[[], object]] = [partial(dataset.edit_file, edit) for edit in edits if edit]
        loads += [partial(dataset.written_table, name) for name in {*self._sources, *(edit.table for edit in added)}]
        dataset.store.side_by_side(_try, loads)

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

    def _added_column(self, placed: Table, name: str, kind: Type) -> Any:
        """The edit's values for the clips that it met, and their own for those that were appended later."""
        edit = self._overlay.columns[name]

        def columns() -> Iterator[tuple[str, Any]]:
            added_kind = edit.columns[name]
            values = self._values_in(edit, f"meta:{name}", placed).cast(arrow_type(added_kind))
            values = as_type(values, added_kind, kind)
            if name in placed.info.columns:
                values = _with_appended_values(values, kind, placed, name, edit.revision)
            if not placed.has_whole_clips:
                values = values.take(np.arange(len(placed)).repeat(np.diff(placed.first)))
            yield name, values

        return self._cached(f"column {name}", (edit.file, kind), columns).column(0).chunk(0)

    def _tensor_table(self, placed: Table, tensor: str, edits: list[Edit]) -> Table:
        infos = [self._dataset.manifest.tables[edit.table] for edit in edits]
        is_also_stored = tensor in placed.tensors
        is_replaced = tensor in self._overlay.hidden_tensors
        # Of several places that have a clip's tensor, the first counts.
        own_place = len(edits) if is_replaced else 0
        if is_also_stored:
            infos.insert(own_place, self._info)

        def columns() -> Iterator[tuple[str, Any]]:
            tables = [self._dataset.written_table(edit.table) for edit in edits]
            candidates = [np.asarray(self._values_in(edit, "added_row", placed).fill_null(NOTHING)) for edit in edits]
            for edit, table, rows in zip(edits, tables, candidates, strict=True):
                if rows.max() >= len(table):
                    raise self._dataset.edit_file(edit).damage()
            if is_also_stored:
                own_rows = np.arange(len(placed))
                if is_replaced:  # in the clips that were there, and not in those that were appended since
                    own_rows[placed.revisions() < edits[0].revision] = NOTHING
                tables.insert(own_place, placed)
                candidates.insert(own_place, own_rows)
            picks = Picks(tables, *_first_that_has(tensor, tables, candidates))
            yield from picks.columns([tensor], [name for name in SAMPLE_COLUMNS if name != "clip"], keep_empty=True)
            yield "clip", placed.array("clip").take(placed.first[:-1].repeat(picks.counts))

        content = (is_replaced, [edit.file for edit in edits], [info.index for info in infos])
        shards = tuple(shard for info in infos for shard in info.shards)
        return Table(self._split, TableInfo(shards=shards), self._cached(f"tensor {tensor}", content, columns))


def _try(load: Callable[[], object]) -> None:
    with suppress(DataError):  # it is raised if that file is used
        load()


def _with_appended_values(values: Any, kind: Type, placed: Table, name: str, revision: int) -> Any:
    """`values`, which has one for each row, with what the tars have for the clips written after `revision`."""
    later_rows = np.flatnonzero(placed.revisions() > revision)
    own = placed.column(name, later_rows)
    stored_kind = placed.info.columns[name]
    if own.null_count == len(own) or common_type(kind, stored_kind) != kind:  # then they were all reverted
        return values
    positions = np.arange(len(placed))
    positions[later_rows] = len(placed) + np.arange(len(later_rows))
    return pa.concat_arrays([values, as_type(own, stored_kind, kind)]).take(positions)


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
