"""Where whole clips lie in their shards, and whether they are so small that a request for each is a waste."""

from typing import NamedTuple

import numpy as np

from wds_tools.dataset.table import Table
from wds_tools.format.shard_writer import BLOCK
from wds_tools.format.tensors import SHRUNK_MARK, TensorType, build_header
from wds_tools.units import show_size

_SMALL_CLIP_BYTES = 128 << 10
_MANY_CLIPS = 1000
_RUN_BYTES = 1 << 20


class Extents(NamedTuple):
    """Arrays with a value for each clip: its shard, its first tar header, and the end of its last tensor."""

    shard: np.ndarray
    start: np.ndarray
    stop: np.ndarray


def tensor_tables_of(table: Table) -> list[Table]:
    """The table itself, and one more for each tensor that an edit added."""
    return list(dict.fromkeys([table, *map(table.table_storing, table.tensors)]))


def clip_extents(tensor_table: Table, rows: np.ndarray) -> Extents:
    first_samples = tensor_table.first[rows]
    last_samples = tensor_table.first[rows + 1] - 1
    start = tensor_table.sample_offsets[first_samples]
    stop = start
    for name in tensor_table.tensors:
        if tensor_table.table_storing(name) is tensor_table:
            stored = tensor_table.stored(name)
            stop = np.maximum(stop, stored.offset[last_samples] + stored.size[last_samples])
    return Extents(tensor_table.shard[first_samples].astype(np.int64), start, stop)


def _member_size(types: dict[str, TensorType]) -> int:
    size = len(build_header(types)[0]) + sum(each.size for each in types.values())
    return size + -size % BLOCK


def bytes_saved_before(tensor_table: Table) -> np.ndarray | None:
    """What shrinking has saved in the samples before each one, and then in all. None if it has saved nothing."""
    columns = {
        name: tensor_table.stored(name).types
        for name in tensor_table.tensors
        if tensor_table.table_storing(name) is tensor_table
    }
    if not any(SHRUNK_MARK in types.text(code) for types in columns.values() for code in range(types.count)):
        return None
    kinds = np.zeros(len(tensor_table.start), np.int64)
    for types in columns.values():
        _, models, kinds = np.unique(kinds * types.count + types.codes, return_index=True, return_inverse=True)
    saved = []
    for sample in models.tolist():
        own = {name: each for name, types in columns.items() if (each := types.value(types.codes.item(sample)))}
        saved.append(_member_size(own) - _member_size({name: each.stored for name, each in own.items()}))
    return np.append(0, np.array(saved)[kinds].cumsum())


def runs_of_neighbours(table: Table, rows: np.ndarray) -> list[np.ndarray]:
    """`rows`, cut into runs that one read can fetch: clips that follow each other within one stretch of a shard."""
    shard, start, stop = clip_extents(table, rows)
    gaps = start[1:] - stop[:-1]
    goes_on = (np.diff(shard) == 0) & (gaps >= 0) & (gaps <= _SMALL_CLIP_BYTES) & (np.diff(stop // _RUN_BYTES) == 0)
    goes_on &= (stop - start)[:-1] <= _SMALL_CLIP_BYTES
    return np.split(rows, np.flatnonzero(~goes_on) + 1)


def small_samples_advice(table: Table) -> str | None:
    """What to tell someone who would load this split from object storage in the default order."""
    if len(table) < _MANY_CLIPS:
        return None
    some_rows = np.linspace(0, len(table) - 1, _MANY_CLIPS).astype(np.int64)
    extents = [clip_extents(tensor_table, some_rows) for tensor_table in tensor_tables_of(table)]
    clip_bytes = sum((each.stop - each.start).mean() for each in extents)
    if clip_bytes > _SMALL_CLIP_BYTES:
        return None
    return (
        f"{table.name} has {len(table):,} clips of about {show_size(clip_bytes)}, and on object storage the default "
        'order makes a request for each. Pass shuffle="blocks" to fetch about 1 MiB of neighbours at a time.'
    )
