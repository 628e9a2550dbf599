"""Waiting out a store's bad moments.

Resets, stalls, short bodies and the statuses 408, 429, 500, 502, 503 and 504 are retried with backoff, from the byte
that was reached. So is a 409 to a conditional write. `Retry-After` and the Hub's `RateLimit` are honoured up to
`retry_seconds`. A 403 or a 404 fails at once, and an address that has never answered fails after 5 s.
"""

import random
import re
import time
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import urllib3

from wds_tools.counting import count
from wds_tools.errors import StoreError
from wds_tools.stopping import end_if_given_up, stop_event

PASSING_STATUSES = frozenset({408, 429, 500, 502, 503, 504})
# A store that has never answered is more likely a typing mistake than an outage.
FIRST_CONTACT_SECONDS = 5.0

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


def seconds_asked(headers: Mapping[str, str]) -> float:
    """How long a refusal asks us to wait. Retry-After has seconds or a date, and the Hub's RateLimit has `t=`."""
    by_name = {name.lower(): value for name, value in headers.items()}
    if "retry-after" not in by_name:
        exhausted = re.findall(r"\br=0; *t=(\d{1,9})", by_name.get("ratelimit", ""))
        return max(map(float, exhausted), default=0.0)
    try:
        return urllib3.Retry().parse_retry_after(by_name["retry-after"])
    except (urllib3.exceptions.InvalidHeader, ValueError, OverflowError):
        return 0.0


class Retries:
    """The failures of one operation since it last made progress."""

    def __init__(self, name: str, patience: Patience) -> None:
        self._name = name
        self._patience = patience
        self.reset()

    def reset(self) -> None:
        self._failures = 0
        self._since = 0.0

    def end_if_given_up(self) -> None:
        end_if_given_up(self._name)

    def pause(self, problem: str, *, never_reached: bool = False, asked_seconds: float = 0.0) -> None:
        """Sleep before the next try, for at least as long as the store asks, or raise if time is up."""
        if not self._failures:
            self._since = time.monotonic()
        self._failures += 1
        count("retries")
        waited = time.monotonic() - self._since
        limit = self._patience.retry_seconds
        if never_reached:
            limit = min(limit, FIRST_CONTACT_SECONDS)
        backoff = min(0.025 * 2 ** min(self._failures, 10), 3.0) * _jitter.uniform(0.5, 1)
        delay = min(max(backoff, asked_seconds), limit - waited + 0.001)
        if waited >= limit or stop_event().wait(delay):
            raise StoreError(
                f"{self._name}: {problem}, still after {self._failures} tries in {waited:.0f} s. "
                "Check the address and the network, or raise retry_seconds in storage_options."
            ) from None
