"""Asking again when a store is silent for much longer than usual, as a new request is likely to fare better."""

import threading
from collections import deque

LATE_SECONDS = 2.0  # AWS advises asking again after this long
_LEAST_SECONDS = 0.05
_TIMES_THE_USUAL = 3  # the usual wait is the one that nine in ten requests keep within
_REMEMBERED = 256
_EVERY = 16  # answers, the usual wait is worked out again
# Of all requests. Those that are merely slow get less, so that some are left for those that are late.
_SHARE_FOR_SLOW = 0.03
_SHARE_FOR_LATE = 0.05


class OverdueError(Exception):
    """The request was given up, and is to be made again at once."""


class Waits:
    """How long one store takes to answer one process. Safe to share between threads."""

    def __init__(self) -> None:
        self.slow_seconds = LATE_SECONDS
        self._latest: deque[float] = deque(maxlen=_REMEMBERED)
        self._answers = 0
        self._given_up = 0
        self._lock = threading.Lock()

    def note_answer(self, seconds: float) -> None:
        with self._lock:
            self._latest.append(seconds)
            self._answers += 1
            if self._answers % _EVERY == 0:
                usual = sorted(self._latest)[len(self._latest) * 9 // 10]
                self.slow_seconds = max(_TIMES_THE_USUAL * usual, _LEAST_SECONDS)

    def may_give_up(self, silent_seconds: float, *, has_answered: bool) -> bool:
        """If so, that is counted. A pause within an answer must be late, as its usual length is not known."""
        is_late = silent_seconds >= max(self.slow_seconds, LATE_SECONDS)
        if not is_late and (has_answered or silent_seconds < self.slow_seconds):
            return False
        with self._lock:
            # The first late one need not wait for twenty answers.
            allowed = max(_SHARE_FOR_LATE * self._answers, 1) if is_late else _SHARE_FOR_SLOW * self._answers
            if self._given_up + 1 > allowed:
                return False
            self._given_up += 1
            return True
