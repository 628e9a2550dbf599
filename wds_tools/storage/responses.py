"""HTTP responses that are read straight into the caller's memory, and that are given up when they are overdue.

urllib3 still connects, tunnels, checks certificates and follows redirects. Its own way of reading a body makes a bytes
object of each TLS record, and took most of our time on a store.
"""

import http.client
import io
import threading
import time
from typing import Any

import urllib3
from urllib3.connection import HTTPConnection, HTTPSConnection

from wds_tools.storage.overdue import OverdueError, Waits

_thread = threading.local()


def judge_waits_by(waits: Waits) -> None:
    """For the requests that this thread makes from now on."""
    _thread.waits = waits


class _Wire(io.RawIOBase):
    """A socket's side of one response. It waits in short turns, since only a bare socket can go on after a timeout."""

    def __init__(self, sock: Any, keeps_it_open: Any) -> None:
        self._sock = sock
        self._keeps_it_open = keeps_it_open
        self._waits: Waits = _thread.waits
        self._asked_at: float | None = time.monotonic()  # None once it has answered
        self._timeout = sock.gettimeout()
        self._turn_seconds = min(self._waits.slow_seconds, self._timeout)
        sock.settimeout(self._turn_seconds)

    def readable(self) -> bool:
        return True

    def readinto(self, view: Any) -> int:
        try:
            size = self._sock.recv_into(view, len(view))
        except TimeoutError:
            size = self._after_silence(view)
        if self._asked_at is not None:
            self._waits.note_answer(time.monotonic() - self._asked_at)
            self._asked_at = None
        return int(size)

    def _after_silence(self, view: Any) -> int:
        silent_seconds = self._turn_seconds
        while silent_seconds < self._timeout:
            if self._waits.may_give_up(silent_seconds, has_answered=self._asked_at is None):
                raise OverdueError
            try:
                return int(self._sock.recv_into(view, len(view)))
            except TimeoutError:
                silent_seconds += self._turn_seconds
        raise TimeoutError

    def close(self) -> None:
        self._keeps_it_open.close()
        super().close()


class _Response(http.client.HTTPResponse):
    def __init__(self, sock: Any, *arguments: Any, method: str | None = None, **options: Any) -> None:
        super().__init__(sock, *arguments, method=method, **options)  # type: ignore[misc]
        if method != "CONNECT":  # a proxy's tunnel keeps the usual timeout, for the handshake that follows
            self.fp = io.BufferedReader(_Wire(sock, self.fp))


class _Connection(HTTPConnection):
    response_class = _Response


class _TlsConnection(HTTPSConnection):
    response_class = _Response


class _Pool(urllib3.HTTPConnectionPool):
    ConnectionCls = _Connection


class _TlsPool(urllib3.HTTPSConnectionPool):
    ConnectionCls = _TlsConnection


POOLS_BY_SCHEME = {"http": _Pool, "https": _TlsPool}


def receive(response: Any, view: memoryview, deadline: float) -> tuple[int, Exception | None]:
    """Put the next bytes of a urllib3 response's body into `view`. Returns their count, and any fault after them.

    It returns when the view is full or the body has ended, or after `deadline` with whatever has come.
    """
    plain = response._fp
    if plain.length is None:  # the body comes in chunks, or does not state its length
        data = response.read1(len(view))
        view[: len(data)] = data
        return len(data), None

    view = view[: plain.length]
    done = 0
    fault = None
    try:
        while done < len(view) and (size := plain.fp.readinto1(view[done:])):
            done += size
            if time.monotonic() > deadline:
                break
    except (OSError, OverdueError) as error:
        fault = error
    plain.length -= done
    response.length_remaining = plain.length
    if not plain.length:
        plain.close()  # which frees its connection for the next request
    return done, fault
