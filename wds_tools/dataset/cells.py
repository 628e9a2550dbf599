"""Arrow arrays read in place. For a batch's few rows, Arrow's own calls cost more, and each lets go of the GIL."""

from collections.abc import Callable
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

_NUMBERS = {pa.int32(): "i4", pa.int64(): "i8", pa.uint32(): "u4", pa.uint64(): "u8", pa.float64(): "f8"}
_TEXT_OFFSETS = {pa.string(): "i4", pa.large_string(): "i8"}


def _view(array: Any, kind: str, count: int) -> np.ndarray:
    return np.frombuffer(array.buffers()[1] or b"", kind, count, array.offset * np.dtype(kind).itemsize)


def numbers(array: Any) -> np.ndarray:
    """A view of an array of numbers. Nulls hold anything."""
    return _view(array, str(array.type).replace("double", "float64"), len(array))


def repeated_values(array: Any) -> Any:
    """Each value other than null that stands more than once."""
    counts = array.drop_null().value_counts()
    return counts.field("values").filter(pc.greater(counts.field("counts"), 1))


def getter(array: Any) -> Callable[[int], Any]:
    """The function from a position to its Python value."""
    get = _ignoring_nulls(array) if len(array) else None
    if get is None:
        return lambda at: array[at].as_py()
    if not array.null_count:
        return get
    validity = memoryview(array.buffers()[0]).cast("B")  # a bit for each value, the lowest first
    first_bit = array.offset

    def get_or_none(at: int) -> Any:
        byte, bit = divmod(first_bit + at, 8)
        return get(at) if (validity[byte] >> bit) & 1 else None

    return get_or_none


def _ignoring_nulls(array: Any) -> Callable[[int], Any] | None:
    if array.type in _NUMBERS:
        return numbers(array).data.__getitem__
    if array.type in _TEXT_OFFSETS:
        edges = _view(array, _TEXT_OFFSETS[array.type], len(array) + 1).data
        text = memoryview(array.buffers()[2] or b"")
        return lambda at: str(text[edges[at] : edges[at + 1]], "utf-8")
    is_list = pa.types.is_list(array.type) or pa.types.is_large_list(array.type)
    if is_list and array.type.value_type in _NUMBERS and not array.values.null_count:
        edges, items = numbers(array.offsets).data, numbers(array.values).data
        return lambda at: items[edges[at] : edges[at + 1]].tolist()
    return None
