"""The threads of one pass, and the queue that they take tasks from."""

import atexit
import heapq
import itertools
import os
import threading
import time
import weakref
from collections.abc import Callable, Sequence
from functools import partial

from loaders.delivery.jobs import Task
from wds_tools.counting import Counting, count_with
from wds_tools.stopping import give_up_on

# How long stopping waits for a thread. One that waits for a slow store is left to end by itself.
_STOP_SECONDS = 0.2
_EXIT_SECONDS = 2.0
_running: weakref.WeakSet["ReadingThreads"] = weakref.WeakSet()


class ReadingThreads:
    """Runs tasks, those of the earliest batch first. Threads start as they are needed. A task must not raise."""

    def __init__(self, most: int, counting: Counting | None = None) -> None:
        self._spare_threads = most
        self._counting = counting
        self._threads: list[threading.Thread] = []
        self._queue: list[tuple[int, int, Task]] = []
        self._serials = itertools.count()
        self._stopped = threading.Event()
        self._pid = os.getpid()
        lock = threading.RLock()  # the garbage collector may stop us while it is held
        self._has_tasks = threading.Condition(lock)
        self._has_news = threading.Condition(lock)  # for the caller, who waits for a batch
        _running.add(self)

    @property
    def is_stopped(self) -> bool:
        return self._stopped.is_set()

    def add(self, batch_number: int, tasks: Sequence[Task]) -> None:
        with self._has_tasks:
            if self.is_stopped:
                return
            for task in tasks:
                heapq.heappush(self._queue, (batch_number, next(self._serials), task))
            for _ in range(min(len(tasks), self._spare_threads)):
                self._spare_threads -= 1
                self._start(self._work, "wds-tools-read")
            self._has_tasks.notify(len(tasks))
            self._has_news.notify()

    def _start(self, function: Callable[[], None], name: str) -> None:
        thread = threading.Thread(target=function, name=name, daemon=True)
        thread.start()
        self._threads.append(thread)

    def add_watch(self, watch_until: Callable[[threading.Event], None]) -> None:
        """A further thread, which must end when the event is set."""
        self._start(partial(watch_until, self._stopped), "wds-tools-watch")

    def announce(self) -> None:
        """A batch is done."""
        with self._has_news:
            self._has_news.notify()

    def wait_until(self, is_done: Callable[[], bool], *, works: bool, seconds: float) -> None:
        """Returns when there may be news: after running one task if the caller `works`, or after `seconds`."""
        with self._has_news:
            if is_done():
                return
            if not (works and self._queue):
                self._has_news.wait(seconds)
                return
            task = heapq.heappop(self._queue)[-1]
        before = count_with(self._counting)
        try:
            task()
        finally:
            count_with(before)

    def _next_task(self) -> Task | None:
        with self._has_tasks:
            while not self._queue and not self.is_stopped:
                self._has_tasks.wait()
            return heapq.heappop(self._queue)[-1] if self._queue else None

    def _work(self) -> None:
        give_up_on(self._stopped)
        count_with(self._counting)
        while task := self._next_task():
            task()
            del task  # it holds its batch's buffers

    def stop(self, seconds: float = _STOP_SECONDS) -> None:
        if os.getpid() != self._pid:  # a forked child has none of the threads, and the lock may be held for ever
            return
        with self._has_tasks:
            self._stopped.set()
            self._queue.clear()
            self._has_tasks.notify_all()
        deadline = time.monotonic() + seconds
        for thread in self._threads:
            if thread is not threading.current_thread():
                thread.join(max(deadline - time.monotonic(), 0))


@atexit.register
def _stop_all() -> None:
    """A thread that is inside torch while Python shuts down aborts the process."""
    for threads in list(_running):
        threads.stop(_EXIT_SECONDS)
