"""The order of an epoch's last leg: what the earlier legs have not delivered, ordered afresh."""

from collections.abc import Callable
from dataclasses import replace

import numpy as np

from loaders.examples.catalog import Catalog
from loaders.order.base import Order
from loaders.order.cursor import Batching, Cursor
from loaders.order.sampling import Items, Leftovers


def order_of_last_leg(cursor: Cursor, catalog_of: Callable[[int], Catalog]) -> Order:
    """Each earlier leg is gone through again, in arithmetic alone. `catalog_of` takes a revision."""
    assert cursor.batching
    epoch, legs = cursor.epoch, cursor.earlier_legs
    later = [(leg.revision, leg.batching) for leg in legs[1:]] + [(cursor.revision, cursor.batching)]
    catalog = catalog_of(legs[0].revision)
    order = catalog.order(legs[0].batching, cursor.variant)
    delivered = []  # as identities, which hold from one revision to another

    for number, (leg, (revision, batching)) in enumerate(zip(legs, later, strict=True), 1):
        is_delivered = order.is_delivered(epoch, leg.consumed)
        if any(each != leg.revision for each, _ in later[number - 1 :]):
            delivered.append(catalog.identities(order.items(epoch, is_delivered)))
        if revision == leg.revision:
            left = order.items(epoch, ~is_delivered)
        else:
            catalog = catalog_of(revision)
            left = _all_but(np.concatenate(delivered), catalog, batching, cursor)
        del order, is_delivered  # or two legs' lines would be in memory at once
        order = catalog.later_order(Leftovers(left.as_stored()), batching, cursor.variant, number)
    return order


def is_next_leg(start: Cursor, other: Cursor) -> bool:
    """Whether the leg that begins at `start` follows the one that began at `other`, on the same revision."""
    *earlier, last = start.earlier_legs
    before = replace(start, earlier_legs=tuple(earlier), batching=last.batching)
    return before == other and last.revision == start.revision


def order_of_next_leg(start: Cursor, catalog: Catalog, before: Order) -> Order:
    """`order_of_last_leg`, where `is_next_leg` holds and the order of the leg before is at hand."""
    assert start.batching
    left = before.items(start.epoch, ~before.is_delivered(start.epoch, start.earlier_legs[-1].consumed))
    return catalog.later_order(Leftovers(left.as_stored()), start.batching, start.variant, len(start.earlier_legs))


def _all_but(identities: np.ndarray, catalog: Catalog, batching: Batching, cursor: Cursor) -> Items:
    whole = catalog.order(batching, cursor.variant)
    items = whole.items(cursor.epoch, np.ones(whole.line.count, bool))
    return items.take(np.isin(catalog.identities(items), identities, invert=True))
