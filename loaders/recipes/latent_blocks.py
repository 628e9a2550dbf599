"""The recipe of the latent-table layout."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from loaders.order.draws import Draws
from loaders.planning.field import Field
from loaders.recipes.base import Examples, Index, RecipePlan
from loaders.recipes.parts.adding import TakesParts
from loaders.recipes.parts.base import Part
from loaders.recipes.toolkit import chosen, every_window, latent_tokens, shape_codes, window_counts
from wds_tools.units import require_fraction, require_integer


@dataclass(frozen=True)
class LatentBlocks(TakesParts):
    """Bora's batch: overlapping blocks of short clips, with a caption and its embedding.

    It has `latents` and `global_idx`. Blocks add `block_index` and `start`, captions add `caption_id` and `text`, and
    embeddings add `text_emb` and `text_mask`. `fetch` takes `block_index` and `caption_id`. A row of the shared table
    `captions` has `text`, `emb` and `mask`, and that of `stats` has `latents_mean` and `latents_std`.

    Args:
        mode: "block", or "clip" for whole clips.
        block_len: The steps of a block.
        overlap: How many steps a block shares with the one before it.
        random_block: Draw one block of each clip. If false, every block is an example.
        random_caption: Draw the caption; otherwise it is the clip's first. By default it follows `random_block`.
        primary_p: The probability that a drawn caption is the first. Otherwise it is drawn from all of the clip's.
        dtype: That of `latents`.
        patch: The size of a token along the last axes of the latents, such as (1, 2, 2), for `max_tokens` and `pack`.
            Without it, each place of a latent is one token.
        add: Parts from `loaders.parts`, by the name that they are to have in the batch.
    """

    plans_by_example = True

    mode: str = "block"
    block_len: int = 4
    overlap: int = 1
    random_block: bool = True
    random_caption: bool | None = None
    primary_p: float = 0.5
    dtype: torch.dtype = torch.float32
    patch: Sequence[int] | None = None
    add: Mapping[str, Part] | None = None

    def __post_init__(self) -> None:
        if self.mode not in ("block", "clip"):
            raise ValueError(f"mode must be 'block' or 'clip', got {self.mode!r}")
        require_integer("overlap", self.overlap, 0)
        require_integer("block_len, which exceeds overlap,", self.block_len, self.overlap + 1)
        require_fraction("primary_p", self.primary_p)

    @property
    def _stride(self) -> int:
        return self.block_len - self.overlap

    def _block_counts(self, index: Index, clips: np.ndarray) -> np.ndarray:
        return window_counts(index.table.steps(clips), self.block_len, self._stride)

    def examples(self, index: Index, clips: np.ndarray) -> Examples:
        index.require(self, "latent-table", columns=["global_idx"], tensors=["latents"])
        if self.mode == "clip":
            return Examples(clips)
        counts = self._block_counts(index, clips)
        if not counts.all():
            short = clips[[counts.argmin()]]
            steps = index.table.steps(short)[0]
            clip = index.table.ids(short)[0]
            raise ValueError(f"block_len is {self.block_len}, but clip {clip} has only {steps} steps. Shorten it.")
        if self.random_block:
            return Examples(clips)
        return every_window(clips, counts, self.block_len, self._stride)

    def shapes(self, index: Index, examples: Examples) -> list[np.ndarray]:
        return shape_codes(index.table, "latents", examples.clip, padded=self.mode == "block")

    def tokens(self, index: Index, examples: Examples) -> np.ndarray:
        steps = np.full(len(examples), self.block_len) if self.mode == "block" else None
        return latent_tokens(index.table, "latents", examples.clip, self.patch, steps)

    def plan(self, index: Index, examples: Examples, draw: Draws) -> dict[str, Any]:
        table, clips = index.table, examples.clip
        latents = Field(table, clips, "latents", dtype=self.dtype)
        plan = RecipePlan(latents=latents, global_idx=np.array(table.values("global_idx", clips), np.int64))
        if self.mode == "block":
            block = self._block(index, examples, draw)
            latents.start = block * self._stride
            latents.stop = latents.start + self.block_len
            plan |= {"block_index": block, "start": latents.start}
            plan.window = (latents.start, latents.stop)
        if "caption_ids" in table.info.references:
            captions = index.shared("captions")
            drawn = self._caption_rows(table.values("caption_ids", clips), draw)
            rows = chosen(draw, "caption_id", drawn, len(captions))
            plan |= {"caption_id": rows, "text": captions.values("text", rows)}
            if "emb" in captions.tensors:
                plan |= {"text_emb": Field(captions, rows, "emb"), "text_mask": Field(captions, rows, "mask")}
        return plan

    def _block(self, index: Index, examples: Examples, draw: Draws) -> np.ndarray:
        counts = self._block_counts(index, examples.clip)
        block = draw.below("block_index", counts) if self.random_block else examples.starts() // self._stride
        return chosen(draw, "block_index", block, counts)

    def _caption_rows(self, caption_ids: list[list[int] | None], draw: Draws) -> np.ndarray:
        choices = [ids or [0] for ids in caption_ids]  # row 0 is the empty caption
        is_random = self.random_block if self.random_caption is None else self.random_caption
        if not is_random:
            return np.array([ids[0] for ids in choices], np.int64)
        picks = draw.below("caption", np.array([len(ids) for ids in choices]))
        picks[draw.uniform("primary") < self.primary_p] = 0
        return np.array([ids[pick] for ids, pick in zip(choices, picks.tolist(), strict=True)], np.int64)
