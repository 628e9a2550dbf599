"""Grouping for `pack=True`: a batch is a pack of examples whose tokens nearly fill a budget."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import pairwise

import numpy as np

from loaders.order.arranging import Shuffle
from loaders.order.base import OrderSteps
from loaders.order.codes import in_pieces, lined_up, runs_from
from loaders.order.dealing import Dealing, Share, even_share
from loaders.order.hashing import scramble, shuffled_places
from loaders.order.patterns import class_edges, make_patterns
from loaders.order.sampling import Candidates, Line

_STEPS_AHEAD = 128


class Packs:
    """The places that each pack has in a line of classes of lengths. It holds for any ranks."""

    def __init__(self, sizes: np.ndarray, longest: np.ndarray, max_tokens: int, max_count: int) -> None:
        self._sizes = sizes
        self._first_places = sizes.cumsum() - sizes
        patterns = make_patterns(longest, sizes, max_tokens, max_count)

        packs = np.array([pattern.packs for pattern in patterns], np.int64)
        counts = np.array([pattern.counts for pattern in patterns]).reshape(-1, len(sizes))  # pattern, class
        used = counts * packs[:, None]
        self._first_packs = packs.cumsum() - packs
        self.count = int(packs.sum())

        # An entry says that each pack of one pattern has so many members of one class.
        pattern_of_entry, self._entry_classes = entries = counts.nonzero()
        self._entry_counts = counts[entries]
        self._entry_used_before = (used.cumsum(axis=0) - used)[entries]
        self._entry_edges = pattern_of_entry.searchsorted(np.arange(len(patterns) + 1))
        self._pack_sizes = counts.sum(axis=1)

    def _patterns_of(self, packs: np.ndarray) -> np.ndarray:
        return self._first_packs.searchsorted(packs, "right") - 1

    def sizes_of(self, packs: np.ndarray) -> np.ndarray:
        return self._pack_sizes[self._patterns_of(packs)]

    def places(self, packs: np.ndarray, key: int | None) -> np.ndarray:
        """Pack after pack. `key` shuffles each class, and so gives the packs other members of the same lengths."""
        patterns = self._patterns_of(packs)
        entries_a_pack = np.diff(self._entry_edges)[patterns]
        entries = runs_from(self._entry_edges[patterns], entries_a_pack)
        earlier_packs = (packs - self._first_packs[patterns]).repeat(entries_a_pack)

        counts = self._entry_counts[entries]
        places = runs_from(self._entry_used_before[entries] + earlier_packs * counts, counts)
        classes = self._entry_classes[entries].repeat(counts)
        if key is not None:
            places = shuffled_places(places, self._sizes[classes], scramble(classes.astype(np.uint64), key))
        return self._first_places[classes] + places


def make_packs(sample: Candidates, tokens: np.ndarray, max_tokens: int, max_count: int) -> tuple[Line, Packs]:
    """`tokens` has a value for each of the sample's candidates."""
    members = lined_up(tokens)
    lengths = tokens[members]
    edges = class_edges(lengths)
    longest = np.maximum(lengths[edges[1:] - 1], 1).astype(np.int64)
    line = sample.lined_up(members, edges)
    return line, Packs(line.sizes, longest, max_tokens, max_count)


@dataclass(frozen=True)
class PackedSteps(OrderSteps):
    """Each epoch shuffles the packs. Progress counts packs, so it means the same for any number of ranks."""

    packs: Packs
    shuffle: Shuffle
    dealing: Dealing
    _ahead: dict[tuple[int, int], np.ndarray] = field(default_factory=dict)  # places, by epoch and turn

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

        places = self._places_at(epoch, consumed + own_pack)

        own = even_share(range(len(places)), rank - first_rank, end_rank - first_rank)
        if not own:
            return Share(places[:1], np.ones(1, bool))
        return Share(places[own.start : own.stop], np.zeros(len(own), bool))

    def _places_at(self, epoch: int, turn: int) -> np.ndarray:
        """The rank's next packs are worked out too, as that costs little more."""
        places = self._ahead.pop((epoch, turn), None)
        if places is not None:
            return places
        turns = np.array(range(turn, self.packs.count, self.dealing.world_size)[:_STEPS_AHEAD])
        packs = self.shuffle.at(self.packs.count, turns, "packs", epoch)
        joined = self.packs.places(packs, self.shuffle.key("classes", epoch))
        ends = self.packs.sizes_of(packs).cumsum().tolist()
        self._ahead.clear()
        for later_turn, (start, stop) in zip(turns[1:].tolist(), pairwise(ends), strict=True):
            self._ahead[epoch, later_turn] = joined[start:stop]
        return joined[: ends[0]]

    def delivered(self, epoch: int, consumed: int) -> Iterator[np.ndarray]:
        for turns in in_pieces(min(consumed, self.packs.count)):
            packs = self.shuffle.at(self.packs.count, turns, "packs", epoch)
            yield self.packs.places(packs, self.shuffle.key("classes", epoch))
