"""What a recipe asks for."""

from collections.abc import Callable, Mapping
from dataclasses import KW_ONLY, dataclass, field, replace
from typing import Any

import numpy as np
import torch

from wds_tools.dataset.table import Rows, Table
from wds_tools.errors import DataError
from wds_tools.units import require_integer


class AtLeast(int):
    """As a size in `pad_to`: the batch's longest, or this if that is shorter."""


@dataclass
class Field:
    """One tensor of a batch, which a recipe describes and the loader reads.

    Args:
        table: `index.table`, or a shared table.
        rows: Each example's row there.
        tensor: The stored tensor's name.
        start: The first step of a window, in steps of the main tensor: a number, or one for each row.
        stop: The step after its last.
        step: Take only every so many items of the window.
        steps: In place of a window, an array with a row of steps for each example. Each step gives one entry.
        aligned: Give one entry for each step of the window.
        pad_to: `{axis: size}` pads or cuts the end of an axis. A size of None is the batch's longest.
        pad_value: A float is rounded to the dtype, but one that would overflow or vanish is refused, as is an inexact
            integer.
        dtype: Convert to this.
        mask: A key to add, with a mask for the first axis of `pad_to`.
        mask_dtype: That mask's dtype.
        masks: `{key: axis}` adds bool masks for any axes. Unlike `mask`, they are false in `blank` rows.
        length: A key to add, with the lengths along the first axis of `pad_to`.
        blank: The rows to fill with `pad_value` instead of reading them.
        optional: A row without the tensor counts as empty.
        as_list: Give a list of tensors, which may differ in shape and are views of one buffer. `pad_to` then only cuts.
        decode: For encoded bytes: `decode(data, extension)`, which must not keep `data`. The results come as a list, or
            with `pad_to={0: None}` as padded arrays.
    """

    table: Table
    rows: Rows
    tensor: str
    _: KW_ONLY
    start: Any = None
    stop: Any = None
    step: int = 1
    steps: Any = None
    aligned: bool = False
    pad_to: Mapping[int, int | None] = field(default_factory=dict)
    pad_value: float = 0
    dtype: torch.dtype | None = None
    mask: str | None = None
    mask_dtype: torch.dtype = torch.bool
    masks: Mapping[str, int] = field(default_factory=dict)
    length: str | None = None
    blank: Rows | None = None
    optional: bool = False
    as_list: bool = False
    decode: Callable[[memoryview, str], Any] | None = None

    def __post_init__(self) -> None:
        self.pad_to = self.pad_to or {}
        if self.step != 1:
            require_integer("step", self.step, 1)


@dataclass
class Built:
    """A value of a batch that is made of Fields, as in `Built({"states": states, "goal": goal})`.

    Args:
        parts: Any nesting of dicts, lists and tuples that has Fields. The batch gets it with tensors in their places.
        by: A function of that nesting, whose result the batch gets instead. It runs on the batch's device, and must
            pickle.
    """

    parts: Any
    by: Callable[[Any], Any] | None = None


def is_stepwise(field: Field) -> bool:
    """Whether it has one entry for each step, however many items a step has."""
    return field.aligned or field.steps is not None


def in_its_tensor_table(field: Field) -> Field:
    """A tensor that an edit added lies in other samples than its clip does."""
    tensor_table = field.table.table_storing(field.tensor)
    return field if tensor_table is field.table else replace(field, table=tensor_table)


def checked_rows(field: Field, *, may_be_negative: bool = False) -> np.ndarray:
    """The field's rows, once each is known to be a row of its table."""
    rows = np.asarray(field.rows)
    if rows.ndim != 1 or not len(rows) or rows.dtype.kind not in "iu":
        raise ValueError(f"The field of {field.tensor} needs a row number for each example, got {field.rows!r:.200}.")
    if rows.max() >= len(field.table) or (rows.min() < 0 and not may_be_negative):
        raise DataError(f"A clip refers to a row that {field.table.name} does not have. Run shardify validate.")
    return rows.astype(np.int64, copy=False)


def mask_and_length(field: Field, lengths: np.ndarray, padded_length: int) -> dict[str, torch.Tensor]:
    """The keys that the field adds to its batch, given each example's length before padding."""
    added = {}
    if field.length:
        added[field.length] = torch.from_numpy(np.array(lengths, np.int64))
    if field.mask:
        is_real = np.arange(padded_length) < lengths[:, None]
        added[field.mask] = torch.from_numpy(is_real).to(field.mask_dtype)
    return added
