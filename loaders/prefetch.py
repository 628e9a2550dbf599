"""Reading batches ahead on threads, within a bound in bytes."""

import itertools
import os
import threading
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from functools import partial
from typing import Any, NamedTuple

from loaders.assembly import Assembly, Located
from wds_tools.processes import usable_cores
from wds_tools.storage.retry import give_up_on

_BURST = 8


class Limits(NamedTuple):
    """One more batch is started while those under way are below all three of `batches`, `tasks` and `size`."""

    threads: int  # besides the caller's
    batches: int
    tasks: int
    size: int
    caller_works: bool = False
    alone: bool = False  # the first two batches have the cores to themselves, as a DataLoader asks for two at once

    @property
    def parts(self) -> int:
        """The pieces to cut a batch into so that every thread has one."""
        return -(-(self.threads + self.caller_works) // max(self.batches - 1, 1))


def limits_for(*, remote: bool, workers: int) -> Limits:
    if remote:  # many requests at once hide their latency
        return Limits(threads=32, batches=64, tasks=64, size=192 << 20, alone=bool(workers))
    ranks = int(os.environ.get("LOCAL_WORLD_SIZE") or 1)
    # The caller works while it waits. A thread more than there are cores would spend its time being woken.
    spare = usable_cores() // (max(workers, 1) * max(ranks, 1)) - 1
    threads = max(0 if workers else 1, min(spare, 4))
    return Limits(threads, batches=1 if workers else 3, tasks=4 * threads + 4, size=128 << 20, caller_works=True)


class _Pending:
    def __init__(self, plan: Located | Exception, assemble: Callable[[Located], Assembly], parts: int) -> None:
        self.result: Future[dict[str, Any]] = Future()
        self.size = self.tasks = 0
        self.unstarted: list[Callable[[], None]] = []
        try:
            if isinstance(plan, Exception):
                raise plan
            assembly = assemble(plan)
            tasks = assembly.tasks(parts) or [lambda: None]
        except Exception as error:  # raised when its turn comes, after the batches before it
            self.result.set_exception(error)
            return
        self.size, self.tasks, self._done = assembly.size, len(tasks), itertools.count(1)
        self.unstarted = [partial(self._run, task, assembly) for task in tasks]

    def _run(self, task: Callable[[], None], assembly: Assembly) -> None:
        try:
            if not self.result.done():
                task()
                if next(self._done) == self.tasks:
                    self.result.set_result(assembly.finish())
        except Exception as error:
            with suppress(Exception):  # another task has failed first
                self.result.set_exception(error)


def _run_next(tasks: deque[Callable[[], None]]) -> bool:
    try:
        task = tasks.popleft()
    except IndexError:
        return False
    task()
    return True


def _run_all(tasks: deque[Callable[[], None]]) -> None:
    while _run_next(tasks):
        pass


def _in_bursts(plans: Iterable[Located]) -> Iterator[Located | Exception]:
    """Planning is several times quicker while its code is in the processor's cache, which every batch sweeps out."""
    plans, size = iter(plans), 1
    while True:
        burst: list[Located | Exception] = []
        try:
            burst.extend(itertools.islice(plans, size))
        except Exception as error:
            burst.append(error)
        if not burst:
            return
        yield from burst
        size = min(2 * size, _BURST)


def read_ahead(
    plans: Iterable[Located], assemble: Callable[[Located], Assembly], limits: Limits
) -> Iterator[dict[str, Any]]:
    """The batches of `plans`, in order. Closing or dropping the iterator ends its threads."""
    stopped, waiting = threading.Event(), _in_bursts(plans)
    pool = ThreadPoolExecutor(max(limits.threads, 1), "wds-tools-read", give_up_on, (stopped,))
    window: deque[_Pending] = deque()
    tasks: deque[Callable[[], None]] = deque()
    calls: list[Future[None]] = []
    # The window opens by degrees, or the first batch would wait for the memory and the requests of all.
    opening = itertools.chain([1] * limits.alone, (3, 7, 15), itertools.repeat(limits.batches))
    most = 1

    def fill(most: int) -> None:
        while len(window) < most and sum(each.size for each in window) < limits.size:
            if sum(each.tasks for each in window) >= limits.tasks or (plan := next(waiting, None)) is None:
                return
            window.append(pending := _Pending(plan, assemble, limits.parts))
            tasks.extend(pending.unstarted)
            pending.unstarted.clear()
            # Calls that no thread has answered yet will see these tasks too, so they must not pile up.
            calls[:] = [call for call in calls if not (call.running() or call.done())]
            calls.extend(pool.submit(_run_all, tasks) for _ in range(min(len(tasks), limits.threads) - len(calls)))

    def take() -> dict[str, Any]:
        nonlocal most
        while limits.caller_works and not window[0].result.done() and _run_next(tasks):
            pass
        batch = window.popleft().result.result()
        most = min(next(opening), limits.batches)
        fill(most - 1)  # the last place waits for the next call, by when the user has let go of a batch
        return batch

    try:
        while True:
            fill(most)
            if not window:
                return
            yield take()  # no name holds the batch here, so its memory is free as soon as the user lets go
    finally:
        stopped.set()
        tasks.clear()
        # The garbage collector may close us on one of the pool's own threads.
        pool.shutdown(wait=not threading.current_thread().name.startswith("wds-tools-read"), cancel_futures=True)
