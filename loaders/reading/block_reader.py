"""Running a plan on whole blocks, each fetched in one request. What no block has is read as in any other order."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np
import xxhash

from loaders.planning.copy_plan import OFFSET, SHARD, CopyPlan
from loaders.reading.spool import Ring
from loaders.reading.store_reader import Outputs, StoreReader
from wds_tools.counting import count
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
    epoch: int
    is_asked_for: bool = False
    position: int | None = None  # in the ring

    @property
    def fingerprint(self) -> int:
        """The same wherever the same bytes are stored."""
        return xxhash.xxh3_64_intdigest(f"{self.shard.checksum} {self.start} {self.stop}".encode())

    @property
    def tag(self) -> int:
        """Its name in the ring. What an earlier epoch left there is about to be written over, so it does not count."""
        return xxhash.xxh3_64_intdigest(f"{self.fingerprint} {self.epoch}".encode())


@dataclass(frozen=True, eq=False)
class Neighbours:
    """The blocks of a run of examples. There are several where it crosses shards, or has added tensors."""

    blocks: list[Block]
    bytes_an_example: float


class _BlockFinder:
    """Finds the block of each read in one plan, or in its parts."""

    def __init__(self, shards: Sequence[str], blocks: Sequence[Block]) -> None:
        bases = {path: number * _SHARD_STRIDE for number, path in enumerate(shards)}
        spans = [(-1, -1, _NO_BLOCK)]
        for number, block in enumerate(blocks):
            if (base := bases.get(block.shard.path)) is not None:
                spans.append((base + block.start, base + block.stop, number))
        self._starts, self._stops, self._numbers = np.array(sorted(spans)).T

    def block_of(self, reads: np.ndarray) -> np.ndarray:
        wanted = reads[:, SHARD] * _SHARD_STRIDE + reads[:, OFFSET]
        nearest = self._starts.searchsorted(wanted, "right") - 1
        return np.where(wanted < self._stops[nearest], self._numbers[nearest], _NO_BLOCK)


class BlockReader:
    """The reader of one batch. `held_bytes` is what the batch takes of the bound on memory, besides its buffers."""

    _finder: _BlockFinder

    def __init__(self, neighbours: Sequence[Neighbours], ring: Ring, direct: StoreReader, held_bytes: int) -> None:
        self.held_bytes = held_bytes
        self._neighbours = neighbours  # later batches find them for as long as this one holds them
        self._blocks = [block for each in neighbours for block in each.blocks]
        self._ring = ring
        self._direct = direct

    def split(self, plan: CopyPlan, threads: int) -> list[CopyPlan]:
        """A part for each block that no earlier batch has asked for, so that they are fetched side by side."""
        self._finder = _BlockFinder(plan.shards, self._blocks)
        block_of = self._finder.block_of(plan.reads)
        is_left = block_of != _NO_BLOCK
        parts = [] if is_left.all() else self._direct.split(plan.only(plan.reads[~is_left]), threads)
        for number in sorted(set(block_of[is_left].tolist())):
            if not self._blocks[number].is_asked_for:
                self._blocks[number].is_asked_for = True
                is_in_block = block_of == number
                parts.append(plan.only(plan.reads[is_in_block]))
                is_left &= ~is_in_block
        if is_left.any():  # first, before the new blocks of a very large batch are written over these
            parts.insert(0, plan.only(plan.reads[is_left]))
        if len(plan.fills):
            parts.append(plan.only_fills())
        return parts

    def run(self, plan: CopyPlan, outputs: Outputs) -> None:
        """`plan` is one of the parts that `split` gave."""
        block_of = self._finder.block_of(plan.reads).tolist()
        if not block_of or block_of[0] == _NO_BLOCK:
            self._direct.run(plan, outputs)
            return
        a_row_of_each = dict(zip(block_of, range(len(block_of)), strict=True))
        shifts = {number: self._shift_of(self._blocks[number], plan, row) for number, row in a_row_of_each.items()}
        in_spool = plan.reads.copy()
        in_spool[:, SHARD] = 0
        in_spool[:, OFFSET] += [shifts[number] for number in block_of]
        if failed := self._run_on_spool(plan.only(in_spool), outputs):
            # Fetching these by themselves mends a fault of the wire or the cache, and names any other.
            for part in self._direct.split(plan.only(plan.reads[failed]), 1):
                self._direct.run(part, outputs)

    def _shift_of(self, block: Block, plan: CopyPlan, row: int) -> int:
        """What turns offsets in the block's shard into those in the spool. An error names the plan's `row`."""
        if block.position is None or block.position < self._ring.oldest_position():
            try:
                block.position = self._ring.position_of(block.tag, block.stop - block.start, partial(self._fill, block))
            except StoreError as error:
                raise type(error)(f"Reading {plan.describe(plan.reads[row])}: {error}") from None
        return self._ring.offset_of(block.position) - block.start

    def _fill(self, block: Block, data: np.ndarray) -> None:
        disk = self._direct.disk
        key = (block.fingerprint, len(data))
        if disk and disk.read_into(key, data):
            count("cache_hits")
            return
        store, path = self._direct.dataset.locate(block.shard.path)
        try:
            store.read_into(path, block.start, data.data)
        except StoreError:
            raise
        except DataError:  # the shard is cut off. These samples fail their checks, and those before the cut are mended
            return
        if disk:
            disk.put(key, data)

    def _run_on_spool(self, plan: CopyPlan, outputs: Outputs) -> list[int]:
        """The rows that failed. They are checked even with verify=False, as the ring may have moved on."""
        failed = []
        first = 0
        while first < len(plan.reads):
            outcome = self._direct.kernel.run(plan.only(plan.reads[first:]), [self._ring.fd], outputs, True)
            if not outcome.fault:
                break
            failed.append(first + outcome.row)
            first += outcome.row + 1
        return failed
