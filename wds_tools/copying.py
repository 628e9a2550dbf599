"""Moving a dataset between stores, checking every file on the way."""

import xxhash

from wds_tools.converting.destination import Destination, check_destination
from wds_tools.converting.receipts import Journal, clear_work
from wds_tools.converting.summary import Summary, summarize
from wds_tools.dataset import open_dataset, read_manifest
from wds_tools.errors import DataError
from wds_tools.format.manifest import ADOPTED, CARD, MANIFEST, StoredFile
from wds_tools.processes import map_threads, progress_bar
from wds_tools.stopping import end_if_given_up
from wds_tools.storage import Location, StorageOptions, Store, open_store
from wds_tools.storage.base import Sink
from wds_tools.units import counted

_PIECE = 4 << 20


def _pass_through(store: Store, file: StoredFile, sink: Sink | None = None) -> bool:
    """Whether the file has the checksum that it should."""
    digest, buffer = xxhash.xxh3_64(), memoryview(bytearray(min(_PIECE, file.size)))
    with store.open_range(file.path, 0, file.size) as stretch:
        for offset in range(0, file.size, _PIECE):
            end_if_given_up(store.name(file.path))
            piece = buffer[: file.size - offset]
            stretch.fill([piece])
            digest.update(piece)
            if sink:
                sink.write(piece)
    return digest.hexdigest() == file.checksum


def copy_file(source: Store, dest: Store, file: StoredFile, path: str) -> None:
    with dest.create(path) as sink:
        if not _pass_through(source, file, sink):
            raise DataError(f"{source.name(file.path)} is damaged: its checksum is wrong. Run shardify validate on it.")


def copy_dataset(
    location: Location,
    dest: Location,
    *,
    overwrite: bool = False,
    progress: bool = True,
    storage_options: StorageOptions = None,
) -> Summary:
    """Copy a dataset, manifest last. Run again, it keeps the files that are already right."""
    dataset, store = open_dataset(location, storage_options=storage_options), open_store(dest, storage_options)
    manifest, source = dataset.manifest, dataset.store
    if manifest.layout == ADOPTED:
        raise ValueError(f"{source.url} only points at tars. Copy the tars, then run shardify index on the copies.")
    if source.identity("") == store.identity(""):
        raise ValueError(f"{store.url} is the dataset itself. Choose another DEST.")
    files = manifest.own_files()
    with store.lock():
        there = read_manifest(store)
        # A copy of this revision, or of an earlier one, is brought up to date and stays usable meanwhile.
        related = bool(
            there
            and there.revision <= manifest.revision
            and there.fingerprint == manifest.at(there.revision).fingerprint
        )
        check_destination(store, overwrite=overwrite or related)
        journal = Journal(manifest=manifest, tasks={"copy": ""}, owned=[CARD, *(file.path for file in files)])
        journal = Destination(store).begin(journal, inputs=dataset.files(), keep_dataset=related)
        store.discard_unfinished({MANIFEST, *journal.owned})
        sizes = store.list()

        def bring(file: StoredFile) -> bool:
            kept = sizes.get(file.path) == file.size and _pass_through(store, file)
            if not kept:
                copy_file(source, store, file, file.path)
            bar.update(file.size)
            return kept

        with progress_bar("copy", sum(file.size for file in files), progress) as bar:
            kept = sum(map_threads(bring, files, 4))
        if source.exists(CARD):
            store.write(CARD, source.read(CARD))
        for path in set(journal.owned) - {CARD, *(file.path for file in files)}:
            store.delete(path)
        store.write(MANIFEST, source.read(MANIFEST) if read_manifest(source) == manifest else manifest.encode())
        clear_work(store)
    return summarize(
        store, manifest, notes=[f"Copied {counted(len(files) - kept, 'file')}; {kept:,} were already there."]
    )
