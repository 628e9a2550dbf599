"""JSON and JSON Lines. `NaN`, which is how data frames write an empty cell, is read as null."""

import codecs
import json
import re
from collections.abc import Iterator
from typing import Any, NamedTuple

from wds_tools.errors import DataError
from wds_tools.format.members import null_for_nan
from wds_tools.sources.files import SourcePath, open_file
from wds_tools.sources.text import TextReader

MAX_LINE_BYTES = 1 << 30
_NAN_IS_NULL = json.JSONDecoder(parse_constant=null_for_nan)


class Record(NamedTuple):
    """One line or item of a file."""

    number: int
    origin: str
    value: Any  # a DataError for a line that cannot be read
    offset: int | None  # where `JsonReader.reread` finds it again


class JsonReader:
    def __init__(self, text: TextReader) -> None:
        self._text = text

    def read(self, path: SourcePath) -> Any:
        return self.parse(self._text.read(path), path)

    def parse(self, text: str, path: SourcePath | str, first_line: int = 1) -> Any:
        try:
            return _NAN_IS_NULL.decode(text)
        except json.JSONDecodeError as error:
            place = f"{path}, line {first_line + error.lineno - 1}"
            advice = "Mend it"
            if self._text.was_assumed(str(path)):  # in Shift-JIS, GBK and Big5, half a letter may be a backslash
                advice = "It is not Unicode, and was read as Windows-1252. Name its encoding with --encoding"
            raise DataError(f"{place}: not valid JSON ({error.msg}, column {error.colno}). {advice}") from None
        except (RecursionError, ValueError):
            place = f"{path}, line {first_line}"
            raise DataError(f"{place}: the JSON is nested too deep, or has too long a number") from None

    def records(self, path: SourcePath) -> Iterator[Record]:
        """The lines of a JSON Lines file, or the items of a JSON array. UTF-8 lines are read one at a time."""
        if self._text.prefers_utf8 and _is_utf8_lines(path):
            return self._streamed_lines(path)
        return self.records_in(self._text.read(path), path)

    def records_in(self, text: str, path: SourcePath | str) -> Iterator[Record]:
        if text.lstrip().startswith("["):
            for number, item in enumerate(self.parse(text, path), 1):
                yield Record(number, f"{path}, item {number}", item, None)
            return
        for number, line in enumerate(text.split("\n"), 1):
            if line.strip():
                yield self._record(line, path, number, None)

    def reread(self, path: SourcePath, offset: int) -> Any:
        with open_file(path) as file:
            file.seek(offset)
            return self.parse(_line_text(file.readline(MAX_LINE_BYTES)), path)

    def _streamed_lines(self, path: SourcePath) -> Iterator[Record]:
        with open_file(path) as file:
            offset = 0
            number = 0
            while line := file.readline(MAX_LINE_BYTES):
                number += 1
                if text := _line_text(line):
                    yield self._record(text, path, number, offset)
                offset += len(line)

    def _record(self, line: str, path: SourcePath | str, number: int, offset: int | None) -> Record:
        try:
            value = self.parse(line, path, number)
        except DataError as error:
            value = error
        return Record(number, f"{path}, line {number}", value, offset)


def _line_text(line: bytes) -> str:
    return line.decode().lstrip("\ufeff").rstrip()


def _is_utf8_lines(path: SourcePath) -> bool:
    """Such a file need not be held whole, which matters when its lines hold their audio."""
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
