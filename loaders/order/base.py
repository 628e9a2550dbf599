"""Order: the stages put together, and the answer that they give."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np

from loaders.order.codes import CHUNK
from loaders.order.dealing import Share
from loaders.order.sampling import Items, Line


@dataclass(frozen=True, kw_only=True, slots=True)
class Selection:
    """The examples of one rank's batch."""

    numbers: np.ndarray  # their places in their dataset's list of examples
    filler: np.ndarray  # true for those that only fill the batch up
    epoch: int  # their dataset's epoch, which fixes their draws together with `variant`
    variant: int = 0
    copies: np.ndarray | None = None  # with weights, which of its example's copies in the epoch each is, from 0

    def take(self, places: np.ndarray) -> "Selection":
        copies = None if self.copies is None else self.copies[places]
        return replace(self, numbers=self.numbers[places], filler=self.filler[places], copies=copies)

    @staticmethod
    def joined(parts: Sequence["Selection"]) -> "Selection":
        """Batches of one epoch and one order, as if they were one."""
        copies = [part.copies for part in parts if part.copies is not None]
        return replace(
            parts[0],
            numbers=np.concatenate([part.numbers for part in parts]),
            filler=np.concatenate([part.filler for part in parts]),
            copies=np.concatenate(copies) if copies else None,
        )


class OrderSteps(ABC):
    """Cuts a line's places into steps. It keeps no state, so any step of any epoch costs the same."""

    @abstractmethod
    def left(self, consumed: int) -> int:
        """How many steps follow. It is the same on every rank, and in every epoch."""

    @abstractmethod
    def advance(self, consumed: int, steps: int) -> int:
        """Progress after that many more steps."""

    @abstractmethod
    def share(self, epoch: int, consumed: int, rank: int) -> Share:
        """What `rank` gets of the next step."""

    @abstractmethod
    def delivered(self, epoch: int, consumed: int) -> Iterator[np.ndarray]:
        """The places that all ranks have had, in no order, and some thousands at a time."""

    def runs_around(self, places: np.ndarray) -> list[tuple[int, int]]:
        """The runs of places that are worth fetching together with these."""
        return []


@dataclass(frozen=True, kw_only=True, eq=False)
class Order:
    line: Line
    steps: OrderSteps
    variant: int = 0
    keeps_spares: bool = False  # as fillers, so that batches keep their size

    def select(self, epoch: int, share: Share) -> Selection:
        numbers, copies, is_spare = self.line.at(share.places, epoch)
        filler = share.filler if is_spare is None else share.filler | is_spare
        selection = Selection(numbers=numbers, filler=filler, epoch=epoch, variant=self.variant, copies=copies)
        if is_spare is None or self.keeps_spares:
            return selection
        return selection.take(np.array([0]) if is_spare.all() else np.flatnonzero(~is_spare))

    def is_delivered(self, epoch: int, consumed: int) -> np.ndarray:
        """For each place of the line."""
        mask = np.zeros(self.line.count, bool)
        for places in self.steps.delivered(epoch, consumed):
            mask[places] = True
        return mask

    def items(self, epoch: int, is_wanted: np.ndarray) -> Items:
        """What stands at the places of this mask, without spares."""
        chunks = []
        size = CHUNK // 16  # looking a place up on a tape takes 16 numbers
        for start in range(0, max(len(is_wanted), 1), size):
            chunks.append(self.line.at(start + np.flatnonzero(is_wanted[start : start + size]), epoch).real())
        return Items.joined(chunks)
