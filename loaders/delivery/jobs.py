"""The work of making one planned batch: take its buffers, read, decode, and turn the buffers into tensors."""

import math
from collections.abc import Callable, Generator
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import torch

from loaders import compat
from loaders.delivery.buffers import SMALL_BYTES, BufferPool, slot_of
from loaders.delivery.decoding import Decoding
from loaders.delivery.finishing import finish, unpadded_extents
from loaders.delivery.parcels import ParcelLayout, Placed, Unfinished, make_parcel
from loaders.delivery.plain_tensors import is_plain
from loaders.planning.copy_plan import SHARD, SIZE, CopyPlan
from loaders.planning.dtypes import as_tensor
from loaders.planning.field import Built
from loaders.planning.lists import is_listed
from loaders.planning.nesting import built, map_nested, nested
from loaders.planning.outputs import Encoded, Stacked, Unpadded
from loaders.planning.planner import BatchPlan
from loaders.reading.file_reader import Reader
from loaders.reading.store_reader import Outputs
from wds_tools.counting import count

Task = Callable[[], None]
# Yields lists of tasks, and returns the batch. The tasks of a list may run side by side, and must all be done before
# it is resumed.
Phases = Generator[list[Task], None, Any]


class BatchRead:
    """The parts of one batch's CopyPlan, which may run side by side."""

    def __init__(self, reader: Reader, parts: list[CopyPlan]) -> None:
        self._reader = reader
        self._parts_left = dict(enumerate(parts))

    def __len__(self) -> int:
        return len(self._parts_left)

    def tasks(self, outputs: Outputs) -> list[Task]:
        return [partial(self._run, number, outputs) for number in self._parts_left]

    def _run(self, number: int, outputs: Outputs) -> None:
        part = self._parts_left[number]
        self._reader.run(part, outputs)
        count("bytes_read", int(part.reads[:, SIZE].sum()))
        del self._parts_left[number]

    def awaited_shards(self) -> list[str]:
        parts = list(self._parts_left.values())
        return sorted({part.shards[shard] for part in parts for shard in part.reads[:, SHARD].tolist()})


@dataclass(slots=True)
class Job:
    """It takes no memory for its batch until its phases begin."""

    phases: Phases
    size: int = 0  # about how many bytes it will hold
    reading: BatchRead | None = None
    on_error: Callable[[Exception], Any] | None = None  # gives the batch in another way, on the caller's thread


def make_job(plan: BatchPlan, reader: Reader, pool: BufferPool, *, threads: int, as_parcel: bool = False) -> Job:
    """`threads` is how many the job should be able to keep busy."""
    reading = BatchRead(reader, reader.split(plan.copy_plan, threads))
    size = sum(plan.output_sizes) + reader.held_bytes
    if as_parcel and not plan.decodes:
        return Job(_parcel(plan, reading, pool), size, reading)
    phases = _host_batch(plan, reading, pool, threads)
    if as_parcel:
        phases = _as_parcel_afterwards(phases, pool)
    return Job(phases, size + plan.finishing_bytes, reading)


def run_here(job: Job) -> Any:
    """The job's batch, made on this thread alone."""
    try:
        while True:
            for task in next(job.phases):
                task()
    except StopIteration as end:
        return end.value


def _finished_size(unpadded: Unpadded) -> int:
    return math.prod(unpadded.shape) * unpadded.dtype.itemsize


def _host_batch(plan: BatchPlan, reading: BatchRead, pool: BufferPool, threads: int) -> Phases:
    """Each tensor has a buffer of its own, so that keeping one does not keep the whole batch."""
    outputs = [pool.take(size) for size in plan.output_sizes]
    yield reading.tasks(outputs)

    values = plan.values()
    decodings = {}
    if plan.decodes:
        encoded = {name: value for name, value in values.items() if isinstance(value, Encoded)}
        decodings = {name: Decoding(name, value, outputs[value.output]) for name, value in encoded.items()}
        yield [task for decoding in decodings.values() for task in decoding.tasks(threads)]

    batch: dict[Any, Any] = {}
    for name, value in values.items():
        if isinstance(value, Stacked):
            batch[name] = as_tensor(outputs[value.output], value.dtype, value.shape)
        elif isinstance(value, Unpadded):
            batch[name] = _finish_on_host(value, outputs[value.output], pool)
        elif isinstance(value, Encoded):
            batch.update(decodings[name].results(pool))
        else:
            batch[name] = _moved_into(pool, value)
    return {
        name: _built_into(pool, value) if isinstance(value, Built) else value for name, value in nested(batch).items()
    }


def _built_into(pool: BufferPool, value: Built) -> Any:
    with compat.torch_on_this_thread_only():
        finished = built(value)
    if is_listed(value):  # its one buffer is in the pool already
        return finished
    return map_nested(finished, torch.Tensor, lambda tensor: tensor if slot_of(tensor) else _moved_into(pool, tensor))


def _finish_on_host(unpadded: Unpadded, output: np.ndarray, pool: BufferPool) -> torch.Tensor:
    values = as_tensor(output, unpadded.stored_dtype, (len(output) // unpadded.stored_dtype.itemsize,))
    finished = as_tensor(pool.take(_finished_size(unpadded)), unpadded.dtype, unpadded.shape)
    with compat.torch_on_this_thread_only():
        finish(unpadded, values, unpadded_extents(unpadded), finished)
    return finished


def _moved_into(pool: BufferPool, value: Any) -> Any:
    """A large tensor that planning made, such as a mask, would otherwise leave a worker through /dev/shm."""
    if type(value) is not torch.Tensor or not is_plain(value) or value.nbytes < SMALL_BYTES:
        return value
    with compat.torch_on_this_thread_only():
        return as_tensor(pool.take(value.nbytes), value.dtype, tuple(value.shape)).copy_(value)


def _as_parcel_afterwards(phases: Phases, pool: BufferPool) -> Phases:
    """The size of what is decoded is not known beforehand, so it cannot be read into a parcel."""
    batch = yield from phases
    return make_parcel(batch, pool)


def _parcel(plan: BatchPlan, reading: BatchRead, pool: BufferPool) -> Phases:
    """The kernel reads straight into the buffer that the device will copy from."""
    layout = ParcelLayout()
    contents: dict[Any, Any] = {}
    placed_outputs: dict[int, Placed] = {}
    for name, value in plan.values().items():
        if isinstance(value, Stacked):
            contents[name] = placed_outputs[value.output] = layout.reserve(value.dtype, value.shape)
        elif isinstance(value, Unpadded):
            length = plan.output_sizes[value.output] // value.stored_dtype.itemsize
            values = placed_outputs[value.output] = layout.reserve(value.stored_dtype, (length,))
            contents[name] = Unfinished(value, values, layout.add(unpadded_extents(value)))
        else:
            contents[name] = layout.add(value)

    buffer = layout.take_buffer(pool)
    outputs = [buffer[placed.offset : placed.offset + placed.size] for _, placed in sorted(placed_outputs.items())]
    yield reading.tasks(outputs)
    return layout.seal(buffer, nested(contents))
