"""The recipe of the sd-scripts layout."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from loaders.order.draws import Draws
from loaders.planning.field import Built, Field
from loaders.recipes.base import Examples, Index, with_stored_tensors
from loaders.recipes.parts.adding import TakesParts
from loaders.recipes.parts.base import Part
from loaders.recipes.toolkit import dropped, latent_tokens, main_tensor, repeated, type_codes
from wds_tools.dataset.table import Table
from wds_tools.errors import DataError

_PIXELS_A_LATENT = 8
_OWN_TENSORS = ("latents", "latents_flipped", "alpha_mask", "original_size", "crop_ltrb")


@dataclass(frozen=True)
class SdLatents(TakesParts):
    """sd-scripts' batch. For one of several captions, pass `add={"captions": loaders.parts.OneOf(...)}`.

    Args:
        flip: Half the examples take the flipped latents, with their alpha mask and crop mirrored.
        repeats: A clip in a folder such as `10_cat` comes ten times an epoch, each time with its own key and draws.
        tokenizer: Turns a caption into a list of tensors, one for each text encoder. They come as `input_ids_list`.
        patch: The size of a token along the last axes of the latents, such as (1, 2, 2), for `max_tokens` and `pack`.
            Without it, each place of a latent is one token.
        regularisation: The folder of the regularisation images, within the one that was converted. Together they come
            as often as the training images.
        prior_loss_weight: What those images have in `loss_weights`.
        add: Parts from `loaders.parts`, by the name that they are to have in the batch.
    """

    flip: bool = False
    repeats: bool = True
    tokenizer: Callable[[str], Sequence[torch.Tensor]] | None = None
    patch: Sequence[int] | None = None
    regularisation: str | None = None
    prior_loss_weight: float = 1.0
    add: Mapping[str, Part] | None = None

    def examples(self, index: Index, clips: np.ndarray) -> Examples:
        index.require(
            self, "sd-scripts", columns=["caption", "repeats", "original_size", "crop_ltrb"], tensors=["latents"]
        )
        table = index.table
        if self.flip and not (can_flip := table.stores("latents_flipped", clips)).all():
            clip = table.ids(clips[~can_flip][:1])[0]
            raise DataError(f"Clip {clip} has no flipped latents. Cache it with --flip_aug, or leave flip=True out.")
        if self.regularisation is not None:
            counts = index.remembered(self, lambda: self._balanced_counts(index))
            return repeated(clips, counts[clips])
        return repeated(clips, self._counts(table, clips)) if self.repeats else Examples(clips)

    def _counts(self, table: Table, clips: np.ndarray) -> np.ndarray:
        if not self.repeats:
            return np.ones(len(clips), np.int64)
        counts = np.asarray(table.column("repeats", clips).fill_null(1))
        if counts.dtype.kind not in "iu" or counts.min() < 0:
            raise ValueError("repeats must be a column of whole numbers from 0 up. Mend it, or pass repeats=False.")
        return counts

    def _is_regularisation(self, table: Table, clips: np.ndarray) -> np.ndarray:
        if self.regularisation is None:
            return np.zeros(len(clips), bool)
        folder = f"{self.regularisation.strip('/')}/"
        return np.array([clip.startswith(folder) for clip in table.ids(clips)])

    def _balanced_counts(self, index: Index) -> np.ndarray:
        """For each clip of the split. Regularisation images come, in all, as often as the training images do."""
        table, clips = index.table, index.selected
        is_regularisation = self._is_regularisation(table, clips)
        if is_regularisation.all() or not is_regularisation.any():
            raise ValueError(
                f"regularisation={self.regularisation!r} must be a folder that has some of the clips, but not all. "
                f"Their ids look like {table.ids(clips[:1])[0]}."
            )
        own_counts = self._counts(table, clips)
        each, more = divmod(int(own_counts[~is_regularisation].sum()), int(is_regularisation.sum()))
        counts = np.ones(len(table), np.int64)
        counts[clips] = own_counts
        counts[clips[is_regularisation]] = each + (np.arange(is_regularisation.sum()) < more)
        return counts

    def main_tensor(self, index: Index, clips: np.ndarray) -> str:
        return main_tensor(index.table, clips, ["latents"])

    def shapes(self, index: Index, examples: Examples) -> list[np.ndarray]:
        codes = [type_codes(index.table, "latents", examples.clip)]
        if text := _text(index, examples.clip):
            table, rows, outputs = text
            codes += [type_codes(table, name, rows, free_axes=slice(1)) for name in outputs]
        return codes

    def tokens(self, index: Index, examples: Examples) -> np.ndarray:
        return latent_tokens(index.table, "latents", examples.clip, self.patch)

    def plan(self, index: Index, examples: Examples, draw: Draws) -> dict[str, Any]:
        table = index.table
        clips = examples.clip
        count = len(examples)
        flipped = dropped(draw, "flipped", 0.5 if self.flip else 0)
        is_regularisation = self._is_regularisation(table, clips)
        captions = table.values("caption", clips)
        crops = np.array(table.values("crop_ltrb", clips))
        sizes = [table.over_types("latents", lambda kind, axis=axis: kind.shape[axis], clips) for axis in (-2, -1)]  # type: ignore[misc]
        target_sizes = _PIXELS_A_LATENT * np.stack(sizes, axis=1)
        lefts = np.where(flipped, target_sizes[:, 1] - crops[:, 2], crops[:, 0])
        own = {
            "latents": _latents(table, clips, flipped),
            "captions": captions,
            "text_encoder_outputs_list": _text_outputs(index, clips),
            "alpha_masks": _alpha_masks(table, clips, flipped),
            "original_sizes_hw": np.array(table.values("original_size", clips))[:, ::-1].astype(np.int64),
            "crop_top_lefts": np.stack([crops[:, 1], lefts], axis=1).astype(np.int64),
            "target_sizes_hw": target_sizes,
            "flippeds": flipped.tolist(),
            "loss_weights": np.where(is_regularisation, self.prior_loss_weight, 1).astype(np.float32),
            "network_multipliers": np.ones(count, np.float32),
            "custom_attributes": [{} for _ in range(count)],
            "images": None,
            "input_ids_list": self._input_ids(captions),
        }
        added = [name for name in table.tensors if name not in _OWN_TENSORS and any(table.has(name, clips))]
        return with_stored_tensors(own, {name: Field(table, clips, name) for name in added})

    def _input_ids(self, captions: list[str]) -> Built | None:
        if self.tokenizer is None:
            return None
        by_encoder = zip(*map(self.tokenizer, captions), strict=True)
        return Built([torch.nn.utils.rnn.pad_sequence(list(ids), batch_first=True) for ids in by_encoder])


def _text(index: Index, clips: np.ndarray) -> tuple[Table, np.ndarray, list[str]] | None:
    """The shared table, each clip's row there, and the names of the outputs in the batch's order."""
    if "text" not in index.table.info.references:
        return None
    table = index.shared("text")
    rows = index.table.column("text", clips)
    if rows.null_count:
        clip = index.table.ids(clips[np.asarray(rows.is_null())][:1])[0]
        raise DataError(f"Clip {clip} has no text outputs, but others do. Leave it out with where, or drop it.")
    return table, np.asarray(rows), table.values("outputs", [0])[0]


def _text_outputs(index: Index, clips: np.ndarray) -> Built | None:
    text = _text(index, clips)
    if text is None:
        return None
    table, rows, outputs = text
    fields = []
    for name in outputs:
        is_scalar = not table.over_types(name, lambda kind: bool(kind and kind.shape), rows[:1])[0]
        fields.append(Field(table, rows, name, pad_to={} if is_scalar else {0: None}, dtype=torch.float32))
    return Built(fields)


def _latents(table: Table, clips: np.ndarray, flipped: np.ndarray) -> Field | Built:
    if flipped.all() or not flipped.any():
        return Field(table, clips, "latents_flipped" if flipped[0] else "latents", dtype=torch.float32)
    as_cached = Field(table, clips, "latents", dtype=torch.float32, blank=flipped)
    mirrored = Field(table, clips, "latents_flipped", dtype=torch.float32, blank=~flipped)
    return Built((flipped, mirrored, as_cached), _either)


def _either(parts: tuple[torch.Tensor, Any, Any]) -> Any:
    takes_first, first, second = parts
    if isinstance(first, list):  # in a packed batch
        return list(map(torch.where, takes_first, first, second))
    return torch.where(takes_first.view(-1, *[1] * (first.ndim - 1)), first, second)


def _alpha_masks(table: Table, clips: np.ndarray, flipped: np.ndarray) -> Field | Built | None:
    if not table.stores("alpha_mask", clips).any():
        return None
    masks = Field(table, clips, "alpha_mask", pad_value=1, dtype=torch.float32, optional=True)
    return Built((flipped, masks), _mirrored) if flipped.any() else masks


def _mirrored(parts: tuple[torch.Tensor, Any]) -> Any:
    flipped, masks = parts
    mirrored = [each.flip(-1) for each in masks] if isinstance(masks, list) else masks.flip(-1)
    return _either((flipped, mirrored, masks))
