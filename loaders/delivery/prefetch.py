"""Making batches ahead of the trainer, on threads, within a bound in bytes."""

import itertools
import sys
import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any

from loaders.delivery.jobs import Job, Phases, Task
from loaders.delivery.stalls import StallWatch
from loaders.delivery.threads import ReadingThreads
from loaders.reading.file_reader import MAX_THREADS
from wds_tools.counting import Counting
from wds_tools.processes import cores_for_this_rank

_BURST = 16
_REQUESTS_A_CORE = 16
_MOST_REQUESTS = 32
_LOOK_UP_SECONDS = 0.05  # how often a waiting worker asks whether its batch is still wanted


@dataclass(frozen=True, kw_only=True)
class Limits:
    """One more batch is started while those under way are below all of `batches`, `requests` and `size`."""

    threads: int  # besides the caller's
    batches: int
    requests: int
    size: int
    caller_works: bool = False
    opening: tuple[int, ...] = ()  # lower limits on `batches` for the first steps

    @property
    def threads_a_batch(self) -> int:
        """How many parts a batch needs for every thread to have one. One batch is always on its way out."""
        threads = self.threads + self.caller_works
        return -(-threads // max(self.batches - 1, 1))


def limits_for(*, remote: bool, workers: int) -> Limits:
    """`workers` is the DataLoader's, so 0 in the training process."""
    cores = cores_for_this_rank() // max(workers, 1)
    if remote:
        # Many requests at once hide their latency. They come by degrees, or the first batch would wait for them all.
        # A DataLoader asks each worker for two batches at once.
        opening = (1, 1, 3, 7, 15) if workers else (1, 3, 7, 15)
        threads = min(max(cores, 1) * _REQUESTS_A_CORE, _MOST_REQUESTS)
        return Limits(threads=threads, batches=64, requests=64, size=192 << 20, opening=opening)
    cores = min(cores, MAX_THREADS)
    # The caller works while it waits. A thread more than there are cores would spend its time being woken.
    threads = max(cores - 1, 0)
    if workers:  # the DataLoader keeps batches ahead itself
        return Limits(threads=threads, batches=1, requests=64, size=128 << 20, caller_works=True)
    return Limits(threads=max(threads, 1), batches=3, requests=64, size=128 << 20, caller_works=True)


class PassAbandonedError(Exception):
    """Ends a worker's wait for a batch that nobody will take."""


class _Pending:
    """A job under way. Whichever thread ends the last task of a phase begins the next phase."""

    def __init__(self, job: Job, number: int, threads: ReadingThreads) -> None:
        self.size = job.size
        self.reading = job.reading
        self._phases = job.phases
        self._on_error = job.on_error
        self._number = number
        self._threads = threads
        self._ends: list[Any] = []  # the batch, or errors; the first counts
        self._threads.add(number, [partial(self._attempt, self._go_on)])

    def is_done(self) -> bool:
        return bool(self._ends)

    def take(self) -> Any:
        end = self._ends[0]
        if isinstance(end, Exception) and self._on_error:
            self._ends[0] = None  # its traceback refers to this object, and keeps the failed batch's buffers
            return self._on_error(end)
        if isinstance(end, BaseException):
            raise end
        self._ends[0] = None  # a thread may still refer to this object, and must not keep the batch alive
        return end

    def _end(self, end: Any) -> None:
        self._ends.append(end)
        self._threads.announce()

    def _attempt(self, task: Task) -> None:
        if self.is_done():  # another task has failed
            return
        try:
            task()
        except BaseException as error:
            self._end(error)
            if isinstance(error, KeyboardInterrupt):
                raise

    def _go_on(self) -> None:
        while not self._threads.is_stopped:
            try:
                tasks = next(self._phases)
            except StopIteration as end:
                self._end(end.value)
                return
            if len(tasks) > 1:
                self._share_out(tasks)
                return
            while tasks:
                tasks.pop()()

    def _share_out(self, tasks: list[Task]) -> None:
        left = itertools.count(len(tasks) - 1, -1)

        def run(task: Task) -> None:
            task()
            if next(left) == 0:
                self._go_on()

        self._threads.add(self._number, [partial(self._attempt, partial(run, task)) for task in tasks])


def _failing(error: Exception) -> Phases:
    raise error
    yield []


def _in_bursts(jobs: Iterable[Job]) -> Iterator[Job]:
    """Making jobs is several times quicker while its code is in the processor's cache, which every batch sweeps out."""
    jobs = iter(jobs)
    size = 1
    while True:
        burst: deque[Job] = deque()
        try:
            burst.extend(itertools.islice(jobs, size))
        except Exception as error:  # it is raised when its turn comes, after the batches before it
            burst.append(Job(_failing(error)))
        if not burst:
            return
        while burst:
            yield burst.popleft()
        size = min(2 * size, _BURST)


class _Window:
    """The batches that are under way, oldest first. Jobs are planned on the caller's thread, as recipes expect."""

    def __init__(self, jobs: Iterable[Job], limits: Limits, threads: ReadingThreads) -> None:
        self.pending: deque[_Pending] = deque()
        self._jobs = enumerate(_in_bursts(jobs))
        self._limits = limits
        self._threads = threads
        self._size = 0
        self._watch = StallWatch()
        threads.add_watch(self._watch.watch_until)

    def fill(self, batches: int) -> None:
        limits = self._limits
        while len(self.pending) < batches and self._size < limits.size and self._requests() < limits.requests:
            numbered = next(self._jobs, None)
            if numbered is None:
                return
            number, job = numbered
            pending = _Pending(job, number, self._threads)
            self.pending.append(pending)
            self._size += pending.size

    def _requests(self) -> int:
        """Those that have not ended."""
        return sum([len(pending.reading or ()) for pending in self.pending])

    def pop_oldest(self, batches: int, is_wanted: Callable[[], bool] | None) -> _Pending:
        """Once it is done. Meanwhile later ones start as requests end, so that one slow request holds none up."""
        if not self.pending[0].is_done():
            self._wait_for(self.pending[0], batches, is_wanted)
        oldest = self.pending.popleft()
        self._size -= oldest.size
        return oldest

    def _wait_for(self, pending: _Pending, batches: int, is_wanted: Callable[[], bool] | None) -> None:
        self._watch.awaited = pending.reading, time.monotonic()
        while not pending.is_done():
            if is_wanted and not is_wanted():
                raise PassAbandonedError
            self._threads.wait_until(pending.is_done, works=self._limits.caller_works, seconds=_LOOK_UP_SECONDS)
            self.fill(batches)
        self._watch.awaited = None


def _widths(limits: Limits) -> Iterator[int]:
    """How many batches may be under way, at each step in turn."""
    for width in itertools.chain(limits.opening, itertools.repeat(limits.batches)):
        yield min(width, limits.batches)


def read_ahead(
    jobs: Iterable[Job], limits: Limits, is_wanted: Callable[[], bool] | None = None, counting: Counting | None = None
) -> Iterator[Any]:
    """The batches of `jobs`, in order. Closing or dropping the iterator ends its threads."""
    threads = ReadingThreads(limits.threads, counting)
    window = _Window(jobs, limits, threads)
    is_exiting = sys.is_finalizing
    try:
        for width, next_width in itertools.pairwise(_widths(limits)):
            window.fill(width)
            if not window.pending:
                return
            oldest = window.pop_oldest(width, is_wanted)
            window.fill(next_width - 1)  # the last place waits for the next call, when the user has let go of a batch
            yield oldest.take()  # no name holds the batch here, so its memory is free as soon as the user lets go
    finally:
        if not is_exiting():  # by then they are stopped, and the modules that stopping needs may be gone
            threads.stop()
