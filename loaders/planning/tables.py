"""Collecting the reads, copies and fills of all fields, and cutting them into a CopyPlan for each batch."""

from collections import defaultdict
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from loaders.planning import copy_plan as column
from loaders.planning.bounds import Bounds
from loaders.planning.copy_plan import NO_BLOCKS, NO_READS, CopyPlan, StoredField, join_blocks
from loaders.planning.field import Field
from wds_tools.dataset.table import distinct_numbers


class _Copies(NamedTuple):
    """Arrays with a value for each copy."""

    batches: np.ndarray
    samples: np.ndarray
    rows: np.ndarray


class PlanTables:
    """Wherever rows are added, `batches` has the number of the batch that each is for."""

    def __init__(self) -> None:
        self._shards: dict[str, int] = {}
        self._copies: dict[StoredField, list[_Copies]] = defaultdict(list)
        self._fills: list[np.ndarray] = []
        self._batches_of_fills: list[np.ndarray] = []

    def add_fills(self, fills: np.ndarray, batches: np.ndarray) -> None:
        self._fills.append(fills)
        self._batches_of_fills.append(batches)

    def add_copies(self, field: Field, samples: np.ndarray, copies: np.ndarray, batches: np.ndarray) -> None:
        """`copies` has a row for each of `samples`."""
        if len(samples):
            self._copies[StoredField(field.table, field.tensor)].append(_Copies(batches, samples, copies))

    def _reads_of(self, field: StoredField, parts: list[_Copies]) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """The batch of each read, the reads, and their copies. A batch reads a tensor once, whoever wants it."""
        table = field.table
        wanted = np.concatenate([part.batches * len(table.start) + part.samples for part in parts])
        lined_up = wanted.argsort()
        wanted = wanted[lined_up]
        edges = np.concatenate([[True], wanted[1:] != wanted[:-1], [True]]).nonzero()[0]
        batches, samples = np.divmod(wanted[edges[:-1]], len(table.start))

        stored = table.stored(field.tensor)
        shards, shard_of = distinct_numbers(table.shard[samples])
        numbers = [self._shards.setdefault(table.info.shards[shard].path, len(self._shards)) for shard in shards]
        reads = np.empty((len(samples), column.READ_COLUMNS), np.int64)
        reads[:, column.SHARD] = np.array(numbers)[shard_of]
        reads[:, column.OFFSET] = stored.offset[samples]
        reads[:, column.SIZE] = stored.size[samples]
        reads[:, column.CHECKSUM] = stored.checksum[samples]
        reads[:, column.FIRST_COPY] = edges[:-1]
        reads[:, column.COPY_COUNT] = edges[1:] - edges[:-1]
        reads[:, column.SAMPLE] = samples
        return batches, reads, join_blocks([part.rows for part in parts]).take(lined_up, axis=0)

    def copy_plans(self, bounds: Bounds) -> list[CopyPlan]:
        """They share one table of copies, as a read says which rows of it are its own."""
        batches_by_field = [np.empty(0, np.int64)]
        reads_by_field = [NO_READS]
        copies_by_field: list[np.ndarray] = []
        for number, (field, parts) in enumerate(self._copies.items()):
            batches, reads, copies = self._reads_of(field, parts)
            reads[:, column.FIELD] = number
            reads[:, column.FIRST_COPY] += sum(map(len, copies_by_field))
            batches_by_field.append(batches)
            reads_by_field.append(reads)
            copies_by_field.append(copies)

        fields = list(self._copies)
        reads = np.concatenate(reads_by_field)
        copies = join_blocks(copies_by_field)
        fills = join_blocks(self._fills)
        if bounds.count == 1:
            return [CopyPlan(list(self._shards), fields, reads, copies, fills)]

        batches = np.concatenate(batches_by_field)
        shards_of_each = self._number_shards_by_batch(reads, batches, bounds)
        reads_of_each = _cut(reads, batches, bounds)
        fills_of_each = [NO_BLOCKS] * bounds.count
        if self._fills:
            fills_of_each = _cut(fills, np.concatenate(self._batches_of_fills), bounds)
        return [
            CopyPlan(shards, fields, own_reads, copies, own_fills)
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
    rows = rows.take(by_batch, axis=0)
    return [rows[first:end] for first, end in pairwise(bounds.edges_in(batches[by_batch]))]
