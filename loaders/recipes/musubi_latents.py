"""The recipe of the musubi layout."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from loaders.order.draws import Draws
from loaders.planning.field import Field
from loaders.recipes.base import Examples, Index, RecipePlan
from loaders.recipes.parts.adding import TakesParts
from loaders.recipes.parts.base import Part
from loaders.recipes.toolkit import latent_tokens, main_tensor, type_codes
from wds_tools.dataset.table import Table

_VARLEN = "varlen_"


def _tables(index: Index, clips: np.ndarray) -> list[tuple[Table, np.ndarray]]:
    """The clips' own rows, and those of their texts."""
    return [(index.table, clips), (index.shared("text"), np.asarray(index.table.column("text", clips)))]


@dataclass(frozen=True)
class MusubiLatents(TakesParts):
    """musubi-tuner's batch: every tensor of a latent file and of its text file.

    A key lacks its name's shape and dtype, so `latents_21x60x104_bfloat16` is `latents`. A `varlen_` tensor is a list
    of unpadded tensors, and `timesteps` is None. The clips' ids are under `clip_`, because Wan reads a tensor named
    `clip`. The metadata is the header, `stem`, `frame_start` and `caption`.

    Args:
        patch: The size of a token along the last axes of the latents, such as (1, 2, 2), for `max_tokens` and `pack`.
            Without it, each place of a latent is one token.
        add: Parts from `loaders.parts`, by the name that they are to have in the batch.
    """

    plans_by_example = True

    patch: Sequence[int] | None = None
    add: Mapping[str, Part] | None = None

    def examples(self, index: Index, clips: np.ndarray) -> Examples:
        index.require(self, "musubi", columns=["text", "frame_start"])
        return Examples(clips)

    def main_tensor(self, index: Index, clips: np.ndarray) -> str:
        return main_tensor(index.table, clips, ["latents"])

    def shapes(self, index: Index, examples: Examples) -> list[np.ndarray]:
        codes = []
        for table, rows in _tables(index, examples.clip):
            for name in table.tensors:
                free_axes = slice(None) if name.startswith(_VARLEN) else slice(0)
                codes.append(type_codes(table, name, rows, free_axes=free_axes))
        return codes

    def tokens(self, index: Index, examples: Examples) -> np.ndarray:
        return latent_tokens(index.table, self.main_tensor(index, examples.clip), examples.clip, self.patch)

    def plan(self, index: Index, examples: Examples, draw: Draws) -> dict[str, Any]:
        plan = RecipePlan()
        has_tensor_named_clip = False
        for table, rows in _tables(index, examples.clip):
            has_tensor_named_clip |= not {"clip", f"{_VARLEN}clip"}.isdisjoint(table.tensors)
            for name in table.tensors:
                if any(table.has(name, rows)):
                    plan[name.removeprefix(_VARLEN)] = Field(table, rows, name, as_list=name.startswith(_VARLEN))
        plan.setdefault("timesteps", None)
        plan.id_keys = ["clip_"] if has_tensor_named_clip else ["clip", "clip_"]
        return plan
