"""Loading a table's index. A large one is decoded once a machine and then mapped, so processes share it."""

import fcntl
import mmap
import os
import re
import tempfile
import time
from contextlib import suppress
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq
import xxhash

from wds_tools.errors import DataError, MissingFileError
from wds_tools.format.index import SAMPLE_COLUMNS, TENSOR_COLUMNS, is_repetitive, join_rows, tensor_names
from wds_tools.format.manifest import StoredFile, TableInfo
from wds_tools.storage import Store

MAPPED_FROM_SAMPLES = 50_000
_KEPT_SECONDS = 30 * 24 * 3600
_REBUILD = "Rebuild it with: shardify index DATASET"


def load_index(store: Store, info: TableInfo, cache_dir: str | None) -> Any:
    """The index in one chunk, with its repetitive columns as dictionaries."""
    if info.samples >= MAPPED_FROM_SAMPLES:
        name = xxhash.xxh3_128_hexdigest(repr(([file.checksum for file in info.index], info.columns)).encode())
        home = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
        for parent in filter(
            None, (cache_dir, f"{home}/wds-tools", f"{tempfile.gettempdir()}/wds-tools-{os.getuid()}")
        ):
            with suppress(OSError):  # a read-only or full home is no reason to fail
                return _through_cache(store, info, Path(parent, "index"), name)
    return _decode(store, info)


def _through_cache(store: Store, info: TableInfo, folder: Path, name: str) -> Any:
    folder.mkdir(mode=0o700, parents=True, exist_ok=True)
    if (rows := _map(folder, name)) is not None:
        return rows
    with open(folder / f"{name}.lock", "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)  # the other ranks wait instead of decoding too
        if (rows := _map(folder, name)) is not None:
            return rows
        _forget_unused(folder)
        temporary, rows = folder / f"{name}.tmp", _decode(store, info)
        try:
            with pa.ipc.new_file(str(temporary), rows.schema) as writer:
                writer.write_table(rows)
            del rows
            data = _bytes_of(temporary)
            temporary.replace(folder / f"{name}.{xxhash.xxh3_64_hexdigest(data)}.arrow")
        finally:
            temporary.unlink(missing_ok=True)
            pa.default_memory_pool().release_unused()
        return pa.ipc.open_file(pa.py_buffer(data)).read_all()


def _bytes_of(path: Path) -> mmap.mmap:
    with open(path, "rb") as file:
        return mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)


def _map(folder: Path, name: str) -> Any:
    for path in folder.glob(f"{name}.*.arrow"):
        with suppress(ValueError, FileNotFoundError):
            data = _bytes_of(path)
            if path.suffixes[0] == f".{xxhash.xxh3_64_hexdigest(data)}":
                os.utime(path)
                return pa.ipc.open_file(pa.py_buffer(data)).read_all()
        path.unlink(missing_ok=True)
    return None


def _forget_unused(folder: Path) -> None:
    for path in folder.iterdir():
        with suppress(FileNotFoundError):
            if re.match(r"[0-9a-f]{32}\.", path.name) and time.time() - path.stat().st_mtime > _KEPT_SECONDS:
                path.unlink()


def _decode(store: Store, info: TableInfo) -> Any:
    try:
        parts = [_read(store, file, info) for file in info.index]
        return join_rows(parts, info.columns, dictionaries=True).unify_dictionaries().combine_chunks()
    except (pa.ArrowException, OSError, UnicodeError) as error:
        raise DataError(f"{store.name(info.index[0].path)} cannot be read: {error}. {_REBUILD}") from None


def _read(store: Store, file: StoredFile, info: TableInfo) -> Any:
    damaged = DataError(f"{store.name(file.path)} is damaged: it is not what dataset.json describes. {_REBUILD}")
    try:
        if not store.remote and store.size(file.path) != file.size or file.size > 1 << 36:
            raise damaged
        data = store.read_range(file.path, 0, file.size)
    except MissingFileError:
        raise MissingFileError(f"{store.name(file.path)} does not exist. {_REBUILD}") from None
    if xxhash.xxh3_64_hexdigest(data) != file.checksum:
        raise damaged
    schema = pq.read_schema(pa.BufferReader(data))
    needed = [*SAMPLE_COLUMNS, *(f"{part}:{name}" for name in tensor_names(schema) for part in TENSOR_COLUMNS)]
    if not {*needed, *(f"meta:{name}" for name in info.columns)} <= set(schema.names):
        raise damaged
    rows = pq.ParquetFile(pa.BufferReader(data), read_dictionary=list(filter(is_repetitive, schema.names))).read()
    if len(rows) != file.samples or any(rows[name].null_count for name in needed):
        raise damaged
    return rows
