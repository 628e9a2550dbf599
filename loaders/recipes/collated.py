"""The recipe of the files layout."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import lru_cache, partial
from operator import itemgetter
from typing import Any

import numpy as np
import torch
from torch.utils.data import default_collate

from loaders.order.draws import Draws
from loaders.planning.field import Built, Field
from loaders.recipes.base import Examples, Index, with_stored_tensors
from loaders.recipes.parts.adding import TakesParts
from loaders.recipes.parts.base import Part
from loaders.recipes.toolkit import checked_patch, latent_tokens, main_tensor, shape_codes
from wds_tools.dataset.table import Table
from wds_tools.errors import DataError
from wds_tools.format.structure import BARE, STRUCTURE, Node, leaves, rebuilt

_LTX_ALIASES = {"latents": "video_latents", "reference_latents": "ref_latents"}
_LTX_SIZES = ("num_frames", "height", "width")
_RESTORED = {"int": int, "float": float, "tuple": tuple, "device": torch.device}


@dataclass(frozen=True)
class _Structure:
    root: Node
    types: dict[str, str]  # of the plain values, by name
    tensors: frozenset[str]
    skeleton: str  # equal for clips that can share a batch, though one has 25 where another has 23.976


@lru_cache(1024)
def _parsed(text: str | None, folders: tuple[str, ...]) -> _Structure:
    """With only these folders, if any are named."""
    try:
        root = json.loads(text) if text else ["dict", []]
        if folders and root[0] == "dict":
            root = ["dict", [item for item in root[1] if item[0] in folders]]
        types = {leaf[1]: leaf[2] for leaf in leaves(root) if leaf[0] == "value"}
        tensors = frozenset(leaf[1] for leaf in leaves(root) if leaf[0] == "tensor")
    except (ValueError, TypeError, LookupError, RecursionError):
        raise DataError(f"The column {STRUCTURE} is damaged. Convert again, or drop it to get flat batches.") from None
    return _Structure(root, types, tensors, repr([sorted(types), sorted(tensors)]))


@dataclass(frozen=True)
class Collated(TakesParts):
    """What torch's `default_collate` makes of a clip's files or of a Dataset's items, with the same nesting.

    The batch also has `meta`. What torch cannot collate, such as None, stays a list, and a tuple or a list comes under
    `inputs`. An LTX batch has a dict for each folder, and `idx`; `latents` is also `video_latents`, and
    `reference_latents` also `ref_latents`.

    Args:
        single: Give one file's content as it was, under the key `inputs`. It needs `batch_size=1`.
        unpack: Turn LTX-Video's latents from [F·H·W, C] into [C, F, H, W].
        folders: The folders that the trainer is set to read, such as `["latents", "conditions", "audio_latents"]`.
            Clips that lack one are left out, and other folders are not read. A dict also gives each its key in the
            batch.
        patch: The size of a token along the last axes of the latents, for `max_tokens` and `pack`. For LTX those are F,
            H and W.
        add: Parts from `loaders.parts`, by the name that they are to have in the batch.
    """

    single: bool = False
    unpack: bool = False
    folders: Sequence[str] | Mapping[str, str] | None = None
    patch: Sequence[int] | None = None
    add: Mapping[str, Part] | None = None

    @property
    def has_batch_axis(self) -> bool:
        return not self.single

    def examples(self, index: Index, clips: np.ndarray) -> Examples:
        if self.unpack and not _sized_folders(index.table):
            raise ValueError(f"unpack=True needs latents with {', '.join(_LTX_SIZES)} beside them, as LTX saves them.")
        for folder in self._folder_keys() or ():
            clips = _clips_with(index.table, folder, clips)
        return Examples(clips)

    def _folder_keys(self) -> dict[str, str] | None:
        if self.folders is None or isinstance(self.folders, Mapping):
            return None if self.folders is None else dict(self.folders)
        return {folder: folder for folder in ([self.folders] if isinstance(self.folders, str) else self.folders)}

    def _tensor_names(self, table: Table) -> list[str]:
        folders = tuple(self._folder_keys() or ())
        return [name for name in table.tensors if _is_in(name, folders)]

    def check_batch_size(self, batch_size: int) -> None:
        if self.single and batch_size != 1:
            raise ValueError(
                f"Collated(single=True) gives one file as it is, so batch_size must be 1, not {batch_size}."
            )

    def main_tensor(self, index: Index, clips: np.ndarray) -> str:
        return main_tensor(index.table, clips, ["latents.latents", "latents"])

    def shapes(self, index: Index, examples: Examples) -> list[np.ndarray]:
        table, clips = index.table, examples.clip
        codes = [code for name in self._tensor_names(table) for code in shape_codes(table, name, clips)]
        if STRUCTURE in table.info.columns:
            texts = table.column(STRUCTURE, clips).fill_null("").dictionary_encode()
            folders = tuple(self._folder_keys() or ())
            skeletons = [_parsed(text, folders).skeleton for text in texts.dictionary.to_pylist()]
            codes.append(np.unique(skeletons, return_inverse=True)[1][texts.indices])
        if self.unpack:
            sized = [folder for folder in _sized_folders(table) if f"{folder}.latents" in self._tensor_names(table)]
            columns = [f"{folder}.{size}" for folder in sized for size in _LTX_SIZES]
            codes += [np.asarray(table.column(name, clips).fill_null(0), np.int64) for name in columns]
        return codes

    def tokens(self, index: Index, examples: Examples) -> np.ndarray:
        table, clips = index.table, examples.clip
        main = self.main_tensor(index, clips)
        folder = main.removesuffix(".latents")
        if self.patch is None or folder not in _sized_folders(table):
            return latent_tokens(table, main, clips, self.patch)
        tokens = np.ones(len(clips), np.int64)
        for name, size in zip(_LTX_SIZES, (1, 1, *checked_patch(self.patch))[-3:], strict=True):
            tokens *= -(-np.asarray(table.column(f"{folder}.{name}", clips).fill_null(1), np.int64) // size)
        return tokens

    def plan(self, index: Index, examples: Examples, draw: Draws) -> dict[str, Any]:
        table, clips = index.table, examples.clip
        metas = table.meta(clips)
        folder_keys = self._folder_keys() or {}
        structures = [_parsed(meta.pop(STRUCTURE, None), tuple(folder_keys)) for meta in metas]
        _check_alike(table, clips, structures)
        first = structures[0]
        present = [name for name in self._tensor_names(table) if any(table.has(name, clips))]

        def value_of(leaf: Node) -> Any:
            name = leaf[1]
            if leaf[0] == "tensor":
                return self._tensor(table, clips, name, metas)
            values = [_restored(meta[name], each.types[name]) for meta, each in zip(metas, structures, strict=True)]
            return values[0] if self.single else _collated(values)

        def is_there(leaf: Node) -> bool:
            """It is not if an edit has dropped it."""
            return leaf[1] in (present if leaf[0] == "tensor" else table.info.columns)

        content = rebuilt(first.root, value_of, keeps=is_there, tuples=self.single)
        others = {name: self._tensor(table, clips, name, metas) for name in present if name not in first.tensors}
        own: dict[str, Any] = {"meta": metas}
        if isinstance(content, dict):
            content = others | content
            others = {}
        if self.single or first.root[0] in ("tuple", "list"):
            own["inputs"] = Built(content)
            return with_stored_tensors(own, others)
        keys = content if isinstance(content, dict) else others | {BARE: content}
        if "conditions" in keys and keys.keys() & {"latents", "audio_latents"}:
            keys |= {alias: keys[name] for name, alias in _LTX_ALIASES.items() if name in keys and alias not in keys}
            own["idx"] = clips
        keys |= {key: keys[folder] for folder, key in folder_keys.items() if folder in keys}
        return with_stored_tensors(own, {name: Built(value) for name, value in keys.items()})

    def _tensor(self, table: Table, clips: np.ndarray, name: str, metas: list[dict[str, Any]]) -> Field | Built:
        tensor: Field | Built = Field(table, clips, name)
        folder = name.removesuffix(".latents")
        if self.unpack and folder in _sized_folders(table):
            sizes = [tuple(int(meta[f"{folder}.{size}"]) for size in _LTX_SIZES) for meta in metas]
            tensor = Built(tensor, partial(_unpacked, name, sizes))
        return Built(tensor, itemgetter(0)) if self.single else tensor


def _is_in(tensor: str, folders: tuple[str, ...]) -> bool:
    """Every tensor is, if no folder is named."""
    return not folders or any(f"{tensor}.".startswith(f"{folder}.") for folder in folders)


def _clips_with(table: Table, folder: str, clips: np.ndarray) -> np.ndarray:
    names = [name for name in table.tensors if _is_in(name, (folder,))]
    if not names:
        known = dict.fromkeys(name.partition(".")[0] for name in table.tensors)
        raise ValueError(f"folders names {folder!r}, but {table.name} has only: {', '.join(known)}.")
    return clips[np.logical_or.reduce([table.stores(name, clips) for name in names])]


def _sized_folders(table: Table) -> list[str]:
    folders = [name.removesuffix(".latents") for name in table.tensors if name.endswith(".latents")]
    return [each for each in folders if all(f"{each}.{size}" in table.info.columns for size in _LTX_SIZES)]


def _unpacked(name: str, sizes_of_each: list[tuple[int, ...]], latents: Any) -> Any:
    """[B, F·H·W, C] becomes [B, C, F, H, W]. Latents that have that form already stay as they are."""
    if isinstance(latents, list):  # in a packed batch
        return [_unpacked(name, [own], each[None])[0] for own, each in zip(sizes_of_each, latents, strict=True)]
    if len(set(sizes_of_each)) > 1:
        raise ValueError(f"{name} has the sizes {sorted(set(sizes_of_each))} in one batch. Pass bucket=True.")
    sizes = sizes_of_each[0]
    return latents.transpose(1, 2).unflatten(2, sizes).contiguous() if latents.ndim == 3 else latents


def _check_alike(table: Table, clips: np.ndarray, structures: list[_Structure]) -> None:
    first = structures[0]
    for number, other in enumerate(structures):
        if other.skeleton != first.skeleton:
            one, two = table.ids(clips[[0, number]])
            names = (first.tensors ^ other.tensors) | (first.types.keys() ^ other.types.keys())
            raise ValueError(
                f"Clips {one} and {two} differ in {min(names)}, so they cannot share a batch. "
                "Pass bucket=True to keep them apart, or name the folders that all need in Collated(folders=...)."
            )


def _restored(value: Any, type_name: str) -> Any:
    """A column has one type, so the 25 of one clip is stored as 25.0 beside the 23.976 of another."""
    if value is None:
        return None
    if type_name == "dtype":
        return getattr(torch, str(value).removeprefix("torch."), value)
    try:
        restored = _RESTORED[type_name](value)
    except (KeyError, ValueError, TypeError, RuntimeError):  # an edit may have replaced the column
        return value
    return value if type_name == "int" and restored != value else restored


def _collated(values: list[Any]) -> Any:
    """What torch cannot collate, such as None, stays a list."""
    try:
        return default_collate(values)
    except (TypeError, RuntimeError, ValueError, OverflowError):
        return values
