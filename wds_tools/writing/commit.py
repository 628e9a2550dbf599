"""Ending a job from outside: `commit` once its parts or ranks have all run, or `abandon`."""

from wds_tools.errors import DataError, LostClaimError
from wds_tools.storage import Location, StorageOptions, open_store
from wds_tools.writing.claim import WORK
from wds_tools.writing.journal import Journal
from wds_tools.writing.rank_commit import commit_ranks
from wds_tools.writing.roster import Roster, name_ranks
from wds_tools.writing.seat import join_job
from wds_tools.writing.summary import Summary, summarize
from wds_tools.writing.transaction import Transaction
from wds_tools.writing.writer_job import WriterJob


def commit(dest: Location, *, storage_options: StorageOptions = None) -> Summary:
    """Finish a conversion that ran in parts, or a DatasetWriter's job. The error names any part or rank that is due.

    Args:
        dest: The dataset's folder or URL.
        storage_options: Settings for the store, as docs/storage.md lists them.
    """
    with Transaction(open_store(dest, storage_options), shared=True) as transaction:
        before = transaction.sound_base
        try:
            return _commit(transaction)
        except DataError:
            transaction.look()
            if transaction.sound_base == before:
                raise
        if WriterJob.unfinished(transaction.store, transaction.sizes) or Journal.load(transaction.store):
            raise LostClaimError(f"Another writer has changed {transaction.store.url} meanwhile. Run this again.")
        return _commit(transaction)  # a peer was quicker


def _commit(transaction: Transaction) -> Summary:
    store = transaction.store
    if job := WriterJob.unfinished(store, transaction.sizes):
        join_job(transaction, job)
        outcome = commit_ranks(transaction, job, takes_earlier_attempts=True)
        if isinstance(outcome, Roster):
            raise DataError(
                f"{store.url} cannot be committed, because in its {job.title} these have not closed: "
                f"{name_ranks(outcome.open_ranks())}. Run each again with resume=True. The last to close commits."
            )
        return summarize(store, outcome)
    journal = Journal.load(store)
    if journal and not journal.was_committed(transaction.sound_base):
        _check_not_edited(transaction, journal)
        journal.begin(transaction, [])
        manifest, skipped = journal.commit(transaction)
        return summarize(store, manifest, skipped=skipped)
    if transaction.base is None:
        raise DataError(f"No conversion has begun at {store.url}. Run shardify convert with --part I/N first.")
    if journal:
        journal.begin(transaction, [])
        transaction.abandon()
    transaction.finish()
    return summarize(store, transaction.base, notes=["It was committed already."])


def _check_not_edited(transaction: Transaction, journal: Journal) -> None:
    base = transaction.sound_base
    if not journal.replaces and journal.manifest.revision != (base.revision if base else 0) + 1:
        raise DataError(
            f"{transaction.store.url} has changed since its parts were written. Run the conversion once more, "
            "without --part. It keeps the shards that are finished."
        )


def abandon(dest: Location, *, storage_options: StorageOptions = None) -> Summary:
    """Delete all that an unfinished write has stored, its closed ranks too. A committed dataset stays as it is.

    Args:
        dest: The folder or URL that was being written.
        storage_options: Settings for the store, as docs/storage.md lists them.
    """
    store = open_store(dest, storage_options)
    with Transaction(store) as transaction:
        remains = "There is no dataset there." if transaction.base is None else "The dataset is as it was."
        if not store.list(WORK):
            return Summary(text=f"{store.url} holds no unfinished write. {remains}")
        transaction.begin("abandon", keeps=lambda path: True)
        transaction.abandon()
    return Summary(text=f"Deleted the unfinished write at {store.url}. {remains}")
