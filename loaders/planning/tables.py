"""Collecting the reads, copies and fills of all fields, and cutting them into a CopyPlan for each batch."""

from itertools import pairwise

import numpy as np

from loaders.planning import copy_plan as column
from loaders.planning.bounds import Bounds
from loaders.planning.copy_plan import NO_BLOCKS, NO_READS, CopyPlan, StoredField, join_blocks
from loaders.planning.field import Field
from wds_tools.dataset.table import distinct


class PlanTables:
    """Wherever rows are added, `batches` has the number of the batch that each is for."""

    def __init__(self) -> None:
        self._shards: dict[str, int] = {}
        self._fields: list[StoredField] = []
        self._copies: list[np.ndarray] = []
        self._reads = [NO_READS]
        self._batches_of_reads = [np.empty(0, np.int64)]
        self._fills: list[np.ndarray] = []
        self._batches_of_fills: list[np.ndarray] = []

    def add_fills(self, fills: np.ndarray, batches: np.ndarray) -> None:
        self._fills.append(fills)
        self._batches_of_fills.append(batches)

    def add_copies(self, field: Field, samples: np.ndarray, copies: np.ndarray, batches: np.ndarray) -> None:
        """`copies` has a row for each of `samples`. A sample that comes several times in a batch is read once."""
        if not len(samples):
            return
        table = field.table
        wanted = batches * len(table.start) + samples
        first_copies = np.arange(len(samples))
        copy_counts: np.ndarray | int = 1
        if len(set(wanted.tolist())) < len(samples):
            lined_up = wanted.argsort(kind="stable")
            _, first_copies, copy_counts = np.unique(wanted[lined_up], return_index=True, return_counts=True)
            copies = copies[lined_up]
            samples = samples[lined_up[first_copies]]
            batches = batches[lined_up[first_copies]]

        stored = table.stored(field.tensor)
        shards, shard_of = distinct(table.shard[samples].tolist())
        numbers = [self._shards.setdefault(table.info.shards[shard].path, len(self._shards)) for shard in shards]
        reads = np.empty((len(samples), column.READ_COLUMNS), np.int64)
        reads[:, column.SHARD] = np.array(numbers)[shard_of]
        reads[:, column.OFFSET] = stored.offset[samples]
        reads[:, column.SIZE] = stored.size[samples]
        reads[:, column.CHECKSUM] = stored.checksum[samples]
        reads[:, column.FIRST_COPY] = first_copies + sum(map(len, self._copies))
        reads[:, column.COPY_COUNT] = copy_counts
        reads[:, column.FIELD] = len(self._fields)
        reads[:, column.SAMPLE] = samples

        self._fields.append(StoredField(table, field.tensor))
        self._reads.append(reads)
        self._batches_of_reads.append(batches)
        self._copies.append(copies)

    def copy_plans(self, bounds: Bounds) -> list[CopyPlan]:
        """They share one table of copies, as a read says which rows of it are its own."""
        reads = np.concatenate(self._reads)
        copies = join_blocks(self._copies)
        fills = join_blocks(self._fills)
        if bounds.count == 1:
            return [CopyPlan(list(self._shards), self._fields, reads, copies, fills)]

        batches = np.concatenate(self._batches_of_reads)
        shards_of_each = self._number_shards_by_batch(reads, batches, bounds)
        reads_of_each = _cut(reads, batches, bounds)
        fills_of_each = [NO_BLOCKS] * bounds.count
        if self._fills:
            fills_of_each = _cut(fills, np.concatenate(self._batches_of_fills), bounds)
        return [
            CopyPlan(shards, self._fields, own_reads, copies, own_fills)
            for shards, own_reads, own_fills in zip(shards_of_each, reads_of_each, fills_of_each, strict=True)
        ]

    def _number_shards_by_batch(self, reads: np.ndarray, batches: np.ndarray, bounds: Bounds) -> list[list[str]]:
        """The shards that each batch needs. `reads` are changed to count within their own batch's list."""
        paths = list(self._shards)
        radix = max(len(paths), 1)
        pairs, pair_of = np.unique(batches * radix + reads[:, column.SHARD], return_inverse=True)
        edges = bounds.edges_in(pairs // radix)
        reads[:, column.SHARD] = pair_of - np.array(edges)[batches]
        needed = [paths[shard] for shard in (pairs % radix).tolist()]
        return [needed[first:end] for first, end in pairwise(edges)]


def _cut(rows: np.ndarray, batches: np.ndarray, bounds: Bounds) -> list[np.ndarray]:
    """The rows of each batch."""
    by_batch = batches.argsort(kind="stable")
    rows = rows[by_batch]
    return [rows[first:end] for first, end in pairwise(bounds.edges_in(batches[by_batch]))]
