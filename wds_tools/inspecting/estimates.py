"""What a few samples tell of a whole dataset: what `--shrink` would save, and each channel's mean and spread."""

from contextlib import suppress

import numpy as np

from wds_tools.dataset.opened import Dataset
from wds_tools.dataset.table import Table
from wds_tools.errors import DataError
from wds_tools.format.clips import CheckedClip, Clip
from wds_tools.format.shrinking import Shrinking
from wds_tools.format.tensors import RawTensor
from wds_tools.format.timing import TimeAxis
from wds_tools.inspecting.statistics import Stats, stats_of_samples

_SAMPLES = 8
_LARGEST_SAMPLE_BYTES = 32 << 20
_MOST_TENSORS = 8  # of a table, the largest first
_MOST_CHANNELS = 128


def _some_samples(table: Table, tensor: str) -> list[int]:
    sizes = table.stored(tensor).size
    usable = np.flatnonzero((sizes > 0) & (sizes <= _LARGEST_SAMPLE_BYTES))
    return (
        list(np.unique(usable[np.linspace(0, len(usable) - 1, _SAMPLES).astype(int)]).tolist()) if len(usable) else []
    )


def _share_saved(dataset: Dataset, table: Table, tensor: str) -> float:
    tensor_table = table.table_storing(tensor)
    stored = table.stored(tensor)

    def sizes_of(sample: int) -> tuple[int, int]:
        tensor_type = stored.types.value(stored.types.codes.item(sample))
        if not tensor_type or not tensor_type.dtype.name.startswith(("float", "bfloat")):
            return 1, 1
        store, path = dataset.locate(tensor_table.info.shards[tensor_table.shard[sample]].path)
        data = store.read_range(path, stored.offset.item(sample), stored.size.item(sample))
        time = tensor_table.times.value(tensor_table.times.codes.item(sample)).get(tensor)
        given = RawTensor.from_buffer(data, tensor_type)
        clip = CheckedClip(Clip(tensors={tensor: given}, time=[TimeAxis(tensor, time.axis)] if time else []))
        return len(data), Shrinking(shrink=True).apply(clip).tensors[tensor].nbytes

    sizes = dataset.store.side_by_side(sizes_of, _some_samples(table, tensor))
    if not sizes:
        return 0
    before, after = map(sum, zip(*sizes, strict=True))
    return max(1 - after / before, 0)


def saved_by_shrinking(dataset: Dataset) -> int:
    """In bytes. A shard that cannot be read counts for nothing: finding that is the job of `validate`."""
    saved = 0.0
    for table in map(dataset.table, dataset.table_names):
        sizes = {name: int(table.stored(name).size.sum()) for name in table.tensors}
        for name in sorted(sizes, key=sizes.__getitem__)[-_MOST_TENSORS:]:
            with suppress(DataError, ValueError):
                saved += sizes[name] * _share_saved(dataset, table, name)
    return int(saved)


def channel_stats(dataset: Dataset, split: str, tensor: str) -> Stats | None:
    """Along the first axis that is not time. None unless that has one size in all clips, and a small one."""
    table = dataset.table(split)
    time = table.time(0).get(tensor)
    axis = 1 if time and time.axis == 0 else 0
    with suppress(DataError, ValueError):
        stats = stats_of_samples(dataset, split, tensor, axis, _some_samples(table, tensor))
        return stats if len(stats.mean) <= _MOST_CHANNELS else None
    return None
