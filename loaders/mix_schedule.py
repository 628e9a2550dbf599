"""The schedule of a mix: each step comes from one of its parts, which cycle through their own epochs."""

from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import replace

from loaders.order.cursor import Anchor, Cursor, Weights
from loaders.order.turns import Turns
from loaders.ranks import Rank
from loaders.schedule import Schedule, Step
from loaders.split_schedule import SplitSchedule


class _PartSteps:
    """The steps of one part from its anchor on, through as many of its epochs as are asked for."""

    def __init__(self, part: Schedule, anchor: Anchor, rank: Rank) -> None:
        self._part = part
        self._anchor = anchor
        self._rank = rank
        self._turns = range(0)  # that `_step_at` gives
        self._step_at: Callable[[int], Step]

    def at(self, turns_taken: int) -> Step:
        if turns_taken not in self._turns:
            start = self._part.moved(self._anchor.cursor, turns_taken - self._anchor.turns_taken, self._rank.world_size)
            self._turns = range(turns_taken, turns_taken + self._part.steps_left(start))
            self._step_at = self._part.steps_after(start, self._rank)
        return self._step_at(turns_taken - self._turns.start)


class MixSchedule(Schedule):
    """Progress counts steps. A part is a dataset or another mix."""

    is_shuffled = True

    def __init__(self, parts: Sequence[Schedule], turns: Turns) -> None:
        super().__init__()
        self.parts = parts
        self.turns = turns
        self.is_remote = any(part.is_remote for part in parts)

    def sources(self) -> list[SplitSchedule]:
        return [source for part in self.parts for source in part.sources()]

    def first_cursor(self, met: Counter[str]) -> Cursor:
        return Cursor(anchors=tuple(Anchor(0, part.first_cursor(met)) for part in self.parts))

    def settled(self, cursor: Cursor, world_size: int | None = None) -> Cursor:
        """Its anchors are then at the cursor's own step."""
        world_size = world_size or self.world_size()
        anchors = []
        for part, anchor, turns_taken in zip(self.parts, cursor.anchors, self.turns.turns_taken(cursor), strict=True):
            own = part.settled(anchor.cursor, world_size)
            anchors.append(Anchor(turns_taken, part.moved(own, turns_taken - anchor.turns_taken, world_size)))
        return replace(cursor, anchors=tuple(anchors))

    def steps_left(self, cursor: Cursor) -> int:
        return max(self.turns.epoch_steps - cursor.consumed, 0)

    def length(self, cursor: Cursor) -> int:
        return self.turns.epoch_steps

    def epoch_steps(self, world_size: int | None = None) -> int:
        return self.turns.epoch_steps

    def advance(self, cursor: Cursor, steps: int) -> Cursor:
        """Its anchors stay where they were, until it is settled again."""
        return replace(cursor, consumed=cursor.consumed + steps)

    def moved(self, cursor: Cursor, steps: int, world_size: int) -> Cursor:
        epoch, consumed = divmod(max(self.turns.step_of(cursor) + steps, 0), self.turns.epoch_steps)
        return self.settled(replace(cursor, epoch=epoch, consumed=consumed), world_size)

    def reweighted(self, start: Cursor, weights: Weights | None, reached: Cursor) -> Cursor:
        return self.turns.reweighted(start, weights, reached)

    def steps_after(self, cursor: Cursor, rank: Rank) -> Callable[[int], Step]:
        parts = [_PartSteps(part, anchor, rank) for part, anchor in zip(self.parts, cursor.anchors, strict=True)]

        def step_at(number: int) -> Step:
            owner, turns_taken = self.turns.turn(cursor, number)
            source, catalog, selection, reader, _ = parts[owner].at(turns_taken)
            return Step(source, catalog, selection, reader, owner)

        return step_at
