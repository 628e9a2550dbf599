"""`shuffle="blocks"`: the bytes that examples take in their shards, and the blocks that each batch is read from."""

from collections import deque
from weakref import WeakValueDictionary

import numpy as np

from loaders.order.base import Order
from loaders.order.blocks import OPEN_BLOCKS
from loaders.order.codes import CHUNK
from loaders.order.dealing import Share
from loaders.ranks import this_worker
from loaders.reading.block_reader import Block, BlockReader, Neighbours
from loaders.reading.spool import Spool
from loaders.reading.store_reader import StoreReader
from loaders.recipes.base import Index
from wds_tools.dataset.extents import Extents, bytes_saved_before, clip_extents, tensor_tables_of
from wds_tools.dataset.table import Table
from wds_tools.processes import PerProcess

_WIDEST_GAP_BYTES = 512 << 10  # samples that `where` left out are fetched too, if that is quicker than a new request
_LARGEST_REQUEST_BYTES = 4 << 20
_LEAST_STRETCH_BYTES = 256 << 10  # of neighbours of one bucket, on average
# All lanes open new blocks at about the same step. So the ring must hold the 64 MiB of open blocks and all the next
# ones, with room to spare, and a process must not read so far ahead that it starts on those after them. Otherwise
# blocks are written over while they are still needed. A loading process may take 192 MiB: with a batch's samples
# counted five times more, that is 32 MiB of batches and 160 MiB of ring.
_RING_BYTES = 96 << 20
_RING_BYTES_A_PROCESS = 64 << 20
_HELD_FOR_EACH_BYTE = 5
_MOST_WORKERS = 255


def ring_bytes(workers: int) -> int:
    return _RING_BYTES + max(workers, 1) * _RING_BYTES_A_PROCESS


def _gaps(extents: Extents) -> tuple[np.ndarray, np.ndarray]:
    """For each clip but the first: the bytes from the end of the one before it, and whether one request has both."""
    gaps = extents.start[1:] - extents.stop[:-1]
    goes_on = (np.diff(extents.shard) == 0) & (np.diff(extents.start) >= 0)
    return gaps, goes_on & (gaps <= _WIDEST_GAP_BYTES)


def bytes_before_each(table: Table, clips: np.ndarray) -> np.ndarray:
    """What fetching the examples before each one costs, and then all of them. `clips` has each example's row."""
    costs = np.zeros(len(clips) + 1, np.int64)
    saved = {tensor_table: bytes_saved_before(tensor_table) for tensor_table in tensor_tables_of(table)}
    for first in range(0, len(clips), CHUNK):
        rows = clips[first : first + CHUNK].astype(np.int64)
        chunk = costs[first + 1 : first + 1 + len(rows)]
        for tensor_table in tensor_tables_of(table):
            extents = clip_extents(tensor_table, rows)
            if (before := saved[tensor_table]) is not None:  # shrinking changes no order
                start, stop = before[tensor_table.first[rows]], before[tensor_table.first[rows + 1]]
                extents = Extents(extents.shard, extents.start + start, extents.stop + stop)
            gaps, is_joined = _gaps(extents)
            chunk += extents.stop - extents.start
            chunk[1:] += gaps * is_joined  # negative for a further example of the same clip
    return costs.cumsum(out=costs)


def require_stored_by_shape(index: Index, clips: np.ndarray, buckets: np.ndarray) -> None:
    """Blocks are only quick if neighbours are mostly of one bucket."""
    stretches = 1 + int(np.count_nonzero(np.diff(buckets)))
    if stretches <= 2 * (int(buckets.max()) + 1):
        return
    if bytes_before_each(index.table, clips)[-1] < stretches * _LEAST_STRETCH_BYTES:
        raise ValueError(
            f'shuffle="blocks" with bucket=True needs clips of one shape to lie together, but the shape changes '
            f"{stretches - 1:,} times in {index.table.name}. Sort them with: shardify repack DATASET DEST --by-shape"
        )


def _blocks_in(tensor_table: Table, rows: np.ndarray, epoch: int) -> list[Block]:
    """An example that has no neighbour is in no block, so that only what its batch needs is read."""
    extents = clip_extents(tensor_table, rows)
    as_stored = np.lexsort([extents.start, extents.shard])
    shard, start, stop = extents = Extents(*(column[as_stored] for column in extents))
    _, is_joined = _gaps(extents)
    firsts = np.flatnonzero(np.append(True, ~is_joined)).tolist()
    blocks = []
    for first, end in zip(firsts, [*firsts[1:], len(rows)], strict=True):
        size = int(stop[end - 1] - start[first])
        if end - first > 1 and 0 < size <= _LARGEST_REQUEST_BYTES:
            blocks.append(Block(tensor_table.info.shards[shard[first]], int(start[first]), int(stop[end - 1]), epoch))
    return blocks


def _neighbours_in(table: Table, rows: np.ndarray, epoch: int) -> Neighbours:
    blocks = [block for tensor_table in tensor_tables_of(table) for block in _blocks_in(tensor_table, rows, epoch)]
    return Neighbours(blocks, sum(block.stop - block.start for block in blocks) / len(rows))


class _OpenRuns:
    """One process's runs of examples. A run is kept while a batch draws on it, and for the next few batches."""

    def __init__(self) -> None:
        self._in_use: WeakValueDictionary[tuple[Order, int, int, int], Neighbours] = WeakValueDictionary()
        self._latest: deque[Neighbours] = deque(maxlen=2 * OPEN_BLOCKS)  # no more than the ring holds

    def neighbours(self, table: Table, clips: np.ndarray, order: Order, epoch: int, share: Share) -> list[Neighbours]:
        found = []
        for start, stop in order.steps.runs_around(share.places):
            key = (order, epoch, start, stop)
            neighbours = self._in_use.get(key)
            if neighbours is None:
                rows = clips[order.line.at(np.arange(start, stop), epoch).numbers]
                neighbours = _neighbours_in(table, rows.astype(np.int64), epoch)
                self._in_use[key] = neighbours
            found.append(neighbours)
        self._latest.extend(found)
        return found


class BlockFetching:
    """Makes the readers of one dataset's batches."""

    def __init__(self, direct: StoreReader) -> None:
        self._direct = direct
        self._spool = Spool()
        self._open_runs = PerProcess(_OpenRuns)

    def reader(self, table: Table, clips: np.ndarray, order: Order, epoch: int, share: Share, rank: int) -> BlockReader:
        """For the batch that has this share of a step. `clips` has each example's row."""
        neighbours = self._open_runs.get().neighbours(table, clips, order, epoch, share)
        batch_bytes = len(share.places) * sum(each.bytes_an_example for each in neighbours) / len(neighbours)
        # Ranks that were forked from one launcher have one spool, and must not push out each other's blocks.
        workers = min(this_worker().workers, _MOST_WORKERS)
        ring = self._spool.ring(rank * (_MOST_WORKERS + 1) + workers, ring_bytes(workers))
        return BlockReader(neighbours, ring, self._direct, int(_HELD_FOR_EACH_BYTE * batch_bytes))
