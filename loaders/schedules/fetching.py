"""`fetch`: finding one example by its clip's id or by its key."""

import dataclasses
from typing import Any

import numpy as np
import pyarrow.compute as pc

from loaders.recipes.base import Examples
from loaders.schedules.catalog import REPEAT_MARK, Catalog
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


def _row_with_id(table: Table, clip: str) -> int | None:
    rows = table.rows_where("clip", lambda ids: pc.equal(ids, clip))
    if len(rows) > 1:
        raise ValueError(f"{len(rows)} clips have the id {clip!r}. Fetch one by its key: {some(table.keys(rows))}.")
    return rows[0] if rows else None


def _row_with_key(table: Table, key: str) -> int:
    """The clip that the key's stem belongs to, whatever its span."""
    if parts := split_key(key.partition(REPEAT_MARK)[0]):
        stem = parts[0]
        for row in table.rows_where("key", lambda keys: pc.starts_with(keys, f"{stem}__000000-")):
            if stem_of(table.keys([row])[0]) == stem:
                return row
    raise ValueError(f"The {table.name} split has no clip or key {key!r}. See clips(), or try another split.")


def plan_fetch(catalog: Catalog, wanted: str, epoch: int, given: dict[str, Any]) -> dict[str, Any]:
    """The plan for the example whose key is `wanted`, or else for the first example of the clip that it names."""
    table = catalog.index.table
    recipe, draws = _with_options(catalog.settings.recipe, given)
    row = _row_with_id(table, wanted)
    is_key = row is None
    rows = np.array([_row_with_key(table, wanted) if is_key else row])

    candidates = recipe.examples(catalog.index, rows)
    keys = catalog.keys(candidates)
    if wanted in keys:
        example = candidates.take(np.array([keys.index(wanted)]))
    elif is_key and not table.rows_where("key", lambda stored: pc.equal(stored, wanted)):
        raise ValueError(f"{wanted} is no example of this recipe, which has: {some(keys, 5) or 'none'} for that clip.")
    elif keys:
        example = candidates.take(np.array([0]))
    else:
        example = Examples(rows)
    return catalog.plan_chosen(example, epoch, recipe, draws)
