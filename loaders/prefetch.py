"""Reading batches ahead on threads, within a bound in bytes."""

import itertools
import os
import threading
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from typing import Any, NamedTuple

from loaders.assembly import Assembly, Located
from wds_tools.processes import usable_cores
from wds_tools.storage.retry import give_up_on

_BURST = 8


class Limits(NamedTuple):
    """One more batch is started while those under way are below all three of `batches`, `tasks` and `size`."""

    threads: int
    batches: int
    tasks: int
    size: int


def limits_for(*, remote: bool, workers: int) -> Limits:
    if remote:  # many requests at once hide their latency
        return Limits(threads=32, batches=64, tasks=64, size=192 << 20)
    ranks = int(os.environ.get("LOCAL_WORLD_SIZE") or 1)
    threads = max(1, min(usable_cores() // (max(workers, 1) * max(ranks, 1)), 4))
    return Limits(threads=threads, batches=1 if workers else 3, tasks=4 * threads, size=128 << 20)


class _Pending:
    def __init__(
        self, plan: Located | Exception, assemble: Callable[[Located], Assembly], pool: ThreadPoolExecutor | None
    ) -> None:
        self.result: Future[dict[str, Any]] = Future()
        self.size = self.tasks = 0
        try:
            if isinstance(plan, Exception):
                raise plan
            assembly = assemble(plan)
        except Exception as error:  # raised when its turn comes, after the batches before it
            self.result.set_exception(error)
            return
        tasks = assembly.tasks() or [lambda: None]
        self.size, self.tasks, self._done = assembly.size, len(tasks), itertools.count(1)
        for task in tasks:
            if pool:
                pool.submit(self._run, task, assembly)
            else:
                self._run(task, assembly)

    def _run(self, task: Callable[[], None], assembly: Assembly) -> None:
        try:
            if not self.result.done():
                task()
                if next(self._done) == self.tasks:
                    self.result.set_result(assembly.finish())
        except Exception as error:
            with suppress(Exception):  # another task has failed first
                self.result.set_exception(error)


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
    inline = limits.threads == limits.batches == 1
    pool = None if inline else ThreadPoolExecutor(limits.threads, "wds-tools-read", give_up_on, (stopped,))
    window: deque[_Pending] = deque()
    opening = itertools.chain((2, 4, 8, 16), itertools.repeat(limits.batches))

    def fill(most: int) -> None:
        while len(window) < most and sum(each.size for each in window) < limits.size:
            if sum(each.tasks for each in window) >= limits.tasks or (plan := next(waiting, None)) is None:
                return
            window.append(_Pending(plan, assemble, pool))

    def take() -> dict[str, Any]:
        batch = window.popleft().result.result()
        # The window opens by degrees, or the first batches would wait for the memory and the requests of all.
        fill(min(next(opening), limits.batches) if limits.batches > 1 else 0)
        return batch

    try:
        while True:
            fill(1)
            if not window:
                return
            yield take()  # no name holds the batch here, so its memory is free as soon as the user lets go
    finally:
        stopped.set()
        if pool:
            # The garbage collector may close us on one of the pool's own threads.
            pool.shutdown(wait=not threading.current_thread().name.startswith("wds-tools-read"), cancel_futures=True)
