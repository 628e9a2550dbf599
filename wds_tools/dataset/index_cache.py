"""Loading a table's index. A large one is decoded once a machine and then mapped, so processes share it."""

import fcntl
import mmap
import os
import re
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq
import xxhash

from wds_tools.errors import DataError, MissingFileError
from wds_tools.format.files import StoredFile
from wds_tools.format.index import SAMPLE_COLUMNS, TENSOR_COLUMNS, as_field, is_repetitive, joined_schema, tensor_names
from wds_tools.format.manifest import TableInfo
from wds_tools.storage import Store

MakeColumns = Callable[[], Iterator[tuple[str, Any]]]

MAPPED_FROM_SAMPLES = 50_000
_KEPT_SECONDS = 30 * 24 * 3600
_REBUILD = "Rebuild it with: shardify index DATASET"


def load_index(store: Store, info: TableInfo, cache_dir: str | None) -> Any:
    """The index in one chunk, with its repetitive columns as dictionaries."""
    key = ([file.checksum for file in info.index], info.columns)
    return cached_columns(key, info.samples, cache_dir, lambda: _decode(store, info))


def cached_columns(key: object, samples: int, cache_dir: str | None, columns: MakeColumns) -> Any:
    """An Arrow table of `columns()`. If it is large, it is kept on the disk under the `repr` of `key`."""
    if samples >= MAPPED_FROM_SAMPLES:
        name = xxhash.xxh3_128_hexdigest(repr(key).encode())
        home = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
        parents = (cache_dir, f"{home}/wds-tools", f"{tempfile.gettempdir()}/wds-tools-{os.getuid()}")
        for parent in filter(None, parents):
            with suppress(OSError):  # a read-only or full home is no reason to fail
                return _through_cache(columns, Path(parent, "index"), name)
    return pa.table(dict(columns()))


def _through_cache(columns: MakeColumns, folder: Path, name: str) -> Any:
    folder.mkdir(mode=0o700, parents=True, exist_ok=True)
    if (rows := _map(folder, name)) is not None:
        return rows
    with open(folder / f"{name}.lock", "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)  # the other ranks wait instead of decoding too
        if (rows := _map(folder, name)) is not None:
            return rows
        _forget_unused(folder)
        temporary = folder / f"{name}.tmp"
        try:
            with pa.OSFile(str(temporary), "wb") as file:
                for column, values in columns():  # a stream each, so only one is ever in memory
                    with pa.ipc.new_stream(file, pa.schema([(column, values.type)])) as writer:
                        writer.write_table(pa.table({column: values}))
                    del values
            data = _bytes_of(temporary)
            temporary.replace(folder / f"{name}.{xxhash.xxh3_64_hexdigest(data)}.arrow")
        finally:
            temporary.unlink(missing_ok=True)
            pa.default_memory_pool().release_unused()
        return _table_in(data)


def _bytes_of(path: Path) -> mmap.mmap:
    with open(path, "rb") as file:
        return mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)


def _table_in(data: mmap.mmap) -> Any:
    file = pa.BufferReader(pa.py_buffer(data))
    columns = {}
    while file.tell() < len(data):
        stream = pa.ipc.open_stream(file).read_all()
        columns[stream.column_names[0]] = stream.column(0)
    return pa.table(columns)


def _map(folder: Path, name: str) -> Any:
    for path in folder.glob(f"{name}.*.arrow"):
        with suppress(ValueError, FileNotFoundError):
            data = _bytes_of(path)
            if path.suffixes[0] == f".{xxhash.xxh3_64_hexdigest(data)}":
                os.utime(path)
                return _table_in(data)
        path.unlink(missing_ok=True)
    return None


def _forget_unused(folder: Path) -> None:
    for path in folder.iterdir():
        with suppress(FileNotFoundError):
            if re.match(r"[0-9a-f]{32}\.", path.name) and time.time() - path.stat().st_mtime > _KEPT_SECONDS:
                path.unlink()


def _decode(store: Store, info: TableInfo) -> Iterator[tuple[str, Any]]:
    try:
        parts = [_IndexFile(store, file, info) for file in info.index]
        for field in joined_schema((part.schema for part in parts), info.columns):
            field = field.with_type(pa.dictionary(pa.int32(), pa.string())) if is_repetitive(field.name) else field
            rows = pa.concat_tables(pa.table({field.name: part.column(field)}) for part in parts)
            yield field.name, rows.unify_dictionaries().combine_chunks().column(0)
            del rows
    except (pa.ArrowException, OSError, UnicodeError) as error:
        raise DataError(f"{store.name(info.index[0].path)} cannot be read: {error}. {_REBUILD}") from None


class _IndexFile:
    def __init__(self, store: Store, file: StoredFile, info: TableInfo) -> None:
        self._name = store.name(file.path)
        self._samples = file.samples
        try:
            self._require((store.remote or store.size(file.path) == file.size) and file.size <= 1 << 36)
            data = store.read_range(file.path, 0, file.size)
        except MissingFileError:
            raise MissingFileError(f"{self._name} does not exist. {_REBUILD}") from None
        self._require(xxhash.xxh3_64_hexdigest(data) == file.checksum)
        self.schema = pq.read_schema(pa.BufferReader(data))
        self._names = set(self.schema.names)
        tensors = (f"{part}:{name}" for name in tensor_names(self.schema) for part in TENSOR_COLUMNS)
        self._require({*SAMPLE_COLUMNS, *tensors, *(f"meta:{name}" for name in info.columns)} <= self._names)
        self._require(len(self._names) == len(self.schema))
        self._file = pq.ParquetFile(pa.BufferReader(data), read_dictionary=list(filter(is_repetitive, self._names)))

    def _require(self, sound: bool) -> None:
        if not sound:
            raise DataError(f"{self._name} is damaged: it is not what dataset.json describes. {_REBUILD}")

    def column(self, field: Any) -> Any:
        values = self._file.read([field.name])[field.name] if field.name in self._names else None
        if values is not None:
            self._require(len(values) == self._samples and (field.name.startswith("meta:") or not values.null_count))
            values.validate(full=True)  # Parquet does not check that text is UTF-8
        return as_field(values, field, self._samples)
