"""Parts, which add a few keys to a recipe's batch, and small functions for a recipe or a part of your own."""

from loaders.recipes.parts.base import Host, Part, Window
from loaders.recipes.parts.during import During
from loaders.recipes.parts.one_of import OneOf
from loaders.recipes.parts.partner import Partner
from loaders.recipes.parts.seed import Seed
from loaders.recipes.parts.steps import Steps
from loaders.recipes.toolkit import column, dropped, joined_rows, padded, patch_tokens, reference_steps, shape_codes

__all__ = [
    "During",
    "Host",
    "OneOf",
    "Part",
    "Partner",
    "Seed",
    "Steps",
    "Window",
    "column",
    "dropped",
    "joined_rows",
    "padded",
    "patch_tokens",
    "reference_steps",
    "shape_codes",
]
