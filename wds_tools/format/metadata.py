"""One type for each metadata column of a table, and how values are spelled in JSON and in the index.

A type is a scalar's name, `[item type]`, `{field: type}`, or "json" for values that share no type.
"""

import base64
import datetime as dt
import json
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from decimal import Decimal
from pathlib import PurePath
from typing import Any, NamedTuple
from uuid import UUID

import numpy as np
import pyarrow as pa

from wds_tools.errors import DataError

MAX_DEPTH = 32
MAX_COLUMNS = 1024
_MAX_FIELDS = 256  # an object with more is a lookup table, not a record

Type = Any
Columns = dict[str, Type]


class _Scalar(NamedTuple):
    arrow: Any
    to_json: Callable[[Any], Any]
    parse: Callable[[Any], Any]


def _base64(data: bytes) -> str:
    return base64.b64encode(data).decode()


def _same(value: Any) -> Any:
    return value


_MICROSECOND = dt.timedelta(microseconds=1)
_SCALARS = {
    "null": _Scalar(pa.null(), _same, _same),
    "bool": _Scalar(pa.bool_(), _same, _same),
    "int": _Scalar(pa.int64(), _same, _same),
    "uint": _Scalar(pa.uint64(), _same, _same),
    "float": _Scalar(pa.float64(), _same, float),
    "text": _Scalar(pa.large_string(), _same, _same),
    "json": _Scalar(pa.large_string(), _same, _same),
    "bytes": _Scalar(pa.large_binary(), _base64, base64.b64decode),
    "date": _Scalar(pa.date32(), dt.date.isoformat, dt.date.fromisoformat),
    "time": _Scalar(pa.time64("us"), dt.time.isoformat, dt.time.fromisoformat),
    "datetime": _Scalar(pa.timestamp("us"), dt.datetime.isoformat, dt.datetime.fromisoformat),
    "utc": _Scalar(pa.timestamp("us", "UTC"), dt.datetime.isoformat, dt.datetime.fromisoformat),
    "duration": _Scalar(pa.duration("us"), lambda value: value // _MICROSECOND, lambda count: count * _MICROSECOND),
}
_NAMES = {type(None): "null", bool: "bool", float: "float", str: "text", bytes: "bytes"}
_NAMES |= {dt.date: "date", dt.time: "time", dt.timedelta: "duration"}
# While types are gathered, integers are told apart by what they can be widened to without loss.
_NUMBERS = {
    "small": {"int", "uint", "float"},
    "small negative": {"int", "float"},
    "large": {"int", "uint"},
    **{name: {name} for name in ("int", "uint", "float")},
}


def _all_ints(values: Sequence[Any]) -> bool:
    """Lists of token ids are most of a speech dataset's metadata, and need no look at each item."""
    return set(map(type, values)) == {int}


def _plain_name(name: Any) -> str:
    return name if type(name) is str and name.isascii() else plain(str(name))


def plain(value: Any, depth: int = 0) -> Any:
    """`value` in Python's own types. Refuses what cannot be metadata."""
    kind = type(value)
    if kind is str:
        if not value.isascii() and value.encode(errors="replace").decode() != value:
            raise DataError(f"the text {value[:60]!a} is not valid Unicode")
        return value
    if kind is int or kind in _NAMES:
        return value
    if depth >= MAX_DEPTH:
        raise DataError(f"metadata is nested more than {MAX_DEPTH} deep")
    if kind is dict or isinstance(value, Mapping):
        return {_plain_name(name): plain(item, depth + 1) for name, item in value.items()}
    if isinstance(value, list | tuple):
        return list(value) if _all_ints(value) else [plain(item, depth + 1) for item in value]
    if isinstance(value, dt.datetime):
        exact = dt.datetime.combine(value.date(), value.timetz())
        return exact.astimezone(dt.timezone.utc) if exact.tzinfo else exact
    if isinstance(value, dt.timedelta):
        return dt.timedelta(value.days, value.seconds, value.microseconds)
    if isinstance(value, np.generic | np.ndarray) or hasattr(value, "detach"):
        return plain(value.tolist(), depth + 1)
    if isinstance(value, Decimal | UUID | PurePath) or kind.__module__ == "torch":
        return str(value)
    for base in (str, int, float):
        if isinstance(value, base):
            return plain(base(getattr(value, "value", value)), depth + 1)
    raise DataError(f"a {kind.__name__} cannot be metadata. Use numbers, text, bytes, dates, lists and dicts")


def _type_of_integer(value: int) -> Type:
    if abs(value) <= 1 << 53:  # a float holds it exactly
        return "small" if value >= 0 else "small negative"
    if not -(1 << 63) <= value < 1 << 64:
        return "json"
    if value < 0:
        return "int"
    return "large" if value < 1 << 63 else "uint"


def _type_of(value: Any) -> Type:
    kind = type(value)
    if kind is int:
        return _type_of_integer(value)
    if kind is list:
        telling_items = (min(value), max(value)) if _all_ints(value) else value
        item = "null"
        for each in telling_items:
            item = _merge(item, _type_of(each))
        return [item]
    if kind is dict:
        return {name: _type_of(item) for name, item in value.items()} if len(value) <= _MAX_FIELDS else "json"
    if kind is dt.datetime:
        return "utc" if value.tzinfo else "datetime"
    return _NAMES[kind]


def _merge(one: Type, other: Type) -> Type:
    if one == other or other == "null":
        return one
    if one == "null":
        return other
    if isinstance(one, list) and isinstance(other, list):
        return [_merge(one[0], other[0])]
    if isinstance(one, dict) and isinstance(other, dict):
        fields = {name: _merge(one.get(name, "null"), other.get(name, "null")) for name in one | other}
        return fields if len(fields) <= _MAX_FIELDS else "json"
    if isinstance(one, str) and isinstance(other, str) and one in _NUMBERS and other in _NUMBERS:
        both = _NUMBERS[one] & _NUMBERS[other]
        return next((name for name, targets in _NUMBERS.items() if targets == both), "json")
    return "json"


def _settle(kind: Type) -> Type:
    if isinstance(kind, list):
        item = _settle(kind[0])
        return "json" if item == "json" else [item]
    if isinstance(kind, dict):
        fields = {name: _settle(each) for name, each in kind.items()}
        return fields if fields and "json" not in fields.values() else "json"
    return "int" if "int" in _NUMBERS.get(kind, ()) else kind


class ColumnTypes:
    """Finds the types that hold every value seen so far."""

    def __init__(self, columns: Columns | None = None) -> None:
        self._found = dict(columns or {})
        self._columns: Columns | None = None

    def holds(self, meta: Mapping[str, Any]) -> bool:
        """Whether `add` would change nothing."""
        for name, value in meta.items():
            found = self._found.get(name)
            kind = _type_of(value)
            if found is None or (found != kind and _merge(found, kind) != found):
                return False
        return True

    def add(self, meta: Mapping[str, Any]) -> None:
        if not self.holds(meta):
            self.merge({name: _type_of(value) for name, value in meta.items()})

    def widen_new(self, stored: Columns, added: Columns) -> None:
        """Give each column that is not `stored` room for the values that an edit has `added` under its name.

        Its type in the tars can never change, so a first score of 4 must not keep out a later one of 4.5.
        """
        for name in (self._found.keys() & added.keys()) - stored.keys():
            kind = _settle(self._found[name])
            wider = common_type(kind, added[name])
            if kind != "null" and wider not in (kind, "json"):
                self.merge({name: wider})

    def state(self) -> Columns:
        """JSON values from which the constructor, or `merge`, goes on. They say more than `columns` does."""
        return dict(self._found)

    def merge(self, state: Columns) -> None:
        if len(self._found.keys() | state.keys()) > MAX_COLUMNS:
            raise DataError(f"a table can have {MAX_COLUMNS:,} metadata columns. Put the rest inside one column")
        for name, kind in state.items():
            self._found[name] = _merge(self._found.get(name, "null"), kind)
        self._columns = None

    def columns(self) -> Columns:
        """The same object until a type changes."""
        if self._columns is None:
            self._columns = {name: _settle(kind) for name, kind in self._found.items()}
        return self._columns


def widens(old: Type, new: Type) -> bool:
    """Whether values stored as `old` are spelled the same as `new`: only nulls have gained a type."""
    if isinstance(old, list) and isinstance(new, list):
        return widens(old[0], new[0])
    if isinstance(old, dict) and isinstance(new, dict):
        return old.keys() == new.keys() and all(widens(old[name], new[name]) for name in old)
    return bool(old in ("null", new))


def check_appendable(stored: Columns, needed: Columns) -> None:
    """An append may bring new columns. It changes the type of none, as the stored samples' JSON stays as it is."""
    for name, kind in needed.items():
        if name in stored and not widens(stored[name], kind):
            raise DataError(
                f"The new clips cannot be appended: their metadata column {name} needs the type {kind}, but is "
                f"{stored[name]} in the dataset's tars. Make the new clips' metadata match, or write them apart and "
                "merge the two with shardify repack."
            )


def common_type(one: Type, other: Type) -> Type:
    """The type that holds the values of two columns. Whole numbers go together with fractions."""
    if one == other:
        return one
    return _settle(_merge(_open_to_floats(one), _open_to_floats(other)))


def _open_to_floats(kind: Type) -> Type:
    if isinstance(kind, list):
        return [_open_to_floats(kind[0])]
    if isinstance(kind, dict):
        return {name: _open_to_floats(each) for name, each in kind.items()}
    return "small" if kind == "int" else kind


def as_type(values: Any, kind: Type, wider: Type) -> Any:
    """An Arrow array of the type `kind` as one of the type `wider`, which `common_type` gave."""
    if kind == wider:
        return values
    if isinstance(wider, str) and wider != "json":
        return values.cast(arrow_type(wider), safe=wider != "float")
    conformed = [conform({"it": value}, {"it": wider})["it"] for value in values.to_pylist()]
    return pa.array(conformed, arrow_type(wider))


def is_type(kind: Type, depth: int = 0) -> bool:
    if isinstance(kind, list):
        return depth <= MAX_DEPTH and len(kind) == 1 and is_type(kind[0], depth + 1)
    if isinstance(kind, dict):
        return depth <= MAX_DEPTH and bool(kind) and all(is_type(each, depth + 1) for each in kind.values())
    return isinstance(kind, str) and kind in _SCALARS


def arrow_type(kind: Type) -> Any:
    if isinstance(kind, list):
        return pa.large_list(arrow_type(kind[0]))
    if isinstance(kind, dict):
        return pa.struct([(name, arrow_type(each)) for name, each in kind.items()])
    return _SCALARS[kind].arrow


def _rebuild(value: Any, kind: Type, leaf: Callable[[Any, str, tuple[Any, ...]], Any], path: tuple[Any, ...]) -> Any:
    if isinstance(kind, str):
        return leaf(value, kind, path)
    if value is None:
        return None
    if kind == ["int"] and type(value) is list and _all_ints(value):
        return list(value)
    if isinstance(kind, list):
        return [_rebuild(item, kind[0], leaf, (*path, number)) for number, item in enumerate(value)]
    return {name: _rebuild(value.get(name), each, leaf, (*path, name)) for name, each in kind.items()}


def _conformed_leaf(value: Any, kind: str, _: object) -> Any:
    if value is None or kind not in ("json", "float"):
        return value
    if kind == "float":
        return float(value)
    return json.dumps(value, default=lambda odd: _SCALARS[_type_of(odd)].to_json(odd), ensure_ascii=False)


def conform(meta: Mapping[str, Any], columns: Columns) -> dict[str, Any]:
    """`meta` as the index holds it: every column present, every value of its column's type."""
    conformed = {}
    for name, kind in columns.items():
        value = meta.get(name)
        conformed[name] = value if kind in ("text", "int") else _rebuild(value, kind, _conformed_leaf, ())
    return conformed


def is_plain_json(kind: Type) -> bool:
    """Whether `to_json` changes nothing in such a value, unless that has a NaN or an infinity."""
    if isinstance(kind, str):
        return _SCALARS[kind].to_json is _same
    return all(map(is_plain_json, kind.values() if isinstance(kind, dict) else kind))


def restore(meta: dict[str, Any], columns: Columns) -> dict[str, Any]:
    """Conformed metadata as users want it, with "json" columns parsed."""
    return {name: json.loads(value) if value and columns[name] == "json" else value for name, value in meta.items()}


def to_json(meta: Mapping[str, Any], columns: Columns) -> tuple[dict[str, Any], list[list[Any]]]:
    """Conformed metadata in strict JSON, and the `[path, text]` of each NaN or infinity that became null."""
    nonfinite = []

    def leaf(value: Any, kind: str, path: tuple[Any, ...]) -> Any:
        if kind == "float" and value is not None and not math.isfinite(value):
            nonfinite.append([list(path), str(value)])
            return None
        return None if value is None else _SCALARS[kind].to_json(value)

    return _rebuild(meta, columns, leaf, ()), nonfinite


def from_json(meta: Any, nonfinite: Any, columns: Columns) -> dict[str, Any]:
    """The inverse of `to_json`."""
    try:
        special = {tuple(path): text for path, text in nonfinite}

        def leaf(value: Any, kind: str, path: tuple[Any, ...]) -> Any:
            value = special.get(path) if value is None else value
            return None if value is None else _SCALARS[kind].parse(value)

        if meta.keys() != columns.keys():
            raise DataError(f"meta has the columns {list(meta)}, but its table has {list(columns)}")
        return dict(_rebuild(meta, columns, leaf, ()))
    except (ValueError, TypeError, AttributeError, OverflowError):
        raise DataError("meta does not have the types of its table's columns") from None


def same_values(one: Any, other: Any) -> bool:
    """Equality in which NaN equals NaN."""
    if one == other:
        return True
    if isinstance(one, dict) and isinstance(other, dict):
        return one.keys() == other.keys() and all(same_values(one[name], other[name]) for name in one)
    if isinstance(one, list) and isinstance(other, list):
        return len(one) == len(other) and all(map(same_values, one, other))
    return bool(one != one and other != other)


def canonical(value: Any) -> str:
    """Text that is equal for metadata before and after storing, which adds nulls and turns 2 into 2.0."""
    if isinstance(value, dict):
        fields = (f"{name!r}:{canonical(item)}" for name, item in sorted(value.items()) if item is not None)
        return "{" + ",".join(fields) + "}"
    if isinstance(value, list):
        return "[" + ",".join(map(canonical, value)) + "]"
    if isinstance(value, float) and value.is_integer():
        return repr(int(value))
    return value.isoformat() if isinstance(value, dt.datetime) else repr(value)


def leaves_of(value: Any) -> Iterator[Any]:
    """The value itself, or those in its nested lists. Nulls are left out."""
    if isinstance(value, list):
        for item in value:
            yield from leaves_of(item)
    elif value is not None:
        yield value
