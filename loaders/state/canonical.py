"""Settings as short text that is equal exactly when their values are, in every process and release.

A state describes its run with this text. Changing how anything is spelled would orphan saved states.
"""

import argparse
import dataclasses
import numbers
from collections.abc import Iterable, Mapping, Sequence, Set
from enum import Enum
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
import xxhash

LONGEST_TEXT = 400
_MOST_NUMBERS_SHOWN = 16
_MAX_DEPTH = 32  # what lies deeper is not compared
_Within = tuple[int, ...]
_NUMBER_TYPES = (int, float, np.bool_, np.integer, np.floating)


def shortened(text: str) -> str:
    """Long text keeps its start, and a hash of the whole."""
    if len(text) <= LONGEST_TEXT:
        return text
    return f"{text[:100]}...{xxhash.xxh3_64_hexdigest(text.encode(errors='surrogatepass'))}"


def canonical_text(value: Any) -> str:
    """Lists, tuples, arrays and tensors with the same values are spelled alike. Functions are not told apart."""
    return shortened(_text_of(value, ()))


def canonical_where(where: Iterable[Any]) -> str:
    """Like `canonical_text`, but the members after `in` and `not in` have no order."""
    return shortened(_conditions_text(where))


def _conditions_text(conditions: Iterable[Any]) -> str:
    parts = []
    for condition in conditions:
        if not isinstance(condition[0], str):
            parts.append(_conditions_text(condition))
            continue
        column, operator, value = condition
        shown = _members_text(_as_python(value), ()) if operator in ("in", "not in") else _text_of(value, ())
        parts.append(f"{column} {'=' if operator == '==' else operator} {shown}")
    return f"[{', '.join(sorted(parts))}]"


def _as_python(value: Any) -> Any:
    """The values of an array, a tensor or a scalar of NumPy, torch, Arrow or pandas."""
    if isinstance(value, type):
        return value
    if isinstance(value, torch.Tensor):
        return list(value.shape) if value.is_meta else value.to_dense().tolist()
    for method in ("to_pylist", "as_py", "tolist"):
        if hasattr(value, method):
            return getattr(value, method)()
    if hasattr(value, "__array__"):
        return np.asarray(value).tolist()
    return value


def _text_of(value: Any, within: _Within) -> str:
    """`within` has the ids of what contains `value`."""
    if id(value) in within or len(within) > _MAX_DEPTH:
        return "<itself>"
    inside = (*within, id(value))
    if isinstance(value, str) and not isinstance(value, Enum):
        return repr(str(value))
    if hasattr(value, "plan") and not isinstance(value, type):
        return _object_text(value, inside)
    if callable(value):
        return "<function>"
    value = _as_python(value)
    if isinstance(value, float) and value.is_integer():
        return str(int(value))
    if isinstance(value, numbers.Number | Enum | bytes | bytearray):
        return str(value)
    if isinstance(value, Sequence):
        return _sequence_text(value, inside)
    if isinstance(value, Set):
        return _members_text(value, inside)
    if isinstance(value, Mapping):
        pairs = (f"{_text_of(key, inside)}: {_text_of(item, inside)}" for key, item in value.items())
        return f"{{{', '.join(sorted(pairs))}}}"
    text = str(value)
    hides_values = " at 0x" in text or "..." in text or "array(" in text or "tensor(" in text
    if hides_values or dataclasses.is_dataclass(value) or isinstance(value, SimpleNamespace | argparse.Namespace):
        return _object_text(value, inside)
    return text


def _sequence_text(items: Any, within: _Within) -> str:
    if len(items) > _MOST_NUMBERS_SHOWN and all(issubclass(each, _NUMBER_TYPES) for each in set(map(type, items))):
        # Hashed as an array, because spelling millions of numbers one by one takes seconds.
        floats = np.array(items, np.float64)
        is_exact = not (np.abs(floats[np.isfinite(floats)]) >= 1 << 53).any()
        if is_exact:
            return f"[{len(items)} numbers, hash {xxhash.xxh3_64_hexdigest((floats + 0.0).tobytes())}]"
    return f"[{', '.join(_text_of(item, within) for item in items)}]"


def _members_text(members: Iterable[Any], within: _Within) -> str:
    return f"{{{', '.join(sorted({_text_of(member, within) for member in members}))}}}"


def _defaults(value: Any) -> dict[str, Any]:
    if not dataclasses.is_dataclass(value):
        return {}
    fields = dataclasses.fields(value)
    return {field.name: field.default for field in fields if field.default is not dataclasses.MISSING}


def _attribute_names(value: Any) -> list[str]:
    if dataclasses.is_dataclass(value):
        return [field.name for field in dataclasses.fields(value)]
    slots = [name for base in type(value).__mro__ for name in getattr(base, "__slots__", ())]
    return [*getattr(value, "_fields", ()), *slots, *getattr(value, "__dict__", ())]


def _object_text(value: Any, within: _Within) -> str:
    """Private fields are left out. So are defaults, so that a recipe can gain an option without orphaning states."""
    defaults = _defaults(value)
    settings = []
    for name in sorted(_attribute_names(value)):
        if name.startswith("_") or not hasattr(value, name):
            continue
        text = _text_of(getattr(value, name), within)
        if name not in defaults or text != _text_of(defaults[name], within):
            settings.append(f"{name}={text}")
    return f"{type(value).__name__}({', '.join(settings)})"
