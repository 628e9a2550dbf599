"""`shuffle="blocks"`: arranging places so that their examples can be fetched many at a time.

The places of an epoch go to the lanes in turn. Each lane goes through its blocks in a new order every epoch, and
through each block in a new order too. A rank takes whole lanes.

A global batch comes from as many blocks as there are lanes, and from 64 if there are fewer. A rank that has more than
64 lanes fetches parts of blocks, to bound its memory, and so makes more requests. Fillers are examples from the rank's
own lanes. Blocks hold whole clips, also those that `where` leaves out between them, and an example that fills a block
by itself is read as in the default order.
"""

import math
from collections.abc import Iterator
from functools import partial
from typing import NamedTuple

import numpy as np

from loaders.order.ahead import BatchesAhead
from loaders.order.base import OrderSteps
from loaders.order.codes import in_pieces
from loaders.order.dealing import Dealing, Share
from loaders.order.hashing import key_of, scramble, shuffled_places
from loaders.order.lanes import Lanes

# A rank is in the middle of at most this many blocks' worth of examples, which bounds its memory. With fewer lanes,
# each mixes several blocks. With more, each goes through its block a slice at a time.
OPEN_BLOCKS = 64


class _BlockLine(NamedTuple):
    """One epoch's blocks laid end to end, lane after lane. Both `edges` end with the number of examples."""

    blocks: np.ndarray
    block_edges: np.ndarray
    group_edges: np.ndarray  # a group is the blocks that a lane has open together


class BlockSteps(OrderSteps):
    """Progress counts places, so it means the same for any batch size and any number of ranks."""

    def __init__(
        self, lanes: Lanes, batch_size: int, seed: int, dealing: Dealing, open_blocks: int = OPEN_BLOCKS
    ) -> None:
        self._lanes = lanes
        self._batch_size = batch_size
        self._seed = seed
        self._dealing = dealing
        self._open_blocks = open_blocks
        self._step_size = batch_size * dealing.world_size
        self._slices = math.ceil(lanes.count / open_blocks)
        self._lines: dict[int, _BlockLine] = {}
        self._ahead = BatchesAhead(lanes.examples, self._step_size)

    def left(self, consumed: int) -> int:
        return self._dealing.steps_for(self._lanes.examples - consumed, self._step_size)

    def advance(self, consumed: int, steps: int) -> int:
        return min(consumed + steps * self._step_size, self._lanes.examples)

    def delivered(self, epoch: int, consumed: int) -> Iterator[np.ndarray]:
        return (self._arranged(piece, epoch) for piece in in_pieces(min(consumed, self._lanes.examples)))

    def share(self, epoch: int, consumed: int, rank: int) -> Share:
        count = self._lanes.examples
        if self._ahead.is_full(consumed):
            return Share(self._full_batch(epoch, consumed, rank), np.zeros(self._batch_size, bool))

        places = self._places(consumed, rank)
        own = places[places < count]
        size = self._batch_size if self._dealing.even else max(len(own), 1)
        filler = np.arange(size) >= len(own)
        if not len(own):  # it repeats the last example of one of its lanes, which it has fetched already
            lanes_back = (places[:1] - count) // self._lanes.count + 1
            own = np.maximum(places[:1] - lanes_back * self._lanes.count, 0)
        return Share(self._arranged(np.resize(own, size), epoch), filler)

    def _full_batch(self, epoch: int, consumed: int, rank: int) -> np.ndarray:
        places = self._ahead.known(epoch, consumed, rank)
        if places is None:
            arranged = partial(self._arranged, epoch=epoch)
            places = self._ahead.work_out(epoch, consumed, rank, self._places(consumed, rank), arranged)
        return places

    def _places(self, start: int, rank: int) -> np.ndarray:
        """A rank's share of the step that begins at `start`.

        Lanes whose numbers are equal modulo `teams` are a team. Every team has as many places in every step, and
        every world size that can have this step size divides the number of teams. So ranks take whole teams.
        """
        teams = math.gcd(self._step_size, self._lanes.count)
        teams_a_rank = teams // self._dealing.world_size
        own_teams = rank * teams_a_rank + np.arange(teams_a_rank)
        first_places = start + (own_teams - start) % teams
        return (first_places[:, None] + np.arange(0, self._step_size, teams)).ravel()

    def _arranged(self, places: np.ndarray, epoch: int) -> np.ndarray:
        line = self._line(epoch)
        place_in_lane, lane = np.divmod(places, self._lanes.count)
        lane_length, longer_lanes = divmod(self._lanes.examples, self._lanes.count)
        on_line = lane * lane_length + np.minimum(lane, longer_lanes) + place_in_lane

        start, stop = _slice_around(on_line, line.group_edges, self._slices)
        keys = scramble(start.astype(np.uint64), self._key("slices", epoch))
        on_line = start + shuffled_places(on_line - start, stop - start, keys)

        turn = line.block_edges.searchsorted(on_line, "right") - 1
        return self._lanes.edges[line.blocks[turn]] + on_line - line.block_edges[turn]

    def _key(self, name: str, epoch: int) -> int:
        return key_of(self._seed, name, epoch)

    def _line(self, epoch: int) -> _BlockLine:
        line = self._lines.get(epoch)
        if line is None:
            line = _make_line(self._lanes, self._key("blocks", epoch), self._open_blocks)
            self._lines = {epoch: line}
        return line

    def runs_around(self, places: np.ndarray) -> list[tuple[int, int]]:
        """They are whole blocks, unless a rank has too many lanes for that."""
        lanes_a_rank = self._lanes.count // self._dealing.world_size
        slices_a_run = max(self._slices * self._open_blocks // lanes_a_rank, 1)
        starts, stops = _slice_around(places, self._lanes.edges, self._slices, slices_a_run)
        return list(dict.fromkeys(zip(starts.tolist(), stops.tolist(), strict=True)))


def _make_line(lanes: Lanes, key: int, open_blocks: int) -> _BlockLine:
    numbers = np.arange(len(lanes.lane_of_block))
    blocks = np.lexsort([scramble(numbers.astype(np.uint64), key), lanes.lane_of_block])
    block_edges = np.append(0, np.diff(lanes.edges)[blocks].cumsum())

    lane = lanes.lane_of_block[blocks]
    blocks_in_lane = np.bincount(lane)
    turn_in_lane = numbers - (blocks_in_lane.cumsum() - blocks_in_lane)[lane]
    groups_in_lane = -(-blocks_in_lane // max(open_blocks // lanes.count, 1))
    group = turn_in_lane * groups_in_lane[lane] // blocks_in_lane[lane]
    begins_group = (turn_in_lane == 0) | (np.diff(group, prepend=0) != 0)
    return _BlockLine(blocks, block_edges, block_edges[np.append(begins_group, True)])


def _slice_around(
    numbers: np.ndarray, edges: np.ndarray, slices: int, together: int = 1
) -> tuple[np.ndarray, np.ndarray]:
    """The start and stop of each number's slice, if every stretch between `edges` is cut into `slices`.

    `together` slices in a row count as one.
    """
    stretch = edges.searchsorted(numbers, "right") - 1
    start = edges[stretch]
    stop = edges[stretch + 1]
    if together >= slices:
        return start, stop
    length = stop - start
    first = (numbers - start) * slices // length // together * together
    after_last = np.minimum(first + together, slices)
    return start - (-first * length // slices), start - (-after_last * length // slices)
