"""Moving a dataset between stores, checking every file on the way."""

import xxhash

from wds_tools.dataset.opened import open_dataset
from wds_tools.errors import DataError
from wds_tools.format.files import CARD, MANIFEST, StoredFile
from wds_tools.format.manifest import ADOPTED, Manifest
from wds_tools.format.manifest_parsing import parse_manifest
from wds_tools.processes import map_threads, progress_bar
from wds_tools.storage import Location, StorageOptions, Store, open_store
from wds_tools.units import counted
from wds_tools.writing.claim import NewFiles
from wds_tools.writing.summary import Summary, summarize
from wds_tools.writing.transaction import Transaction


def has_file(transaction: Transaction, path: str, file: StoredFile) -> bool:
    """Whether `path` in the destination already holds the bytes of `file`."""
    if transaction.sizes.get(path) != file.size:
        return False
    digest = xxhash.xxh3_64()
    for piece in transaction.store.pieces(path, file.size):
        digest.update(piece)
    return digest.hexdigest() == file.checksum


def copy_file(source: Store, file: StoredFile, files: NewFiles, path: str) -> None:
    digest = xxhash.xxh3_64()
    with files.create(path) as sink:
        for piece in source.pieces(file.path, file.size):
            digest.update(piece)
            sink.write(piece)
        if digest.hexdigest() != file.checksum:
            raise DataError(f"{source.name(file.path)} is damaged: its checksum is wrong. Run shardify validate on it.")


def copy_dataset(
    location: Location,
    dest: Location,
    *,
    overwrite: bool = False,
    progress: bool = True,
    storage_options: StorageOptions = None,
) -> Summary:
    """Copy a dataset with all its revisions. Run again, it keeps the files that are already right."""
    dataset = open_dataset(location, storage_options=storage_options)
    store = open_store(dest, storage_options)
    manifest, source = dataset.manifest, dataset.store
    if manifest.layout == ADOPTED:
        raise ValueError(f"{source.url} only points at tars. Copy the tars, then run shardify index on the copies.")
    if source.identity("") == store.identity(""):
        raise ValueError(f"{store.url} is the dataset itself. Choose another DEST.")
    files = manifest.own_files()
    paths = [CARD, *(file.path for file in files)]
    with Transaction(store) as transaction:
        transaction.check_destination(overwrite=overwrite or _is_earlier_copy(transaction.sound_base, manifest))
        transaction.check_inputs(dataset.files(), paths)
        transaction.begin(f"copy {manifest.fingerprint}", paths, replaces=True)
        moves = {}
        kept = []

        def bring(file: StoredFile) -> None:
            place = transaction.files.place(file.path) if file.path in transaction.sizes else file.path
            if has_file(transaction, file.path, file):
                kept.append(file)
            else:
                moves[place] = file.path
                if place == file.path or not has_file(transaction, place, file):
                    copy_file(source, file, transaction.files, place)
            bar.update(file.size)

        with progress_bar("copy", sum(file.size for file in files), progress) as bar:
            list(map_threads(bring, files, 4))
        as_stored = source.read(MANIFEST)
        is_current = parse_manifest(as_stored, source.name(MANIFEST)) == manifest
        transaction.commit(manifest, source.read_if_there(CARD), moves, as_stored=as_stored if is_current else None)
    note = f"Copied {counted(len(files) - len(kept), 'file')}; {len(kept):,} were already there."
    return summarize(store, manifest, notes=[note])


def _is_earlier_copy(there: Manifest | None, manifest: Manifest) -> bool:
    """A copy of this revision, or of one before it, is brought up to date without --overwrite."""
    if there is None or there.revision > manifest.revision:
        return False
    return there.fingerprint == manifest.at(there.revision).fingerprint
