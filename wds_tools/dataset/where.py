"""`where`: choosing a split's clips by their metadata. Filters are parsed and compared, never evaluated."""

import json
import re
import warnings
from collections.abc import Sequence
from contextlib import suppress
from decimal import Decimal
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from wds_tools.dataset.table import CLIP_COLUMNS, Table
from wds_tools.number_text import number_column, parse_number

Condition = tuple[str, str, Any]

_CONDITION = re.compile(r"\s*(.+?)\s*(==|!=|<=|>=|<|>|=|\snot in\s|\sin\s(?=\s*\[))\s*(\S.*?)\s*", re.DOTALL)
_ORDERINGS = ("<", "<=", ">", ">=")


def parse_condition(text: str) -> Condition:
    """`score < 0.3`, `lang == de` or `lang in ["de", "fr"]`."""
    match = _CONDITION.fullmatch(text)
    advice = "Write a column, an operator and a value, as in 'score < 0.3'. Give --where once for each condition."
    if not match:
        raise ValueError(f"--where {text!r:.200} cannot be used. {advice}")
    name = match[1]
    operator = match[2].strip()
    word = match[3]
    # To test equality, numbers stay text: that matches a column of numbers and a column of ids alike.
    numbers: dict[str, Any] = {} if operator in _ORDERINGS else {"parse_int": str, "parse_float": str}
    if operator == "not in" and not word.startswith("["):
        raise ValueError(f"--where {text!r:.200} needs a JSON list after not in.")
    try:
        return name, operator, json.loads(word, parse_constant=str, **numbers)
    except (ValueError, RecursionError):
        if len(word) > 1 and word[0] == word[-1] == "'":
            return name, operator, word[1:-1]
        if re.search(r'[<>=\[\]"]', word):
            raise ValueError(f"--where {text!r:.200} cannot be used. {advice}") from None
        return name, operator, word


def _alternatives(where: Sequence[Any]) -> list[list[Condition]]:
    """As in Parquet filters, `where` is a list of conditions, or a list of such lists of which one must hold."""
    if isinstance(where[0][0], str):
        return [list(where)]
    return [list(conditions) for conditions in where]


def show_where(where: Sequence[Any]) -> str:
    """As the command takes it. `where` must have passed `select_clips`."""
    alternatives = []
    for conditions in _alternatives(where):
        alternatives.append(" and ".join(f"{name} {operator} {value!r}" for name, operator, value in conditions))
    return ", or ".join(alternatives)


def _is_number(value: Any) -> bool:
    return isinstance(value, int | float | Decimal | np.number) and not isinstance(value, bool)


def _as_number(value: Any) -> Any:
    """Filters on columns that used to be text give their numbers as text, and an empty cell as empty text."""
    if isinstance(value, Decimal):
        return int(value) if value == value.to_integral_value() else float(value)
    if not isinstance(value, str):
        return value
    if not value.strip():
        return None
    number = parse_number(value.strip().replace(",", "."))
    return value if number is None else number


def _text_as_numbers(name: str, column: Any) -> Any:
    cells = column.to_pylist()
    numbers = number_column(cells)
    if numbers is None:
        odd = next((cell for cell in cells if number_column([cell]) is None), cells[0])
        raise ValueError(f"{name} is a column of text, such as {odd!r:.60}, so give the value as text too")
    return pa.array(numbers, pa.float64() if all(number is None for number in numbers) else None)


def _text_as_truths(name: str, column: Any) -> Any:
    """A CSV spells true and false as text."""
    try:
        return pc.if_else(pc.equal(column, ""), None, column).cast(pa.bool_())
    except pa.ArrowInvalid:
        raise ValueError(f"{name} has other text than true and false, so give the value as text too") from None


def _comparable(name: str, column: Any, operator: str, value: Any) -> tuple[Any, str, Any]:
    """The condition with its two sides of one kind, where one has numbers and the other has them as text."""
    if value is None and operator in ("=", "==", "!="):
        return column.is_null(), operator, True
    is_set = operator in ("in", "not in")
    values = list(value) if is_set else [value]
    if (pa.types.is_temporal(column.type) or column.type == pa.bool_()) and all(type(each) is str for each in values):
        values = pa.array(values, pa.string()).cast(column.type).to_pylist()
        value = values if is_set else values[0]
    is_text = pa.types.is_string(column.type) or pa.types.is_large_string(column.type)
    if is_text and values and all(map(_is_number, values)):
        column = _text_as_numbers(name, column)
    if is_text and values and all(type(each) is bool for each in values):
        column = _text_as_truths(name, column)
    if not pa.types.is_integer(column.type) and not pa.types.is_floating(column.type):
        return column, operator, values if is_set else value
    numbers = list(map(_as_number, values))
    if is_set:
        return column, operator, numbers
    if value == "" and operator in ("=", "==", "!="):
        return column, "not in" if operator == "!=" else "in", pa.nulls(1, column.type)
    return column, operator, numbers[0]


def _column(table: Table, name: str) -> Any:
    if name in CLIP_COLUMNS and name in table.info.columns:
        theirs = table.metadata_names()[name]
        warnings.warn(
            f"where names {name!r}, which is taken to be the metadata column. Write {theirs!r} for that, as clips() "
            f"does, or '__{name}__' for the dataset's own.",
            stacklevel=6,
        )
        return table.clip_column(theirs)
    unwrapped = name.removeprefix("__").removesuffix("__")
    if name == f"__{unwrapped}__" and unwrapped in CLIP_COLUMNS and name not in table.info.columns:
        return table.clip_column(unwrapped)
    column = table.clip_column(name)
    if table.info.columns.get(name) == "json":  # text beside numbers, where the text is stored with its quotes
        return pa.array(list(map(_unquoted, column.to_pylist())), column.type)
    return column


def _unquoted(value: Any) -> Any:
    with suppress(ValueError):
        if isinstance(value, str) and value.startswith('"'):
            return json.loads(value)
    return value


def select_clips(table: Table, where: Sequence[Any] | None) -> np.ndarray:
    """The rows of the split that `where` keeps.

    Null matches no comparison, but as in Parquet it passes `not in`. `== None` and `!= None` ask for it.
    """
    rows = np.arange(len(table), dtype=table.first.dtype)
    if not where:
        return rows
    try:
        columns: dict[str, Any] = {"row": rows}
        alternatives = []
        for conditions in _alternatives(where):
            alternative = []
            for name, operator, value in conditions:
                alias = str(len(columns))
                if table.info.columns.get(name) == "json":
                    value = list(map(_unquoted, value)) if operator in ("in", "not in") else _unquoted(value)
                columns[alias], operator, value = _comparable(name, _column(table, name), operator, value)
                alternative.append((alias, operator, value))
            alternatives.append(alternative)
        kept = pa.table(columns).filter(pq.filters_to_expression(alternatives))
        return np.array(kept["row"])
    except (pa.ArrowException, AttributeError, TypeError, ValueError, IndexError) as error:
        reason = str(error).partition("\n")[0].rstrip(".")
        raise ValueError(
            f'where={where!r:.400} cannot be used: {reason}. It should look like [("fps", ">=", 24)].'
        ) from None
