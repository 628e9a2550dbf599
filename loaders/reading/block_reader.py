"""Running a plan on whole blocks, each fetched in one request. What no block has is read as in any other order."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import xxhash

from loaders.planning.copy_plan import OFFSET, SHARD, CopyPlan
from loaders.reading.spool import Ring
from loaders.reading.store_reader import Outputs, StoreReader
from wds_tools.errors import DataError, StoreError
from wds_tools.format.files import StoredFile

_SHARD_STRIDE = 1 << 44  # more than any shard has bytes
_NO_BLOCK = -1


@dataclass(eq=False)
class Block:
    """Neighbouring samples of one shard. The batches of a process that need it share this object."""

    shard: StoredFile
    start: int
    stop: int
    is_asked_for: bool = False
    is_unreadable: bool = False
    position: int | None = None  # in the ring

    @property
    def tag(self) -> int:
        """The same wherever the same bytes are stored."""
        return xxhash.xxh3_64_intdigest(f"{self.shard.checksum} {self.start} {self.stop}".encode())


@dataclass(frozen=True, eq=False)
class Neighbours:
    """The blocks of a run of examples. There are several where it crosses shards, or has added tensors."""

    blocks: list[Block]
    bytes_an_example: float


class BlockReader:
    """The reader of one batch. `held_bytes` is what the batch takes of the bound on memory, besides its buffers."""

    def __init__(self, neighbours: Sequence[Neighbours], ring: Ring, direct: StoreReader, held_bytes: int) -> None:
        self.held_bytes = held_bytes
        self._neighbours = neighbours  # later batches find them for as long as this one holds them
        self._blocks = [block for each in neighbours for block in each.blocks]
        self._ring = ring
        self._direct = direct

    def split(self, plan: CopyPlan, threads: int) -> list[CopyPlan]:
        """A part for each block that no earlier batch has asked for, so that they are fetched side by side."""
        block_of = self._block_of_each(plan)
        is_left = block_of != _NO_BLOCK
        parts = self._direct.split(plan.only(plan.reads[~is_left]), threads)
        for number in np.unique(block_of[is_left]).tolist():
            if not self._blocks[number].is_asked_for:
                self._blocks[number].is_asked_for = True
                parts.append(plan.only(plan.reads[block_of == number]))
                is_left &= block_of != number
        if is_left.any():
            parts.append(plan.only(plan.reads[is_left]))
        if len(plan.fills):
            parts.append(plan.only_fills())
        return parts

    def run(self, plan: CopyPlan, outputs: Outputs) -> None:
        block_of = self._block_of_each(plan)
        if not len(block_of) or block_of[0] == _NO_BLOCK:
            self._direct.run(plan, outputs)
            return
        shifts = np.zeros(len(self._blocks), np.int64)  # from offsets in a block's shard to those in the spool
        is_at_hand = np.zeros(len(self._blocks), bool)
        oldest = self._ring.oldest_position()
        for number, first_read in zip(*np.unique(block_of, return_index=True), strict=True):
            block = self._blocks[number]
            if block.position is None or block.position < oldest:
                self._get(block, plan, plan.reads[first_read])
            if block.position is not None:
                shifts[number] = self._ring.offset_of(block.position) - block.start
                is_at_hand[number] = True

        is_done = is_at_hand[block_of]
        is_done[is_done] = self._run_on_spool(plan.only(plan.reads[is_done]), shifts[block_of[is_done]], outputs)
        # These are fetched by themselves, which mends a fault of the wire or the cache, and names any other.
        for part in self._direct.split(plan.only(plan.reads[~is_done]), 1):
            self._direct.run(part, outputs)

    def _block_of_each(self, plan: CopyPlan) -> np.ndarray:
        """For each read, the number of a block that has it."""
        bases = {path: number * _SHARD_STRIDE for number, path in enumerate(plan.shards)}
        spans = [(-1, -1, _NO_BLOCK)]
        for number, block in enumerate(self._blocks):
            if (base := bases.get(block.shard.path)) is not None:
                spans.append((base + block.start, base + block.stop, number))
        starts, stops, numbers = np.array(sorted(spans)).T
        wanted = plan.reads[:, SHARD] * _SHARD_STRIDE + plan.reads[:, OFFSET]
        nearest = starts.searchsorted(wanted, "right") - 1
        return np.where(wanted < stops[nearest], numbers[nearest], _NO_BLOCK)

    def _get(self, block: Block, plan: CopyPlan, read: np.ndarray) -> None:
        if block.is_unreadable:
            return
        try:
            block.position = self._ring.position_of(block.tag, lambda: self._bytes_of(block))
        except StoreError as error:
            raise type(error)(f"Reading {plan.describe(read)}: {error}") from None
        except DataError:  # its shard is cut off, but the samples before the cut are good
            block.position = None
            block.is_unreadable = True

    def _bytes_of(self, block: Block) -> np.ndarray:
        data = np.empty(block.stop - block.start, np.uint8)
        disk, key = self._direct.disk, (block.tag, len(data))
        if disk and disk.read_into(key, data):
            return data
        store, path = self._direct.dataset.locate(block.shard.path)
        store.read_into(path, block.start, data.data)
        if disk:
            disk.put(key, data)
        return data

    def _run_on_spool(self, plan: CopyPlan, shifts: np.ndarray, outputs: Outputs) -> np.ndarray:
        """Whether each read was good. They are checked even with verify=False, as the ring may have moved on."""
        reads = plan.reads.copy()
        reads[:, SHARD] = 0
        reads[:, OFFSET] += shifts
        is_good = np.ones(len(reads), bool)
        first = 0
        while first < len(reads):
            outcome = self._direct.kernel.run(plan.only(reads[first:]), [self._ring.spool.fd], outputs, True)
            if not outcome.fault:
                break
            is_good[first + outcome.row] = False
            first += outcome.row + 1
        return is_good
