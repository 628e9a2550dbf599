"""`hf://`: listed and written through fsspec, but read over HTTP, where a range costs one request and no more bytes."""

from typing import Any
from urllib.parse import urljoin, urlsplit

from urllib3 import BaseHTTPResponse

from wds_tools.processes import PerProcess
from wds_tools.storage.base import Range, Store
from wds_tools.storage.http import HttpStore
from wds_tools.storage.other import FsspecStore
from wds_tools.storage.retry import Patience


class _RepositoryFiles(HttpStore):
    """The hub redirects each file to a signed address elsewhere, which is used until it expires."""

    def __init__(self, name: str, url: str, options: dict[str, Any]) -> None:
        super().__init__(url, options)
        self._name = name
        self._redirects: dict[str, str] = {}

    def name(self, path: str) -> str:
        return f"{self._name}/{path}"

    def _address(self, path: str) -> str:
        return self._redirects.get(path) or super()._address(path)

    def _headers_for(self, address: str) -> dict[str, str]:
        is_hub = urlsplit(address).netloc == urlsplit(self.url).netloc
        return super()._headers_for(address) if is_hub else {}  # the token is for the hub alone

    def _note_success(self, path: str, response: BaseHTTPResponse) -> None:
        if response.retries and response.retries.history:
            last = response.retries.history[-1]
            self._redirects[path] = urljoin(last.url or "", last.redirect_location)

    def _recover(self, path: str, response: BaseHTTPResponse, body: str) -> bool:
        self.forget(path)
        return True

    def forget(self, path: str) -> None:
        self._redirects.pop(path, None)


class HubStore(FsspecStore):
    def __init__(self, url: str, options: dict[str, Any]) -> None:
        self._patience = Patience.take_from(options)
        super().__init__(url, options)
        self._files = PerProcess(self._resolve)

    def _resolve(self) -> _RepositoryFiles | None:
        """None for what is not a repository, such as a bucket."""
        from huggingface_hub import hf_hub_url
        from huggingface_hub.utils import build_hf_headers

        with self.at("") as (system, name):
            place = system.resolve_path(name)
        if not hasattr(place, "repo_id"):
            return None
        where = {"repo_type": place.repo_type, "revision": place.revision, "endpoint": system.endpoint}
        url = hf_hub_url(place.repo_id, place.path_in_repo, **where)
        options = vars(self._patience) | {"headers": build_hf_headers(token=system.token)}
        return _RepositoryFiles(self.url, url, options)

    def _reader(self) -> Store:
        return self._files.get() or super()  # type: ignore[return-value]

    def size(self, path: str) -> int:
        return self._reader().size(path)

    def read(self, path: str, limit: int = 1 << 30) -> bytes:
        if files := self._files.get():
            files.forget(path)  # a manifest is replaced, and its old address would still answer
        return self._reader().read(path, limit)

    def open_range(self, path: str, offset: int, size: int) -> Range:
        return self._reader().open_range(path, offset, size)
