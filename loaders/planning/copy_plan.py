"""CopyPlan: which stored bytes go where in a batch, as three tables of int64.

The planner builds one for each batch, and the kernel runs it. loaders/reading/c/plan.h has the same columns.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from wds_tools.dataset.table import Table

# `reads` has a row for each stored tensor. It is SIZE bytes at OFFSET of `shards[SHARD]`, and it has COPY_COUNT rows
# of `copies`, from FIRST_COPY on. It is sample SAMPLE's tensor of `fields[FIELD]`, which only errors need to know.
READ_COLUMNS = 8
SHARD, OFFSET, SIZE, CHECKSUM, FIRST_COPY, COPY_COUNT, FIELD, SAMPLE = range(READ_COLUMNS)

# `copies` and `fills` have a row for each block of values that are WIDTH bytes wide. The block begins at byte TARGET
# of `outputs[OUTPUT]`. SOURCE is where it begins in the stored tensor; for a fill, it is the bits of the value.
FIRST_AXIS = 5
OUTPUT, TARGET, SOURCE, WIDTH, CONVERSION = range(FIRST_AXIS)

# Three columns follow for each axis of the block, outermost first. Strides are in bytes.
AXIS_COLUMNS = 3
EXTENTS = slice(FIRST_AXIS, None, AXIS_COLUMNS)
SOURCE_STRIDES = slice(FIRST_AXIS + 1, None, AXIS_COLUMNS)
TARGET_STRIDES = slice(FIRST_AXIS + 2, None, AXIS_COLUMNS)

# The values of CONVERSION. The last two widen to float32.
AS_STORED, FROM_FLOAT16, FROM_BFLOAT16 = range(3)

NO_READS = np.empty((0, READ_COLUMNS), np.int64)
NO_BLOCKS = np.empty((0, FIRST_AXIS), np.int64)


class StoredField(NamedTuple):
    table: Table
    tensor: str


@dataclass(frozen=True, slots=True)
class CopyPlan:
    """No two blocks overlap in an output. So reads may run in any order and on any threads, and may run twice."""

    shards: Sequence[str]  # paths, as the manifest lists them
    fields: Sequence[StoredField]
    reads: np.ndarray
    copies: np.ndarray
    fills: np.ndarray

    def only(self, reads: np.ndarray) -> "CopyPlan":
        """The part of this plan that is `reads`, with no fills."""
        return CopyPlan(self.shards, self.fields, reads, self.copies, NO_BLOCKS)

    def only_fills(self) -> "CopyPlan":
        return CopyPlan((), (), NO_READS, NO_BLOCKS, self.fills)

    def describe(self, read: np.ndarray) -> str:
        """What a row of `reads` is, for an error."""
        table, tensor = self.fields[read[FIELD]]
        return table.describe(tensor, int(read[SAMPLE]))


def new_blocks(count: int, axes: int) -> np.ndarray:
    return np.zeros((count, FIRST_AXIS + AXIS_COLUMNS * axes), np.int64)


def join_blocks(tables: Sequence[np.ndarray]) -> np.ndarray:
    """Tables of copies or fills as one. Those with fewer axes gain some of extent 1."""
    if len(tables) <= 1:
        return tables[0] if tables else NO_BLOCKS
    columns = max(table.shape[1] for table in tables)
    joined = np.ones((sum(map(len, tables)), columns), np.int64)
    row = 0
    for table in tables:
        joined[row : row + len(table), : table.shape[1]] = table
        row += len(table)
    return joined
