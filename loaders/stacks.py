"""The quick way for a field of many small tensors that are all alike, where Python would cost more than the reads."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
import xxhash

from loaders.fields import Field, Shape
from loaders.reading import Read, Reader
from wds_tools.errors import DataError
from wds_tools.format.tensors import TensorType

SERIAL_ELEMENTS = 32768  # torch's grain size: a longer copy wakes a team of threads for each of ours
_MAX_TENSOR_BYTES = 1 << 20
_LEAST_ROWS = 4


@dataclass
class Stack:
    """Each example is one stored tensor of one type, whole or cut to a window of one length along `axis`."""

    wanted: Field
    samples: np.ndarray
    kind: TensorType
    shape: Shape
    axis: int
    lows: list[int]

    def fill(self, reader: Reader, batch: np.ndarray, stored: torch.dtype, wide: torch.Tensor | None) -> None:
        """Read into `batch`, which is bytes; or, if there is one, into `wide`, converting on the way."""
        size, scratch = self.kind.size, reader.scratch(self.kind.size)
        if wide is None and self.shape == self.kind.shape:
            for _ in self._read(reader, [batch.data[at : at + size] for at in range(0, len(batch), size)]):
                pass
            return
        whole: Any = np.ndarray(self.kind.shape, self.kind.dtype.bits, scratch)
        whole = whole if wide is None else torch.frombuffer(scratch, dtype=stored).view(self.kind.shape)
        before, length = (slice(None),) * self.axis, self.shape[self.axis]
        windows = {low: whole[(*before, slice(low, low + length))] for low in set(self.lows)}
        arrivals = zip(self._read(reader, [scratch] * len(self.lows)), self.lows, strict=True)
        if wide is None:
            examples = batch.view(self.kind.dtype.bits).reshape(-1, *self.shape)
            for number, low in arrivals:
                examples[number] = windows[low]
        elif torch.get_num_threads() == 1:  # as in a worker; a plain copy is then the quickest
            targets = wide.unbind()
            for number, low in arrivals:
                targets[number].copy_(windows[low])
        else:
            rows, targets = max(SERIAL_ELEMENTS * self.shape[0] // wide[0].numel(), 1), wide.unbind()
            parts = {low: window.split(rows) for low, window in windows.items()}
            for number, low in arrivals:
                torch.cat(parts[low], out=targets[number])

    def _read(self, reader: Reader, views: list[memoryview]) -> Any:
        """Fill each view in turn, and yield its number."""
        table, name = self.wanted.table, self.wanted.tensor
        stored, shards, verify = table.stored(name), table.shard[self.samples].tolist(), reader.verify
        offsets, checksums, memory = stored.offset, stored.checksum, reader.memory_for(table, self.kind.size)
        places = {shard: reader.locate(table.info.shards[shard].path) for shard in set(shards)}
        for number, (sample, shard, view) in enumerate(zip(self.samples.tolist(), shards, views, strict=True)):
            key = checksums[sample], len(view)
            if memory and (data := memory.get(key)) is not None:
                view[:] = data
            else:
                store, path = places[shard]
                try:
                    store.read_into(path, offsets[sample], view)
                    good = not verify or xxhash.xxh3_64_intdigest(view) == key[0]
                except DataError:
                    good = False
                if not good:  # the general way tries again, and says what is wrong
                    read = Read(table, name, stored, sample, self.kind)
                    read.targets.append((np.ndarray(self.kind.shape, self.kind.dtype.bits, view), None))
                    reader.run([read])
                elif memory:
                    memory.put(key, [view])
            yield number


def as_stack(wanted: Field) -> Stack | None:
    table, rows = wanted.table, np.asarray(wanted.rows)
    if len(rows) < _LEAST_ROWS or wanted.pad_to or wanted.blank is not None or wanted.mask or wanted.length:
        return None
    if not 0 <= rows.min() <= rows.max() < len(table):
        return None
    samples, types = table.first[rows], table.stored(wanted.tensor).types
    codes, times = set(types.codes[samples].tolist()), set(table.times.codes[samples].tolist())
    kind = types.value(codes.pop())
    if codes or not kind or not kind.shape or not 0 < kind.size <= _MAX_TENSOR_BYTES or len(times) > 1:
        return None
    time = table.times.value(times.pop()).get(wanted.tensor)
    if time is None:
        return Stack(wanted, samples, kind, kind.shape, 0, [0] * len(rows))
    steps = table.stop[samples]
    start, stop = (
        np.zeros_like(steps) + (0 if wanted.start is None else wanted.start),
        steps if wanted.stop is None else wanted.stop,
    )
    lows = time.at(start)
    lengths = set((time.at(np.minimum(stop, steps)) - lows).tolist())
    if len(lengths) > 1 or min(lengths) <= 0 or start.min() < 0 or (table.first[rows + 1] - samples).max() > 1:
        return None
    shape = (*kind.shape[: time.axis], lengths.pop(), *kind.shape[time.axis + 1 :])
    return Stack(wanted, samples, kind, shape, time.axis, lows.tolist())
