"""The recipe of the arrow-rows layout."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from loaders.fields import Field
from loaders.hashing import Draws
from loaders.recipes.base import Examples, Index, beside, shape_codes, time_axis
from wds_tools.errors import DataError
from wds_tools.table import Table
from wds_tools.units import require_fraction, require_integer

_TEXT, _SECOND_TEXT = "text_embedding", "text_embedding_2"
_MASKS = {_TEXT: "text_attention_mask", _SECOND_TEXT: "text_attention_mask_2"}
_TOKENS = (*_MASKS, "text_token_tags")


@dataclass(frozen=True)
class TensorRows:
    """One example a row: text padded and masked, other tensors stacked."""

    text_length: int | None = 512
    max_text_length: int | None = None
    cfg_rate: float = 0.0
    columns: Sequence[str] | None = None
    pad: Sequence[str] = ()

    def __post_init__(self) -> None:
        for name in ("text_length", "max_text_length"):
            require_integer(name, 1 if getattr(self, name) is None else getattr(self, name), 1)
        require_fraction("cfg_rate", self.cfg_rate)
        for name in ("columns", "pad"):
            if (names := getattr(self, name)) is not None:
                object.__setattr__(self, name, (names,) if isinstance(names, str) else tuple(names))

    def _names(self, table: Table) -> Sequence[str]:
        return table.tensors if self.columns is None else self.columns

    def examples(self, index: Index, clips: np.ndarray) -> Examples:
        table = index.table
        for name in (*self._names(table), *self.pad):
            table.stored(name)
        # Now, on every rank, rather than hours into an epoch on one of them.
        for name in (name for name in _MASKS if self.max_text_length and name in self._names(table)):
            lengths = table.lengths(name, clips, 0)
            if lengths.max() > self.max_text_length:
                raise DataError(
                    f"Clip {table.ids(clips[[lengths.argmax()]])[0]} has {lengths.max()} tokens of {name}, over the "
                    f"max_text_length of {self.max_text_length}. Raise the limit, or leave the row out with where."
                )
        return Examples(clips)

    def shapes(self, index: Index, examples: Examples) -> list[np.ndarray]:
        names = [name for name in self._names(index.table) if name != _SECOND_TEXT]
        padded = (*_TOKENS, *self.pad)
        return [each for name in names for each in shape_codes(index.table, name, examples.clip, padded=name in padded)]

    def tokens(self, index: Index, examples: Examples) -> np.ndarray:
        if not self.pad:
            raise ValueError("max_tokens counts along the tensors named in TensorRows(pad=...). Name at least one.")
        return np.max([index.table.lengths(name, examples.clip) for name in self.pad], axis=0)

    def plan(self, index: Index, examples: Examples, draw: Draws) -> dict[str, Any]:
        table, rows, given = index.table, examples.clip, draw.given("cfg_dropped")
        if given is None and self.cfg_rate:
            dropped = draw.uniform("cfg_dropped") < self.cfg_rate
        else:
            dropped = np.full(len(rows), bool(given))
        tensors: dict[str, Any] = {}
        for name in self._names(table):
            has = table.has(name, rows)
            if name == _TEXT and False in has:
                raise DataError(
                    f"Clip {table.ids(rows)[has.index(False)]} has no {_TEXT}. Leave the row out with where."
                )
            if any(has):
                tensors[name] = self._field(table, rows, name, dropped)
            elif False in has and name != _SECOND_TEXT:
                tensors[name] = torch.empty(len(rows), 0, dtype=torch.bfloat16)
        infos = [meta | {"prompt": meta["caption"]} if "caption" in meta else meta for meta in table.meta(rows)]
        own = {"cfg_dropped": dropped, "info_list": infos, "caption_text": [info.get("caption", "") for info in infos]}
        made = [key for each in tensors.values() if isinstance(each, Field) for key in (each.mask, each.length) if key]
        return beside(own, tensors.items(), made)

    def _field(self, table: Table, rows: np.ndarray, name: str, dropped: np.ndarray) -> Field:
        wanted = Field(table, rows, name)
        if name in self.pad:
            wanted.pad_to, wanted.length = {time_axis(table, name, rows): None}, f"{name}_length"
        if name in _TOKENS:
            wanted.pad_to = {0: self.text_length}
        if name in _MASKS:
            wanted.mask, wanted.mask_dtype, wanted.blank = _MASKS[name], torch.float32, dropped
            wanted.optional = name == _SECOND_TEXT
        return wanted
