"""OneOf: one of several captions or embeddings, drawn afresh each epoch."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import torch

from loaders.planning.field import Built, Field
from loaders.recipes import toolkit
from loaders.recipes.parts.base import Host, Part, Window
from loaders.recipes.parts.keywords import Join
from wds_tools.errors import DataError
from wds_tools.units import some


@dataclass(frozen=True)
class OneOf(Part):
    """One of several values that a clip has, with equal chances. It adds NAME.

    For example, `OneOf(["caption", "short_caption"])`, or `OneOf("captions")` for a column of lists.

    Args:
        names: Columns, tensors, or one column of lists. A clip draws among those that it has. Tensors are padded
            along their first axis to the batch's longest, with a bool NAME_mask. If the one column refers to a
            shared table, the row comes as `join` gives it.
        as_list: Give tensors as a list without padding, as musubi-tuner takes its text.
    """

    names: str | Sequence[str]
    as_list: bool = False

    def __post_init__(self) -> None:
        object.__setattr__(self, "names", (self.names,) if isinstance(self.names, str) else tuple(self.names))
        if not self.names:
            raise ValueError("OneOf needs the names of some columns or tensors.")

    def for_host(self, host: Host) -> Part:
        table = host.table
        if all(name in table.tensors for name in self.names):
            return _OneTensor(self.names, self.as_list)
        if unknown := [name for name in self.names if name not in table.info.columns]:
            raise ValueError(
                f"OneOf names {unknown[0]!r}, but needs either columns, of {some(list(table.info.columns), 40)}, or "
                f"tensors, of {some(table.tensors, 40)}."
            )
        if not table.info.references.keys() & set(self.names):
            return _OneValue(self.names)
        if len(self.names) > 1:
            raise ValueError(f"OneOf takes shared rows from one column of lists, not from {some(self.names)}.")
        return Join(self.names[0])

    def plan(self, host: Host, window: Window) -> dict[str, Any]:
        return self.for_host(host).plan(host, window)


def _require_any(host: Host, names: Sequence[str], clips: np.ndarray, has_any: np.ndarray) -> np.ndarray:
    if not has_any.all():
        clip = host.table.ids(clips[~has_any][:1])[0]
        raise DataError(f"Clip {clip} has no {' or '.join(names)} for {host.name}. Leave it out with where.")
    return clips


@dataclass(frozen=True)
class _OneValue(Part):
    plans_by_example = True

    names: Sequence[str]

    def _is_one_list(self, host: Host) -> bool:
        return len(self.names) == 1 and isinstance(host.table.info.columns[self.names[0]], list)

    def usable_clips(self, host: Host, clips: np.ndarray) -> np.ndarray:
        if self._is_one_list(host):
            return _require_any(host, self.names, clips, toolkit.list_lengths(host.table, self.names[0], clips) > 0)
        has_each = [np.asarray(host.table.column(name, clips).is_valid()) for name in self.names]
        return _require_any(host, self.names, clips, np.logical_or.reduce(has_each))

    def tensors(self, host: Host) -> list[str]:
        return []

    def plan(self, host: Host, window: Window) -> dict[str, Any]:
        columns = [host.table.values(name, window.clips) for name in self.names]
        choices = columns[0]
        if not self._is_one_list(host):
            choices = [[value for value in own if value is not None] for own in zip(*columns, strict=True)]
        picks = window.draw.below(f"{host.name}/choice", np.array(list(map(len, choices)))).tolist()
        return {host.name: [own[pick] for own, pick in zip(choices, picks, strict=True)]}


@dataclass(frozen=True)
class _OneTensor(Part):
    drops_by_itself = True

    names: Sequence[str]
    as_list: bool

    def _has_each(self, host: Host, clips: np.ndarray) -> np.ndarray:
        """By clip and name."""
        return np.column_stack([host.table.stores(name, clips) for name in self.names])

    def _lengths(self, host: Host, clips: np.ndarray) -> np.ndarray:
        return np.column_stack([host.table.lengths(name, clips, 0) for name in self.names])

    def _picks(self, host: Host, window: Window) -> np.ndarray:
        has_each = self._has_each(host, window.clips)
        drawn = window.draw.below(f"{host.name}/choice", has_each.sum(axis=1))
        return (has_each.cumsum(axis=1) > drawn[:, None]).argmax(axis=1)

    def usable_clips(self, host: Host, clips: np.ndarray) -> np.ndarray:
        table = host.table
        types = [table.stored(name).types.distinct(table.table_storing(name).first[clips])[0] for name in self.names]
        kinds = {(each.dtype.name, each.shape[1:] if each.shape else None) for own in types for each in own if each}
        if len(kinds) > 1 or any(shape is None for _, shape in kinds):
            shown = some([each.shown() for own in types for each in own if each])
            raise ValueError(f"{some(self.names)} may differ only along a first axis, but are: {shown}.")
        return _require_any(host, self.names, clips, self._has_each(host, clips).sum(axis=1) > 0)

    def tensors(self, host: Host) -> list[str]:
        return []  # it pads them itself

    def most_tokens(self, host: Host, clips: np.ndarray, key: str) -> np.ndarray:
        return self._lengths(host, clips).max(axis=1)

    def tokens(self, host: Host, window: Window) -> np.ndarray:
        return self._lengths(host, window.clips)[np.arange(len(window.clips)), self._picks(host, window)]

    def plan(self, host: Host, window: Window) -> dict[str, Any]:
        picks = self._picks(host, window)
        is_dropped = np.zeros(len(picks), bool) if window.is_dropped is None else window.is_dropped
        fields = []
        for pick in np.unique(picks).tolist():
            own = picks == pick
            fields.append(Field(host.table, window.clips[own], self.names[pick], as_list=True, blank=is_dropped[own]))
        places = picks.argsort(kind="stable").argsort().tolist()
        if self.as_list or host.is_packed:
            return {host.name: Built(fields, partial(_in_order, places))}
        lengths = self.tokens(host, window)
        mask = np.arange(lengths.max()) < np.where(is_dropped, 0, lengths)[:, None]
        return {host.name: Built(fields, partial(_padded_in_order, places)), f"{host.name}_mask": mask}


def _in_order(places: list[int], lists: list[list[torch.Tensor]]) -> list[torch.Tensor]:
    tensors = [tensor for each in lists for tensor in each]
    return [tensors[place] for place in places]


def _padded_in_order(places: list[int], lists: list[list[torch.Tensor]]) -> torch.Tensor:
    return torch.nn.utils.rnn.pad_sequence(_in_order(places, lists), batch_first=True)
