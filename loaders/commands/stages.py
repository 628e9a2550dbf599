"""Where a batch's time goes: the loader's own path on one thread, with a clock around each stage."""

import itertools
import time
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import torch

from loaders.bursts import planned_steps
from loaders.dataset import ShardDataset
from loaders.delivery.device import Destination
from loaders.delivery.jobs import make_job, run_here
from loaders.order.cursor import Cursor
from loaders.planning.copy_plan import CopyPlan
from loaders.planning.planner import BatchPlan
from loaders.reading.file_reader import DatasetReader
from loaders.reading.kernel import Clocks, Kernel
from loaders.reading.store_reader import Outputs
from loaders.schedule import Schedule

# Far from the epochs that were just read, so that these bytes are no more likely to be cached than any.
_FIRST_EPOCH = 1000


class _TimedReader:
    held_bytes = 0

    def __init__(self, reader: DatasetReader) -> None:
        self.clocks = Clocks()
        self.seconds = 0.0
        self._reader = replace(reader, kernel=Kernel(clocks=self.clocks))

    def split(self, plan: CopyPlan, threads: int) -> list[CopyPlan]:
        return self._reader.split(plan, threads)

    def run(self, plan: CopyPlan, outputs: Outputs) -> None:
        started = time.perf_counter()
        self._reader.run(plan, outputs)
        self.seconds += time.perf_counter() - started


def _planned(schedule: Schedule, as_parcel: bool) -> Iterator[BatchPlan]:
    for epoch in itertools.count(_FIRST_EPOCH):
        cursor = schedule.settled(Cursor(epoch))
        step_at = schedule.steps_after(cursor, schedule.rank())
        for _, plan in planned_steps(step_at, range(schedule.steps_left(cursor)), as_parcel):
            yield plan


def _send(batch: Any, destination: Destination) -> None:
    """A batch that was read for a device is a parcel already."""
    deliver = destination.deliver_parcels if destination.takes_parcels else destination.deliver
    list(deliver([batch]))
    if destination.device.type == "cuda":
        torch.cuda.synchronize(destination.device)


def stage_seconds(dataset: ShardDataset, device: torch.device | None, seconds: float) -> dict[str, float]:
    """For each batch. Assembling is what follows the check: cutting windows, padding, widening and decoding."""
    schedule = dataset.schedule
    reader = _TimedReader(schedule.reader)
    destination = Destination(device) if device else None
    as_parcel = bool(destination and destination.takes_parcels)
    pool = destination.pool.get() if destination and as_parcel else schedule.pool.get()
    planning = making = sending = 0.0
    batches = 0
    deadline = time.perf_counter() + seconds
    plans = _planned(schedule, as_parcel)
    while True:
        started = time.perf_counter()
        plan = next(plans)
        planned = time.perf_counter()
        batch = run_here(make_job(plan, reader, pool, threads=1, as_parcel=as_parcel))
        made = time.perf_counter()
        if destination:
            _send(batch, destination)
        sent = time.perf_counter()

        planning += planned - started
        making += made - planned
        sending += sent - made
        batches += 1
        if sent >= deadline:
            break

    checking = reader.clocks.check_seconds
    fetching = reader.seconds - checking - reader.clocks.copy_seconds
    totals = {"plan": planning, "fetch": fetching, "check": checking, "assemble": making - fetching - checking}
    if destination:
        totals["device"] = sending
    return {stage: total / batches for stage, total in totals.items()}
