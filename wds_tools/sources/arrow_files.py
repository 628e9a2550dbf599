"""Parquet, Arrow IPC and Lance, all read as groups of rows."""

import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from wds_tools.errors import DataError, import_extra
from wds_tools.format.manifest import MANIFEST
from wds_tools.sources.files import is_clutter, open_file, stamp_of, walk
from wds_tools.sources.text import read_json
from wds_tools.storage import StorageOptions, Store, open_store, scheme_of, split_file
from wds_tools.storage.base import StoreFile

SUFFIXES = (".parquet", ".pq", ".arrow", ".arrows", ".feather", ".ipc")
_LANCE = "_versions"  # the folder that every Lance dataset has
_MAX_PAGE_BYTES = 2 << 30


@dataclass(frozen=True)
class RowGroup:
    """Rows that one reader must take in order. `batches(columns, rows)` yields about `rows` at a time."""

    schema: Any
    batches: Callable[[Sequence[str], int], Iterator[Any]]
    memory: int = 0


class ArrowFiles:
    def __init__(self, location: str, options: StorageOptions) -> None:
        single = location.lower().endswith(SUFFIXES) if scheme_of(location) else os.path.isfile(location)
        folder, self._only = split_file(location) if single else (location, "")
        self.store: Store = open_store(folder, options)

    def listing(self) -> dict[str, str]:
        """The stamp of every table, by path, in the order of rows. A Lance dataset is `FOLDER/_versions`."""
        remote = {}
        if self.store.remote:
            remote = {self._only: str(self.store.size(self._only))} if self._only else self.store.stamps()
        paths = [self._only] if self._only else filter(_is_kept, remote or self._walk())
        tables: dict[str, list[str]] = {}
        paths = sorted(paths)
        indexes = {self._index_folder(path) for path in paths if os.path.basename(path) == MANIFEST}
        for path in paths:
            folder, name = os.path.split(path)
            if folder in indexes:
                continue
            if os.path.basename(folder) == _LANCE:
                tables.setdefault(os.path.dirname(folder) + "/", []).append(path)
            elif name == "state.json" or name.lower().endswith(SUFFIXES):
                tables[path] = [path]
        lance = tuple(name.removeprefix("/") for name in tables if name.endswith("/"))
        order = {name: (name, 0) for name in tables if not name.startswith(lance) and not name.endswith("/")}
        for state in [name for name in order if os.path.basename(name) == "state.json"]:
            self._follow_state(state, order)
        order |= {folder + _LANCE: (folder, 0) for folder in lance}
        stamps = {folder + _LANCE: " ".join(tables[folder or "/"]) for folder in lance}
        return {
            name: stamps.get(name) or remote.get(name) or self._stamp(name)
            for name in sorted(order, key=order.__getitem__)
        }

    def _index_folder(self, manifest: str) -> str | None:
        """Where a converted dataset keeps its Parquet index, which must not be taken for rows."""
        head = self.store.read_range(manifest, 0, min(self.store.size(manifest), 256))
        if b'"wds-tools"' not in head:
            return None
        if manifest == MANIFEST:
            raise ValueError(f"{self.store.url} is already a dataset. To move it, use: shardify copy")
        return os.path.join(os.path.dirname(manifest), "index")

    def _walk(self) -> Iterator[str]:
        return iter(()) if self.store.remote else walk(Path(self.store.url))

    def _stamp(self, path: str) -> str:
        name = self.store.name(path)
        return stamp_of(os.stat(name)) if os.path.exists(name) else ""

    def _follow_state(self, state: str, order: dict[str, tuple[str, int]]) -> None:
        """A `save_to_disk` folder holds the files that its state.json lists, in that order, and caches."""
        del order[state]
        name = Path(self.store.name(state))
        document = read_json(name, self.store.read(state) if self.store.remote else None)
        if not isinstance(document, dict) or "_data_files" not in document:
            return
        folder = os.path.dirname(state)
        for path in [path for path in order if os.path.dirname(path) == folder]:
            del order[path]
        try:
            listed = [os.path.join(folder, each["filename"]) for each in document["_data_files"]]
        except (TypeError, KeyError):
            raise DataError(f"{name}: _data_files must be a list of objects with a filename. Mend it.") from None
        order |= {path: (state, number) for number, path in enumerate(listed)}

    def name(self, path: str) -> str:
        return self.store.name(os.path.dirname(path) if is_lance(path) else path)

    @contextmanager
    def faults(self, path: str) -> Iterator[None]:
        """Arrow raises OSError for damage too, but then without an errno."""
        try:
            yield
        except (pa.ArrowException, OSError, UnicodeError) as error:
            if getattr(error, "errno", None) or isinstance(error, MemoryError):
                raise
            reason = str(error).strip().partition("\n")[0].rstrip(".")
            raise DataError(f"{self.name(path)}: it is cut off or damaged ({reason}). Write or copy it again") from None

    def groups(self, path: str) -> list[RowGroup]:
        if is_lance(path):
            return self._lance(path)
        if not self.store.remote:
            open_file(Path(self.store.name(path))).close()
        if path.lower().endswith((".parquet", ".pq")):
            return self._parquet(path)
        if self.store.size(path) >= 6 and self.store.read_range(path, 0, 6) == b"ARROW1":
            return self._ipc_file(path)
        return [RowGroup(pa.ipc.open_stream(self._open(path)).schema, lambda columns, _: self._stream(path, columns))]

    def _open(self, path: str) -> Any:
        return StoreFile(self.store, path) if self.store.remote else pa.memory_map(self.store.name(path))

    def _parquet(self, path: str) -> list[RowGroup]:
        # With a buffer, Arrow reads a page at a time instead of a row group's whole column.
        source = StoreFile(self.store, path) if self.store.remote else pa.OSFile(self.store.name(path))
        file = pq.ParquetFile(source, buffer_size=8 << 20, pre_buffer=False, page_checksum_verification=True)
        schema = file.schema_arrow

        def group(number: int) -> RowGroup:
            def batches(columns: Sequence[str], rows: int) -> Iterator[Any]:
                return iter(file.iter_batches(rows, [number], list(columns), use_threads=False))

            # A page is held both compressed and not, and a dictionary page once more.
            return RowGroup(schema, batches, 3 * min(file.metadata.row_group(number).total_byte_size, _MAX_PAGE_BYTES))

        return [group(number) for number in range(file.num_row_groups)]

    def _ipc_file(self, path: str) -> list[RowGroup]:
        source, readers = self._open(path), {}
        whole = pa.ipc.open_file(source)

        def batch(number: int, columns: Sequence[str]) -> Any:
            if tuple(columns) not in readers:
                wanted = [whole.schema.get_field_index(name) for name in columns]
                options = pa.ipc.IpcReadOptions(included_fields=wanted, use_threads=False)
                readers[tuple(columns)] = pa.ipc.open_file(source, options=options)
            return _checked(readers[tuple(columns)].get_batch(number), columns)

        def group(number: int) -> RowGroup:
            return RowGroup(whole.schema, lambda columns, _: iter([batch(number, columns)]))

        return [group(number) for number in range(whole.num_record_batches)]

    def _stream(self, path: str, columns: Sequence[str]) -> Iterator[Any]:
        size = self.store.size(path)
        # A stream cut between batches would otherwise just look shorter.
        if size < 8 or self.store.read_range(path, size - 4, 4) != bytes(4):
            raise DataError(f"{self.name(path)}: it is cut off: the stream has no end marker. Write or copy it again")
        return (_checked(batch, columns) for batch in pa.ipc.open_stream(self._open(path)))

    def _lance(self, path: str) -> list[RowGroup]:
        if self.store.remote:
            raise ValueError(f"{self.name(path)} is a Lance dataset, which must be on a disk. Download it first.")
        lance = import_extra("lance", "lance")
        try:
            dataset = lance.dataset(self.name(path))
        except ValueError as error:
            raise OSError(str(error)) from None

        def group(fragment: Any) -> RowGroup:
            def batches(columns: Sequence[str], rows: int) -> Iterator[Any]:
                names = list(columns) or dataset.schema.names[:1]
                found = fragment.to_batches(columns=names, batch_size=rows, batch_readahead=1)
                return (batch.select(list(columns)) for batch in found)

            return RowGroup(dataset.schema, batches)

        return [group(fragment) for fragment in dataset.get_fragments()]


def is_lance(path: str) -> bool:
    return os.path.basename(path) == _LANCE


def _is_kept(path: str) -> bool:
    *folders, name = path.split("/")
    return not is_clutter(name) and not any(is_clutter(folder, folder=True) for folder in folders)


def _checked(batch: Any, columns: Sequence[str]) -> Any:
    """IPC is read in place, so its offsets are checked before anything follows them."""
    batch = batch.select(list(columns))
    batch.validate(full=True)
    return batch
