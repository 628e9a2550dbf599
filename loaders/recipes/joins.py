"""One of the columns in `Windows(join=...)`: which shared rows it can give, and whether they fit in one batch."""

from dataclasses import dataclass

import numpy as np

from loaders.recipes.base import Index
from loaders.recipes.parts import joined_table, type_codes, whole_lengths
from wds_tools.dataset.references import flat_numbers
from wds_tools.dataset.table import Table
from wds_tools.errors import DataError


@dataclass(frozen=True)
class Join:
    index: Index
    column: str
    null: int | None

    @property
    def table(self) -> Table:
        return joined_table(self.index, self.column)

    def tensors(self) -> dict[str, str]:
        """By the name that each has in a batch."""
        return {f"{self.column}.{name}": name for name in self.table.tensors}

    def columns(self) -> dict[str, str]:
        return {f"{self.column}.{name}": name for name in self.table.info.columns if name not in self.table.tensors}

    def check(self, clips: np.ndarray) -> None:
        table = self.table
        if self.null is not None and (self.null >= len(table) or table.is_gap([self.null])[0]):
            raise ValueError(f"null names row {self.null} for {self.column}, which {table.name} does not have.")
        _, holders = flat_numbers(self.index.table.column(self.column, clips))
        has_row = np.bincount(holders, minlength=len(clips)) > 0
        if self.null is None and not has_row.all():
            clip = self.index.table.ids(clips[~has_row][:1])[0]
            raise DataError(f"Clip {clip} has no {self.column}. Name a row to use instead with null=, or use where.")

    def longest(self, tensor: str, clips: np.ndarray) -> np.ndarray:
        """For each clip, the greatest length of the tensor among the rows that it may get."""
        rows, holders = flat_numbers(self.index.table.column(self.column, clips))
        of_null = 0 if self.null is None else self.table.lengths(tensor, [self.null])[0]
        longest = np.full(len(clips), of_null, np.int64)
        np.maximum.at(longest, holders, whole_lengths(self.table, tensor, rows))
        return longest

    def shape_codes(self, tensor: str, clips: np.ndarray, *, is_padded: bool, may_be_null: bool) -> np.ndarray:
        """A clip's bucket is fixed, so all the rows that it may draw need one shape."""
        rows, holders = flat_numbers(self.index.table.column(self.column, clips))
        if self.null is not None:
            users = np.arange(len(clips)) if may_be_null else np.setdiff1d(np.arange(len(clips)), holders)
            rows = np.append(rows, np.full(len(users), self.null))
            holders = np.append(holders, users)
        row_codes = type_codes(self.table, tensor, rows, free_axes=slice(int(is_padded)))
        codes = np.zeros(len(clips), np.int64)
        codes[holders] = row_codes
        if len(odd := holders[codes[holders] != row_codes]):
            name = f"{self.column}.{tensor}"
            clip = self.index.table.ids(clips[odd[:1]])[0]
            raise ValueError(f"Clip {clip} may draw {name} of different shapes. Pass pad={{{name!r}: None}}.")
        return codes
