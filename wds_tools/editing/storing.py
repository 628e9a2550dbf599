"""Committing a draft. An edit holds no claim while its block runs, so it commits only if nobody came between."""

from wds_tools.dataset.draft import Draft, ShardCopy
from wds_tools.editing.copying import copy_file, has_file
from wds_tools.errors import DataError, LostClaimError, StoreError
from wds_tools.processes import map_threads, progress_bar
from wds_tools.writing.assembly import next_card
from wds_tools.writing.transaction import Transaction


def store_draft(draft: Draft, job: str, *, progress: bool) -> None:
    store = draft.base.store
    with Transaction(store, is_edit=True) as transaction:
        if transaction.base != draft.base.manifest:
            raise LostClaimError(
                f"Another writer has changed {store.url} since this edit began, so it was not made. Run it again."
            )
        paths = [*draft.files, *(copy.path for copy in draft.copies)]
        transaction.begin(job, paths)
        try:
            _copy_shards(transaction, draft.copies, progress)
        except DataError as error:
            if not isinstance(error, StoreError):  # running it again would not help
                transaction.abandon()
            raise
        for path, data in draft.files.items():
            transaction.files.write(path, data)
        manifest = draft.dataset.manifest
        transaction.commit(manifest, next_card(draft.base, manifest), {})


def _copy_shards(transaction: Transaction, copies: list[ShardCopy], progress: bool) -> None:
    def bring(copy: ShardCopy) -> None:
        if not has_file(transaction, copy.path, copy.file):
            copy_file(copy.store, copy.file, transaction.files, copy.path)
        bar.update(copy.file.size)

    with progress_bar("copy", sum(copy.file.size for copy in copies), progress and bool(copies)) as bar:
        list(map_threads(bring, copies, 4))
