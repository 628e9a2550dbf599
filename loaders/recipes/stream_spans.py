"""The recipe of the stream-cache layout."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from loaders.fields import Field
from loaders.hashing import Draws
from loaders.recipes.base import Examples, Index, shape_codes
from wds_tools.sources.stream_cache import CHUNK_FRAMES, CHUNK_LATENTS, is_flagged
from wds_tools.units import require_fraction, require_integer

_COLUMNS = ("chunks", "span_chunks", "spans", "flagged_windows", "start_frames", "start_frame_rows")
# The one length that ends inside a chunk and has a frame count of its own.
_FRAMES = {37: 124}


@dataclass(frozen=True)
class StreamSpans:
    """One example for each listed span, with a start frame drawn afresh each epoch."""

    p_start: float = 0.2
    latents: int | None = None
    with_target: bool = True

    def __post_init__(self) -> None:
        require_fraction("p_start", self.p_start)
        require_integer("latents", 1 if self.latents is None else self.latents, 1)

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
        names = [name for name in index.table.tensors if name == "duv" or name == "target" and self.with_target]
        return [codes for name in names for codes in shape_codes(index.table, name, examples.clip, padded=True)]

    def _draw(self, meta: dict[str, Any], j: int, fresh: bool, pick: float, draw: Draws) -> tuple[int, int]:
        frames, given_j, given_m = meta["start_frames"], draw.given("span_start"), draw.given("start_frame")
        if given_j is None and given_m is None:
            if fresh and (listed := sorted({*frames} & {*self._listed(meta)})):
                return (listed[int(pick * len(listed))],) * 2
        else:
            j = int(given_m if given_j is None else given_j)
        earlier = [m for m in frames if m < j] or [m for m in frames if m <= j][-1:]
        if not self._fits(meta, j):
            raise ValueError(
                f"{self._length(meta)} latents from span_start {j} do not fit a clip of {meta['chunks']} chunks."
            )
        if given_m is not None and not (given_m in frames and given_m <= j):
            raise ValueError(f"start_frame must be one of {frames} and at most span_start {j}, got {given_m}")
        return j, earlier[int(pick * len(earlier))] if given_m is None else int(given_m)

    def plan(self, index: Index, examples: Examples, draw: Draws) -> dict[str, Any]:
        table, clips = index.table, examples.clip
        if self.with_target and ("target" not in table.tensors or not all(table.has("target", clips))):
            raise ValueError(f"The clips of {table.name} have no target. Use StreamSpans(with_target=False).")
        metas = table.meta(clips, _COLUMNS)
        drawn = zip(
            metas,
            (examples.starts() // CHUNK_LATENTS).tolist(),
            draw.uniform("fresh") < self.p_start,
            draw.uniform("start_frame"),
            strict=True,
        )
        j, m = np.array([self._draw(*each, draw) for each in drawn], np.int64).T
        rows = [
            meta["start_frame_rows"][meta["start_frames"].index(frame)]
            for meta, frame in zip(metas, m.tolist(), strict=True)
        ]

        length, frames, silence = self._length(metas[0]), index.shared("start_frames"), index.shared("silence")
        window: dict[str, Any] = {"start": CHUNK_LATENTS * j, "stop": CHUNK_LATENTS * j + length}
        audio = (10 * _FRAMES.get(length, CHUNK_FRAMES * (length // CHUNK_LATENTS)) + 3) // 6
        stored_audio = int(silence.over_types("audio", lambda kind: kind.shape[-1] if kind else 0, [0])[0])
        widths = table.over_types("duv", lambda kind: kind.shape[-1] if kind else 0, clips)
        if widths.min() != widths.max():
            raise ValueError(f"duv differs in width among the clips {table.ids(clips)}. Pass bucket=True.")
        plan: dict[str, Any] = {"x": Field(table, clips, "target", **window)} if self.with_target else {}
        return plan | {
            "ref": Field(table, clips, "duv", **window, pad_to={-1: int(widths[0]) + 1}),
            "anchor": Field(frames, rows, "latents_ref_000_image"),
            "hidden": Field(frames, rows, "hidden", pad_to={0: None}, mask="hidden_mask"),
            "tags": Field(frames, rows, "tags", pad_to={0: None}),
            "audio": Field(silence, [0] * len(clips), "audio", pad_to={-1: min(audio, stored_audio)}),
            "stream_start": j == m,
            "span_start": j,
            "start_frame": m,
            "__window__": (window["start"], window["stop"]),
        }
