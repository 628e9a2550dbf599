"""Tables in text, separated by commas, semicolons, tabs or bars, as programs and spreadsheets save them."""

import csv
import re
from array import array
from collections.abc import Collection, Iterator, Sequence
from functools import lru_cache
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from wds_tools.errors import DataError
from wds_tools.number_text import Notation, parse_number
from wds_tools.sources.json_files import Record

_TITLE_ROWS = 20
_DELIMITERS = ",;\t|"
_DECIMAL_COMMA = re.compile(r'(?:^|;)[ "]*-?\d+(?:\.\d{3})*,\d+[ "]*(?:;|$)')


@lru_cache(1024)
def column_name(text: str) -> str:
    return re.sub(r"[\s-]+", "_", text.strip().lower())


class NoHeaderError(DataError):
    """No row names the columns that are needed."""


class CsvFile:
    """The header is the first row that has the `required` columns, however it spells them."""

    def __init__(self, text: str, name: str, required: Collection[str]) -> None:
        self.name = name
        self._lines = text.split("\n")
        self.delimiter, self.titles, self._first_row = self._find_header(required)
        self.header = list(map(column_name, self.titles))
        if repeated := {name for name in self.header if name and self.header.count(name) > 1}:
            raise DataError(f"{self.name}: the column {min(repeated)} stands twice in the header. Remove one")

    @classmethod
    def has_header(cls, text: str, required: Collection[str]) -> bool:
        try:
            cls("\n".join(text.split("\n", _TITLE_ROWS)[:_TITLE_ROWS]), "", required)
        except DataError:
            return False
        return True

    @property
    def notation(self) -> Notation:
        """Spreadsheets separate cells by semicolons in the countries that write 2,5."""
        if self.delimiter != ";":
            return Notation.POINTS
        has_commas = any(map(_DECIMAL_COMMA.search, self._lines[self._first_row :]))
        return Notation.COMMAS if has_commas else Notation.POINTS_OR_COMMAS

    def records(self) -> Iterator[Record]:
        """Each row as a dict of text, by `column_name`."""
        for line, cells in self._rows():
            yield Record(line, f"{self.name}, line {line}", self._excess(cells) or self._named(cells), None)

    def columns(self) -> tuple[dict[str, Any], Sequence[int]]:
        """Arrow arrays of text by title, as it is written; and the line of each row."""
        if regular := self._regular_columns():
            return regular
        lines = array("q")
        cells = []
        width = len(self.header)
        for line, row in self._rows():
            if len(row) != width:
                if fault := self._excess(row):
                    raise DataError(f"{self.name}, line {line}: {fault}.")
                row = (row + [""] * width)[:width]
            lines.append(line)
            cells += row
        titled = [(number, title) for number, title in enumerate(self.titles) if title]
        return {title: pa.array(cells[number::width], pa.large_string()) for number, title in titled}, lines

    def _regular_columns(self) -> tuple[dict[str, Any], Sequence[int]] | None:
        """`columns`, five times faster, if each line is one whole row that a plain split gets right."""
        lines = pa.array(self._lines[self._first_row :], pa.large_string())
        is_filled = pc.not_equal(pc.utf8_trim(lines, f"{self.delimiter} "), "")
        rows = pc.split_pattern(lines.filter(is_filled), self.delimiter)
        if pc.list_value_length(rows).unique().to_pylist() != [len(self.header)]:
            return None
        columns = {}
        for number, title in enumerate(self.titles):
            cells = pc.replace_substring_regex(pc.list_element(rows, number), '^"([^"]*)"$', r"\1")
            cells = pc.utf8_trim_whitespace(cells)
            has_quotes = pc.any(pc.match_substring(cells, '"')).as_py()
            if has_quotes or title and pc.any(pc.equal(pc.utf8_lower(cells), title.lower())).as_py():
                return None
            if title:
                columns[title] = cells
        return columns, (np.flatnonzero(np.asarray(is_filled)) + self._first_row + 1).tolist()

    def _rows(self) -> Iterator[tuple[int, list[str]]]:
        start = self._first_row
        while start < len(self._lines):
            cells, stop = self._row_at(start)
            cells = list(map(str.strip, cells))
            if any(cells) and not self._is_header(cells):  # joined files repeat theirs
                yield start + 1, cells
            start = stop

    def _is_header(self, cells: list[str]) -> bool:
        ends_alike = cells[-1].lower().endswith(self.header[-1].rpartition("_")[2])  # a quick test comes first
        return ends_alike and list(map(column_name, cells)) == self.header

    def _excess(self, cells: list[str]) -> DataError | None:
        if any(cells[len(self.header) :]):
            return DataError(f"it has {len(cells)} cells under {len(self.header)} columns. Quote cells with commas")
        return None

    def _named(self, cells: list[str]) -> dict[str, str]:
        cells = cells + [""] * len(self.header)
        return {name: cell for name, cell in zip(self.header, cells, strict=False) if name}

    def _reader(self, start: int, delimiter: str) -> Any:
        lines = (self._lines[number] + "\n" for number in range(start, len(self._lines)))
        return csv.reader(lines, delimiter=delimiter, skipinitialspace=True, strict=True)

    def _find_header(self, required: Collection[str]) -> tuple[str, list[str], int]:
        for delimiter in _DELIMITERS:
            rows = self._reader(0, delimiter)
            for _ in range(_TITLE_ROWS):
                try:
                    titles = [title.strip() for title in next(rows, [])]
                except csv.Error:
                    continue
                if set(map(column_name, required)) <= set(map(column_name, titles)):
                    return delimiter, titles, rows.line_num
        wanted = ", ".join(required)
        first_line = next(filter(str.strip, self._lines), "")
        raise NoHeaderError(
            f"{self.name}: none of its first {_TITLE_ROWS} rows is a header with the columns {wanted}. "
            f"It begins with {first_line!r:.200}."
        )

    def _row_at(self, start: int) -> tuple[list[str], int]:
        """The cells of the row that begins on line `start`, and the line after that row."""
        unquoted = self._lines[start].split(self.delimiter)
        if '"' not in self._lines[start]:
            return unquoted, start + 1
        # Tab-separated files are mostly written without quoting, so their quotes may be plain text.
        may_be_unquoted = self.delimiter == "\t" and len(unquoted) <= len(self.header)
        reader = self._reader(start, self.delimiter)
        try:
            cells = next(reader)
        except csv.Error as error:
            problem = str(error)
        else:
            stop = start + reader.line_num
            merges_cells = may_be_unquoted and len(cells) < len(unquoted) == len(self.header)
            if not merges_cells and not self._swallows_rows(start, stop):
                return cells, stop
            problem = f"a quote opens here and runs over other rows, to line {stop}"
        if may_be_unquoted:
            return unquoted, start + 1
        raise DataError(f"{self.name}, line {start + 1}: not valid CSV ({problem}). Check its quotes")

    def _swallows_rows(self, start: int, stop: int) -> bool:
        """Whether these lines are several whole rows, rather than one row with line breaks in a cell."""
        rows = [line.split(self.delimiter) for line in self._lines[start:stop]]
        whole = [cells for cells in rows if len(cells) >= len(self.header)]
        if len(whole) < 2:
            return False
        if self.delimiter == "\t":
            return True
        # Prose has commas too, but not numbers where the rows have them, with the spacing that the rows have.
        first, *others = map(_number_columns, whole)
        return bool(first) and any(first <= numbers for numbers in others)


def _number_columns(cells: list[str]) -> set[tuple[int, bool, bool]]:
    """Where the numbers are, and whether a space begins each and the cell after it."""
    is_spaced = [cell.startswith(" ") for cell in (*cells, "")]
    columns = [column for column, cell in enumerate(cells) if parse_number(cell.strip()) is not None]
    return {(column, is_spaced[column], is_spaced[column + 1]) for column in columns}
