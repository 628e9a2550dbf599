"""Which reads go in one request to a store."""

import numpy as np

from loaders.planning.copy_plan import OFFSET, SHARD, SIZE

_MAX_REQUEST_BYTES = 32 << 20
# Between neighbours lie tar headers and a sample's JSON. Fetching this much takes far less time than a request does.
_FREE_GAP_BYTES = 16 << 10
_MAX_WASTE = 0.04  # wider gaps are crossed while they add no more than this share
_PORTION_BYTES = 1 << 20


def extent(reads: np.ndarray) -> range:
    """The bytes of their shard from the first of `reads` to the last. They must be sorted."""
    return range(int(reads[0, OFFSET]), int(reads[-1, OFFSET] + reads[-1, SIZE]))


def merge_neighbours(reads: np.ndarray) -> list[np.ndarray]:
    """The reads of each request, sorted by offset."""
    reads = reads[np.lexsort([reads[:, SIZE], reads[:, OFFSET], reads[:, SHARD]])]
    firsts = []
    request_shard = -1
    start = 0
    end = 0
    wanted = 0
    for number, (shard, offset, size) in enumerate(reads[:, [SHARD, OFFSET, SIZE]].tolist()):
        length = offset + size - start
        is_near = offset - end <= _FREE_GAP_BYTES or length <= (wanted + size) * (1 + _MAX_WASTE)
        if shard != request_shard or not is_near or length > _MAX_REQUEST_BYTES:
            firsts.append(number)
            request_shard = shard
            start = offset
            wanted = 0
        end = offset + size
        wanted += size
    return _cut_before(reads, firsts)


def portions(request: np.ndarray) -> list[np.ndarray]:
    """The parts of a response to take in turn: many small tensors, or one large one."""
    firsts = []
    start = end = -_PORTION_BYTES - 1
    for number, (offset, size) in enumerate(request[:, [OFFSET, SIZE]].tolist()):
        is_repeat = offset < end  # two fields want one tensor, and a response cannot go back
        if offset + size - start > _PORTION_BYTES and not is_repeat:
            firsts.append(number)
            start = offset
        end = offset + size
    return _cut_before(request, firsts)


def _cut_before(reads: np.ndarray, firsts: list[int]) -> list[np.ndarray]:
    ends = [*firsts[1:], len(reads)]
    return [reads[first:end] for first, end in zip(firsts, ends, strict=False)]
