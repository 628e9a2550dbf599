"""Tensors that are stored narrower than they were given, or without their last rows of zeros."""

import numpy as np

from loaders.planning import blocks
from loaders.planning import copy_plan as column
from loaders.planning.field import Field
from wds_tools.format.tensors import Dtype, ShrunkType

_ALL_ROWS = np.iinfo(np.int64).max
_ROWS = column.FIRST_AXIS  # the column that has a block's extent along axis 0
_TARGET_STRIDE = _ROWS + 2


class Shrunk:
    """How a field's tensor is stored in some clips."""

    def __init__(self, field: Field, first_samples: np.ndarray) -> None:
        types, self._type_of = field.table.stored(field.tensor).types.distinct(first_samples)
        is_any = any(isinstance(each, ShrunkType) for each in types)
        self._types = types if is_any else []
        self.has_trimmed = any(each and each.stored.shape != each.shape for each in self._types)

    def one_stored_dtype(self) -> Dtype | None:
        """That of all which have values, if they agree."""
        dtypes = {each.stored.dtype for each in self._types if each and each.stored.size}
        return dtypes.pop() if len(dtypes) == 1 else None

    def _stored_rows(self) -> np.ndarray:
        """For each example."""
        is_trimmed = [each and each.stored.shape != each.shape for each in self._types]
        rows = [each.stored.shape[0] if own else _ALL_ROWS for each, own in zip(self._types, is_trimmed, strict=True)]
        return np.array(rows)[self._type_of]

    def without_trimmed_rows(self, kept: np.ndarray) -> np.ndarray:
        kept = kept.copy()
        kept[:, 0] = np.minimum(kept[:, 0], self._stored_rows())
        return kept

    def with_zeros(
        self, copies: blocks.Copies, targets: blocks.Targets, step: int
    ) -> tuple[blocks.Copies, blocks.Fills]:
        """`copies` take every `step`-th row from the first. They are cut to the stored rows, and the rest is filled."""
        rows = copies.rows
        copied = np.minimum(rows[:, _ROWS], -(-self._stored_rows()[copies.examples] // step))
        is_short = copied < rows[:, _ROWS]
        extents = rows[is_short, column.EXTENTS]
        extents[:, 0] -= copied[is_short]
        starts = (rows[:, column.TARGET] + copied * rows[:, _TARGET_STRIDE])[is_short]
        fills = blocks.fills_at(targets, 0, copies.examples[is_short], starts, extents)
        rows[:, _ROWS] = copied
        return blocks.Copies(*(values[copied > 0] for values in copies)), fills
