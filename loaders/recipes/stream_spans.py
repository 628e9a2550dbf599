"""The recipe of the stream-cache layout."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from loaders.order.draws import Draws
from loaders.planning.field import Built, Field
from loaders.recipes.base import Examples, Index, RecipePlan
from loaders.recipes.parts.adding import TakesParts
from loaders.recipes.parts.base import Part
from loaders.recipes.toolkit import latent_tokens, shape_codes
from wds_tools.dataset.table import Rows, Table
from wds_tools.sources.stream_cache import CHUNK_FRAMES, CHUNK_LATENTS, is_flagged
from wds_tools.units import require_fraction, require_integer

_COLUMNS = ("chunks", "span_chunks", "spans", "flagged_windows", "start_frames", "start_frame_rows")
# The one length that ends inside a chunk and has a frame count of its own.
_FRAMES = {37: 124}


def _widths(table: Table, tensor: str, rows: Rows) -> list[int]:
    """The size of the tensor's last axis in each row."""
    return list(table.over_types(tensor, lambda found: found.shape[-1] if found else 0, rows).tolist())


def _each_one_wider(references: list[torch.Tensor]) -> list[torch.Tensor]:
    return [torch.nn.functional.pad(each, (0, 1)) for each in references]


def _audio_frames(latents: int) -> int:
    """There are 10 audio frames to 6 video frames, rounded."""
    video_frames = _FRAMES.get(latents, CHUNK_FRAMES * (latents // CHUNK_LATENTS))
    return (10 * video_frames + 3) // 6


@dataclass(frozen=True)
class StreamSpans(TakesParts):
    """rtcwm's batch: an example for each listed span, which begins at chunk j, with a start frame m drawn before it.

    - `x` and `ref` are `target` and `duv` from latent 5j on, and `ref` gains a column of zeros.
    - `anchor`, `hidden`, `tags` and `hidden_mask` are those of start frame m, padded with zeros to the batch's longest.
    - `audio` is the start of the silence: 170 frames for 30 latents, and 207 for 37.
    - `span_start`, `start_frame` and `stream_start` are j, m, and whether they are equal. `fetch` takes the first two,
      listed or not.

    Args:
        p_start: The probability that an example becomes a span that begins at a start frame.
        latents: The window's length, by default 30. With more, only the spans remain whose longer window fits and is
            not flagged.
        with_target: If false, there is no `x`.
        patch: The size of a token along the last axes of the latents, such as (1, 2, 2), for `max_tokens` and `pack`.
            Without it, each place of a latent is one token.
        add: Parts from `loaders.parts`, by the name that they are to have in the batch.
    """

    plans_by_example = True

    p_start: float = 0.2
    latents: int | None = None
    with_target: bool = True
    patch: Sequence[int] | None = None
    add: Mapping[str, Part] | None = None

    def __post_init__(self) -> None:
        require_fraction("p_start", self.p_start)
        if self.latents is not None:
            require_integer("latents", self.latents, 1)

    def _length(self, meta: dict[str, Any]) -> int:
        return int(self.latents or CHUNK_LATENTS * meta["span_chunks"])

    def _fits(self, meta: dict[str, Any], j: int) -> bool:
        return bool(j >= 0 and CHUNK_LATENTS * j + self._length(meta) <= CHUNK_LATENTS * meta["chunks"])

    def _listed(self, meta: dict[str, Any]) -> list[int]:
        if self.latents is None:
            return list(meta["spans"])
        frames = _FRAMES.get(self.latents) or CHUNK_FRAMES * -(-self.latents // CHUNK_LATENTS)
        return [
            j
            for j in meta["spans"]
            if self._fits(meta, j) and not is_flagged(meta["flagged_windows"], CHUNK_FRAMES * j, frames)
        ]

    def examples(self, index: Index, clips: np.ndarray) -> Examples:
        index.require(self, "stream-cache", columns=_COLUMNS)
        metas = index.table.meta(clips, _COLUMNS)
        listed = list(map(self._listed, metas))
        start = CHUNK_LATENTS * np.array([j for spans in listed for j in spans], np.int64)
        return Examples(np.repeat(clips, list(map(len, listed))), start, start + self._length(metas[0]))

    def shapes(self, index: Index, examples: Examples) -> list[np.ndarray]:
        read = ("target", "duv") if self.with_target else ("duv",)
        codes = []
        for name in index.table.tensors:
            if name in read:
                codes += shape_codes(index.table, name, examples.clip, padded=True)
        return codes

    def tokens(self, index: Index, examples: Examples) -> np.ndarray:
        steps = examples.stops(index.table) - examples.starts()
        return latent_tokens(index.table, "target" if self.with_target else "duv", examples.clip, self.patch, steps)

    def _span_and_frame(
        self, meta: dict[str, Any], j: int, fresh: bool, pick: float, given_j: Any, given_m: Any
    ) -> tuple[int, int]:
        """Span j and start frame m, in chunks. `fresh` asks for a span that begins at a start frame."""
        frames = meta["start_frames"]
        if given_j is not None or given_m is not None:
            j = int(given_m if given_j is None else given_j)
        elif fresh and (stream_starts := sorted(set(frames) & set(self._listed(meta)))):
            m = stream_starts[int(pick * len(stream_starts))]
            return m, m

        if not self._fits(meta, j):
            raise ValueError(
                f"{self._length(meta)} latents from span_start {j} do not fit a clip of {meta['chunks']} chunks."
            )
        if given_m is None:
            earlier = [m for m in frames if m < j] or [m for m in frames if m == j]
            return j, earlier[int(pick * len(earlier))]
        if given_m not in frames or given_m > j:
            raise ValueError(f"start_frame must be one of {frames} and at most span_start {j}, got {given_m}")
        return j, int(given_m)

    def _draw(self, metas: list[dict[str, Any]], examples: Examples, draw: Draws) -> np.ndarray:
        """Two rows: each example's j, and its m."""
        listed_spans = (examples.starts() // CHUNK_LATENTS).tolist()
        are_fresh = draw.uniform("fresh") < self.p_start
        picks = draw.uniform("start_frame")
        given_spans = draw.given_each("span_start") or [None] * len(metas)
        given_frames = draw.given_each("start_frame") or [None] * len(metas)
        drawn = map(self._span_and_frame, metas, listed_spans, are_fresh, picks, given_spans, given_frames)
        return np.array(list(drawn)).T

    def plan(self, index: Index, examples: Examples, draw: Draws) -> dict[str, Any]:
        widths = set(_widths(index.table, "duv", examples.clip))
        if len(widths) > 1:
            raise ValueError(
                f"duv differs in width among the clips {index.table.ids(examples.clip)}. Pass bucket=True."
            )
        plan = self._unpadded_plan(index, examples, draw)
        plan["ref"].pad_to = {-1: widths.pop() + 1}
        return plan

    def packed_plan(self, index: Index, examples: Examples, draw: Draws) -> dict[str, Any]:
        plan = self._unpadded_plan(index, examples, draw)
        plan["ref"] = Built(plan["ref"], _each_one_wider)
        return plan

    def _unpadded_plan(self, index: Index, examples: Examples, draw: Draws) -> RecipePlan:
        table, clips = index.table, examples.clip
        if self.with_target and ("target" not in table.tensors or not all(table.has("target", clips))):
            raise ValueError(f"The clips of {table.name} have no target. Use StreamSpans(with_target=False).")
        metas = table.meta(clips, _COLUMNS)
        j, m = self._draw(metas, examples, draw)
        length = self._length(metas[0])
        start = CHUNK_LATENTS * j
        stop = start + length
        frames = index.shared("start_frames")
        frame_rows = []
        for meta, frame in zip(metas, m.tolist(), strict=True):
            frame_rows.append(meta["start_frame_rows"][meta["start_frames"].index(frame)])
        silence = index.shared("silence")
        audio_frames = min(_audio_frames(length), *_widths(silence, "audio", [0]))

        plan = RecipePlan()
        plan.window = (start, stop)
        if self.with_target:
            plan["x"] = Field(table, clips, "target", start=start, stop=stop)
        plan |= {
            "ref": Field(table, clips, "duv", start=start, stop=stop),
            "anchor": Field(frames, frame_rows, "latents_ref_000_image"),
            "hidden": Field(frames, frame_rows, "hidden", pad_to={0: None}, mask="hidden_mask"),
            "tags": Field(frames, frame_rows, "tags", pad_to={0: None}),
            "audio": Field(silence, [0] * len(clips), "audio", pad_to={-1: audio_frames}),
            "stream_start": j == m,
            "span_start": j,
            "start_frame": m,
        }
        return plan
