"""Numbers that arrive as text: in CSV cells, folder names, decimals and filters.

With semicolons, `2,5` is a number too. In a file that has such a number, `1.200` is twelve hundred, unless its column
has a cell like `0.5`. Where a whole number is needed, `3.0` is 3, but `3.000` is refused because it may be three
thousand.
"""

import json
import math
import re
from collections.abc import Sequence
from enum import IntEnum
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from wds_tools.errors import DataError

Number = int | float

# No leading zero and no plus sign, because 007 and +4930 are codes.
_NUMBER = re.compile(r"-?(?P<whole>0|[1-9]\d{0,18})(?:\.(?P<fraction>\d+))?(?P<exponent>[eE][+-]?\d{1,3})?", re.ASCII)
_USUAL_INTEGER = r"^-?(0|[1-9]\d{0,14})$"
_USUAL_FLOAT = r"^-?(0|[1-9]\d{0,14})(\.\d{1,24})?([eE][+-]?\d{1,2})?$"
_MISSING = (None, "", "nan", "NaN")
_INFINITE = ("inf", "-inf", "Infinity", "-Infinity")
_FLOAT_DIGITS = 17
_GROUPED = r"^-?[1-9]\d{0,2}(\.\d{3})+(,\d+)?$"  # such as 1.200 and 1.200,5


class Notation(IntEnum):
    """How a table writes fractions. Each reads all that the one before does, apart from numbers such as 1.200."""

    POINTS = 0
    POINTS_OR_COMMAS = 1  # nothing shows which
    COMMAS = 2  # so a point may group thousands


def _with_points(cells: Any, notation: Notation) -> Any:
    """An Arrow array of text, with fractions as Python writes them. A column with a cell like 0.5 groups nothing."""
    if notation == Notation.COMMAS:
        with_points = cells.filter(pc.match_substring(cells, "."))
        if pc.all(pc.match_substring_regex(with_points, _GROUPED)).as_py():
            cells = pc.replace_substring(cells, ".", "")
    return cells if notation == Notation.POINTS else pc.replace_substring(cells, ",", ".")


def parse_number(text: str) -> Number | None:
    """The number that `text` spells, or None if it spells none that 64 bits hold."""
    match = _NUMBER.fullmatch(text)
    if not match:
        return None
    if not match["fraction"] and not match["exponent"]:
        return int(text) if -(1 << 63) <= int(text) < 1 << 63 else None
    digits = (match["whole"] + (match["fraction"] or "")).strip("0")
    if len(digits) > _FLOAT_DIGITS and not match["exponent"]:  # numpy.savetxt writes 19, with an exponent
        return None
    return float(text) if math.isfinite(float(text)) else None


def is_missing(cell: object) -> bool:
    return cell in _MISSING


def number_column(cells: Sequence[Any], notation: Notation = Notation.POINTS) -> list[Number | None] | None:
    """The cells as numbers, with None for empty ones. None if any other is no number, or would lose digits."""
    if notation != Notation.POINTS:
        texts = pa.array([None if cell is None else str(cell) for cell in cells], pa.large_string())
        cells = _with_points(texts, notation).to_pylist()
    numbers: list[Number | None] = []
    for cell in cells:
        if is_missing(cell):
            numbers.append(None)
            continue
        text = str(cell)
        number = float(text) if text in _INFINITE else parse_number(text)
        if number is None:
            return None
        numbers.append(number)
    has_floats = any(type(number) is float for number in numbers)
    if has_floats and any(type(number) is int and abs(number) > 1 << 53 for number in numbers):
        return None
    return numbers


def number_array(cells: Any, notation: Notation = Notation.POINTS) -> Any:
    """`number_column` for an Arrow array of text. The usual numbers are told and read by Arrow, many times faster."""
    cells = _with_points(cells, notation)
    for pattern, kind in ((_USUAL_INTEGER, pa.int64()), (_USUAL_FLOAT, pa.float64())):
        if pc.all(pc.match_substring_regex(cells, pattern)).as_py():
            return cells.cast(kind)
    numbers = number_column(cells.to_pylist())
    return None if numbers is None else pa.array(numbers, pa.float64() if set(numbers) == {None} else None)


def whole_number(value: Any, name: str) -> int:
    """3, 3.0, "3" and "3.0" are all 3. "3.000" may be three thousand, so it is refused."""
    if type(value) is int or type(value) is float and value.is_integer():
        return int(value)
    match = isinstance(value, str) and re.fullmatch(r"([+-]?\d{1,18})(?:[.,](?!000$)0+)?", value.strip(), re.ASCII)
    if not match:
        raise DataError(f"{name} must be a whole number in plain digits, but is {str(value)[:60]!r}. Mend it")
    return int(match[1])


def whole_numbers(value: Any, name: str) -> list[int]:
    """A list of whole numbers, or its JSON text."""
    try:
        items = json.loads(value) if isinstance(value, str) else value
    except (ValueError, RecursionError):
        items = None
    if not isinstance(items, list):
        raise DataError(f"{name} must be a list such as [3, 1], but is {str(value)[:60]!r}. Mend it")
    return [item if type(item) is int else whole_number(item, f"each of {name}") for item in items]
