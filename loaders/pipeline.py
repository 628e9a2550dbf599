"""From steps to batches: planning each one, making it a job, reading ahead, and mending what is damaged."""

import itertools
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from loaders.bursts import planned_steps
from loaders.delivery.buffers import BufferPool
from loaders.delivery.handover import worker_pool
from loaders.delivery.jobs import Job, Phases, make_job, run_here
from loaders.delivery.prefetch import limits_for, read_ahead
from loaders.examples.damage import Damage, find_damage, is_damage
from loaders.examples.stand_ins import StandIns
from loaders.order.base import Selection
from loaders.order.cursor import Cursor
from loaders.planning.planner import BatchPlan, plan_batch
from loaders.ranks import this_worker
from loaders.schedule import Schedule, Step
from loaders.split_schedule import SplitSchedule
from wds_tools.counting import Counting
from wds_tools.errors import DataError


class CountedBatch(NamedTuple):
    """A batch on its way to the process that counts examples and damage."""

    batch: Any
    examples: int  # without fillers
    damages: tuple[Damage, ...] = ()


def _counting(phases: Phases, selection: Selection) -> Phases:
    batch = yield from phases
    return CountedBatch(batch, len(selection.filler) - int(np.count_nonzero(selection.filler)))


def read_pass(
    schedule: Schedule,
    cursor: Cursor,
    *,
    skip: int = 0,
    parcel_pool: BufferPool | None = None,
    is_wanted: Callable[[], bool] | None = None,
    counting: Counting | None = None,
) -> Iterator[CountedBatch]:
    """This worker's batches from a settled `cursor` to the end of its epoch, less the first `skip` of them.

    With a `parcel_pool`, each comes as a parcel for a device.
    """
    worker = this_worker()
    limits = limits_for(remote=schedule.is_remote, workers=worker.workers)
    pool = worker_pool() or parcel_pool or schedule.pool.get()
    as_parcel = parcel_pool is not None

    def job_for(step: Step, plan: BatchPlan) -> Job:
        job = make_job(plan, step.reader, pool, threads=limits.threads_a_batch, as_parcel=as_parcel)
        job.phases = _counting(job.phases, step.selection)
        return job

    def on_error(step: Step, error: Exception) -> CountedBatch:
        if not is_damage(error):
            raise error
        if not step.source.settings.skip_bad:
            raise _with_way_out(error, step)
        sound, damages = _without_damage(step, schedule.sources().index(step.source))
        plan = plan_batch(sound.recipe_plan(), stored_bytes_only=as_parcel)
        (mended,) = read_ahead([job_for(sound, plan)], limits, is_wanted, counting)
        return CountedBatch(mended.batch, mended.examples, damages)

    def guarded_job_for(step: Step, plan: BatchPlan) -> Job:
        job = job_for(step, plan)
        may_have_been_dropped = step.catalog.revision < step.source.revision
        if step.source.settings.skip_bad or may_have_been_dropped:
            job.on_error = partial(on_error, step)
        return job

    step_at = schedule.steps_after(cursor, schedule.rank())
    numbers = range(worker.number, schedule.steps_left(cursor), worker.workers or 1)[skip:]
    jobs = itertools.starmap(guarded_job_for, planned_steps(step_at, numbers, as_parcel))
    return read_ahead(jobs, limits, is_wanted, counting)


def _with_way_out(error: Exception, step: Step) -> DataError:
    return DataError(
        f"{error} This epoch is finishing on revision {step.catalog.revision}, where it began. If that clip has been "
        'dropped since, pass revision="newest" to go on without it.'
    )


def reported(schedule: Schedule, item: CountedBatch) -> Any:
    """The batch itself, once any damage that it has had is reported."""
    for damage in item.damages:
        schedule.sources()[damage.source].tally.report(damage, schedule.rank().rank)
    return item.batch


def _without_damage(step: Step, source: int) -> tuple[Step, tuple[Damage, ...]]:
    """The step with stand-ins for its damaged examples, and what is wrong with those."""
    catalog, selection = step.catalog, step.selection

    def read(part: Selection) -> None:
        read_now(step.source, catalog.plan(part))

    def is_good(number: int) -> bool:
        alone = replace(selection, numbers=np.array([number]), filler=np.ones(1, bool), copies=None)
        return not find_damage(alone, read)

    reasons = find_damage(selection, read)
    if not reasons:
        return step, ()
    keys = catalog.keys_of(selection)
    damages = tuple(
        Damage(source, selection.epoch, int(selection.numbers[place]), keys[place], reason)
        for place, reason in reasons.items()
    )
    is_damaged = np.isin(np.arange(len(keys)), list(reasons))
    stand_ins = StandIns(catalog.order_inputs, catalog.settings, catalog.batching(1))
    mended = stand_ins.mended(selection, is_damaged, is_good)
    if mended is None:
        raise DataError(f"{damages[0].key} is damaged, and so is each example tried instead. {damages[0].reason}")
    return Step(step.source, catalog, mended, step.reader, step.part), damages


def read_now(source: SplitSchedule, recipe_plan: dict[str, Any]) -> dict[str, Any]:
    """One batch, outside any order."""
    job = make_job(plan_batch(recipe_plan), source.reader, source.pool.get(), threads=1)
    if not source.is_remote:
        return dict(run_here(job))
    (batch,) = read_ahead([job], limits_for(remote=True, workers=0))
    return dict(batch)


def read_each(source: SplitSchedule, recipe_plans: Iterable[dict[str, Any]]) -> Iterator[dict[str, Any]]:
    """Several batches, outside any order, read side by side."""
    limits = limits_for(remote=source.is_remote, workers=this_worker().workers)
    jobs = (make_job(plan_batch(plan), source.reader, source.pool.get(), threads=1) for plan in recipe_plans)
    return read_ahead(jobs, replace(limits, opening=()))


def read_step(schedule: Schedule, step: Step) -> dict[str, Any]:
    """One step, outside any pass."""
    try:
        return read_now(step.source, step.recipe_plan())
    except DataError as error:
        if not step.source.settings.skip_bad or not is_damage(error):
            raise
    sound, damages = _without_damage(step, schedule.sources().index(step.source))
    batch = read_now(step.source, sound.recipe_plan())
    return dict(reported(schedule, CountedBatch(batch, 0, damages)))
