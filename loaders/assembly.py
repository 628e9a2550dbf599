"""From a recipe's plan to a batch: memory for each field, and the work that fills it."""

import math
from collections.abc import Callable, Mapping, Sequence
from functools import cache, partial
from itertools import accumulate, pairwise
from typing import Any

import numpy as np
import torch

from loaders.buffers import Pool
from loaders.copies import lone_copies
from loaders.fields import Cut, Field, Shape, cut_field, torch_dtype
from loaders.reading import Read, Reader, merge
from loaders.stacks import Stack, as_stack
from loaders.unfinished import Mask, Packed
from wds_tools.errors import DataError
from wds_tools.format.tensors import Dtype, RawTensor

_LOCAL_TASK_BYTES = 8 << 20


@cache
def _pad_bits(value: float, dtype: Dtype, name: str) -> int:
    if value == 0:
        return 0
    kind = torch_dtype(dtype)
    padding = torch.tensor([value], dtype=torch.float64).to(kind)
    if not (kind.is_floating_point or kind.is_complex) and padding.item() != value:
        raise ValueError(f"{name} is {dtype.name}, which cannot hold the pad_value {value}. Choose another.")
    return int(RawTensor.of(padding).bits[0])


def _tensor(memory: np.ndarray, dtype: torch.dtype, shape: Shape) -> torch.Tensor:
    return torch.frombuffer(memory, dtype=dtype).view(shape) if len(memory) else torch.empty(shape, dtype=dtype)


def _widen(narrow: torch.Tensor, wide: torch.Tensor) -> None:
    with lone_copies():
        wide.copy_(narrow)


class Located:
    """A recipe's plan, with each field traced to its stored bytes. It holds no memory for the batch yet."""

    def __init__(self, plan: Mapping[str, Any], reader: Reader) -> None:
        self.reader = reader
        self.values = {name: self._locate(value) for name, value in plan.items()}

    def _locate(self, value: Any) -> Any:
        if not isinstance(value, Field):
            return torch.from_numpy(np.array(value)) if isinstance(value, np.ndarray) else value
        if value.decode:
            return value
        return self.reader.direct and as_stack(value) or cut_field(value)


def locate_together(plan: Mapping[str, Any], sizes: Sequence[int], reader: Reader) -> list[Located] | None:
    """Batches of `sizes` from one plan for them all, unless a field's shape would depend on who shares a batch."""
    values: dict[str, Any] = {
        name: as_stack(value) if isinstance(value, Field) else value for name, value in plan.items()
    }
    if any(value is None for value in values.values()):
        return None
    parts = (slice(begin, end) for begin, end in pairwise(accumulate(sizes, initial=0)))
    return [Located({name: value[part] for name, value in values.items()}, reader) for part in parts]


class Assembly:
    """One batch under way. Run every task, on any threads, and then `finish`.

    With `unfinished`, tensors that need padding or widening are left for the device.
    """

    def __init__(self, plan: Located, pool: Pool, *, unfinished: bool = False) -> None:
        self._reader, self._pool, self._unfinished = plan.reader, pool, unfinished
        self._stacks: list[tuple[Stack, torch.Tensor, np.ndarray]] = []
        self._batch: dict[str, Any] = {}
        self._reads: list[Read] = []
        self._last: list[Callable[[], Any]] = []
        self.size = 0
        for name, value in plan.values.items():
            if isinstance(value, Cut):
                self._add(name, value)
            elif isinstance(value, Stack):
                self._add_stack(name, value)
            elif isinstance(value, Field) and value.decode:
                self._add_encoded(name, value, value.decode)
            else:
                self._batch[name] = value

    def tasks(self, parts: int) -> Sequence[Callable[[], None]]:
        groups: list[list[Read]] = [[]]
        if self._reader.remote:
            groups = merge(self._reads) or groups
        else:
            size = 0
            for read in self._reads:
                if size >= _LOCAL_TASK_BYTES:
                    groups.append([])
                    size = 0
                groups[-1].append(read)
                size += read.size * (16 if read.then else 1)  # decoding costs far more than reading
        stacks, self._stacks, self._reads = self._stacks, [], []
        return [partial(self._reader.run, group) for group in groups if group] + [
            task for stack, batch, memory in stacks for task in stack.tasks(self._reader, batch, memory, parts)
        ]

    def finish(self) -> dict[str, Any]:
        while self._last:
            self._last.pop()()
        batch, self._batch = self._batch, {}
        return batch

    def _take(self, size: int) -> np.ndarray:
        self.size += size
        return self._pool.take(size)

    def _add_stack(self, name: str, stack: Stack) -> None:
        stored, shape = stack.stored, (len(stack.lows), *stack.shape)
        dtype = stack.wanted.dtype or stored
        read_as = stored if self._unfinished else dtype
        memory = self._take(math.prod(shape) * read_as.itemsize)
        tensor = _tensor(memory, read_as, shape)
        self._batch[name] = (
            tensor if read_as == dtype else Packed(tensor, [stack.shape] * shape[0], stack.shape, dtype, 0)
        )
        self._stacks.append((stack, tensor, memory))

    def _add(self, name: str, cut: Cut) -> None:
        wanted = cut.wanted
        stored, shape = torch_dtype(cut.dtype), (len(cut.kept), *cut.shape)
        dtype, kept = wanted.dtype or stored, cut.kept
        if wanted.blank is not None:
            kept = [(0,) * len(each) if blank else each for each, blank in zip(kept, wanted.blank, strict=True)]
        ragged = set(kept) != {cut.shape}
        if ragged:
            _pad_bits(wanted.pad_value, cut.dtype if dtype == stored else _dtype_of(dtype), name)
        if (ragged or dtype != stored) if self._unfinished else (ragged and dtype != stored):
            ends = np.cumsum([0, *map(math.prod, kept)]).tolist()
            memory = self._take(ends[-1] * cut.dtype.width)
            flat = memory.view(cut.dtype.bits)
            targets = [flat[begin:end].reshape(each) for begin, end, each in zip(ends, ends[1:], kept, strict=False)]
            packed = self._batch[name] = Packed(
                _tensor(memory, stored, (ends[-1],)), kept, cut.shape, dtype, wanted.pad_value
            )
            if not self._unfinished:
                self._last.append(lambda: self._batch.update({name: packed.finish()}))
        else:
            memory = self._take(math.prod(shape) * cut.dtype.width)
            targets = self._padded(memory.view(cut.dtype.bits).reshape(shape), kept, name, wanted, cut.dtype)
            self._batch[name] = narrow = _tensor(memory, stored, shape)
            if dtype != stored:
                self._batch[name] = wide = _tensor(self._take(math.prod(shape) * dtype.itemsize), dtype, shape)
                self._last.append(partial(_widen, narrow, wide))
        self._add_reads(wanted, cut, targets)
        self._add_lengths(wanted, cut.kept, cut.shape)

    def _padded(self, batch: np.ndarray, kept: list[Shape], name: str, wanted: Field, dtype: Dtype) -> list[np.ndarray]:
        """Where each example's own values go. The rest is filled with the pad value."""
        targets, shape = [], batch.shape[1:]
        for number, each in enumerate(kept):
            target = batch[number, ...]
            for axis in range(len(shape)) if each != shape else ():
                if each[axis] < shape[axis]:
                    before = (slice(None),) * axis
                    padding = target[(*before, slice(each[axis], None))]
                    self._last.append(partial(_fill, padding, _pad_bits(wanted.pad_value, dtype, name)))
                    target = target[(*before, slice(each[axis]))]
            targets.append(target)
        return targets

    def _add_reads(self, wanted: Field, cut: Cut, targets: list[np.ndarray]) -> None:
        stored = wanted.table.stored(wanted.tensor)
        reads: dict[int, Read] = {}
        for example, pieces in zip(targets, cut.pieces, strict=True):
            for sample, kind, axis, source, begin, length in pieces:
                target = example
                if axis is not None and len(pieces) > 1:
                    target = example[(slice(None),) * axis + (slice(begin, begin + length),)]
                if not target.size:
                    continue
                part = None
                if target.shape != kind.shape:
                    slices = list(map(slice, target.shape))
                    if axis is not None:
                        slices[axis] = slice(source, source + target.shape[axis])
                    part = tuple(slices)
                if sample not in reads:
                    reads[sample] = Read(wanted.table, wanted.tensor, stored, sample, kind)
                reads[sample].targets.append((target, part))
        self._reads += reads.values()

    def _add_lengths(self, wanted: Field, kept: list[Shape], shape: Shape) -> None:
        if wanted.mask or wanted.length:
            axis = next(iter(wanted.pad_to), 0)
            lengths = np.array([each[axis] for each in kept], np.int64)
            if wanted.length:
                self._batch[wanted.length] = torch.from_numpy(lengths)
            if wanted.mask and self._unfinished:
                self._batch[wanted.mask] = Mask(torch.from_numpy(lengths), shape[axis], wanted.mask_dtype)
            elif wanted.mask:
                self._batch[wanted.mask] = torch.from_numpy(np.arange(shape[axis]) < lengths[:, None]).to(
                    wanted.mask_dtype
                )

    def _add_encoded(self, name: str, wanted: Field, decode: Callable[[memoryview, str], Any]) -> None:
        stored, rows = wanted.table.stored(wanted.tensor), np.asarray(wanted.rows)
        values = self._batch[name] = [None] * len(rows)

        def keep(number: int, kind: str, data: memoryview) -> None:
            try:
                values[number] = decode(data, kind)
            except DataError:
                raise
            except Exception as error:
                raise DataError(f"it cannot be decoded as {kind}: {error}") from error

        for number, (row, sample) in enumerate(zip(rows.tolist(), wanted.table.first[rows].tolist(), strict=True)):
            if row >= 0 and (kind := stored.types.text(stored.code[sample])):
                self._reads.append(Read(wanted.table, wanted.tensor, stored, sample, None))
                self._reads[-1].then = partial(keep, number, kind)
                self.size += 4 * stored.size[sample]
            elif not wanted.optional:
                raise DataError(f"{wanted.table.name}: clip {wanted.table.ids([row])[0]} has no {wanted.tensor}.")
        if wanted.pad_to:
            self._last.append(partial(self._stack_decoded, name, wanted, values))

    def _stack_decoded(self, name: str, wanted: Field, values: list[Any]) -> None:
        model = next((each for each in values if each is not None), np.empty(0, np.float32))
        arrays = [model[:0] if each is None else each for each in values]
        shape = (len(arrays), wanted.pad_to[0] or max(map(len, arrays)), *model.shape[1:])
        memory = self._take(math.prod(shape) * model.itemsize)
        for target, array in zip(memory.view(model.dtype).reshape(shape), arrays, strict=True):
            target[: len(array)], target[len(array) :] = array[: len(target)], wanted.pad_value
        self._batch[name] = _tensor(memory, getattr(torch, model.dtype.name), shape)
        self._add_lengths(wanted, [(min(len(array), shape[1]),) for array in arrays], shape[1:])


def _dtype_of(dtype: torch.dtype) -> Dtype:
    return RawTensor.of(torch.empty(0, dtype=dtype)).dtype


def _fill(array: np.ndarray, bits: int) -> None:
    array[...] = bits
