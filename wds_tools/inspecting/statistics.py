"""`stats`: the mean, spread and range of a tensor, for each index of one axis, in one pass over the stored spans."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial

import numpy as np
import xxhash

from wds_tools.dataset.opened import Dataset, open_dataset
from wds_tools.dataset.table import Table
from wds_tools.errors import DataError
from wds_tools.format.tensors import RawTensor, TensorType
from wds_tools.inspecting.moments import Moments, as_numbers
from wds_tools.processes import default_workers, map_processes, map_threads, progress_bar
from wds_tools.storage import Location, StorageOptions
from wds_tools.units import some
from wds_tools.writing.summary import columns_text

_READ_BYTES = 1 << 20  # neighbours are read together up to this
_SAMPLES_A_TASK = 16_384
_BYTES_A_TASK = 128 << 20


@dataclass(frozen=True)
class Stats:
    """The arrays are float64, with a value for each index of the axis. `str()` of it is what the command prints."""

    count: int  # of the values at each index
    mean: np.ndarray
    std: np.ndarray  # of the population
    min: np.ndarray
    max: np.ndarray

    def __str__(self) -> str:
        columns = (self.mean, self.std, self.min, self.max)
        rows = [(index, *(f"{value:.6g}" for value in own)) for index, own in enumerate(zip(*columns, strict=True))]
        return f"{self.count:,} values at each index\n{columns_text([('index', 'mean', 'std', 'min', 'max'), *rows])}"

    def to_json(self) -> dict[str, object]:
        document: dict[str, object] = {"count": self.count}
        for name in ("mean", "std", "min", "max"):
            document[name] = [value if math.isfinite(value) else None for value in getattr(self, name).tolist()]
        return document


def stats(
    dataset: Location | Dataset,
    tensor: str,
    axis: int = 0,
    split: str = "train",
    *,
    workers: int | None = None,
    progress: bool = True,
    storage_options: StorageOptions = None,
) -> Stats:
    """Statistics for normalising latents, such as `stats("latents", "video").mean` for each channel.

    Args:
        dataset: A folder or a URL. Its edits count, and the values are those that a loader gives.
        tensor: The tensor's name. Clips that lack it are passed over.
        axis: The axis whose indexes are told apart. It needs one size in all clips, and cannot be the time axis.
        split: A split, or a shared table as `shared/NAME`.
        workers: How many processes read. By default there is one for each core.
        progress: Show a bar, if stderr is a terminal.
        storage_options: Settings for the store, as docs/storage.md lists them.
    """
    opened = dataset if isinstance(dataset, Dataset) else open_dataset(dataset, storage_options=storage_options)
    table = opened.table(split)
    size = size_of_axis(table, tensor, axis)
    sizes = table.stored(tensor).size
    measure = partial(_measure, opened, split, tensor, axis, size)
    total = Moments(size)
    with progress_bar("stats", int(sizes.sum()), progress) as bar:
        for samples, moments in map_processes(measure, _tasks(sizes), workers or default_workers(), in_order=True):
            total.merge(moments)
            bar.update(int(sizes[samples.start : samples.stop].sum()))
    return _finished(total, tensor, split)


def stats_of_samples(dataset: Dataset, split: str, tensor: str, axis: int, samples: list[int]) -> Stats:
    """An estimate from a few samples of the table that stores the tensor."""
    total = Moments(size_of_axis(dataset.table(split), tensor, axis))
    for sample in samples:
        total.merge(_measure(dataset, split, tensor, axis, len(total.mean), range(sample, sample + 1)))
    return _finished(total, tensor, split)


def _finished(total: Moments, tensor: str, split: str) -> Stats:
    if not total.count:
        raise ValueError(f"No clip of {split} has any values of {tensor}.")
    return Stats(total.count, total.mean, np.sqrt(total.squares / total.count), total.min, total.max)


def size_of_axis(table: Table, tensor: str, axis: int) -> int:
    stored = table.stored(tensor)
    codes = np.flatnonzero(np.bincount(stored.types.codes))
    types = [each for each in map(stored.types.value, codes.tolist()) if each and each.size]
    if not types:
        raise ValueError(f"No clip of {table.name} has any values of {tensor} that are numbers.")
    if type(axis) is not int or any(not -len(each.shape) <= axis < len(each.shape) for each in types):
        raise ValueError(f"{tensor} is {types[0].shown()}, so it has no axis {axis!r}.")
    times = [time[tensor].axis for time in table.times.values() if tensor in time]
    sizes = {each.shape[axis] for each in types}
    if axis % len(types[0].shape) in times or len(sizes) > 1:
        why = "is its time axis" if len(sizes) == 1 or times else f"has the sizes {some(list(map(str, sorted(sizes))))}"
        raise ValueError(f"Axis {axis} of {tensor} {why}. Choose an axis that is alike in all clips, such as channels.")
    return sizes.pop()


def _tasks(sizes: np.ndarray) -> Iterator[range]:
    start = 0
    while start < len(sizes):
        count = int(sizes[start : start + _SAMPLES_A_TASK].cumsum().searchsorted(_BYTES_A_TASK)) + 1
        stop = min(start + min(count, _SAMPLES_A_TASK), len(sizes))
        yield range(start, stop)
        start = stop


def _runs(tensor_table: Table, tensor: str, samples: range) -> list[np.ndarray]:
    """Of samples that have the tensor in one type, and that lie so close that one read takes them."""
    stored = tensor_table.stored(tensor)
    numbers = np.arange(samples.start, samples.stop)
    codes = stored.types.codes[numbers]
    has_values = [code for code in np.unique(codes).tolist() if (each := stored.types.value(code)) and each.size]
    numbers = numbers[np.isin(codes, has_values)]
    offsets = stored.offset[numbers]
    gaps = offsets[1:] - offsets[:-1] - stored.size[numbers[:-1]]
    goes_on = (np.diff(tensor_table.shard[numbers]) == 0) & (np.diff(stored.types.codes[numbers]) == 0)
    goes_on &= (np.diff(offsets // _READ_BYTES) == 0) & (gaps >= 0) & (gaps < _READ_BYTES // 16)
    return np.split(numbers, np.flatnonzero(~goes_on) + 1) if len(numbers) else []


def _read(dataset: Dataset, tensor_table: Table, tensor: str, run: np.ndarray) -> tuple[TensorType, list[RawTensor]]:
    stored = tensor_table.stored(tensor)
    tensor_type = stored.types.value(stored.types.codes.item(run[0]))
    size = tensor_type.stored.size
    offsets = (stored.offset[run] - stored.offset[run[0]]).tolist()
    data = np.empty(offsets[-1] + size, np.uint8).data
    store, path = dataset.locate(tensor_table.info.shards[tensor_table.shard[run[0]]].path)
    store.read_into(path, stored.offset.item(run[0]), data)
    for sample, offset, checksum in zip(run.tolist(), offsets, stored.checksum[run].tolist(), strict=True):
        if xxhash.xxh3_64_intdigest(data[offset : offset + size]) != checksum:
            raise DataError(f"{tensor_table.describe(tensor, sample)} fails its checksum. Run shardify validate.")
    return tensor_type, [RawTensor.from_buffer(data, tensor_type, offset) for offset in offsets]


def _measure(dataset: Dataset, split: str, tensor: str, axis: int, size: int, samples: range) -> Moments:
    tensor_table = dataset.table(split).table_storing(tensor)
    read = partial(_read, dataset, tensor_table, tensor)
    runs = _runs(tensor_table, tensor, samples)
    moments = Moments(size)
    for tensor_type, spans in map_threads(read, runs, 4) if dataset.has_remote_shards() else map(read, runs):
        own_axis = axis % len(tensor_type.shape)
        values = [as_numbers(span.restored()) for span in spans]
        by_index = [each.swapaxes(0, own_axis).reshape(size, -1) for each in values]
        moments.add(by_index[0] if len(by_index) == 1 else np.concatenate(by_index, axis=1))
    return moments
