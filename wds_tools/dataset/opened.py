"""A stored dataset: its manifest, its tables, and where its shards are."""

import os
from collections.abc import Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from typing import Any

from wds_tools.dataset.edit_files import EditFile
from wds_tools.dataset.index_cache import MAPPED_FROM_SAMPLES
from wds_tools.dataset.stored import StoredRevision
from wds_tools.dataset.table import Table
from wds_tools.dataset.views import SplitView, numbered_view
from wds_tools.errors import BeingReplacedError, DataError, MissingFileError, StoreError
from wds_tools.format.files import CARD, MANIFEST, SHARED
from wds_tools.format.manifest import ADOPTED, MAX_MANIFEST_BYTES, Manifest
from wds_tools.format.manifest_parsing import parse_manifest
from wds_tools.storage import Files, Location, StorageOptions, Store, open_store, scheme_of


def read_manifest(store: Store) -> Manifest | None:
    def read() -> Manifest:
        return parse_manifest(store.read(MANIFEST, MAX_MANIFEST_BYTES), store.name(MANIFEST))

    try:
        return read()
    except MissingFileError:
        return None
    except StoreError:
        raise
    except DataError:
        return read()  # its size and its bytes are read apart, and a commit may have come between


class Dataset(StoredRevision):
    """One revision of a dataset, with its edits applied."""

    def __init__(
        self,
        store: Store,
        manifest: Manifest,
        storage_options: StorageOptions = None,
        cache_dir: str | None = None,
        *,
        is_draft: bool = False,
    ) -> None:
        super().__init__(store, manifest, cache_dir, is_draft=is_draft)
        self._storage_options = storage_options
        self._elsewhere = Files(storage_options)

    @property
    def layout(self) -> str:
        return self.manifest.layout

    @property
    def revision(self) -> int:
        return self.manifest.revision

    @property
    def fingerprint(self) -> str:
        return self.manifest.fingerprint

    @property
    def splits(self) -> list[str]:
        return self.manifest.splits

    def clips(self, split: str = "train") -> Any:
        """An Arrow table with a row for each clip: its id, first key, steps and metadata."""
        return self.table(split).clips()

    def at(self, revision: int) -> "Dataset":
        return Dataset(self.store, self.manifest.at(revision), self._storage_options, self.cache_dir)

    def reopened(self) -> "Dataset":
        """At what is its newest revision now."""
        manifest = read_manifest(self.store)
        if manifest is None:
            raise no_dataset(self.store)
        return Dataset(self.store, manifest, self._storage_options, self.cache_dir)

    @property
    def table_names(self) -> list[str]:
        """The splits, then the shared tables."""
        return self.splits + self.manifest.shared_tables

    def has_table(self, name: str) -> bool:
        return name in self.table_names

    def table(self, name: str) -> Table:
        """A split, such as "train", or a shared table, such as "shared/captions", with all edits applied."""
        if ("table", name) in self._loaded:  # recipes ask for every batch
            return self._loaded["table", name]
        return self._once(("table", name), lambda: self._view(name))

    def _view(self, name: str) -> Table:
        shared = name.startswith(SHARED)
        if not self.has_table(name):
            others = [each.removeprefix(SHARED) for each in self.table_names if each.startswith(SHARED) == shared]
            raise ValueError(
                f"{self.store.url} has no {'shared table' if shared else 'clips in a split'} "
                f"{name.removeprefix(SHARED)!r}. It has: {', '.join(others) or 'none'}."
            )
        if shared and self.manifest.tables[name].numbered_by_id:
            return numbered_view(self, name)
        if not shared and self.manifest.edits:
            return SplitView(self, name).table()
        return self.written_table(name)

    def draft(self, manifest: Manifest, files: Mapping[str, bytes], tables: Mapping[str, Table]) -> "Dataset":
        """This dataset as it will be under `manifest`, whose new edit `files` and `tables` are not stored yet."""
        draft = Dataset(self.store, manifest, self._storage_options, self.cache_dir, is_draft=True)
        draft._loaded = {key: value for key, value in self._loaded.items() if key[0] != "table"}
        draft._loaded |= {("edit", path): EditFile(data, path) for path, data in files.items()}
        draft._loaded |= {("written", name): table for name, table in tables.items()}
        return draft

    def preload(self, split: str) -> None:
        """Fetch a split's index and the small shared ones side by side, before each worker would fetch them in turn."""

        def load(name: str) -> None:
            with suppress(DataError):  # it is raised if the table is used
                self.table(name)

        tables = self.manifest.tables
        shared = [name for name in tables if name.startswith(SHARED) and tables[name].samples < MAPPED_FROM_SAMPLES]
        if self.store.remote and shared and self.has_table(split):
            with ThreadPoolExecutor(4) as pool:
                loading = pool.map(load, shared)
                self.table(split)
                list(loading)

    def refuse_if_replaced(self) -> None:
        """For when a shard is not what it should be: it is not damaged if another dataset has taken its place."""
        try:
            now = read_manifest(self.store)
        except BeingReplacedError:
            raise
        except DataError:
            return
        if now and (now.revision < self.revision or now.at(self.revision).fingerprint != self.fingerprint):
            raise BeingReplacedError(
                f"{self.store.url} has been replaced by an overwrite since it was opened, so the clips of this run are "
                "gone. Open it again. To change a dataset under a running job, append to it and edit it instead."
            )

    def locate(self, path: str) -> tuple[Store, str]:
        """The store and path of a shard that the manifest lists."""
        if self.layout == ADOPTED and (scheme_of(path) or os.path.isabs(path)):
            return self._elsewhere.locate(path)
        return self.store, path

    def shard_name(self, path: str) -> str:
        """The full path or URL of a shard that the manifest lists."""
        store, path_in_store = self.locate(path)
        return store.name(path_in_store)

    def has_remote_shards(self) -> bool:
        if self.layout != ADOPTED:
            return self.store.remote
        shards = (shard for table in self.manifest.tables.values() for shard in table.shards)
        return any(self.locate(shard.path)[0].remote for shard in shards)

    def files(self) -> Iterator[tuple[Store, str]]:
        """The store and path of every file that the dataset consists of, adopted tars included."""
        yield self.store, MANIFEST
        yield self.store, CARD
        for table in self.manifest.tables.values():
            for file in (*table.shards, *table.index, *table.joined_index):
                yield self.locate(file.path)
        yield from ((self.store, edit.file.path) for edit in self.manifest.edits if edit.file)


def no_dataset(store: Store) -> MissingFileError:
    return MissingFileError(
        f"There is no dataset at {store.url}: {MANIFEST} does not exist{' (404)' if store.remote else ''}. "
        "Check the location. If a write was cut short, run it again."
    )


def open_dataset(
    location: Location,
    *,
    revision: int | None = None,
    storage_options: StorageOptions = None,
    cache_dir: Location | None = None,
) -> Dataset:
    """Open a dataset to look at it. It has `layout`, `revision`, `fingerprint`, `splits` and `clips(split)`.

    Args:
        location: Its folder or URL.
        revision: By default, the newest.
        storage_options: Settings for the store, as docs/storage.md lists them.
        cache_dir: Where a large index is kept once it is decoded, in place of ~/.cache/wds-tools.
    """
    store = open_store(location, storage_options)
    manifest = read_manifest(store)
    if manifest is None:
        raise no_dataset(store)
    folder = None if cache_dir is None else os.path.abspath(os.path.expanduser(cache_dir))
    return Dataset(store, manifest if revision is None else manifest.at(revision), storage_options, folder)
