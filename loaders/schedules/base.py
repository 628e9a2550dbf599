"""Schedule: what a Loader, a stock loader and a state need to know of a dataset or of a mix."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from typing import Any

from loaders.delivery.buffers import BufferPool
from loaders.delivery.handover import worker_pool
from loaders.delivery.jobs import Job, make_job
from loaders.delivery.prefetch import limits_for, read_ahead
from loaders.order.base import Cursor, Order, Selection
from loaders.order.turns import Turns
from loaders.planning.planner import plan_batch
from loaders.reading.file_reader import Reader
from loaders.schedules.damage import Damage, Mended, is_damage
from loaders.schedules.ranks import Rank, this_worker
from wds_tools.processes import PerProcess


class Schedule(ABC):
    """It keeps no position. Wherever a revision is asked for, 0 is the one that was opened."""

    is_shuffled: bool
    is_remote: bool
    revision: int  # the number of the one that was opened
    turns: Turns | None = None  # only a mix has them
    is_in_a_mix = False
    has_members = False  # whether its tars are adopted

    def __init__(self) -> None:
        self.pool = PerProcess(BufferPool)

    def sources(self) -> list["Schedule"]:
        """The schedule of each dataset that it draws on. A Selection's `source` is a place in this list."""
        return [self]

    @abstractmethod
    def rank(self) -> Rank: ...

    @abstractmethod
    def order(self, revision: int = 0) -> Order: ...

    @abstractmethod
    def recipe_plan(self, selection: Selection, revision: int) -> tuple[dict[str, Any], Reader]:
        """The recipe's plan for these examples, and the reader of their dataset."""

    @abstractmethod
    def skips_damage(self, source: int) -> bool: ...

    @abstractmethod
    def without_damage(self, selection: Selection, revision: int) -> tuple[Selection, tuple[Damage, ...]]:
        """The selection with stand-ins for its damaged examples, and what is wrong with those."""

    @abstractmethod
    def report(self, damage: Damage) -> None:
        """Warn of it, or raise if it is one too many."""

    @abstractmethod
    def description(self, revision: int, state_version: int) -> dict[str, Any]:
        """What must be equal in two runs for a cursor to mean the same in both."""

    def steps(self, cursor: Cursor) -> int:
        return self.order(cursor.revision).steps(cursor)

    def advance(self, cursor: Cursor, steps: int) -> Cursor:
        return self.order(cursor.revision).advance(cursor, steps)

    def batches(
        self,
        cursor: Cursor,
        *,
        skip: int = 0,
        parcel_pool: BufferPool | None = None,
        is_wanted: Callable[[], bool] | None = None,
    ) -> Iterator[Any]:
        """This worker's batches from `cursor` to the end of its epoch, less the first `skip` of them.

        With a `parcel_pool`, each comes as a parcel for a device. One that has had damage comes as a Mended, which
        is for `reported`.
        """
        order = self.order(cursor.revision)
        rank = self.rank().rank
        worker = this_worker()
        limits = limits_for(remote=self.is_remote, workers=worker.workers)
        pool = worker_pool() or parcel_pool or self.pool.get()
        as_parcel = parcel_pool is not None

        def job_for(selection: Selection) -> Job:
            recipe_plan, reader = self.recipe_plan(selection, cursor.revision)
            plan = plan_batch(recipe_plan, stored_bytes_only=as_parcel)
            return make_job(plan, reader, pool, threads=limits.threads_a_batch, as_parcel=as_parcel)

        def mend(selection: Selection, error: Exception) -> Mended:
            if not is_damage(error):
                raise error
            sound, damages = self.without_damage(selection, cursor.revision)
            (batch,) = read_ahead([job_for(sound)], limits, is_wanted)
            return Mended(batch, damages)

        def job_at(step: int) -> Job:
            selection = order.examples(cursor, step, rank)
            job = job_for(selection)
            return replace(job, on_error=partial(mend, selection)) if self.skips_damage(selection.source) else job

        steps = range(worker.number, order.steps(cursor), worker.workers or 1)[skip:]
        return read_ahead((job_at(step) for step in steps), limits, is_wanted)

    def reported(self, item: Any) -> Any:
        """The batch itself, once any damage that it has had is reported."""
        if not isinstance(item, Mended):
            return item
        for damage in item.damages:
            self.report(damage)
        return item.batch
