"""`pack=True` for any recipe: its fields become lists without padding, and the batch says where each example ends."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import accumulate

import numpy as np

from loaders.order.draws import Draws
from loaders.planning.bounds import ForEachBatch
from loaders.planning.field import Built, Field
from loaders.planning.nesting import map_nested
from loaders.recipes.base import Examples, Index, RecipePlan, with_own_keys
from loaders.recipes.recipe import Recipe


def _as_list(field: Field) -> Field:
    """Without padding, a mask says nothing, unless the field has rows that are blank."""
    if field.blank is None:
        return replace(field, as_list=True, mask=None, masks={})
    return replace(field, as_list=True)


def _ends(counts: np.ndarray) -> np.ndarray:
    return np.fromiter(accumulate(counts.tolist(), initial=0), np.int32)


def packed_plan(
    recipe: Recipe, index: Index, examples: Examples, draw: Draws, tokens: Sequence[np.ndarray]
) -> RecipePlan:
    """`tokens` has the counts of each batch's examples."""
    plan = RecipePlan.of(recipe.packed_plan(index, examples, draw))
    listed = {
        name: map_nested(value, Field, _as_list) if isinstance(value, Field | Built) else value
        for name, value in plan.items()
    }
    if plan.tokens is not None:
        tokens = np.split(plan.tokens, np.cumsum([len(counts) for counts in tokens[:-1]], dtype=np.int64))
    own = {
        "cu_seqlens": ForEachBatch([_ends(counts) for counts in tokens]),
        "max_seqlen": ForEachBatch([max(counts.tolist()) for counts in tokens]),
    }
    return plan.with_values(with_own_keys(listed, own))
