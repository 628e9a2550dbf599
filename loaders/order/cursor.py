"""Cursor: a place in a run. It is all that a state holds, besides the description of that run."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

Weights = tuple[float, ...]


@dataclass(frozen=True, kw_only=True, slots=True)
class Batching:
    """The settings that form steps. Any of them may change when a run is resumed."""

    world_size: int = 1
    batch_size: int | tuple[int, ...] = 1  # of a function, its answer for each shape in rising order
    max_tokens: int | None = None
    lanes: int | None = None  # None unless shuffle="blocks"
    bucket: bool = False
    pack: bool = False
    drop_last: bool = False
    rounds_weights: bool = False  # in every bucket, however small, as in an epoch that a state of version 2 began

    @property
    def is_grouped(self) -> bool:
        return not self.pack and (self.bucket or self.max_tokens is not None)

    def goes_on_from(self, other: "Batching") -> bool:
        """Whether progress means the same under both, so that one can take over from the other in mid-epoch."""
        return self.what_fixes_progress() == other.what_fixes_progress()

    def what_fixes_progress(self) -> tuple[object, ...]:
        if self.pack:
            return "packs", self.max_tokens, self.batch_size
        if not self.is_grouped:
            return "examples", self.lanes
        sizes = self.batch_size if isinstance(self.batch_size, tuple) else (self.batch_size,)
        step_sizes = [size * self.world_size for size in sizes]
        ranks = self.world_size if self.max_tokens or self.lanes else None
        return "steps", step_sizes, ranks, self.bucket, self.max_tokens, self.lanes, self.drop_last


@dataclass(frozen=True, kw_only=True, slots=True)
class Leg:
    """A stretch of an epoch that went by one order. The next leg orders afresh whatever has not been delivered."""

    revision: int
    batching: Batching
    consumed: int
    steps: int


@dataclass(frozen=True, slots=True)
class Mixture:
    """The weights of a mix, and how far its datasets were when those came into force."""

    weights: Weights
    since: int  # a step of the mix, counted from the start of epoch 0
    turns_taken: tuple[int, ...]  # how many steps each dataset had given by then


@dataclass(frozen=True, slots=True)
class Anchor:
    """Where one of a mix's datasets stood when it had given this many steps."""

    turns_taken: int
    cursor: "Cursor"


@dataclass(frozen=True, slots=True)
class Cursor:
    """A schedule fills in `revision`, `batching` and `anchors` when it settles the cursor for a pass."""

    epoch: int = 0
    consumed: int = 0  # progress through the last leg, in its order's own unit

    # Of one dataset:
    revision: int = 0
    batching: Batching | None = None
    earlier_legs: tuple[Leg, ...] = ()
    variant: int = 0  # above 0 for a dataset's further places in one mix, each of which has its own order and draws

    # Of a mix:
    mixture: Mixture | None = None  # None while it has its first weights
    anchors: tuple[Anchor, ...] = ()

    @property
    def has_begun(self) -> bool:
        return bool(self.consumed or self.earlier_legs)

    def at_epoch(self, epoch: int) -> "Cursor":
        """The start of an epoch, on whatever revision and batching the dataset has when it begins."""
        return Cursor(epoch, variant=self.variant, mixture=self.mixture, anchors=self.anchors)

    def unpinned(self) -> "Cursor":
        """An epoch that has not begun need not stay on the revision that was open when it was saved."""
        anchors = tuple(replace(anchor, cursor=anchor.cursor.unpinned()) for anchor in self.anchors)
        return replace(self if self.has_begun else self.at_epoch(self.epoch), anchors=anchors)

    def of_datasets(self) -> Iterator["Cursor"]:
        """This cursor, or for a mix those of all the datasets in it."""
        if not self.anchors:
            yield self
        for anchor in self.anchors:
            yield from anchor.cursor.of_datasets()
