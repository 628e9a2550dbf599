"""The rows of a shared table that one column refers to, as keys of a batch. Several parts give them."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from loaders.planning.field import Field
from loaders.recipes import toolkit
from loaders.recipes.masking import blanked
from loaders.recipes.parts.base import Host
from wds_tools.dataset.references import flat_numbers
from wds_tools.dataset.table import Table


@dataclass(frozen=True)
class ReferredRows:
    host: Host
    column: str
    null: int | None = None  # the row of clips that refer to none

    @property
    def table(self) -> Table:
        return toolkit.joined_table(self.host.index, self.column)

    def all_tensors(self) -> dict[str, str]:
        """By the name that each has in a batch."""
        return {f"{self.host.name}.{name}": name for name in self.table.tensors}

    def columns(self) -> dict[str, str]:
        names = [name for name in self.table.info.columns if name not in self.table.tensors]
        return {f"{self.host.name}.{name}": name for name in names}

    def tensors(self) -> dict[str, str]:
        """Those that are read. A row of which nothing is named would be pointless, so it is read whole."""
        tensors = self.all_tensors()
        if self.host.tensors is None:
            return tensors
        named = {key: tensor for key, tensor in tensors.items() if key in self.host.tensors}
        is_narrowed = named or not self.columns().keys().isdisjoint(self.host.columns)
        return named if is_narrowed else tensors

    def plan(self, rows: np.ndarray, is_blank: np.ndarray | None = None) -> dict[str, Any]:
        table = self.table
        values: dict[str, Any] = {}
        for key, tensor in self.tensors().items():
            if any(table.has(tensor, rows)):
                values[key] = Field(table, rows, tensor, blank=is_blank)
        for key, column in self.columns().items():
            own = toolkit.column(table, column, rows)
            values[key] = own if is_blank is None else blanked(own, is_blank)
        return values

    def of_clips(self, clips: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Each row that these clips refer to, and the place among them of the clip that does."""
        return flat_numbers(self.host.table.column(self.column, clips))

    def longest(self, key: str, clips: np.ndarray) -> np.ndarray:
        """For each clip, the greatest length of that tensor among the rows that it may get."""
        if key not in self.tensors():
            raise ValueError(f"count names {key!r}, but can only name one of: {', '.join(self.tensors())}.")
        tensor = self.tensors()[key]
        rows, owners = self.of_clips(clips)
        of_null = 0 if self.null is None else self.table.lengths(tensor, [self.null])[0]
        longest = np.full(len(clips), of_null, np.int64)
        np.maximum.at(longest, owners, toolkit.whole_lengths(self.table, tensor, rows))
        return longest

    def shapes(self, clips: np.ndarray, *, any_may_get_null: bool) -> list[np.ndarray]:
        """A clip's bucket is fixed, so all the rows that it may get need one shape."""
        rows, owners = self.of_clips(clips)
        if self.null is not None:
            users = np.arange(len(clips)) if any_may_get_null else np.setdiff1d(np.arange(len(clips)), owners)
            rows = np.append(rows, np.full(len(users), self.null))
            owners = np.append(owners, users)

        shapes = []
        for key, tensor in self.tensors().items():
            row_codes = toolkit.type_codes(self.table, tensor, rows, free_axes=slice(int(key in self.host.padded)))
            codes = np.zeros(len(clips), np.int64)
            codes[owners] = row_codes
            if len(odd := owners[codes[owners] != row_codes]):
                clip = self.host.table.ids(clips[odd[:1]])[0]
                raise ValueError(f"Clip {clip} may draw {key} of different shapes. Pass pad={{{key!r}: None}}.")
            shapes.append(codes)
        return shapes
