"""One rank's shards: the open ones, and the finished ones that a later run can go on from."""

from collections import Counter
from collections.abc import Mapping
from dataclasses import replace
from itertools import count, takewhile
from typing import Any

from wds_tools.format.clips import CheckedClip
from wds_tools.format.files import SHARED, family, index_path, shard_path, table_order
from wds_tools.format.manifest import Manifest, TableInfo
from wds_tools.format.metadata import ColumnTypes, check_appendable
from wds_tools.format.shard_writer import SAMPLE_OVERHEAD
from wds_tools.writing.receipts import Receipt, load_receipt, receipt_path
from wds_tools.writing.seat import Seat
from wds_tools.writing.shard_run import ShardRun, up_to_date
from wds_tools.writing.transaction import Transaction
from wds_tools.writing.writer_job import WriterJob
from wds_tools.writing.writer_options import WriterOptions


class RankShards:
    """Rank r of w names its k-th shard of a table k·w + r, so ranks never need to agree on a name."""

    def __init__(self, transaction: Transaction, job: WriterJob, base: Manifest | None, options: WriterOptions) -> None:
        self._transaction = transaction
        self._job = job
        self._seat = Seat(transaction, job, options)
        self._files = self._seat.files
        self._rank = self._seat.rank
        self._resumes = options.resume
        self._base_tables = base.tables if base else {}
        self._revision = base.revision + 1 if base else 1
        self._stored_columns = {family(name): info.columns for name, info in self._base_tables.items()}
        self._types = {name: ColumnTypes(columns) for name, columns in self._stored_columns.items()}
        self._added_columns = base.overlay.added_types if base else {}
        self._open: dict[str, ShardRun] = {}
        self._reserved: Counter[str] = Counter()
        self.finished = self._earlier_receipts() if options.resume else {}
        self._drop_other_receipts()
        self.shared_rows = _shared_rows(self.finished)
        for table, receipts in self.finished.items():
            for receipt in receipts:
                self._types.setdefault(family(table), ColumnTypes()).merge(receipt.types or {})
        self._files.check()

    def _receipt_name(self, table: str, number: int) -> str:
        return self._job.receipt_name(self._rank, table, number)

    def _earlier_receipts(self) -> dict[str, list[Receipt]]:
        """Up to the first that is missing, or that may refer to shared rows which were lost."""
        store = self._transaction.store
        sizes = store.list_through_links()
        found: dict[str, list[Receipt]] = {}
        for table in self._job.tables_of(self._rank, sizes):
            loaded = (load_receipt(store, self._receipt_name(table, number), sizes) for number in count())
            found[table] = list(filter(None, takewhile(bool, loaded)))
        while True:
            rows = _shared_rows(found)
            kept = {table: _leading_receipts(receipts, rows) for table, receipts in found.items()}
            if _shared_rows(kept) == rows:
                return kept
            found = kept

    def _drop_other_receipts(self) -> None:
        kept = {self._receipt_name(table, n) for table, own in self.finished.items() for n in range(len(own))}
        folder = self._job.folder
        for path in self._transaction.store.list(folder).keys() - set(map(receipt_path, kept)):
            if path.startswith(f"{folder}/{self._rank}-"):
                self._files.delete(path)

    def admit(self, table: str, meta: Mapping[str, Any]) -> None:
        """Make room in the table's columns for `meta`, or refuse it and change nothing."""
        kin = family(table)
        if kin in self._types and self._types[kin].holds(meta):
            return
        types = ColumnTypes(self._types[kin].state() if kin in self._types else None)
        types.add(meta)
        if kin in self._stored_columns:
            types.widen_new(self._stored_columns[kin], {} if kin else self._added_columns)
            check_appendable(self._stored_columns[kin], types.columns())
        self._types[kin] = types

    def add(self, table: str, stem: str, clip_id: str, meta: Mapping[str, Any], clip: CheckedClip) -> None:
        size = clip.nbytes + SAMPLE_OVERHEAD
        if table in self._open and self._open[table].size + size > self._job.options["shard_size"]:
            # Otherwise a kill could lose the rows that this shard's clips refer to, and with them the shard.
            shared = [name for name in self._open if name.startswith(SHARED)] if self._resumes else []
            for name in dict.fromkeys([*shared, table]):
                self._finish(name)
        run = self._open.get(table) or self._begin(table)
        run.widen(self._types[family(table)].columns())
        run.add(stem, clip_id, meta, clip)
        if table.startswith(SHARED):
            self.shared_rows[table] += 1

    def _path(self, table: str, number: int) -> str:
        first = len(self._base_tables.get(table, TableInfo()).shards)
        return shard_path(table, first + number * self._job.world_size + self._rank)

    def _begin(self, table: str) -> ShardRun:
        number = len(self.finished.setdefault(table, []))
        path = self._path(table, number)
        if number >= self._reserved[table]:  # twice as many each time, so that the notes stay few
            self._reserved[table] = 2 * number + 8
            spare = [self._path(table, later) for later in range(number, self._reserved[table])]
            self._transaction.reserve([path, index_path(table, self._revision)], spare=spare)
        self._transaction.check_free([path])
        run = ShardRun(self._files, self._types[family(table)].columns(), self._job.options["span"])
        run.open(self._files.place(path))
        self._open[table] = run
        return run

    def _finish(self, table: str) -> None:
        run = self._open.pop(table)
        run.close()
        receipt = replace(run.receipt(), types=self._types[family(table)].state(), needs=dict(self.shared_rows))
        receipt.save(self._files, self._receipt_name(table, len(self.finished[table])))
        self.finished[table].append(receipt)

    def close(self) -> None:
        """Finish every shard, and tell the other ranks so."""
        for table in sorted(self._open, key=table_order, reverse=True):
            self._finish(table)
        for table, receipts in self.finished.items():
            for number, receipt in enumerate(receipts):
                columns = self._types[family(table)].columns()
                updated = up_to_date(self._files, receipt, receipt.columns or {}, columns)
                if updated is not receipt:
                    updated.save(self._files, self._receipt_name(table, number))
                    self._files.delete(receipt.shards[0].path)
        self._seat.close({table: len(receipts) for table, receipts in self.finished.items() if receipts})

    def discard_open(self, error: BaseException) -> None:
        while self._open:
            self._open.popitem()[1].discard(error)


def _shared_rows(receipts: Mapping[str, list[Receipt]]) -> Counter[str]:
    tables = [table for table in receipts if table.startswith(SHARED)]
    return Counter({table: sum(len(receipt.rows) for receipt in receipts[table]) for table in tables})


def _leading_receipts(receipts: list[Receipt], shared_rows: Counter[str]) -> list[Receipt]:
    return list(takewhile(lambda receipt: Counter(receipt.needs) <= shared_rows, receipts))
