"""Work spread over processes and threads, and state that must not cross a fork."""

import math
import multiprocessing
import os
import re
import signal
import sys
import threading
import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import FIRST_COMPLETED, Future, ProcessPoolExecutor, ThreadPoolExecutor, wait
from concurrent.futures.process import BrokenProcessPool
from contextlib import suppress
from functools import partial
from itertools import chain, islice
from pathlib import Path
from typing import Any, Generic, TypeVar

from tqdm import tqdm

from wds_tools.errors import StoreError
from wds_tools.stopping import give_up_on

T = TypeVar("T")
R = TypeVar("R")
_QUOTA_FILES = [
    ["/sys/fs/cgroup/cpu.max"],
    ["/sys/fs/cgroup/cpu/cpu.cfs_quota_us", "/sys/fs/cgroup/cpu/cpu.cfs_period_us"],
]
# Ctrl-C may land on any thread. The main thread then hears of it only when it wakes, so it never sleeps for long.
_WAKE_SECONDS = 0.2
_TASKS_ON_THIS_MACHINE = ("OMPI_COMM_WORLD_LOCAL_SIZE", "MPI_LOCALNRANKS", "SLURM_STEP_TASKS_PER_NODE")


class PerProcess(Generic[T]):
    """A value made on first use in each process. Sockets and locks never survive a fork or a pickle."""

    def __init__(self, make: Callable[[], T]) -> None:
        self._make = make
        self._values: dict[int, T] = {}
        self._locks: dict[int, threading.Lock] = {}

    def get(self) -> T:
        pid = os.getpid()
        if pid not in self._values:
            with self._locks.setdefault(pid, threading.Lock()):
                if pid not in self._values:
                    self._values = {pid: self._make()}
        return self._values[pid]

    def __reduce__(self) -> tuple[Any, ...]:
        return PerProcess, (self._make,)


def _allowed_cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def _quota_cores() -> int:
    """The machine's, or fewer if a container's quota says so."""
    for paths in _QUOTA_FILES:
        with suppress(OSError, ValueError):  # there is no such file, or its quota is "max"
            quota, period = map(int, " ".join(Path(path).read_text() for path in paths).split())
            if quota > 0:
                return math.ceil(quota / period)
    return max(os.cpu_count() or 1, _allowed_cores())


def usable_cores() -> int:
    """Those that this process may run on, or fewer if a container's quota says so."""
    return min(_allowed_cores(), _quota_cores())


def cores_for_this_rank() -> int:
    """Its share of `usable_cores`, which may be 0. Slurm and MPI may have bound each rank to its share already."""
    if ranks := os.environ.get("LOCAL_WORLD_SIZE"):
        return usable_cores() // max(int(ranks), 1)
    counts = (re.match(r"[1-9]\d*", os.environ.get(name, "")) for name in _TASKS_ON_THIS_MACHINE)
    tasks = next((int(count[0]) for count in counts if count), 1)
    return min(_allowed_cores(), _quota_cores() // tasks)


def default_workers() -> int:
    """For work that only reads."""
    return min(usable_cores(), 32)


def usable_memory() -> int:
    """The machine's memory, or the container's limit if that is lower."""
    limits = [os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")]
    for path in ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes"):
        try:
            with open(path) as file:
                limits.append(int(file.read()))
        except (OSError, ValueError):
            continue
    return min(limits)


def progress_bar(what: str, total: int | None, shown: bool, unit: str = "B") -> tqdm:
    """A bar on stderr, only when that is a terminal."""
    tqdm.monitor_interval = 0  # its monitor thread would be alive while workers fork
    return tqdm(desc=what, total=total, unit=unit, unit_scale=True, leave=False, disable=None if shown else True)


def _result_of(future: Future[R]) -> R:
    while not future.done():
        wait([future], timeout=_WAKE_SECONDS)
    return future.result()


def map_threads(function: Callable[[T], R], items: Iterable[T], threads: int = 8) -> Iterator[R]:
    """`map` in order, never more than two items a thread ahead. After an error or Ctrl-C, no further item begins."""
    stop = threading.Event()
    pool = ThreadPoolExecutor(threads, initializer=give_up_on, initargs=(stop,))
    pending: deque[Future[R]] = deque()
    try:
        for item in items:
            pending.append(pool.submit(function, item))
            if len(pending) >= 2 * threads:
                yield _result_of(pending.popleft())
        while pending:
            yield _result_of(pending.popleft())
    finally:
        pool.shutdown(wait=False, cancel_futures=True)
        stop.set()
        pool.shutdown()


def map_files(function: Callable[[T], R], items: Iterable[T]) -> Iterator[R]:
    """`map`, on threads from when it is seen to wait. Cached files are quicker without them."""
    items = iter(items)
    waited = 0.0
    worked = 0.0
    for item in items:
        clock = time.perf_counter()
        processor = time.thread_time()
        result = function(item)
        worked += (processor := time.thread_time() - processor)
        waited += time.perf_counter() - clock - processor
        yield result
        if waited > 2 * worked + 0.01:
            yield from map_threads(function, items)


def map_processes(
    function: Callable[[T], R],
    items: Iterable[T],
    workers: int,
    *,
    fork: bool = True,
    in_order: bool = False,
    always_apart: bool = False,
) -> Iterator[tuple[T, R]]:
    """Each item with its result, as they finish. No worker outlives an error, Ctrl-C or this process.

    One worker is this process itself. So it is for a single item too, unless `always_apart`.
    """
    first = list(islice(items := iter(items), workers))
    waiting = chain(first, items)
    needs_workers = len(first) > 1 or (always_apart and workers > len(first) > 0)
    workers = len(first)
    if not needs_workers or multiprocessing.current_process().daemon:  # which may have no children
        yield from ((item, function(item)) for item in waiting)
        return
    # Fork where it is safe: it needs no __main__ guard in the user's script, and starts at once.
    context = multiprocessing.get_context("fork" if fork and sys.platform == "linux" else "spawn")
    others = set(multiprocessing.active_children())
    pool = ProcessPoolExecutor(workers, context, _adopt, (os.getpid(), function))
    running: dict[Future[R], T] = {}
    try:
        while True:
            running |= {pool.submit(_call, item): item for item in islice(waiting, 2 * workers - len(running))}
            if not running:
                return
            awaited = [*running][:1] if in_order else running
            for future in wait(awaited, _WAKE_SECONDS, FIRST_COMPLETED).done:
                yield running.pop(future), future.result()
    except BrokenProcessPool:
        raise StoreError(
            "A worker process died, often for lack of memory. Run the same command again, with fewer --workers."
        ) from None
    finally:
        if running:
            for child in set(multiprocessing.active_children()) - others:
                child.kill()
        pool.shutdown(cancel_futures=True)


def map_shards(
    what: str, function: Callable[[T], R], shards: Sequence[T], progress: bool, workers: int | None = None
) -> list[R]:
    """`map` over processes, with a progress bar that says `what` is being done."""
    results = {}
    with progress_bar(what, len(shards), progress, " shards") as bar:
        numbers = range(len(shards))
        for number, result in map_processes(partial(_call_on, function, shards), numbers, workers or default_workers()):
            results[number] = result
            bar.update()
    return [results[number] for number in numbers]


def _call_on(function: Callable[[T], R], items: Sequence[T], number: int) -> R:
    return function(items[number])


_function: Callable[[Any], Any]


def _adopt(parent: int, function: Callable[[Any], Any]) -> None:
    global _function
    _function = function
    signal.signal(signal.SIGINT, signal.SIG_IGN)

    def follow_parent() -> None:
        while os.getppid() == parent:
            time.sleep(0.05)
        os._exit(1)

    threading.Thread(target=follow_parent, daemon=True).start()


def _call(item: Any) -> Any:
    return _function(item)
