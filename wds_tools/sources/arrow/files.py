"""Parquet, Arrow IPC and Lance, all read as groups of rows."""

import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from wds_tools.errors import DataError, import_extra
from wds_tools.format.files import MANIFEST
from wds_tools.sources.arrow.paths import LANCE_FOLDER, is_leftover, logged_format
from wds_tools.sources.files import is_kept, open_file, stamp_of, walk
from wds_tools.sources.json_files import JsonReader
from wds_tools.sources.text import TextReader
from wds_tools.storage import StorageOptions, Store, open_store, scheme_of, split_file
from wds_tools.storage.base import StoreFile

SUFFIXES = (".parquet", ".pq", ".arrow", ".arrows", ".feather", ".ipc")
_MAX_PAGE_BYTES = 2 << 30


@dataclass(frozen=True)
class RowGroup:
    """Rows that one reader must take in order. `batches(columns, rows)` yields about `rows` at a time."""

    schema: Any
    batches: Callable[[Sequence[str], int], Iterator[Any]]
    memory: int = 0


@dataclass
class Listing:
    """`stamps` has every table by path, in the order of rows. A Lance dataset is `FOLDER/_versions`."""

    stamps: dict[str, str]
    leftovers: list[str] = field(default_factory=list)
    logged_format: str | None = None


class ArrowFiles:
    def __init__(self, location: str, options: StorageOptions) -> None:
        single = location.lower().endswith(SUFFIXES) if scheme_of(location) else os.path.isfile(location)
        folder, self._only = split_file(location) if single else (location, "")
        self.store: Store = open_store(folder, options)

    def listing(self) -> Listing:
        if self._only:
            return Listing({self._only: self._stamp(self._only)})
        stamps = self.store.stamps() if self.store.remote else {}
        everything = sorted(stamps if self.store.remote else walk(Path(self.store.url)))
        paths = self._without_indexes([path for path in everything if is_kept(path)])
        versions: dict[str, list[str]] = {}  # of each Lance dataset
        for path in paths:
            if is_lance(os.path.dirname(path)):
                versions.setdefault(os.path.dirname(path), []).append(path)
        stamps |= {name: " ".join(files) for name, files in versions.items()}

        lance_folders = tuple(name.removesuffix(LANCE_FOLDER) for name in versions)
        others = [path for path in paths if not path.startswith(lance_folders)]
        order = {path: (path, 0) for path in others if path.lower().endswith(SUFFIXES)}
        order |= {name: (name.removesuffix(LANCE_FOLDER), 0) for name in versions}
        leftovers = [path for path in order if is_leftover(path)]
        for path in others:
            if os.path.basename(path) == "state.json":
                self._follow_state(path, order)
        tables = sorted(order.keys() - leftovers, key=order.__getitem__)
        stamps = {path: stamps.get(path) or self._stamp(path) for path in tables}
        return Listing(stamps, leftovers, self._logged_format(everything))

    def _without_indexes(self, paths: list[str]) -> list[str]:
        manifests = [path for path in paths if os.path.basename(path) == MANIFEST]
        indexes = {folder for path in manifests for folder in self._index_folders(path)}
        return [path for path in paths if os.path.dirname(path) not in indexes]

    def _logged_format(self, paths: list[str]) -> str | None:
        if not self.store.remote:  # the source may be one partition of such a table
            source = Path(self.store.url)
            folders = [source]
            while "=" in folders[-1].name:
                folders.append(folders[-1].parent)
            logs = [f"{log}/" for log in ("_delta_log", ".hoodie") for each in folders if (each / log).is_dir()]
            paths = logs + paths
        return next(filter(None, map(logged_format, paths)), None)

    def _index_folders(self, manifest: str) -> list[str]:
        """Where a converted dataset keeps its index and edits, which are Parquet but must not be taken for rows."""
        head = self.store.read_range(manifest, 0, min(self.store.size(manifest), 256))
        if b'"wds-tools"' not in head:
            return []
        if manifest == MANIFEST:
            raise ValueError(f"{self.store.url} is already a dataset. To move it, use: shardify copy")
        return [os.path.join(os.path.dirname(manifest), folder) for folder in ("index", "edits")]

    def _stamp(self, path: str) -> str:
        if self.store.remote:
            return self.store.stamp(path)
        name = self.store.name(path)
        return stamp_of(os.stat(name)) if os.path.exists(name) else ""

    def _follow_state(self, state: str, order: dict[str, tuple[str, int]]) -> None:
        """A `save_to_disk` folder holds the files that its state.json lists, in that order, and caches."""
        name = Path(self.store.name(state))
        text = TextReader()
        document = JsonReader(text).parse(text.decode(self.store.read(state), str(name)), name)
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
        file = pq.ParquetFile(
            source,
            buffer_size=8 << 20,
            pre_buffer=False,
            page_checksum_verification=True,
            coerce_int96_timestamp_unit="us",  # nanoseconds wrap around after the year 2262
        )
        schema = file.schema_arrow

        def group(number: int) -> RowGroup:
            def batches(columns: Sequence[str], rows: int) -> Iterator[Any]:
                return iter(file.iter_batches(rows, [number], list(columns), use_threads=False))

            # A page is held both compressed and not, and a dictionary page once more.
            return RowGroup(schema, batches, 3 * min(file.metadata.row_group(number).total_byte_size, _MAX_PAGE_BYTES))

        return [group(number) for number in range(file.num_row_groups)]

    def _ipc_file(self, path: str) -> list[RowGroup]:
        source = self._open(path)
        readers = {}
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
        schema = dataset.schema
        blobs = {}
        if any(map(_is_blob, schema)):
            blobs = {"blob_handling": "all_binary"}  # or a cell is the blob's address
            schema = pa.schema([pa.field(each.name, pa.large_binary()) if _is_blob(each) else each for each in schema])

        def group(fragment: Any) -> RowGroup:
            def batches(columns: Sequence[str], rows: int) -> Iterator[Any]:
                names = list(columns) or dataset.schema.names[:1]
                found = fragment.to_batches(columns=names, batch_size=rows, batch_readahead=1, **blobs)
                return (batch.select(list(columns)) for batch in found)

            return RowGroup(schema, batches)

        return [group(fragment) for fragment in dataset.get_fragments()]


def is_lance(path: str) -> bool:
    return os.path.basename(path) == LANCE_FOLDER


def _is_blob(column: Any) -> bool:
    is_marked = (column.metadata or {}).get(b"lance-encoding:blob") == b"true"
    return is_marked or getattr(column.type, "extension_name", "").startswith("lance.blob")


def _checked(batch: Any, columns: Sequence[str]) -> Any:
    """IPC is read in place, so its offsets are checked before anything follows them."""
    batch = batch.select(list(columns))
    batch.validate(full=True)
    return batch
