"""Metadata cells as Python values, with or without pandas."""

from typing import Any

import pyarrow as pa

from wds_tools.errors import DataError


def is_decimal(kind: Any) -> bool:
    return bool(pa.types.is_decimal(kind.value_type if pa.types.is_dictionary(kind) else kind))


def _in_microseconds(kind: Any) -> Any:
    """`kind` with times as Python has them: in microseconds, and in UTC if they have a zone."""
    if pa.types.is_timestamp(kind):
        return pa.timestamp("us" if kind.unit == "ns" else kind.unit, "UTC" if kind.tz else None)
    if kind == pa.duration("ns"):
        return pa.duration("us")
    if kind == pa.time64("ns"):
        return pa.time64("us")
    if pa.types.is_struct(kind):
        return pa.struct([field.with_type(_in_microseconds(field.type)) for field in kind])
    if pa.types.is_map(kind):
        key = _in_microseconds(kind.key_type)
        item = _in_microseconds(kind.item_type)
        return kind if (key, item) == (kind.key_type, kind.item_type) else pa.map_(key, item)
    if pa.types.is_dictionary(kind):
        values = _in_microseconds(kind.value_type)
        return kind if values == kind.value_type else values
    if hasattr(kind, "value_field") and (items := _in_microseconds(kind.value_type)) != kind.value_type:
        return pa.large_list(items)
    return kind


def python_rows(batch: Any) -> list[dict[str, Any] | DataError]:
    """A dict for each row, or the fault of one that holds what Python cannot."""
    rows: list[Any] = [{} for _ in range(len(batch))]
    faults = {}
    for name, column in zip(batch.schema.names, batch.columns, strict=True):
        if (kind := _in_microseconds(column.type)) != column.type:
            column = column.cast(kind, safe=False)
        for number, value in enumerate(_cells(name, column)):
            rows[number][name] = value
            if isinstance(value, DataError):
                faults[number] = value
    return [faults.get(number, row) for number, row in enumerate(rows)]


def _cells(name: str, column: Any) -> list[Any]:
    try:
        return list(column.to_pylist())
    except (OverflowError, ValueError) as error:
        if isinstance(error, UnicodeError):
            raise
    if len(column) == 1:
        problem = f"{name} holds a date outside the years 1 to 9999. Is its unit {column.type} right? Mend the column"
        return [DataError(problem)]
    return [_cells(name, column.slice(row, 1))[0] for row in range(len(column))]
