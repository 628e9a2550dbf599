"""`hf://`: listed through fsspec, written in few commits, and read over HTTP, where a range costs one request."""

import posixpath
import threading
from contextlib import AbstractContextManager
from typing import Any, NamedTuple
from urllib.parse import urljoin, urlsplit

from urllib3 import BaseHTTPResponse

from wds_tools.processes import PerProcess
from wds_tools.storage.base import Guard, Range, Sink, Store
from wds_tools.storage.http import HttpStore
from wds_tools.storage.hub_commits import Commits
from wds_tools.storage.other import FsspecStore
from wds_tools.storage.retry import Patience, Retries

_RETRY_SECONDS = 420  # the Hub counts requests in windows of five minutes
_MOST_REDIRECTS = 5


class _RepositoryFiles(HttpStore):
    """The hub redirects each file to a signed address elsewhere, which is used until it expires."""

    def __init__(self, name: str, url: str, options: dict[str, Any]) -> None:
        super().__init__(url, options)
        self._name = name
        self._resolved: dict[str, str] = {}
        self._resolving: dict[str, threading.Lock] = {}

    def name(self, path: str) -> str:
        return f"{self._name}/{path}"

    def _address(self, path: str) -> str:
        with self._resolving.setdefault(path, threading.Lock()):
            address = self._resolved.get(path) or self._resolve(path)
            self._resolved[path] = address
        return address

    def _resolve(self, path: str) -> str:
        """It asks without a Range, since an address that was resolved with one is signed for that range alone."""
        address = super()._address(path)
        retries = Retries(self.name(path), self.patience)
        for _ in range(_MOST_REDIRECTS):
            response = self._answer_to("HEAD", address, {}, retries, follows_redirects=False)
            response.drain_conn()
            response.release_conn()
            if response.status >= 400:
                raise self.refusal(path, response.status, response.reason or "")
            location = response.get_redirect_location()
            address = urljoin(address, location or "")
            if not location or not self._is_hub(address):
                break
        return address

    def _is_hub(self, address: str) -> bool:
        return urlsplit(address).netloc == urlsplit(self.url).netloc

    def _headers_for(self, address: str) -> dict[str, str]:
        return super()._headers_for(address) if self._is_hub(address) else {}  # the token is for the hub alone

    def _recover(self, path: str, response: BaseHTTPResponse, body: str) -> bool:
        self.forget(path)
        return True

    def forget(self, path: str) -> None:
        self._resolved.pop(path, None)


class _Repository(NamedTuple):
    files: _RepositoryFiles
    commits: Commits
    folder: str  # the store's, within the repository

    def path_of(self, path: str) -> str:
        """For a file that is about to change, so that its address is out of date."""
        self.files.forget(path)
        return posixpath.join(self.folder, path)


class HubStore(FsspecStore):
    """What is not a repository, such as a bucket, is left to fsspec."""

    gathers_writes = True

    def __init__(self, url: str, options: dict[str, Any]) -> None:
        options.setdefault("retry_seconds", _RETRY_SECONDS)
        self._patience = Patience.take_from(options)
        super().__init__(url, options)
        self._repository = PerProcess(self._find_repository)
        self._has_written = False

    def _find_repository(self) -> _Repository | None:
        from huggingface_hub import HfApi, hf_hub_url
        from huggingface_hub.utils import build_hf_headers

        with self.at("") as (system, name):
            place = system.resolve_path(name)
        if not hasattr(place, "repo_id"):
            return None
        where = {"repo_id": place.repo_id, "repo_type": place.repo_type, "revision": place.revision}
        url = hf_hub_url(filename=place.path_in_repo, endpoint=system.endpoint, **where)
        options = vars(self._patience) | {"headers": build_hf_headers(token=system.token)}
        commits = Commits(HfApi(system.endpoint, system.token), where, self.url, self._patience)
        return _Repository(_RepositoryFiles(self.url, url, options), commits, place.path_in_repo)

    def _reader(self, path: str) -> Store:
        repository = self._repository.get()
        if repository is None:
            return super()  # type: ignore[return-value]
        repository.commits.flush_if_changed(posixpath.join(repository.folder, path))
        return repository.files

    def size(self, path: str) -> int:
        return self._reader(path).size(path)

    def read(self, path: str, limit: int = 1 << 30) -> bytes:
        if repository := self._repository.get():
            repository.files.forget(path)  # a manifest is replaced, and its old address would still answer
        return self._reader(path).read(path, limit)

    def open_range(self, path: str, offset: int, size: int) -> Range:
        return self._reader(path).open_range(path, offset, size)

    def _details(self, folder: str) -> dict[str, dict[str, Any]]:
        self.flush()
        return super()._details(folder)

    def _writable(self) -> _Repository | None:
        self._has_written = True
        return self._repository.get()

    def create(self, path: str, guard: Guard | None = None) -> AbstractContextManager[Sink]:  # type: ignore[override]
        repository = self._writable()
        if repository is None:
            return super().create(path, guard)
        return repository.commits.create(repository.path_of(path), guard)

    def swap(self, path: str, old: bytes | None, new: bytes) -> bool:
        is_swapped = super().swap(path, old, new)
        self.flush()
        return is_swapped

    def move(self, path: str, to: str) -> None:
        repository = self._writable()
        if repository is None:
            super().move(path, to)
            return
        self.size(path)  # which raises if it has been moved before
        repository.commits.move(repository.path_of(path), repository.path_of(to))

    def delete(self, path: str) -> None:
        repository = self._writable()
        if repository is None:
            super().delete(path)
            return
        repository.commits.delete(repository.path_of(path))

    def flush(self) -> None:
        if self._has_written and (repository := self._repository.get()):
            repository.commits.flush()
