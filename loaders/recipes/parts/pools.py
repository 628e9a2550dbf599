"""Which clips each clip may have as its partner. Both kinds take memory and time in proportion to the split."""

from dataclasses import dataclass, replace
from typing import Any, Protocol

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from wds_tools.dataset.table import Table
from wds_tools.errors import DataError

_NO_CLIP = -1
_SEVERAL_CLIPS = -2


class Pool(Protocol):
    """Clips are rows of the split's table."""

    def counts(self, clips: np.ndarray) -> np.ndarray:
        """How many partners each has."""

    def at(self, clips: np.ndarray, numbers: np.ndarray) -> np.ndarray:
        """For each clip, its partner of that number."""

    def most(self, clips: np.ndarray, partners: np.ndarray, values: np.ndarray) -> np.ndarray:
        """For each clip, at least the greatest of the `values` that go with its `partners`. None is negative."""


def _greatest_by(places: np.ndarray, values: np.ndarray, count: int) -> np.ndarray:
    greatest = np.zeros(count, np.int64)
    np.maximum.at(greatest, places, values)
    return greatest


def _plain_column(table: Table, name: str) -> Any:
    values = table.column(name, np.arange(len(table)))
    if pa.types.is_nested(values.type):
        raise ValueError(f"A partner is found by one value for each clip, but {name} holds {values.type}.")
    return values.cast(pa.large_string()) if pa.types.is_null(values.type) else values


@dataclass(frozen=True)
class _ByValue:
    group_of: np.ndarray  # for each clip. The last group is for those without a value, and has no members
    members: np.ndarray  # the clips that may be partners, group after group
    edges: np.ndarray  # of the groups there
    place_of: np.ndarray  # for each clip, its place there, or _NO_CLIP

    def counts(self, clips: np.ndarray) -> np.ndarray:
        groups = self.group_of[clips]
        return self.edges[groups + 1] - self.edges[groups] - (self.place_of[clips] != _NO_CLIP)

    def at(self, clips: np.ndarray, numbers: np.ndarray) -> np.ndarray:
        places = self.edges[self.group_of[clips]] + numbers
        own = self.place_of[clips]
        return self.members[places + ((own != _NO_CLIP) & (places >= own))]

    def most(self, clips: np.ndarray, partners: np.ndarray, values: np.ndarray) -> np.ndarray:
        return _greatest_by(self.group_of[partners], values, len(self.edges))[self.group_of[clips]]


def pool_by_value(table: Table, column: str, is_usable: np.ndarray) -> Pool:
    encoded = _plain_column(table, column).dictionary_encode()
    group_count = len(encoded.dictionary)
    group_of = np.asarray(encoded.indices.fill_null(group_count))
    usable = np.flatnonzero(is_usable & (group_of < group_count))
    members = usable[group_of[usable].argsort(kind="stable")]
    edges = np.append(0, np.bincount(group_of[members], minlength=group_count + 1).cumsum())
    place_of = np.full(len(table), _NO_CLIP)
    place_of[members] = np.arange(len(members))
    return _ByValue(group_of, members, edges, place_of)


@dataclass(frozen=True)
class ById:
    partner_of: np.ndarray  # for each clip: a clip, _NO_CLIP or _SEVERAL_CLIPS

    def partners_of(self, clips: np.ndarray, table: Table, column: str) -> np.ndarray:
        """Each once, in rising order. It refuses a clip whose id names no one clip."""
        partners = self.partner_of[clips]
        if len(odd := clips[partners < 0][:1]):
            names = "no clip" if self.partner_of[odd[0]] == _NO_CLIP else "several clips"
            raise DataError(
                f"The {column} of clip {table.ids(odd)[0]} is {table.values(column, odd)[0]!r}, which names {names} "
                f"of {table.name}. A partner must be in the same split. Leave the clip out with where, or drop it."
            )
        return np.flatnonzero(np.bincount(partners))

    def among(self, is_usable: np.ndarray) -> "ById":
        has_one = (self.partner_of >= 0) & is_usable[np.maximum(self.partner_of, 0)]
        return replace(self, partner_of=np.where(has_one, self.partner_of, _NO_CLIP))

    def counts(self, clips: np.ndarray) -> np.ndarray:
        return (self.partner_of[clips] >= 0).astype(np.int64)

    def at(self, clips: np.ndarray, numbers: np.ndarray) -> np.ndarray:
        return self.partner_of[clips]

    def most(self, clips: np.ndarray, partners: np.ndarray, values: np.ndarray) -> np.ndarray:
        return _greatest_by(partners, values, len(self.partner_of))[self.partner_of[clips]]


def pool_by_id(table: Table, column: str) -> ById:
    wanted = _plain_column(table, column).cast(pa.large_string())
    ids = table.clip_column("clip")
    # One pass over both: an id that comes again, or a wanted one, gets the place of its first clip.
    first_places = np.asarray(pc.index_in(pa.concat_arrays([ids, wanted]), ids).fill_null(_NO_CLIP))
    of_ids, partner_of = np.split(first_places.astype(np.int64), [len(ids)])
    is_repeated = np.append(np.bincount(of_ids, minlength=len(ids)) > 1, False)
    return ById(np.where(is_repeated[partner_of], _SEVERAL_CLIPS, partner_of))
