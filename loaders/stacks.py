"""The quick way for a field of many small tensors that are all alike, where Python would cost more than the reads."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import torch

from loaders.caches import KeptRows
from loaders.copies import lone_copies
from loaders.fields import Field, Shape, each_row, torch_dtype
from loaders.reading import Read, Reader
from wds_tools.format.tensors import TensorType

_MAX_TENSOR_BYTES = 1 << 20
_LEAST_ROWS = 4
_GROUP_BYTES = 2 << 20
_LEAST_TASK_BYTES = 2 << 20


@dataclass
class Stack:
    """Each example is one stored tensor of one type, whole or cut to a window of one length along `axis`."""

    wanted: Field
    samples: np.ndarray
    kind: TensorType
    stored: torch.dtype
    shape: Shape
    axis: int
    lows: list[int]

    def __getitem__(self, examples: slice) -> "Stack":
        return Stack(
            self.wanted, self.samples[examples], self.kind, self.stored, self.shape, self.axis, self.lows[examples]
        )

    def tasks(self, reader: Reader, batch: torch.Tensor, memory: np.ndarray, parts: int) -> list[Callable[[], None]]:
        """The work of filling `batch`, whose bytes are `memory`, in at most `parts` pieces."""
        count = len(self.lows)
        fill: Callable[[Stack, Reader, Any], None] = Stack._through_scratch
        if batch.dtype != self.stored:
            target: Any = batch
        elif self.shape != self.kind.shape:
            target = memory.view(self.kind.dtype.bits).reshape(count, *self.shape)
        else:
            target, fill = memory.reshape(count, -1), Stack._straight
            if kept := reader.kept_rows(self.wanted.table, self.wanted.tensor, self.kind.size):
                return [partial(self._from_kept, reader, kept, target)]
        step = max(-(-count // parts), _LEAST_TASK_BYTES // self.kind.size)
        return [partial(fill, self[at : at + step], reader, target[at : at + step]) for at in range(0, count, step)]

    def _from_kept(self, reader: Reader, kept: KeptRows, rows: np.ndarray) -> None:
        if not kept.present[self.samples].all():
            with kept.lock:
                missing = np.unique(self.samples[~kept.present[self.samples]]).tolist()
                self._reading(reader)(missing, [kept.rows[sample].data for sample in missing])
                kept.present[missing] = True
        kept.rows.take(self.samples, 0, rows, "clip")  # the default mode would copy twice

    def _straight(self, reader: Reader, rows: np.ndarray) -> None:
        self._reading(reader)(self.samples.tolist(), [row.data for row in rows])

    def _through_scratch(self, reader: Reader, batch: Any) -> None:
        """Each tensor is shifted so that the windows lie evenly apart, and one copy then moves several."""
        size, width, samples = self.kind.size, self.kind.dtype.width, self.samples.tolist()
        strides = [width * math.prod(self.kind.shape[axis + 1 :]) for axis in range(len(self.shape))]
        shifts = [low * strides[self.axis] for low in self.lows]
        first = max(shifts)
        pitch = size + first
        group = min(max(_GROUP_BYTES // pitch, 1), len(samples))
        scratch, read = reader.scratch(group * pitch), self._reading(reader)
        begins = [first + number % group * pitch - shift for number, shift in enumerate(shifts)]
        views = [scratch[begin : begin + size] for begin in begins]
        windows: Any = np.ndarray((group, *self.shape), self.kind.dtype.bits, scratch, first, (pitch, *strides))
        with lone_copies():
            if isinstance(batch, torch.Tensor):
                windows = torch.from_numpy(windows).view(self.stored)
            for at in range(0, len(samples), group):
                read(samples[at : at + group], views[at : at + group])
                batch[at : at + group] = windows if at + group <= len(samples) else windows[: len(samples) - at]

    def _reading(self, reader: Reader) -> Callable[[list[int], list[memoryview]], None]:
        """A function that reads some of these samples into as many views."""
        table, name, verify = self.wanted.table, self.wanted.tensor, reader.verify
        stored, shards, digest = table.stored(name), table.shard.data, reader.new_digest()
        used = set(table.shard[self.samples].tolist())
        readers = {shard: reader.quick_reader(table.info.shards[shard].path) for shard in used}

        def read(samples: list[int], views: list[memoryview]) -> None:
            for sample, view in zip(samples, views, strict=True):
                good = readers[shards[sample]](stored.offset[sample], view)
                if good and verify:
                    digest.reset()
                    digest.update(view)
                    good = digest.intdigest() == stored.checksum[sample]
                if not good:  # the general way tries again, and says what is wrong
                    again = Read(table, name, stored, sample, self.kind)
                    again.targets.append((np.ndarray(self.kind.shape, self.kind.dtype.bits, view), None))
                    reader.run([again])

        return read


def as_stack(wanted: Field) -> Stack | None:
    table, rows = wanted.table, np.asarray(wanted.rows)
    if len(rows) < _LEAST_ROWS or wanted.pad_to or wanted.blank is not None or wanted.mask or wanted.length:
        return None
    if not 0 <= min(listed := rows.tolist()) <= max(listed) < len(table):
        return None
    samples, types = table.first[rows], table.stored(wanted.tensor).types
    codes, times = types.distinct(samples), table.times.distinct(samples)
    kind = types.value(codes.pop())
    if codes or not kind or not kind.shape or not 0 < kind.size <= _MAX_TENSOR_BYTES or len(times) > 1:
        return None
    time = table.times.value(times.pop()).get(wanted.tensor)
    if time is None:
        return Stack(wanted, samples, kind, torch_dtype(kind.dtype), kind.shape, 0, [0] * len(rows))
    if len(table) < len(table.start) and (table.first[rows + 1] - samples).max() > 1:
        return None
    starts, steps = each_row(wanted.start, len(rows), 0), table.stop[samples].tolist()
    stops = map(min, each_row(wanted.stop, len(rows), 1 << 62), steps)
    windows = {(start, stop): (time.at(start), time.at(stop)) for start, stop in set(zip(starts, stops, strict=True))}
    lengths = {high - low for low, high in windows.values()}
    if len(lengths) > 1 or min(lengths) <= 0 or min(starts) < 0:
        return None
    lows = {start: low for (start, _), (low, _) in windows.items()}
    shape = (*kind.shape[: time.axis], lengths.pop(), *kind.shape[time.axis + 1 :])
    return Stack(wanted, samples, kind, torch_dtype(kind.dtype), shape, time.axis, [lows[start] for start in starts])
