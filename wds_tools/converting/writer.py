"""Writing a dataset straight from a user's own loop."""

from collections.abc import Mapping
from contextlib import ExitStack
from dataclasses import replace
from types import TracebackType
from typing import Any

from wds_tools.converting.commit import publish
from wds_tools.converting.destination import Destination, check_destination
from wds_tools.converting.matching import clips_of, family
from wds_tools.converting.plan import SAMPLE_OVERHEAD, table_order
from wds_tools.converting.receipts import Journal, Receipt
from wds_tools.converting.run import CUSTOM, DEFAULT_SHARD_SIZE
from wds_tools.errors import DataError
from wds_tools.format.clips import CheckedClip, Clip
from wds_tools.format.index import samples_from_arrow, samples_to_arrow
from wds_tools.format.keys import Stems, stem_of
from wds_tools.format.manifest import CARD, SHARED, Manifest, TableInfo, check_table_name, index_path, shard_path
from wds_tools.format.metadata import Columns, ColumnTypes, plain, restore, widens
from wds_tools.format.reassembly import read_clip
from wds_tools.format.shard_writer import ShardWriter, check_member_sizes
from wds_tools.format.timing import TimeOption, parse_time_rules, resolve_time, time_texts
from wds_tools.sources.base import attempt
from wds_tools.storage import Location, StorageOptions, open_store
from wds_tools.units import parse_size, require_integer


class _OpenShard:
    def __init__(self, stack: ExitStack, writer: ShardWriter, path: str, columns: Columns) -> None:
        self.stack, self.writer, self.path, self.columns = stack, writer, path, columns


class DatasetWriter:
    """Writes clips one by one. The dataset exists once the `with` block ends, or `close()` returns.

    `time_axis` maps tensors to their time axes, the main one first: `{"video": 1, "actions": "0:causal4"}`.
    A clip that is refused leaves the writer usable. Not for use from several threads.
    """

    def __init__(
        self,
        dest: Location,
        *,
        time_axis: TimeOption = (),
        span: int | None = None,
        shard_size: int | str = DEFAULT_SHARD_SIZE,
        overwrite: bool = False,
        storage_options: StorageOptions = None,
    ) -> None:
        require_integer("span", 1 if span is None else span, 1)
        self._rules, self._span, self._limit = parse_time_rules(time_axis), span, parse_size(shard_size)
        options = {"time_axis": list(time_texts(time_axis)), "shard_size": self._limit, "span": span}
        self._journal = Journal(manifest=Manifest(layout=CUSTOM, options=options), tasks={}, owned=[CARD])
        self._store, self._stems = open_store(dest, storage_options), Stems()
        self._types: dict[str, ColumnTypes] = {}
        self._counts: dict[str, int] = {}
        self._open: dict[str, _OpenShard] = {}
        self._done: dict[str, list[tuple[Receipt, Columns]]] = {}
        self._closed = False
        with ExitStack() as stack:
            stack.enter_context(self._store.lock())
            check_destination(self._store, overwrite=overwrite)
            self._destination = Destination(self._store)
            self._destination.check_free([CARD])
            self._lock = stack.pop_all()

    def write(
        self,
        clip: str | int,
        tensors: Mapping[str, Any],
        meta: Mapping[str, Any] | None = None,
        *,
        split: str = "train",
    ) -> None:
        """Store a clip. Its tensors are written before this returns, so their memory may be reused."""
        if split.startswith(SHARED):
            raise ValueError(f"{split!r} is not a split. Use share() for the rows of a shared table.")
        self._add(split, str(clip), str(clip), tensors, meta)

    def share(self, table: str, tensors: Mapping[str, Any], meta: Mapping[str, Any] | None = None) -> int:
        """Store a row that many clips use, and return its number for their metadata."""
        row = self._counts.get(SHARED + table, 0)
        self._add(SHARED + table, str(row), f"{table}-{row}", tensors, meta)
        return row

    def _check(
        self, table: str, name: str, tensors: Mapping[str, Any], meta: Any
    ) -> tuple[CheckedClip, dict[str, Any]]:
        clip = CheckedClip(Clip(tensors=tensors))
        if not family(table):
            time = resolve_time(self._rules, {key: tensor.bits.shape for key, tensor in clip.tensors.items()})
            if self._rules and not time:
                raise DataError(f"it lacks the main tensor, {self._rules[0].name}. Check time_axis")
            clip = CheckedClip(Clip(tensors={**tensors, **clip.tensors}, time=time))
        check_member_sizes(clip, self._span)
        plain(name)
        meta = plain(dict(meta or {}))
        self._types.setdefault(family(table), ColumnTypes()).add(meta)
        return clip, meta

    def _add(self, table: str, name: str, stem: str, tensors: Mapping[str, Any], meta: Any) -> None:
        if self._closed:
            raise ValueError("This DatasetWriter is closed.")
        check_table_name(table)
        checked = attempt(f"Clip {name!r}", self._check, table, name, tensors, meta)
        if isinstance(checked, DataError):
            raise checked
        clip, meta = checked
        size = sum(tensor.bits.nbytes for tensor in clip.tensors.values()) + SAMPLE_OVERHEAD
        try:
            shard = self._shard_for(table, size)
            shard.writer.add(self._stems.claim(stem), name, meta, clip, self._span)
        except BaseException as error:
            self._abandon(error)  # part of the clip may be in the shard
            raise
        self._counts[table] = self._counts.get(table, 0) + 1

    def _shard_for(self, table: str, size: int) -> _OpenShard:
        columns, shard = self._types[family(table)].columns(), self._open.get(table)
        if shard and shard.writer.size + size > self._limit:
            self._finish(table)
        elif shard and shard.columns != columns:
            self._open[table] = self._reopen(*self._finish(table, keep=False), columns)
        if table not in self._open:
            path = shard_path(table, len(self._done.get(table, ())))
            self._journal = self._destination.begin(replace(self._journal, owned=[CARD, path, index_path(table, 1)]))
            self._open[table] = self._create(path, columns)
        return self._open[table]

    def _create(self, path: str, columns: Columns) -> _OpenShard:
        stack = ExitStack()
        return _OpenShard(stack, ShardWriter(stack.enter_context(self._store.create(path)), columns), path, columns)

    def _finish(self, table: str, *, keep: bool = True) -> tuple[Receipt, Columns]:
        shard = self._open.pop(table)
        with shard.stack:
            file = shard.writer.finish(shard.path)
        done = (
            Receipt(shards=[file], rows=samples_to_arrow(shard.writer.samples, shard.columns), skipped=[]),
            shard.columns,
        )
        if keep:
            self._done.setdefault(table, []).append(done)
        return done

    def _reopen(self, receipt: Receipt, was: Columns, columns: Columns) -> _OpenShard:
        """Write a shard again, because a later clip brought a column or a type that its JSON must have too."""
        shard = self._create(receipt.shards[0].path, columns)
        with shard.stack:
            for samples in clips_of(samples_from_arrow(receipt.rows)):
                first, clip = samples[0], CheckedClip(read_clip(self._store, shard.path, samples))
                shard.writer.add(stem_of(first.key), first.clip, restore(first.meta, was), clip, first.stop)
            shard.stack = shard.stack.pop_all()
        return shard

    def close(self) -> None:
        """Write the index and the manifest. Closing twice does nothing."""
        if self._closed:
            return
        try:
            if all(map(family, self._counts)):
                raise ValueError("No clip was written, so there is no dataset.")
            tables, receipts = {}, {}
            for table in sorted(self._counts, key=table_order):
                self._finish(table)
                columns = self._types[family(table)].columns()
                receipts[table] = [self._up_to_date(table, *done, columns) for done in self._done[table]]
                tables[table] = TableInfo(columns=columns)
            publish(
                self._store, replace(self._journal, manifest=replace(self._journal.manifest, tables=tables)), receipts
            )
        except BaseException as error:
            self._abandon(error)
            raise
        self._closed = True
        self._lock.close()

    def _up_to_date(self, table: str, receipt: Receipt, was: Columns, columns: Columns) -> Receipt:
        if widens(was, columns):
            return receipt
        self._open[table] = self._reopen(receipt, was, columns)
        return self._finish(table, keep=False)[0]

    def _abandon(self, error: BaseException) -> None:
        self._closed = True
        with self._lock:
            while self._open:
                self._open.popitem()[1].stack.__exit__(type(error), error, None)

    def __enter__(self) -> "DatasetWriter":
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: TracebackType | None) -> None:
        if error is None:
            self.close()
        else:
            self._abandon(error)
