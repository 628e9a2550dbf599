"""Range reads over HTTP, which also serve S3 through presigned URLs."""

import http.client
import os
import re
import time
import warnings
from collections.abc import Sequence
from typing import Any
from urllib.parse import quote, urlsplit

import urllib3
from urllib3 import BaseHTTPResponse

from wds_tools.counting import count
from wds_tools.errors import MissingFileError, StoreError
from wds_tools.processes import PerProcess
from wds_tools.storage.base import Range, Store, redact
from wds_tools.storage.connections import Route, login_in
from wds_tools.storage.overdue import OverdueError, Waits
from wds_tools.storage.responses import judge_waits_by, receive
from wds_tools.storage.retry import PASSING_STATUSES, Patience, Retries, seconds_asked

_NETWORK_ERRORS = (urllib3.exceptions.HTTPError, http.client.HTTPException, OSError, OverdueError)
_ONLY_REDIRECTS = urllib3.Retry(
    total=None, connect=False, read=False, other=0, redirect=5, respect_retry_after_header=False
)
_PIECE = 256 << 10  # between two looks at the clock, and at whether the bytes are still wanted
# A response that brings less than this in one timeout counts as stalled.
_LEAST_PROGRESS = 64 << 10


class HttpStore(Store):
    def __init__(self, url: str, options: dict[str, Any]) -> None:
        self.url = redact(url).rstrip("/")
        self.patience = Patience.take_from(options)
        self.reached = False
        self._routes: dict[str, Route] = {}  # by host
        self._waits = PerProcess(Waits)
        self._query = "".join(url.partition("?")[1:])
        self._headers = {**self._credentials(url), **options.pop("headers", {})}
        if options:
            raise ValueError(f"Unknown storage_options for {self.url}: {', '.join(options)}. See docs/storage.md.")

    def _credentials(self, url: str) -> dict[str, str]:
        return urllib3.make_headers(basic_auth=login_in(url))

    def _ca_bundle(self) -> str | None:
        return os.environ.get("AWS_CA_BUNDLE") or os.environ.get("REQUESTS_CA_BUNDLE")

    def _headers_for(self, address: str) -> dict[str, str]:
        return self._headers

    def _address(self, path: str) -> str:
        return f"{self.url}/{quote(path)}{self._query}"

    def _recover(self, path: str, response: BaseHTTPResponse, body: str) -> bool:
        """Whether a refused request is worth one more try, at a new address."""
        return False

    def refusal(self, path: str, status: int, code: str) -> StoreError:
        answer = f"{status} {code}".strip()
        if code == "NoSuchBucket":
            return StoreError(f"{self.url}: the bucket does not exist ({answer}). Check its name, or create it.")
        if status == 404:
            return MissingFileError(f"{self.name(path)} does not exist ({answer}). Check the URL, or restore the file.")
        advice = "Check the credentials and their rights" if status in (401, 403) else "Check the URL and the region"
        return StoreError(f"{self.name(path)}: the store refused the request ({answer}). {advice}.")

    def request(self, path: str, offset: int, size: int, retries: Retries) -> BaseHTTPResponse:
        """A response with status 200, 206 or 416, whose body is unread."""
        wanted = {"Range": f"bytes={offset}-{offset + size - 1}", "Accept-Encoding": "identity"}
        recovered = False
        while True:
            address = self._address(path)
            response = self._answer_to("GET", address, wanted, retries, follows_redirects=True)
            if response.status in (200, 206, 416):
                return response
            body = _excerpt(response, 4096, self.patience.timeout_seconds).decode(errors="replace")
            if recovered or not self._recover(path, response, body):
                code = re.search(r"<Code>(\w+)</Code>", body)
                raise self.refusal(path, response.status, code[1] if code else response.reason or "")
            recovered = True

    def _answer_to(
        self, method: str, address: str, headers: dict[str, str], retries: Retries, *, follows_redirects: bool
    ) -> BaseHTTPResponse:
        """The first response that is not a passing failure."""
        host = urlsplit(address).netloc
        if host not in self._routes:
            self._routes[host] = Route.to(address, self._ca_bundle())
        judge_waits_by(self._waits.get())
        while True:
            count("requests")
            try:
                response = (
                    self._routes[host]
                    .pool()
                    .urlopen(
                        method,
                        address,
                        headers=self._headers_for(address) | headers,
                        preload_content=False,
                        decode_content=False,
                        redirect=follows_redirects,
                        retries=_ONLY_REDIRECTS,
                        timeout=self.patience.timeout_seconds,
                    )
                )
            except OverdueError:
                count("retries")
                continue
            except _NETWORK_ERRORS as error:
                # Only the kind is shown: the error's text may hold the signed URL.
                cause = getattr(error, "reason", None) or error
                unreachable = isinstance(cause, urllib3.exceptions.ConnectTimeoutError | urllib3.exceptions.SSLError)
                retries.pause(f"no answer ({type(cause).__name__})", never_reached=unreachable and not self.reached)
                continue
            self.reached = True
            if response.status not in PASSING_STATUSES:
                return response
            _excerpt(response, 4096, self.patience.timeout_seconds)
            retries.pause(f"the store answers {response.status}", asked_seconds=seconds_asked(response.headers))

    def size(self, path: str) -> int:
        return self._size_and_head(path, 1)[0]

    def stamp(self, path: str) -> str:
        response = self.request(path, 0, 1, Retries(self.name(path), self.patience))
        _excerpt(response, 1, self.patience.timeout_seconds)
        version = response.headers.get("ETag") or response.headers.get("Last-Modified")
        return f"{self.size(path)} {version}" if version else super().stamp(path)

    def _size_and_head(self, path: str, most: int = _LEAST_PROGRESS) -> tuple[int, bytes]:
        # GET, because a signed URL is good for one verb only.
        retries = Retries(self.name(path), self.patience)
        response = self.request(path, 0, most, retries)
        while response.status == 200 and response.length_remaining is None:
            try:
                return _counted(response, most)
            except _NETWORK_ERRORS as error:
                retries.pause(f"the response broke off ({type(error).__name__})")
            response = self.request(path, 0, most, retries)
        head = _excerpt(response, most, self.patience.timeout_seconds)
        if response.status == 416:
            return 0, b""
        header = "Content-Range" if response.status == 206 else "Content-Length"
        total = response.headers.get(header, "").rpartition("/")[2]
        if not total.isdecimal():
            raise StoreError(f"{self.name(path)}: the server does not say how long the file is. Download it first.")
        return int(total), head

    def open_range(self, path: str, offset: int, size: int) -> Range:
        return _HttpRange(self, path, offset, offset + size)


def _counted(response: BaseHTTPResponse, most: int) -> tuple[int, bytes]:
    """The size of a body that does not state it, and its first bytes."""
    size = 0
    head = b""
    try:
        while data := response.read1(_PIECE):
            head += data[: most - len(head)]
            size += len(data)
    finally:
        _finish(response)
    return size, head


def _excerpt(response: BaseHTTPResponse, most: int, seconds: float) -> bytes:
    """As much of the start of a body as arrives without trouble. Ends the response."""
    head = b""
    deadline = time.monotonic() + seconds
    try:
        while len(head) < most and time.monotonic() < deadline and (data := response.read1(most - len(head))):
            head += data
    except _NETWORK_ERRORS:
        pass
    finally:
        _finish(response)
    return head


def _finish(response: BaseHTTPResponse) -> None:
    if response.length_remaining != 0:
        response.close()  # unread bytes would be taken for the next response
    response.release_conn()


class _HttpRange(Range):
    """After a failure it asks again from the byte that it had reached."""

    def __init__(self, store: HttpStore, path: str, offset: int, end: int) -> None:
        self._store = store
        self._path = path
        self._offset = offset
        self._end = end
        self._retries = Retries(store.name(path), store.patience)
        self._response: BaseHTTPResponse | None = None
        self._unwanted = self._since_check = 0
        self._deadline = 0.0

    def fill(self, views: Sequence[memoryview]) -> None:
        self._deadline = time.monotonic() + self._store.patience.timeout_seconds
        for view in views:
            start = self._offset
            while (done := self._offset - start) < len(view):
                self._retries.end_if_given_up()
                try:
                    self._receive(view[done : done + _PIECE])
                except _NETWORK_ERRORS as error:
                    self.close()
                    self._retries.pause(f"the response broke off ({type(error).__name__})")

    def _receive(self, view: memoryview) -> None:
        response = self._response or self._connect()
        if time.monotonic() > self._deadline:
            raise TimeoutError
        if self._unwanted:
            view = memoryview(bytearray(min(self._unwanted, _PIECE)))
        size, fault = receive(response, view, self._deadline)
        self._note_progress(size)
        if fault:
            raise fault
        if not size and response.chunked:  # it ended in good order, or urllib3 would have raised
            raise self._store.cut_off(self._path, self._end)
        if not size:
            raise http.client.IncompleteRead(b"")

    def _note_progress(self, size: int) -> None:
        self._since_check += size
        if self._since_check >= _LEAST_PROGRESS:
            self._start_clock()
            if not self._unwanted:
                self._retries.reset()
        if self._unwanted:
            self._unwanted -= size
        else:
            self._offset += size

    def _start_clock(self) -> None:
        self._since_check = 0
        self._deadline = time.monotonic() + self._store.patience.timeout_seconds

    def _connect(self) -> BaseHTTPResponse:
        store = self._store
        response = self._response = store.request(self._path, self._offset, self._end - self._offset, self._retries)
        self._start_clock()
        self._unwanted = self._offset if response.status == 200 else 0
        if response.status == 206:
            match = re.fullmatch(r"bytes (\d+)-(\d+)/(\d+|\*)", response.headers.get("Content-Range", ""))
            if not match or int(match[1]) != self._offset:
                raise StoreError(
                    f"{store.name(self._path)}: the server sent another range than was asked for. Mend it."
                )
            total = self._end if match[3] == "*" else int(match[3])
        else:
            total = 0 if response.status == 416 else response.length_remaining or self._end
        if total < self._end:
            raise store.cut_off(self._path, self._end)
        if self._unwanted:
            warnings.warn(f"{store.url} ignores Range, so each read fetches its file from the start.", stacklevel=1)
        return response

    def close(self) -> None:
        if self._response is not None:
            _finish(self._response)
            self._response = None
