"""The order of `pack=True`: a batch is a pack of examples whose tokens nearly fill a budget."""

from dataclasses import dataclass, replace

import numpy as np

from loaders.order.base import Cursor, Selection
from loaders.order.batching import Batching, even_share
from loaders.order.codes import lined_up
from loaders.order.hashing import key_of, scramble, shuffled_places
from loaders.order.patterns import class_edges, make_patterns


class Packs:
    """Examples lined up by length, and the places in that line that each pack has. It holds for any ranks."""

    def __init__(self, tokens: np.ndarray, max_tokens: int, max_count: int) -> None:
        self._members = lined_up(tokens)
        lengths = tokens[self._members]
        self._edges = class_edges(lengths)
        self._sizes = np.diff(self._edges)
        longest = np.maximum(lengths[self._edges[1:] - 1], 1).astype(np.int64)
        patterns = make_patterns(longest, self._sizes, max_tokens, max_count)

        packs = np.array([pattern.packs for pattern in patterns])
        self._counts = np.stack([pattern.counts for pattern in patterns])  # by pattern and class
        used = self._counts * packs[:, None]
        self._used_before = used.cumsum(axis=0) - used
        self._first_packs = packs.cumsum() - packs
        self.count = int(packs.sum())

    def examples(self, pack: int, key: int | None) -> np.ndarray:
        """`key` shuffles each class, and so gives the pack other members of the same lengths."""
        pattern = int(self._first_packs.searchsorted(pack, "right")) - 1
        counts = self._counts[pattern]
        firsts = self._used_before[pattern] + (pack - self._first_packs[pattern]) * counts
        classes = np.arange(len(counts)).repeat(counts)
        places = np.arange(len(classes)) + (firsts + counts - counts.cumsum())[classes]
        if key is not None:
            places = shuffled_places(places, self._sizes[classes], scramble(classes.astype(np.uint64), key))
        return self._members[self._edges[classes] + places]


@dataclass(frozen=True)
class PackedOrder:
    """Each epoch shuffles the packs. Progress counts packs, so a cursor means the same for any number of ranks."""

    packs: Packs
    batching: Batching

    name = "packed 1"

    def steps(self, cursor: Cursor) -> int:
        return self.batching.steps_for(self.packs.count - cursor.consumed, self.batching.world_size)

    def _pack_at(self, epoch: int, turn: int) -> np.ndarray:
        seed = self.batching.seed
        (pack,) = self.batching.permuted(self.packs.count, range(turn, turn + 1), "packs", epoch)
        return self.packs.examples(int(pack), None if seed is None else key_of(seed, "classes", epoch))

    def examples(self, cursor: Cursor, step: int, rank: int) -> Selection:
        world_size = self.batching.world_size
        first = cursor.consumed + step * world_size
        # The last step may have fewer packs than ranks. Then several ranks share each pack.
        pack_count = min(self.packs.count - first, world_size)
        pack = rank * pack_count // world_size
        first_rank = -(-pack * world_size // pack_count)
        end_rank = -(-(pack + 1) * world_size // pack_count)

        numbers = self._pack_at(cursor.epoch, first + pack)
        own = even_share(range(len(numbers)), rank - first_rank, end_rank - first_rank)
        if not own:
            return Selection(numbers=numbers[:1], filler=np.ones(1, bool), epoch=cursor.epoch)
        return Selection(numbers=numbers[own.start : own.stop], filler=np.zeros(len(own), bool), epoch=cursor.epoch)

    def advance(self, cursor: Cursor, steps: int) -> Cursor:
        return replace(cursor, consumed=min(cursor.consumed + steps * self.batching.world_size, self.packs.count))
