"""Schedule: what each step of a dataset or of a mix is. It is a value, and is told the place by a Cursor."""

from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Callable, Hashable
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from loaders.delivery.buffers import BufferPool
from loaders.examples.catalog import Catalog
from loaders.order.base import Selection
from loaders.order.cursor import Cursor, Weights
from loaders.ranks import Rank
from loaders.reading.file_reader import Reader
from loaders.recipes.base import with_own_keys
from wds_tools.processes import PerProcess

if TYPE_CHECKING:
    from loaders.split_schedule import SplitSchedule

SOURCE = "__source__"


class Step(NamedTuple):
    """One rank's batch, before it is planned."""

    source: "SplitSchedule"
    catalog: Catalog
    selection: Selection
    reader: Reader
    part: int | None = None  # in a mix, the place of its dataset in the outermost list

    def recipe_plan(self, *others: "Step") -> dict[str, Any]:
        """With `others` of the same `kind`, it is one plan for all their examples."""
        selections = [step.selection for step in (self, *others)]
        plan = self.catalog.plan(*selections)
        if self.part is None:
            return plan
        count = sum(len(selection.numbers) for selection in selections)
        return with_own_keys(plan, {SOURCE: np.full(count, self.part, np.int64)})

    @property
    def kind(self) -> Hashable:
        """Steps may be planned together only if this is equal."""
        selection = self.selection
        return self.catalog, self.part, selection.epoch, selection.variant, selection.copies is None


class Schedule(ABC):
    """Where a method takes a cursor, it must be a settled one unless the method says otherwise."""

    is_shuffled: bool
    is_remote: bool
    is_in_a_mix = False

    def __init__(self) -> None:
        self.pool = PerProcess(BufferPool)

    @abstractmethod
    def sources(self) -> list["SplitSchedule"]:
        """The schedule of each dataset that it draws on."""

    @abstractmethod
    def first_cursor(self, met: Counter[str]) -> Cursor:
        """The start of a run. `met` counts the datasets that stand before this one in a mix."""

    @abstractmethod
    def settled(self, cursor: Cursor, world_size: int | None = None) -> Cursor:
        """Any cursor, made to fit this run's settings and revision, and its world size unless another is given.

        A new leg begins where the last one cannot go on.
        """

    @abstractmethod
    def steps_left(self, cursor: Cursor) -> int:
        """In the cursor's epoch. It is the same on every rank."""

    @abstractmethod
    def length(self, cursor: Cursor) -> int:
        """Of the cursor's whole epoch."""

    @abstractmethod
    def advance(self, cursor: Cursor, steps: int) -> Cursor:
        """The cursor that many steps later, in the same epoch."""

    @abstractmethod
    def steps_after(self, cursor: Cursor, rank: Rank) -> Callable[[int], Step]:
        """A function that gives any step of the rest of the epoch, counted from the cursor."""

    def reweighted(self, start: Cursor, weights: Weights | None, reached: Cursor) -> Cursor:
        """For a mix: any `start`, with these weights from there on. Each dataset goes on from `reached`."""
        return start

    def rank(self) -> Rank:
        ranks = {source.ranks.resolve() for source in self.sources()}
        if len(ranks) > 1:
            found = sorted(map(tuple, ranks))
            raise ValueError(f"The datasets of a Mix must agree on (rank, world_size), but have {found}.")
        return ranks.pop()

    def world_size(self) -> int:
        sizes = {source.ranks.resolve_world_size() for source in self.sources()}
        return sizes.pop() if len(sizes) == 1 else self.rank().world_size

    @abstractmethod
    def epoch_steps(self, world_size: int | None = None) -> int:
        """Of an epoch that has one leg."""

    @abstractmethod
    def moved(self, cursor: Cursor, steps: int, world_size: int) -> Cursor:
        """The cursor that many steps later or earlier, through any epochs. It is never at an epoch's very end."""
