"""`pack=True` for any recipe: its fields become lists without padding, and the batch says where each example ends."""

from dataclasses import replace

import numpy as np

from loaders.order.draws import Draws
from loaders.planning.field import Built, Field
from loaders.planning.nesting import map_nested
from loaders.recipes.base import Examples, Index, Plan, with_own_keys
from loaders.recipes.recipe import Recipe


def _as_list(field: Field) -> Field:
    """Without padding, a mask says nothing, unless the field has rows that are blank."""
    if field.blank is None:
        return replace(field, as_list=True, mask=None, masks={})
    return replace(field, as_list=True)


def packed_plan(recipe: Recipe, index: Index, examples: Examples, draw: Draws, tokens: np.ndarray) -> Plan:
    plan = Plan.of(recipe.packed_plan(index, examples, draw))
    listed = {
        name: map_nested(value, Field, _as_list) if isinstance(value, Field | Built) else value
        for name, value in plan.items()
    }
    ends = tokens.cumsum(dtype=np.int64)
    own = {"cu_seqlens": np.append(0, ends).astype(np.int32), "max_seqlen": int(tokens.max())}
    return plan.with_values(with_own_keys(listed, own))
