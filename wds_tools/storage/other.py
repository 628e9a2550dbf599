"""Every other scheme, through fsspec."""

import glob
from collections.abc import Container, Hashable, Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import Any

import fsspec
from fsspec.implementations.local import LocalFileSystem

from wds_tools.counting import count
from wds_tools.errors import DataError, MissingFileError, StoreError, missing_extra
from wds_tools.processes import PerProcess
from wds_tools.storage.base import Guard, Range, Sink, Store, redact
from wds_tools.storage.local import file_identity
from wds_tools.storage.retry import Patience, Retries

_EXTRAS = {"gs": "gcs", "gcs": "gcs", "az": "azure", "abfs": "azure", "abfss": "azure", "hf": "hf"}
_REQUEST_BYTES = 32 << 20
_COPY_SECONDS = 3600
_UNFINISHED = ".unfinished"
_TELLING = ("etag", "generation", "mtime", "blob_id", "created", "last_modified", "lastmodified", "modify")


class FsspecStore(Store):
    def __init__(self, url: str, options: dict[str, Any]) -> None:
        self.url = redact(url).rstrip("/")
        self._options = options
        self._full_url = url
        self._scheme = url.partition("://")[0]
        self.one_process_only = self._scheme == "memory"
        try:
            fsspec.get_filesystem_class(self._scheme)
        except (ImportError, ValueError) as error:
            if self._scheme in _EXTRAS:
                raise ValueError(missing_extra(f"The driver for {self._scheme}://", _EXTRAS[self._scheme])) from error
            raise ValueError(f"{self.url}: {error}. Use a path, s3://, https:// or a scheme of fsspec.") from error
        self._system = PerProcess(self._connect)

    def _connect(self) -> tuple[Any, str]:
        system, root = fsspec.core.url_to_fs(self._full_url, skip_instance_cache=True, **self._options)
        return system, root.rstrip("/")

    @contextmanager
    def at(self, path: str) -> Iterator[tuple[Any, str]]:
        """The file system and its name for `path`. Each driver has its own errors; they become ours."""
        try:
            system, root = self._system.get()
            system.invalidate_cache()
            yield system, f"{root}/{path}".rstrip("/")
        except FileNotFoundError:
            raise MissingFileError(f"{self.name(path)} does not exist. Check the URL, or restore the file.") from None
        except DataError:
            raise
        except Exception as error:
            raise StoreError(
                f"{self.name(path)}: {type(error).__name__}. Check the URL and the credentials."
            ) from error

    def identity(self, path: str) -> Hashable:
        with self.at(path) as (system, name):
            if isinstance(system, LocalFileSystem):
                return file_identity(name)
            # A driver may answer to several schemes, as in gs:// and gcs://.
            scheme = system.protocol if isinstance(system.protocol, str) else system.protocol[0]
            return f"{scheme}://{name}"

    def size(self, path: str) -> int:
        with self.at(path) as (system, name):
            return int(system.size(name))

    def open_range(self, path: str, offset: int, size: int) -> Range:
        count("requests")
        return _FsspecRange(self, path, offset, offset + size)

    @contextmanager
    def create(self, path: str, guard: Guard | None = None) -> Iterator[Sink]:
        # Drivers publish whatever was written when a file is closed, so it gets its name afterwards.
        unfinished = path + _UNFINISHED
        with self.at(path) as (system, name):
            with suppress(OSError):
                system.makedirs(name.rpartition("/")[0], exist_ok=True)
            file = system.open(name + _UNFINISHED, "wb")
        try:
            yield _FsspecSink(self, path, file)
            if guard:
                guard()
            with self.at(path):
                file.close()
            self.move(unfinished, path)
        except BaseException:
            with suppress(Exception):
                file.close()
            with suppress(StoreError):
                self.delete(unfinished)
            raise

    def move(self, path: str, to: str) -> None:
        with self.at(path) as (system, name), self.at(to) as (_, new_name):
            if _renames(system) and not (glob.has_magic(name + new_name) and _copies(system)):
                system.mv(name, new_name)
                return
            # fsspec's own mv takes its paths for patterns, and deletes the source before Azure has finished a copy.
            system.cp_file(name, new_name)
        size = self.size(path)
        retries = Retries(self.name(to), Patience(retry_seconds=_COPY_SECONDS))
        while self.size(to) != size:
            retries.pause("the store has not finished copying it")
        self.delete(path)

    def delete(self, path: str) -> None:
        with suppress(MissingFileError), self.at(path) as (system, name):
            system.rm_file(name)

    def _details(self, folder: str) -> dict[str, dict[str, Any]]:
        with self.at(folder) as (system, name):
            root = self._system.get()[1]
            found = system.find(name, detail=True)
            return {path[len(root) + 1 :]: info for path, info in found.items() if path.startswith(f"{name}/")}

    def list(self, folder: str = "") -> dict[str, int]:
        return {path: info["size"] for path, info in self._details(folder).items()}

    def stamps(self) -> dict[str, str]:
        return {path: _stamp_in(info) for path, info in self._details("").items()}

    def stamp(self, path: str) -> str:
        with self.at(path) as (system, name):
            info = system.info(name)
        return _stamp_in(info) or super().stamp(path)

    def discard_unfinished(self, paths: Container[str]) -> None:
        for path in self.list():
            if path.endswith(_UNFINISHED) and path.removesuffix(_UNFINISHED) in paths:
                self.delete(path)


def _renames(system: Any) -> bool:
    return type(system).mv is not fsspec.AbstractFileSystem.mv


def _copies(system: Any) -> bool:
    return getattr(system.cp_file, "__func__", None) is not fsspec.AbstractFileSystem.cp_file


def _stamp_in(info: dict[str, Any]) -> str:
    """Empty if the driver says nothing that changes with the content."""
    telling = [value for name, value in sorted(info.items()) if name.lower() in _TELLING and value]
    return str([info.get("size"), *telling]) if telling else ""


class _FsspecSink:
    """Only its own failures are told as this file's. Those of whoever is writing pass through."""

    def __init__(self, store: FsspecStore, path: str, file: Any) -> None:
        self._store = store
        self._path = path
        self._file = file

    def write(self, data: Any) -> None:
        with self._store.at(self._path):
            self._file.write(data)


class _FsspecRange(Range):
    def __init__(self, store: FsspecStore, path: str, offset: int, end: int) -> None:
        self._store = store
        self._path = path
        self._offset = offset
        self._end = end
        self._held = memoryview(b"")

    def fill(self, views: Sequence[memoryview]) -> None:
        for view in views:
            while len(view):
                if not len(self._held):
                    with self._store.at(self._path) as (system, name):
                        stop = min(self._end, self._offset + _REQUEST_BYTES)
                        self._held = memoryview(system.cat_file(name, start=self._offset, end=stop))
                    if not len(self._held):
                        raise self._store.cut_off(self._path, self._end)
                    self._offset += len(self._held)
                count = min(len(view), len(self._held))
                view[:count] = self._held[:count]
                view = view[count:]
                self._held = self._held[count:]
