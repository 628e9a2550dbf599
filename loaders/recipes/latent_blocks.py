"""The recipe of the latent-table layout."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from loaders.fields import Field
from loaders.hashing import Draws
from loaders.recipes.base import Examples, Index, chosen, every_window, shape_codes, window_counts
from wds_tools.units import require_fraction, require_integer


@dataclass(frozen=True)
class LatentBlocks:
    """Overlapping blocks of short clips, with a caption and its embedding."""

    mode: str = "block"
    block_len: int = 4
    overlap: int = 1
    random_block: bool = True
    random_caption: bool | None = None
    primary_p: float = 0.5
    dtype: torch.dtype = torch.float32

    _plans_each_alone = True  # nothing planned for an example depends on the others

    def __post_init__(self) -> None:
        if self.mode not in ("block", "clip"):
            raise ValueError(f"mode must be 'block' or 'clip', got {self.mode!r}")
        require_integer("overlap", self.overlap, 0)
        require_integer("block_len, which exceeds overlap,", self.block_len, self.overlap + 1)
        require_fraction("primary_p", self.primary_p)

    def _blocks(self, index: Index, clips: np.ndarray) -> np.ndarray:
        return window_counts(index.table.steps(clips), self.block_len, self.block_len - self.overlap)

    def examples(self, index: Index, clips: np.ndarray) -> Examples:
        index.require(self, "latent-table", columns=["global_idx"], tensors=["latents"])
        if self.mode == "clip":
            return Examples(clips)
        counts = self._blocks(index, clips)
        if not counts.all():
            short = clips[[counts.argmin()]]
            steps, clip = index.table.steps(short)[0], index.table.ids(short)[0]
            raise ValueError(f"block_len is {self.block_len}, but clip {clip} has only {steps} steps. Shorten it.")
        return (
            Examples(clips)
            if self.random_block
            else every_window(clips, counts, self.block_len, self.block_len - self.overlap)
        )

    def shapes(self, index: Index, examples: Examples) -> list[np.ndarray]:
        return shape_codes(index.table, "latents", examples.clip, padded=self.mode == "block")

    def plan(self, index: Index, examples: Examples, draw: Draws) -> dict[str, Any]:
        table, clips = index.table, examples.clip
        latents = Field(table, clips, "latents", dtype=self.dtype)
        plan = {"latents": latents, "global_idx": np.array(table.values("global_idx", clips), np.int64)}
        if self.mode == "block":
            counts, stride = self._blocks(index, clips), self.block_len - self.overlap
            block = draw.below("block_index", counts) if self.random_block else examples.starts() // stride
            block = chosen(draw, "block_index", block, counts)
            latents.start, latents.stop = block * stride, block * stride + self.block_len
            plan |= {"block_index": block, "start": latents.start, "__window__": (latents.start, latents.stop)}
        if "caption_ids" in table.info.references:
            captions = index.shared("captions")
            rows = chosen(draw, "caption_id", self._captions(table.values("caption_ids", clips), draw), len(captions))
            plan |= {"caption_id": rows, "text": captions.values("text", rows)}
            if "emb" in captions.tensors:
                plan |= {"text_emb": Field(captions, rows, "emb"), "text_mask": Field(captions, rows, "mask")}
        return plan

    def _captions(self, lists: list[list[int] | None], draw: Draws) -> np.ndarray:
        choices = [each or [0] for each in lists]
        picks = np.zeros(len(choices), np.int64)
        if self.random_block if self.random_caption is None else self.random_caption:
            picks = draw.below("caption", np.array(list(map(len, choices)))) * (
                draw.uniform("primary") >= self.primary_p
            )
        return np.array([each[pick] for each, pick in zip(choices, picks.tolist(), strict=True)], np.int64)
