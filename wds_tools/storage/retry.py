"""Waiting out a store's bad moments."""

import random
import threading
import time
from dataclasses import dataclass
from typing import Any

from wds_tools.errors import StoreError

PASSING_STATUSES = frozenset({408, 429, 500, 502, 503, 504})
# A store that has never answered is more likely a typing mistake than an outage.
FIRST_CONTACT_SECONDS = 5.0

_thread = threading.local()
_jitter = random.SystemRandom()


@dataclass(frozen=True, kw_only=True)
class Patience:
    timeout_seconds: float = 15.0
    retry_seconds: float = 120.0

    def __post_init__(self) -> None:
        if self.timeout_seconds <= 0 or self.retry_seconds < 0:
            raise ValueError(f"timeout_seconds must be positive and retry_seconds not negative, got {self}")

    @classmethod
    def take_from(cls, options: dict[str, Any]) -> "Patience":
        return cls(**{name: float(options.pop(name)) for name in cls.__dataclass_fields__ if name in options})


def give_up_on(event: threading.Event) -> None:
    """Downloads and retries on this thread end once `event` is set, so leaving a loop never waits for a dead store."""
    _thread.cancelled = event


class Retries:
    """The failures of one operation since it last made progress."""

    def __init__(self, name: str, patience: Patience) -> None:
        self._name, self._patience = name, patience
        self.reset()

    def reset(self) -> None:
        self._failures, self._since = 0, 0.0

    def end_if_given_up(self) -> None:
        """Ends a download that nobody waits for any more."""
        given_up = getattr(_thread, "cancelled", None)
        if given_up and given_up.is_set():
            raise StoreError(f"{self._name}: the read was given up.")

    def pause(self, problem: str, *, never_reached: bool = False) -> None:
        """Sleep before the next try, or raise if time is up."""
        if not self._failures:
            self._since = time.monotonic()
        self._failures += 1
        waited = time.monotonic() - self._since
        limit = min(self._patience.retry_seconds, FIRST_CONTACT_SECONDS if never_reached else float("inf"))
        delay = min(min(0.025 * 2 ** min(self._failures, 10), 3.0) * _jitter.uniform(0.5, 1), limit - waited + 0.001)
        if waited >= limit or getattr(_thread, "cancelled", threading.Event()).wait(delay):
            raise StoreError(
                f"{self._name}: {problem}, still after {self._failures} tries in {waited:.0f} s. "
                "Check the address and the network, or raise retry_seconds in storage_options."
            ) from None
