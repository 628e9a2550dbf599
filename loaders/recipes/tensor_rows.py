"""The recipe of the arrow-rows layout."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from loaders.order.draws import Draws
from loaders.planning.field import Field
from loaders.recipes.base import Examples, Index, with_stored_tensors
from loaders.recipes.parts.adding import TakesParts
from loaders.recipes.parts.base import Part
from loaders.recipes.toolkit import checked_patch, main_tensor, patch_tokens, shape_codes, time_axis, whole_lengths
from wds_tools.dataset.table import Table
from wds_tools.errors import DataError
from wds_tools.names import renamed_apart
from wds_tools.units import require_fraction, require_integer, some

_LATENT = "vae_latent"
_TEXT = "text_embedding"
_SECOND_TEXT = "text_embedding_2"
_MASKS = {_TEXT: "text_attention_mask", _SECOND_TEXT: "text_attention_mask_2"}
_TOKENS = (*_MASKS, "text_token_tags")


def _with_prompt(meta: dict[str, Any]) -> dict[str, Any]:
    """FastVideo's trainers read the caption as `prompt`."""
    if "caption" not in meta:
        return meta
    return renamed_apart(["prompt"], meta) | {"prompt": meta["caption"]}


@dataclass(frozen=True)
class TensorRows(TakesParts):
    """FastVideo's batch: one example a row, with text padded and masked, and other tensors stacked.

    `text_embedding`, `text_embedding_2` and `text_token_tags` are the text. `text_attention_mask` and
    `text_attention_mask_2` are float32, with 1 for a real token. `info_list` has each row's metadata with `prompt`, and
    `caption_text` its caption. A tensor that is absent from a whole batch is bfloat16 [B, 0], but `text_embedding_2`
    and its mask are left out.

    Args:
        text_length: The text is padded with zeros or cut to this. None pads to the batch's longest.
        max_text_length: A longer text is an error when the dataset is made.
        cfg_rate: The probability that a row's text embeddings are zeroed, as `cfg_dropped` tells and `fetch` takes.
            FastVideo drops the same rows in each epoch, and we do not. It is refused if no text embedding is read.
        columns: The tensors to read. The others cost no I/O.
        pad: Tensors to pad with zeros along their time axis, or else axis 0. Each gains NAME_length.
        patch: The size of a token along the last axes of `vae_latent`, for `max_tokens` and `pack`.
        add: Parts from `loaders.parts`, by the name that they are to have in the batch.
    """

    plans_by_example = True

    text_length: int | None = 512
    max_text_length: int | None = None
    cfg_rate: float = 0.0
    columns: Sequence[str] | None = None
    pad: Sequence[str] = ()
    patch: Sequence[int] | None = None
    add: Mapping[str, Part] | None = None

    def __post_init__(self) -> None:
        for option in ("text_length", "max_text_length"):
            if getattr(self, option) is not None:
                require_integer(option, getattr(self, option), 1)
        require_fraction("cfg_rate", self.cfg_rate)
        if self.patch is not None:
            object.__setattr__(self, "patch", checked_patch(self.patch))
        for option in ("columns", "pad"):
            names = getattr(self, option)
            if names is not None:
                object.__setattr__(self, option, (names,) if isinstance(names, str) else tuple(names))

    def _names(self, table: Table) -> Sequence[str]:
        return table.tensors if self.columns is None else self.columns

    def examples(self, index: Index, clips: np.ndarray) -> Examples:
        """What can be refused is refused now, on every rank, and not hours into an epoch on one of them."""
        table = index.table
        for name in (*self._names(table), *self.pad):
            table.stored(name)  # refuses a name that the table lacks
        texts = [name for name in _MASKS if name in self._names(table)]
        if self.patch:
            patch_tokens(table, _LATENT, clips[:1], self.patch)  # refuses what does not fit
        if self.cfg_rate:
            self._require_text(table, texts)
        if self.max_text_length:
            for name in texts:
                self._check_text_length(table, name, clips)
        return Examples(clips)

    def _require_text(self, table: Table, texts: list[str]) -> None:
        every_clip = np.arange(len(table))
        if not any(table.over_types(name, bool, every_clip).any() for name in texts):
            raise ValueError(
                f"cfg_rate={self.cfg_rate} would do nothing: it zeroes {_TEXT} and {_SECOND_TEXT}, but the tensors "
                f"that are read are {some(self._names(table)) or 'none'}. Leave cfg_rate out, or store the text "
                f"as {_TEXT}."
            )

    def _check_text_length(self, table: Table, name: str, clips: np.ndarray) -> None:
        lengths = table.lengths(name, clips, 0)
        if lengths.max() > self.max_text_length:
            longest = table.ids(clips[[lengths.argmax()]])[0]
            raise DataError(
                f"Clip {longest} has {lengths.max()} tokens of {name}, over the max_text_length of "
                f"{self.max_text_length}. Raise the limit, or leave the row out with where."
            )

    def shapes(self, index: Index, examples: Examples) -> list[np.ndarray]:
        codes = []
        for name in self._names(index.table):
            if name != _SECOND_TEXT:  # a missing one counts as empty, so it fits any batch
                codes += shape_codes(index.table, name, examples.clip, padded=name in (*_TOKENS, *self.pad))
        return codes

    def tokens(self, index: Index, examples: Examples) -> np.ndarray:
        if self.patch:
            return patch_tokens(index.table, _LATENT, examples.clip, self.patch)
        if not self.pad:
            raise ValueError("max_tokens counts by TensorRows(patch=...), or along the tensors in pad=[...]. Give one.")
        lengths = [whole_lengths(index.table, name, examples.clip) for name in self.pad]
        return np.max(lengths, axis=0).astype(np.int64)

    def packed_tokens(self, index: Index, examples: Examples) -> np.ndarray:
        if not self.patch and (texts := [name for name in self.pad if name in _TOKENS]):
            raise ValueError(f"pack=True cannot count by {texts[0]}, which text_length cuts. Take it out of pad.")
        return self.tokens(index, examples)

    def main_tensor(self, index: Index, clips: np.ndarray) -> str:
        return main_tensor(index.table, clips, [_LATENT, *(self.columns or ())])

    def _dropped(self, count: int, draw: Draws) -> np.ndarray:
        given = draw.given_each("cfg_dropped")
        if given is None and self.cfg_rate:
            return draw.uniform("cfg_dropped") < self.cfg_rate
        return np.zeros(count, bool) if given is None else np.array(given, bool)

    def plan(self, index: Index, examples: Examples, draw: Draws) -> dict[str, Any]:
        table, rows = index.table, examples.clip
        dropped = self._dropped(len(rows), draw)
        tensors: dict[str, Any] = {}
        for name in self._names(table):
            has = table.has(name, rows)
            is_declared_but_absent = False in has
            if name == _TEXT and is_declared_but_absent:
                clip = table.ids(rows)[has.index(False)]
                raise DataError(f"Clip {clip} has no {_TEXT}. Leave the row out with where.")
            if any(has):
                tensors[name] = self._field(table, rows, name, dropped)
            elif is_declared_but_absent and name != _SECOND_TEXT:
                tensors[name] = torch.empty(len(rows), 0, dtype=torch.bfloat16)
        infos = [_with_prompt(meta) for meta in table.meta(rows)]
        captions = [info.get("caption", "") for info in infos]
        return with_stored_tensors({"cfg_dropped": dropped, "info_list": infos, "caption_text": captions}, tensors)

    def _field(self, table: Table, rows: np.ndarray, name: str, dropped: np.ndarray) -> Field:
        field = Field(table, rows, name)
        if name in self.pad:
            field.pad_to = {time_axis(table, name, rows): None}
            field.length = f"{name}_length"
        if name in _TOKENS:
            field.pad_to = {0: self.text_length}
        if name in _MASKS:
            field.mask = _MASKS[name]
            field.mask_dtype = torch.float32
            field.blank = dropped
            field.optional = name == _SECOND_TEXT
        return field
