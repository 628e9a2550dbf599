"""Grouping for `pack=True`: a batch is a pack of examples whose tokens nearly fill a budget."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from loaders.order.arranging import Shuffle
from loaders.order.base import Steps
from loaders.order.codes import in_pieces, lined_up
from loaders.order.dealing import Dealing, Share, even_share
from loaders.order.hashing import scramble, shuffled_places
from loaders.order.patterns import class_edges, make_patterns
from loaders.order.sampling import Line, Sample


class Packs:
    """The places that each pack has in a line of classes of lengths. It holds for any ranks."""

    def __init__(self, sizes: np.ndarray, longest: np.ndarray, max_tokens: int, max_count: int) -> None:
        self._sizes = sizes
        self._first_places = sizes.cumsum() - sizes
        patterns = make_patterns(longest, sizes, max_tokens, max_count)

        packs = np.array([pattern.packs for pattern in patterns], np.int64)
        self._counts = np.array([pattern.counts for pattern in patterns]).reshape(-1, len(sizes))  # pattern, class
        used = self._counts * packs[:, None]
        self._used_before = used.cumsum(axis=0) - used
        self._first_packs = packs.cumsum() - packs
        self.count = int(packs.sum())

    def pattern_of(self, packs: np.ndarray) -> np.ndarray:
        return self._first_packs.searchsorted(packs, "right") - 1

    def places(self, packs: np.ndarray, key: int | None) -> np.ndarray:
        """Of packs of one pattern. `key` shuffles each class, and so gives them other members of the same lengths."""
        pattern = self.pattern_of(packs[0])
        counts = self._counts[pattern]
        classes = np.arange(len(counts)).repeat(counts)
        of_first_pack = np.arange(len(classes)) + (self._used_before[pattern] + counts - counts.cumsum())[classes]
        places = (of_first_pack + (packs[:, None] - self._first_packs[pattern]) * counts[classes]).ravel()
        classes = np.tile(classes, len(packs))
        if key is not None:
            places = shuffled_places(places, self._sizes[classes], scramble(classes.astype(np.uint64), key))
        return self._first_places[classes] + places


def make_packs(sample: Sample, tokens: np.ndarray, max_tokens: int, max_count: int) -> tuple[Line, Packs]:
    """`tokens` has a value for each of the sample's candidates."""
    members = lined_up(tokens)
    lengths = tokens[members]
    edges = class_edges(lengths)
    longest = np.maximum(lengths[edges[1:] - 1], 1).astype(np.int64)
    line = sample.lined_up(members, edges)
    return line, Packs(line.sizes, longest, max_tokens, max_count)


@dataclass(frozen=True)
class PackedSteps(Steps):
    """Each epoch shuffles the packs. Progress counts packs, so it means the same for any number of ranks."""

    packs: Packs
    shuffle: Shuffle
    dealing: Dealing

    def left(self, consumed: int) -> int:
        return self.dealing.steps_for(self.packs.count - consumed, self.dealing.world_size)

    def advance(self, consumed: int, steps: int) -> int:
        return min(consumed + steps * self.dealing.world_size, self.packs.count)

    def share(self, epoch: int, consumed: int, rank: int) -> Share:
        world_size = self.dealing.world_size
        # The last step may have fewer packs than ranks. Then several ranks share each pack.
        pack_count = min(self.packs.count - consumed, world_size)
        own_pack = rank * pack_count // world_size
        first_rank = -(-own_pack * world_size // pack_count)
        end_rank = -(-(own_pack + 1) * world_size // pack_count)

        turn = consumed + own_pack
        pack = self.shuffle.run(self.packs.count, range(turn, turn + 1), "packs", epoch)
        places = self.packs.places(pack, self.shuffle.key("classes", epoch))
        own = even_share(range(len(places)), rank - first_rank, end_rank - first_rank)
        if not own:
            return Share(places[:1], np.ones(1, bool))
        return Share(places[own.start : own.stop], np.zeros(len(own), bool))

    def delivered(self, epoch: int, consumed: int) -> Iterator[np.ndarray]:
        for turns in in_pieces(min(consumed, self.packs.count)):
            packs = np.sort(self.shuffle.at(self.packs.count, turns, "packs", epoch))
            for alike in np.split(packs, np.flatnonzero(np.diff(self.packs.pattern_of(packs))) + 1):
                yield self.packs.places(alike, self.shuffle.key("classes", epoch))
