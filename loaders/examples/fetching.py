"""`fetch`: finding examples by their clips' ids or by their keys."""

import dataclasses
import re
import warnings
from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from loaders.examples.catalog import REPEAT_MARK, Catalog
from loaders.recipes.base import Examples, LeftOutWarning
from loaders.recipes.recipe import Recipe, completed
from wds_tools.dataset.table import Table
from wds_tools.format.keys import split_key, stem_of
from wds_tools.units import some


def _with_options(recipe: Any, given: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
    """The recipe with those of `given` that are its options, and the rest of them, which are draws."""
    if not dataclasses.is_dataclass(type(recipe)):
        return recipe, given
    names = {field.name for field in dataclasses.fields(recipe)}
    options = {name: value for name, value in given.items() if name in names}
    draws = {name: value for name, value in given.items() if name not in names}
    return dataclasses.replace(recipe, **options), draws


def _rows_by_id(table: Table, names: Sequence[str]) -> dict[str, int]:
    """Those of `names` that are ids of clips. One pass over the index finds them all."""
    rows = table.rows_where("clip", lambda ids: pc.is_in(ids, pa.array(names, pa.large_string())))
    ids = table.ids(np.array(rows, np.int64))
    for clip, count in Counter(ids).items():
        if count > 1:
            keys = table.keys([row for row, each in zip(rows, ids, strict=True) if each == clip])
            raise ValueError(f"{count} clips have the id {clip!r}. Fetch one by its key: {some(keys)}.")
    return dict(zip(ids, rows, strict=True))


def _row_with_key(table: Table, key: str) -> int:
    """The clip that the key's stem belongs to, whatever its span."""
    stored_key = key.partition(REPEAT_MARK)[0]
    if parts := split_key(stored_key):
        stem = parts[0]
        for row in table.rows_where("key", lambda keys: pc.starts_with(keys, f"{stem}__000000-")):
            if stem_of(table.keys([row])[0]) == stem:
                return row
        for row in table.rows_where("key", lambda keys: pc.equal(keys, stem)):  # an adopted sample's key has no span
            return row
    for row in table.rows_where("key", lambda keys: pc.equal(keys, stored_key)):  # as in adopted tars
        return row
    raise ValueError(f"The {table.name} split has no clip or key {key!r}. See clips(), or try another split.")


def _without_copy(catalog: Catalog, key: str) -> tuple[str, int]:
    """With weights, the number in a key also counts the copies of its example."""
    span_key, _, number = key.partition(REPEAT_MARK)
    if catalog.settings.weights is None or not re.fullmatch("[0-9]{1,18}", number):
        return key, 0
    copy, repeat = divmod(int(number), catalog.repeats_a_copy)
    return f"{span_key}{REPEAT_MARK}{repeat}" if repeat else span_key, copy


def _find(catalog: Catalog, recipe: Recipe, wanted: str, row: int | None) -> tuple[Examples, int]:
    """The example whose key is `wanted`, or else the first one of the clip that it names; and which copy of it."""
    table = catalog.index.table
    is_key = row is None
    rows = np.array([_row_with_key(table, wanted) if is_key else row])
    key, copy = _without_copy(catalog, wanted) if is_key else (wanted, 0)

    with warnings.catch_warnings():
        warnings.simplefilter("ignore", LeftOutWarning)  # planning refuses such a clip
        candidates = recipe.examples(catalog.index, rows)
    keys = catalog.keys(candidates)
    if key in keys:
        return candidates.take(np.array([keys.index(key)])), copy
    if is_key and not table.rows_where("key", lambda stored: pc.equal(stored, wanted)):
        raise ValueError(f"{wanted} is no example of this recipe, which has: {some(keys, 5) or 'none'} for that clip.")
    if keys:
        return candidates.take(np.array([0])), 0
    return Examples(rows), 0


def _joined(table: Table, found: Sequence[Examples]) -> Examples:
    """A column that none of them has stays None, as a recipe may tell whole clips by that."""

    def column(name: str, of: Callable[[Examples], np.ndarray]) -> np.ndarray | None:
        if all(getattr(each, name) is None for each in found):
            return None
        return np.concatenate([of(each) for each in found])

    return Examples(
        clip=np.concatenate([each.clip for each in found]),
        start=column("start", Examples.starts),
        stop=column("stop", lambda each: each.stops(table)),
        repeat=column("repeat", lambda each: np.zeros(1, np.int64) if each.repeat is None else each.repeat),
    )


def plan_fetch(catalog: Catalog, wanted: Sequence[str], epoch: int, given: dict[str, Any]) -> dict[str, Any]:
    """The plan for a batch of the examples that these ids and keys name."""
    if not wanted:
        raise ValueError("fetch needs at least one clip id or key.")
    table = catalog.index.table
    changed, draws = _with_options(catalog.settings.recipe, given)
    recipe = completed(changed)
    recipe.check_batch_size(len(wanted))
    rows = _rows_by_id(table, wanted)
    found, copies = zip(*(_find(catalog, recipe, name, rows.get(name)) for name in wanted), strict=True)
    return catalog.plan_chosen(_joined(table, found), np.array(copies), epoch, recipe, draws)
