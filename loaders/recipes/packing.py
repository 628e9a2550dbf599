"""`pack=True` for any recipe: its fields become lists without padding, and the batch says where each example ends."""

from dataclasses import replace
from typing import Any

import numpy as np

from loaders.order.draws import Draws
from loaders.planning.field import Built, Field
from loaders.planning.nesting import map_nested
from loaders.recipes.base import Examples, Index, Recipe, with_own_keys


def packed_tokens(recipe: Recipe, index: Index, examples: Examples) -> np.ndarray:
    """A recipe whose `tokens` count its padding too has a `packed_tokens` that do not."""
    count = getattr(recipe, "packed_tokens", None) or getattr(recipe, "tokens", None)
    if count is None:
        raise ValueError(f"pack=True needs a recipe with a tokens() method; {recipe} has none.")
    return np.asarray(count(index, examples))


def _as_list(field: Field) -> Field:
    """Without padding, a mask says nothing, unless the field has rows that are blank."""
    if field.blank is None:
        return replace(field, as_list=True, mask=None, masks={})
    return replace(field, as_list=True)


def packed_plan(recipe: Recipe, index: Index, examples: Examples, draw: Draws, tokens: np.ndarray) -> dict[str, Any]:
    plan = getattr(recipe, "packed_plan", recipe.plan)(index, examples, draw)
    listed = {
        name: map_nested(value, Field, _as_list) if isinstance(value, Field | Built) else value
        for name, value in plan.items()
    }
    ends = tokens.cumsum(dtype=np.int64)
    own = {"cu_seqlens": np.append(0, ends).astype(np.int32), "max_seqlen": int(tokens.max())}
    return with_own_keys(listed, own)
