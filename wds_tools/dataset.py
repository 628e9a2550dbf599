"""A stored dataset: its manifest, its tables, and where its shards are."""

import os
import threading
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from typing import Any

from wds_tools.errors import DataError, MissingFileError
from wds_tools.format.manifest import ADOPTED, CARD, MANIFEST, MAX_MANIFEST_BYTES, SHARED, Manifest, parse_manifest
from wds_tools.index_cache import MAPPED_FROM_SAMPLES, load_index
from wds_tools.processes import PerProcess
from wds_tools.storage import Files, Location, StorageOptions, Store, open_store, scheme_of
from wds_tools.table import Table


def read_manifest(store: Store) -> Manifest | None:
    try:
        return parse_manifest(store.read(MANIFEST, MAX_MANIFEST_BYTES), store.name(MANIFEST))
    except MissingFileError:
        return None


class Dataset:
    """One revision of a dataset. Indexes are loaded when first used, and again after unpickling."""

    def __init__(
        self, store: Store, manifest: Manifest, storage_options: StorageOptions = None, cache_dir: str | None = None
    ) -> None:
        self.store, self.manifest = store, manifest
        self._storage_options, self.cache_dir = storage_options, cache_dir
        self._elsewhere = Files(storage_options)
        self._tables: dict[str, Table] = {}
        self._loading: PerProcess[dict[str, threading.Lock]] = PerProcess(dict)

    def __getstate__(self) -> dict[str, Any]:
        return self.__dict__ | {"_tables": {}}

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

    def has_table(self, name: str) -> bool:
        return name in self.manifest.tables

    def table(self, name: str) -> Table:
        """A split, such as "train", or a shared table, such as "shared/captions"."""
        if name not in self._tables:
            if not self.has_table(name):
                shared = name.startswith(SHARED)
                others = [
                    each.removeprefix(SHARED) for each in self.manifest.tables if each.startswith(SHARED) == shared
                ]
                raise ValueError(
                    f"{self.store.url} has no {'shared table' if shared else 'clips in a split'} "
                    f"{name.removeprefix(SHARED)!r}. It has: {', '.join(others) or 'none'}."
                )
            with self._loading.get().setdefault(name, threading.Lock()):
                info = self.manifest.tables[name]
                if name not in self._tables:
                    self._tables[name] = Table(name, info, load_index(self.store, info, self.cache_dir))
        return self._tables[name]

    def preload(self, split: str) -> None:
        """Fetch a split's index and the small shared ones side by side, before each worker would fetch them in turn."""

        def load(name: str) -> None:
            with suppress(DataError):  # it is raised if the table is used
                self.table(name)

        tables = self.manifest.tables
        shared = [name for name in tables if name.startswith(SHARED) and tables[name].samples < MAPPED_FROM_SAMPLES]
        if self.store.remote and shared and split in tables:
            with ThreadPoolExecutor(4) as pool:
                loading = pool.map(load, shared)
                self.table(split)
                list(loading)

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
            for file in (*table.shards, *table.index):
                yield self.locate(file.path)


def open_dataset(
    location: Location,
    *,
    revision: int | None = None,
    storage_options: StorageOptions = None,
    cache_dir: Location | None = None,
) -> Dataset:
    """Open the dataset in a folder or at a URL, at its newest revision unless `revision` says otherwise."""
    store = open_store(location, storage_options)
    manifest = read_manifest(store)
    if manifest is None:
        raise MissingFileError(
            f"There is no dataset at {store.url}: {MANIFEST} does not exist{' (404)' if store.remote else ''}. "
            "Check the location. If a conversion was cut short, run it again."
        )
    folder = None if cache_dir is None else os.path.abspath(os.path.expanduser(cache_dir))
    return Dataset(store, manifest if revision is None else manifest.at(revision), storage_options, folder)
