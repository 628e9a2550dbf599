"""Cutting the examples into blocks of neighbours, and dealing those to lanes. No epoch changes either."""

from dataclasses import dataclass

import numpy as np

from loaders.order.hashing import key_of, scramble

BLOCK_BYTES = 1 << 20
_LARGEST_BLOCK_BYTES = 3 * BLOCK_BYTES // 2


@dataclass(frozen=True, kw_only=True)
class Lanes:
    """Lanes differ by at most one example, and the longer ones come first."""

    count: int
    edges: np.ndarray  # the first example of each block, and then the number of examples
    lane_of_block: np.ndarray

    @property
    def examples(self) -> int:
        return int(self.edges[-1])


def make_lanes(bytes_before: np.ndarray, count: int, seed: int) -> Lanes:
    """`bytes_before` has the stored bytes of all examples before each one, and then those of all.

    The seed chooses a block's lane, but not its edges, so runs with other seeds can use the same cache.
    """
    examples = len(bytes_before) - 1
    blocks_a_lane = round(int(bytes_before[-1]) / (count * BLOCK_BYTES))
    blocks_a_lane = max(min(blocks_a_lane, examples // count), 1)
    numbers = np.arange(min(count * blocks_a_lane, examples))
    size, longer = divmod(examples, count * blocks_a_lane)
    is_longer = numbers < longer

    # Only blocks of one length change places, so the lanes keep their lengths.
    luck = scramble(numbers.astype(np.uint64), key_of(seed, "lanes"))
    lane_of_block = np.lexsort([luck, ~is_longer]) % count
    edges = np.append(0, np.cumsum(size + is_longer))
    return _without_large_blocks(Lanes(count=count, edges=edges, lane_of_block=lane_of_block), bytes_before)


def _without_large_blocks(lanes: Lanes, bytes_before: np.ndarray) -> Lanes:
    """Where samples are larger than most, a block is cut into several that stay in its lane."""
    sizes = np.diff(lanes.edges)
    block_bytes = np.diff(bytes_before[lanes.edges])
    parts = np.clip(-(-block_bytes // _LARGEST_BLOCK_BYTES), 1, sizes)
    block = np.arange(len(sizes)).repeat(parts)
    part = np.arange(len(block)) - (parts.cumsum() - parts)[block]
    starts = lanes.edges[block] + part * sizes[block] // parts[block]
    return Lanes(count=lanes.count, edges=np.append(starts, lanes.examples), lane_of_block=lanes.lane_of_block[block])
