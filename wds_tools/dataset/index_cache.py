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
import xxhash

from wds_tools.dataset.index_files import decode_index
from wds_tools.format.manifest import TableInfo
from wds_tools.storage import Store
from wds_tools.storage.local import make_private_folder

MakeColumns = Callable[[], Iterator[tuple[str, Any]]]

MAPPED_FROM_SAMPLES = 50_000
_PURPOSE_DIGITS = 16
_KEPT_SECONDS = 30 * 24 * 3600


def load_index(store: Store, name: str, info: TableInfo, cache_dir: str | None) -> Any:
    """The index of a table in one chunk, with its repetitive columns as dictionaries."""
    content = ([file.checksum for file in info.index], info.columns)
    return cached_columns((store.url, name), content, info.samples, cache_dir, lambda: decode_index(store, info))


def cached_columns(purpose: object, content: object, samples: int, cache_dir: str | None, columns: MakeColumns) -> Any:
    """An Arrow table of `columns()`. If it is large, it is kept on the disk under the `repr` of the first two.

    `content` changes whenever the columns do. `purpose` stays the same from one revision of a dataset to the next, so
    that a new entry can push out those of older revisions.
    """
    if samples >= MAPPED_FROM_SAMPLES:
        name = "".join(xxhash.xxh3_64_hexdigest(ascii(part).encode()) for part in (purpose, content))
        home = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
        parents = (cache_dir, f"{home}/wds-tools", f"{tempfile.gettempdir()}/wds-tools-{os.getuid()}")
        for parent in filter(None, parents):
            with suppress(OSError):  # a read-only or full home is no reason to fail
                return _through_cache(columns, Path(parent, "index"), name)
    return pa.table(dict(columns()))


def _through_cache(columns: MakeColumns, folder: Path, name: str) -> Any:
    make_private_folder(folder)
    if (rows := _map(folder, name)) is not None:
        return rows
    purpose = name[:_PURPOSE_DIGITS]
    with open(folder / f"{name}.lock", "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)  # the other ranks wait instead of decoding too
        if (rows := _map(folder, name)) is not None:
            return rows
        _forget_unused(folder)
        _forget_older_revisions(folder, purpose)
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


def _forget_older_revisions(folder: Path, purpose: str) -> None:
    """All but the one that was used last. A process that has one mapped keeps it."""
    with suppress(FileNotFoundError):  # another process is at it
        entries = sorted(folder.glob(f"{purpose}*.arrow"), key=lambda path: path.stat().st_mtime_ns)
        for path in entries[:-1]:
            path.unlink()
            (folder / f"{path.name.partition('.')[0]}.lock").unlink(missing_ok=True)
