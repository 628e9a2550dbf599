"""Committing a DatasetWriter's job. Whichever rank does it, the result is the same."""

import json
import warnings
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from wds_tools.dataset.cells import repeated_values
from wds_tools.dataset.opened import Dataset, read_manifest
from wds_tools.dataset.references import flat_numbers
from wds_tools.errors import DataError
from wds_tools.format.files import SHARED, family, table_order
from wds_tools.format.manifest import CUSTOM, Manifest, TableInfo
from wds_tools.format.shrinking import Shrinking
from wds_tools.processes import map_threads
from wds_tools.storage import Store
from wds_tools.units import some
from wds_tools.writing.already_stored import rows_in
from wds_tools.writing.assembly import commit_receipts
from wds_tools.writing.claim import Claim
from wds_tools.writing.receipts import Receipt, load_receipt
from wds_tools.writing.roster import Roster, name_ranks
from wds_tools.writing.transaction import Transaction
from wds_tools.writing.writer_job import WriterJob

RankReceipts = dict[str, list[Receipt]]  # by table


class _RanksDisagreeError(DataError):
    """What the ranks wrote does not go together, so some of them must start again."""


def commit_ranks(transaction: Transaction, job: WriterJob, *, takes_earlier_attempts: bool) -> Manifest | Roster:
    """The dataset's manifest afterwards; or, while a rank has not closed, where the ranks stand."""
    store = transaction.store
    transaction.check_claim()
    roster = Roster(store, job)
    while not roster.open_ranks():
        if not takes_earlier_attempts:
            _refuse_earlier_attempts(store, job, roster)
        try:
            return _commit(transaction, job)
        except DataError as error:
            was_interrupted = transaction.check_claim()
            roster = Roster(store, job)
            if was_interrupted or roster.open_ranks():  # a rank has opened again, or a peer found nothing new
                continue
            if isinstance(error, _RanksDisagreeError):
                transaction.files.write(job.refusal_marker, b"")
            raise
    return roster


def _refuse_earlier_attempts(store: Store, job: WriterJob, roster: Roster) -> None:
    if earlier := roster.earlier_ranks():
        raise DataError(
            f"The {job.title} at {store.url} was not committed: it may have been started afresh since "
            f"{name_ranks(earlier)} closed, so those clips may be out of date. Nothing is lost. To keep them, run "
            f"shardify commit {store.url}. To write them anew, run those ranks again, after shardify abandon unless "
            "they pass overwrite=True. With job=, each attempt has a name, and this cannot happen."
        )


def peer_has_committed(transaction: Transaction, own: RankReceipts) -> bool:
    """After a failed commit: whether another rank's went through, and so stored this rank's clips."""
    claim = Claim.read(transaction.store)
    if claim.token and not claim.decision:
        return False
    transaction.finish()
    manifest = read_manifest(transaction.store)
    if manifest is None:
        return False
    dataset = Dataset(transaction.store, manifest)
    return all(_has_samples(dataset, table, receipts[-1].rows) for table, receipts in own.items() if receipts)


def _has_samples(dataset: Dataset, table: str, rows: Any) -> bool:
    """By keys and tensors, as the commit may have renamed the shard or given it more columns."""
    if table not in dataset.manifest.tables:
        return not len(rows)
    index = dataset.written_table(table).index
    columns = ["key", *(name for name in rows.column_names if name.startswith("checksum:"))]
    if not set(columns) <= set(index.column_names):
        return False
    return bool(index.select(columns).filter(pc.is_in(index["key"], rows["key"])).equals(rows.select(columns)))


def _commit(transaction: Transaction, job: WriterJob) -> Manifest:
    store = transaction.store
    sizes = store.list_through_links()
    ranks = list(map_threads(lambda rank: _receipts_of(store, job, rank, sizes), range(job.world_size)))
    receipts: RankReceipts = {}
    for rank in ranks:
        for table, own in rank.items():
            receipts.setdefault(table, []).extend(own)
    base = Dataset(store, transaction.base) if job.appends_to and transaction.base else None
    if all(family(table) for table in receipts) and not (base and receipts):
        transaction.abandon()
        if base:
            return base.manifest
        raise ValueError("No clip was written, so there is no dataset.")
    if job.world_size > 1:
        _refuse_repeats(store, ranks)
    _check_references(job, base, receipts)
    idle = [number for number, rank in enumerate(ranks) if not rank]
    if base and idle and job.label is None:
        # A rank that repeated a finished job on its own is still closed, and without a name it seems idle.
        warnings.warn(
            f"This append to {store.url} has no clips from {name_ranks(idle)}, which closed with nothing new. "
            "If that was in an earlier job, run all ranks again with resume=True.",
            stacklevel=2,
        )
    return commit_receipts(transaction, _planned(job, base, receipts), receipts)


def _receipts_of(store: Store, job: WriterJob, rank: int, sizes: dict[str, int]) -> RankReceipts:
    lost = DataError(f"{store.url} has lost files that rank {rank} wrote. Run rank {rank} again with resume=True.")
    try:
        counts = {table: range(count) for table, count in json.loads(store.read(job.closed_marker(rank))).items()}
    except (ValueError, TypeError, AttributeError):
        raise lost from None
    receipts: RankReceipts = {}
    for table, numbers in counts.items():
        for number in numbers:
            receipt = load_receipt(store, job.receipt_name(rank, table, number), sizes)
            if receipt is None:
                raise lost
            if len(receipt.rows):
                receipts.setdefault(table, []).append(receipt)
    return receipts


def _first_samples(receipts: list[Receipt], column: str) -> Iterator[Any]:
    for receipt in receipts:
        if column in receipt.rows.column_names:
            yield receipt.rows[column].filter(pc.equal(receipt.rows["start"], 0)).combine_chunks()


def _refuse_repeats(store: Store, ranks: list[RankReceipts]) -> None:
    for column in ("clip", "key"):
        by_rank = []
        for rank in ranks:
            receipts = [each for table, own in rank.items() if column == "key" or not family(table) for each in own]
            by_rank.append(pa.chunked_array(list(_first_samples(receipts, column)), pa.large_string()).unique())
        repeated = repeated_values(pa.chunked_array(by_rank)).to_pylist()
        if repeated:
            writers = [f"rank {rank}" for rank, ids in enumerate(by_rank) if pc.index(ids, repeated[0]).as_py() >= 0]
            raise _RanksDisagreeError(
                f"{store.url} cannot be committed: {' and '.join(writers)} wrote the {column} {repeated[0]!r}. "
                f"Written by several ranks: {some(repeated)}. Give each clip to one rank (a DistributedSampler "
                "repeats some), and run those ranks again without resume=True."
            )


def _given_numbers(receipts: list[Receipt]) -> np.ndarray:
    """A shared row's id is its number."""
    return np.array([int(each) for ids in _first_samples(receipts, "clip") for each in ids.to_pylist()], np.int64)


def _check_references(job: WriterJob, base: Dataset | None, receipts: RankReceipts) -> None:
    """A rank can check only the numbers that it gave out itself."""
    clips = [receipt for table, own in receipts.items() if not family(table) for receipt in own]
    for column, table in job.references.items():
        columns = list(_first_samples(clips, f"meta:{column}"))
        if not columns and not base:
            warnings.warn(f"references names {column!r}, which no clip has in its metadata.", stacklevel=2)
        used = np.concatenate([np.zeros(0, np.int64), *(flat_numbers(each)[0] for each in columns)])
        unknown = np.setdiff1d(used[used >= rows_in(base, table)], _given_numbers(receipts.get(table, [])))
        if len(unknown):
            raise _RanksDisagreeError(
                f"Clips refer in {column} to row {some(unknown.tolist())} of {table}, which no rank shared. "
                "Store only numbers that share() returned, and run those ranks again without resume=True."
            )


def _planned(job: WriterJob, base: Dataset | None, receipts: RankReceipts) -> Manifest:
    if base:
        planned = replace(base.manifest, revision=base.revision + 1)
    else:
        options = {name: job.options[name] for name in ("time_axis", "shard_size", "span")}
        planned = Manifest(layout=CUSTOM, options=options | Shrinking.recorded(job.options).as_options())
    tables = {}
    for name in sorted({*planned.tables, *receipts}, key=table_order):
        info = planned.tables.get(name, TableInfo())
        if not family(name):
            info = replace(info, references=job.references)
        elif name.startswith(SHARED) and name in receipts:
            numbers = _given_numbers(receipts[name]) - rows_in(base, name)
            if not np.array_equal(numbers, np.arange(len(numbers))):
                info = replace(info, numbered_by_id=(*info.numbered_by_id, planned.revision))
        tables[name] = info
    return replace(planned, tables=tables)
