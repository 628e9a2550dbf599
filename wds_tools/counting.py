"""Counting requests, retries and the like for whoever a thread is working for. Elsewhere, counting does nothing."""

import threading
from collections.abc import Callable

Counting = Callable[[str, int], None]  # takes the name of a count, and what to add to it

_thread = threading.local()


def count_with(counting: Counting | None) -> Counting | None:
    """From now on, this thread's counts go there. Returns where they went before."""
    before = getattr(_thread, "counting", None)
    _thread.counting = counting
    return before


def count(name: str, amount: int = 1) -> None:
    if counting := getattr(_thread, "counting", None):
        counting(name, amount)
