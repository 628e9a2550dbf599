"""`commit`: finishing a job whose parts or ranks have all run."""

from wds_tools.errors import DataError, LostClaimError
from wds_tools.storage import Location, StorageOptions, open_store
from wds_tools.writing.journal import Journal
from wds_tools.writing.rank_commit import commit_ranks
from wds_tools.writing.summary import Summary, summarize
from wds_tools.writing.transaction import Transaction
from wds_tools.writing.writer_job import WriterJob


def commit(dest: Location, *, storage_options: StorageOptions = None) -> Summary:
    """Finish a conversion that ran in parts, or a DatasetWriter's job. The error names any part or rank that is due."""
    with Transaction(open_store(dest, storage_options), shared=True) as transaction:
        had = transaction.sound_base
        try:
            return _commit(transaction)
        except DataError:
            transaction.look()
            if transaction.sound_base == had:
                raise
        if WriterJob.unfinished(transaction) or Journal.load(transaction.store):
            raise LostClaimError(f"Another writer has changed {transaction.store.url} meanwhile. Run this again.")
        return _commit(transaction)  # a peer was quicker


def _commit(transaction: Transaction) -> Summary:
    store = transaction.store
    if job := WriterJob.unfinished(transaction):
        job.begin(transaction)
        if manifest := commit_ranks(transaction, job):
            return summarize(store, manifest)
        raise job.not_closed(store)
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
