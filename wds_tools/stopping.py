"""Telling a helper thread that nobody waits for its work any more, so that it stops reading, writing and retrying."""

import threading

from wds_tools.errors import StoreError

_thread = threading.local()
_NEVER = threading.Event()


def give_up_on(event: threading.Event) -> None:
    """Transfers and retries on this thread end once `event` is set, so leaving a loop never waits for a dead store."""
    _thread.stop = event


def stop_event() -> threading.Event:
    return getattr(_thread, "stop", _NEVER)


def end_if_given_up(name: str) -> None:
    if stop_event().is_set():
        raise StoreError(f"{name}: the transfer was given up.")
