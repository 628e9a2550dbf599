"""The recipe of the teacher-latents layout."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from loaders.order.draws import Draws
from loaders.planning.field import Field
from loaders.recipes.base import Examples, Index
from loaders.recipes.parts.adding import TakesParts
from loaders.recipes.parts.base import Part
from loaders.recipes.toolkit import latent_tokens, shape_codes
from wds_tools.units import require_integer


@dataclass(frozen=True)
class TeacherLatents(TakesParts):
    """LiveWan's batch: `latents` and `text_embedding` as float32, with `prompt_idx` and `prompt`.

    A row of the shared table `prompts` has `pos` and `prompt`, and that of `negative` has `neg`.

    Args:
        frames: Cut the latents to their first so many steps.
        patch: The size of a token along the last axes of the latents, such as (1, 2, 2), for `max_tokens` and `pack`.
            Without it, each place of a latent is one token.
        add: Parts from `loaders.parts`, by the name that they are to have in the batch.
    """

    plans_by_example = True

    frames: int | None = None
    patch: Sequence[int] | None = None
    add: Mapping[str, Part] | None = None

    def __post_init__(self) -> None:
        if self.frames is not None:
            require_integer("frames", self.frames, 1)

    def examples(self, index: Index, clips: np.ndarray) -> Examples:
        index.require(self, "teacher-latents", columns=["prompt_idx"], tensors=["latents"])
        return Examples(clips)

    def shapes(self, index: Index, examples: Examples) -> list[np.ndarray]:
        steps = index.table.steps(examples.clip).clip(0, self.frames)
        return [*shape_codes(index.table, "latents", examples.clip, padded=True), steps]

    def tokens(self, index: Index, examples: Examples) -> np.ndarray:
        steps = index.table.steps(examples.clip).clip(0, self.frames)
        return latent_tokens(index.table, "latents", examples.clip, self.patch, steps)

    def plan(self, index: Index, examples: Examples, draw: Draws) -> dict[str, Any]:
        prompts = index.shared("prompts")
        rows = np.array(index.table.values("prompt_idx", examples.clip), np.int64)
        return {
            "latents": Field(index.table, examples.clip, "latents", stop=self.frames, dtype=torch.float32),
            "text_embedding": Field(prompts, rows, "pos", dtype=torch.float32),
            "prompt_idx": rows,
            "prompt": prompts.values("prompt", rows),
        }
