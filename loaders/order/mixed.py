"""The order of a mix: each step comes from one of several orders, in proportion to their weights."""

from dataclasses import dataclass, replace

from loaders.order.base import Cursor, Order, Selection
from loaders.order.turns import Turns


@dataclass(frozen=True, kw_only=True)
class MixedOrder:
    """Progress counts steps. Each order cycles through its own epochs, whatever the epoch of the mix."""

    orders: tuple[Order, ...]
    first_sources: tuple[int, ...]  # the number of each order's first dataset, as it may be a mix itself
    turns: Turns

    name = "mixed 1"

    def steps(self, cursor: Cursor) -> int:
        return max(self.turns.epoch_steps - cursor.consumed, 0)

    def examples(self, cursor: Cursor, step: int, rank: int) -> Selection:
        owner, had = self.turns.turn(cursor, step)
        order = self.orders[owner]
        own_epoch, own_step = divmod(had, order.steps(Cursor()))
        selection = order.examples(Cursor(own_epoch), own_step, rank)
        return replace(selection, source=self.first_sources[owner] + selection.source)

    def advance(self, cursor: Cursor, steps: int) -> Cursor:
        return replace(cursor, consumed=cursor.consumed + steps)
