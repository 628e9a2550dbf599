"""Text, JSON and CSV as people save them. Every source reads its text through here."""

import codecs
import csv
import io
import json
import re
from collections.abc import Collection, Iterator
from functools import lru_cache
from pathlib import Path
from typing import Any, NamedTuple

from wds_tools.errors import DataError
from wds_tools.sources.files import open_file

MAX_TEXT_BYTES = 4 << 30
MAX_LINE_BYTES = 1 << 30
_TITLE_ROWS = 20


def _decode(data: bytes, path: Path) -> str:
    encoding = json.detect_encoding(data)  # knows byte-order marks, and UTF-16 without one
    try:
        return data.decode(encoding)
    except UnicodeDecodeError as error:
        # Western text has lone accents. Runs of high bytes mean another code page, and which one cannot be told.
        mixed = not data.decode("utf-8", "ignore").isascii() and re.search(rb"[\xc3\xe2][\x80-\xbf]", data)
        if encoding == "utf-8" and not mixed and not re.search(rb"[\x80-\xff]{4}|[\x81\x83\x8d\x8f\x90\x9d]", data):
            return data.decode("cp1252")
        line = data.count(b"\n", 0, error.start) + 1
        raise DataError(f"{path}, line {line}: this is not UTF-8, UTF-16 or Windows-1252. Save it as UTF-8") from None


def read_text(path: Path) -> str:
    with open_file(path) as file:
        if path.stat().st_size > MAX_TEXT_BYTES:
            raise DataError(f"{path}: a text file can have {MAX_TEXT_BYTES >> 30} GiB at most. Split it")
        return _decode(file.read(), path).replace("\r\n", "\n").replace("\r", "\n")


def _parse_json(text: str, path: Path, first_line: int = 1) -> Any:
    try:
        return json.loads(text)
    except json.JSONDecodeError as error:
        line = first_line + error.lineno - 1
        raise DataError(f"{path}, line {line}: not valid JSON ({error.msg}, column {error.colno}). Mend it") from None
    except (RecursionError, ValueError):
        raise DataError(f"{path}, line {first_line}: the JSON is nested too deep, or has too long a number") from None


def read_json(path: Path, data: bytes | None = None) -> Any:
    return _parse_json(read_text(path) if data is None else _decode(data, path), path)


class Record(NamedTuple):
    number: int
    origin: str
    value: Any  # a DataError for a line that is not JSON
    offset: int | None  # where `reread_record` finds it again


def json_records(path: Path) -> Iterator[Record]:
    """The lines of a JSON Lines file, or the items of a JSON array. UTF-8 lines are read one at a time."""
    if _is_plain_lines(path):
        with open_file(path) as file:
            offset, number = 0, 0
            while line := file.readline(MAX_LINE_BYTES):
                number += 1
                yield from _line_record(line.decode("utf-8-sig").rstrip(), path, number, offset)
                offset += len(line)
        return
    text = read_text(path)
    if text.lstrip().startswith("["):
        for number, item in enumerate(_parse_json(text, path), 1):
            yield Record(number, f"{path}, item {number}", item, None)
    else:
        for number, each in enumerate(text.split("\n"), 1):
            yield from _line_record(each, path, number, None)


def _is_plain_lines(path: Path) -> bool:
    with open_file(path) as file:
        head = file.read(1 << 16)
        if not head.removeprefix(codecs.BOM_UTF8).lstrip().startswith(b"{") or re.search(rb"\x00|\r[^\n]", head):
            return False
        file.seek(0)
        try:
            for _ in codecs.iterdecode(iter(lambda: file.read(1 << 20), b""), "utf-8"):
                pass
        except UnicodeDecodeError:
            return False
    return True


def _line_record(line: str, path: Path, number: int, offset: int | None) -> Iterator[Record]:
    if line.strip():
        try:
            value = _parse_json(line, path, number)
        except DataError as error:
            value = error
        yield Record(number, f"{path}, line {number}", value, offset)


def reread_record(path: Path, offset: int) -> Any:
    with open_file(path) as file:
        file.seek(offset)
        return _parse_json(file.readline(MAX_LINE_BYTES).decode("utf-8-sig"), path)


@lru_cache(1024)
def column_name(text: str) -> str:
    return re.sub(r"[\s-]+", "_", text.strip().lower())


def csv_records(path: Path, required: Collection[str]) -> Iterator[Record]:
    """Each row as a dict of text, by `column_name`. The header is the first row that has the `required` columns."""
    text = read_text(path)
    rows, header = _find_header(text, path, required)
    if repeated := {name for name in header if name and header.count(name) > 1}:
        raise DataError(f"{path}: the column {min(repeated)} stands twice in the header. Remove one")
    line = rows.line_num + 1
    try:
        for row in rows:
            cells = [cell.strip() for cell in row]
            if any(cells) and list(map(column_name, cells)) != header:  # joined files repeat their header
                value: Any = {
                    name: cell for name, cell in zip(header, cells + [""] * len(header), strict=False) if name
                }
                if any(cells[len(header) :]):
                    value = DataError(f"it has {len(cells)} cells under {len(header)} columns. Quote cells with commas")
                yield Record(line, f"{path}, line {line}", value, None)
            line = rows.line_num + 1
    except csv.Error as error:
        raise DataError(f"{path}, line {line}: not valid CSV ({error}). Check its quotes") from None


def _find_header(text: str, path: Path, required: Collection[str]) -> tuple[Any, list[str]]:
    for delimiter in ",;\t|":
        rows = csv.reader(io.StringIO(text), delimiter=delimiter, skipinitialspace=True, strict=True)
        for _ in range(_TITLE_ROWS):
            try:
                header = list(map(column_name, next(rows, [])))
            except csv.Error:
                continue
            if set(required) <= set(header):
                return rows, header
    raise DataError(f"{path}: none of its first {_TITLE_ROWS} rows is a header with the columns {', '.join(required)}")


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
