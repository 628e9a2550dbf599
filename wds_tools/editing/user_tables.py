"""The tables and lists that people bring to an edit: files as they save them, Arrow tables and dicts of lists."""

import csv
import json
import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import xxhash

from wds_tools.errors import DataError, attempt
from wds_tools.format.metadata import ColumnTypes, Type, arrow_type, conform, plain
from wds_tools.number_text import number_array
from wds_tools.sources.arrow.files import SUFFIXES, ArrowFiles
from wds_tools.sources.arrow.values import is_decimal, python_rows
from wds_tools.sources.csv_files import CsvFile, NoHeaderError, column_name
from wds_tools.sources.json_files import JsonReader
from wds_tools.sources.text import MAX_TEXT_BYTES, TextReader
from wds_tools.storage import Files, Location, StorageOptions
from wds_tools.storage.base import redact
from wds_tools.units import some

_BATCH_ROWS = 1 << 16
_PLAIN_TYPES = {bool: "bool", float: "float", str: "text"}


@dataclass(frozen=True, kw_only=True)
class UserTable:
    name: str
    keys: Any  # the column that says which clips a row is for
    columns: dict[str, tuple[Any, Type]]  # the others, as the index would hold them
    cells: Mapping[str, Any] = field(default_factory=dict)  # of a CSV, its columns as text
    origin: Callable[[int], str] = lambda row: f"row {row}"
    notes: Sequence[str] = ()

    def digest(self) -> str:
        digest = xxhash.xxh3_128(ascii(list(self.columns)).encode())
        for values in (self.keys, *(values for values, _ in self.columns.values())):
            digest.update(pa.record_batch([values], ["values"]).serialize())
        return digest.hexdigest()


def load_table(data: Any, on: str, encoding: str | None, options: StorageOptions) -> UserTable:
    try:
        return _load_table(data, on, encoding, options)
    except NoHeaderError as error:
        raise DataError(
            f"{error} Say which column names the clips, as in --on video=clip: first the table's column, and then the "
            "dataset's. shardify inspect lists those."
        ) from None


def _load_table(data: Any, on: str, encoding: str | None, options: StorageOptions) -> UserTable:
    if isinstance(data, str | os.PathLike):
        return _load_file(data, on, encoding, options, may_be_list=False)
    if isinstance(data, Mapping):
        return _typed("The dict", {str(name): values for name, values in data.items()}, on)
    if not hasattr(data, "__arrow_c_stream__"):
        raise ValueError(f"Columns come as a file, an Arrow table or a dict of lists, not as a {type(data).__name__}.")
    table = pa.table(data)
    return _typed("The table", _arrow_columns("The table", table), on)


def load_clip_ids(clips: Any, encoding: str | None, options: StorageOptions) -> UserTable:
    """A path is a file with an id on each line, or a table with a `clip` column."""
    if isinstance(clips, str | os.PathLike):
        try:
            return _load_file(clips, "clip", encoding, options, may_be_list=True)
        except NoHeaderError as error:
            raise DataError(f"{error} Call the column of ids clip, or save one id on each line.") from None
    if isinstance(clips, pa.Array | pa.ChunkedArray):
        return _typed("The list", {"clip": clips}, "clip")
    ids = clips.tolist() if hasattr(clips, "tolist") else clips
    return _typed("The list", {"clip": list(map(str, ids))}, "clip")


def _load_file(
    location: Location, on: str, encoding: str | None, options: StorageOptions, may_be_list: bool
) -> UserTable:
    location = os.fspath(location)
    name = redact(location)
    store, path = Files(options).locate(location)
    if name.lower().endswith(SUFFIXES) or os.path.isdir(location):
        if not os.path.isdir(location):
            store.size(path)  # which says so plainly if there is no such file
        table = _read_arrow(location, options)
        return _typed(name, _arrow_columns(name, table, only=on if may_be_list else None), on)
    reader = TextReader(encoding)
    text = reader.decode(store.read(path, MAX_TEXT_BYTES), name)
    looks_like_json = text.lstrip()[:1] in ("[", "{") and not name.lower().endswith((".txt", ".csv", ".tsv"))
    if looks_like_json or name.lower().endswith((".json", ".jsonl", ".ndjson")):
        return _from_json(text, name, on, reader)
    if may_be_list and not CsvFile.has_header(text, [on]):
        return _typed(name, {on: _lines(text)}, on, notes=reader.notes())
    return _from_csv(CsvFile(text, name, [on]), on, reader.notes())


def _read_arrow(location: str, options: StorageOptions) -> Any:
    files = ArrowFiles(location, options)
    listing = files.listing()
    tables = []
    if listing.logged_format:
        raise DataError(f"{redact(location)} is a {listing.logged_format} table. Export it as Parquet first.")
    for path in listing.stamps:
        with files.faults(path):
            for group in files.groups(path):
                batches = list(group.batches(group.schema.names, _BATCH_ROWS))
                tables.append(pa.Table.from_batches(batches, group.schema))
    if not tables:
        raise DataError(f"{redact(location)} has no rows. Check the path.")
    try:
        return pa.concat_tables(tables, promote_options="permissive")
    except pa.ArrowException as error:
        raise DataError(f"{redact(location)}: its files disagree ({error}). Give them the same columns.") from None


def _arrow_columns(name: str, table: Any, only: str | None = None) -> dict[str, Any]:
    if len(set(table.column_names)) < len(table.column_names):
        raise DataError(f"{name} has two columns of one name: {some(table.column_names)}. Rename one.")
    titles = [title for title in table.column_names if not title.startswith("__index_level_")]  # pandas adds these
    wanted = [title for title in titles if column_name(title) == only]
    return {title: table[title] for title in wanted or titles}


def _lines(text: str) -> list[str]:
    """A spreadsheet quotes some cells of a single column, and may follow them with empty ones."""
    lines = (line.strip() for line in text.split("\n"))
    cells = (next(csv.reader([line]))[0] if line.startswith('"') else line.rstrip(",;") for line in lines)
    return list(filter(None, cells))


def _from_json(text: str, name: str, on: str, reader: TextReader) -> UserTable:
    origins = []
    rows = []
    for record in JsonReader(reader).records_in(text, name):
        if isinstance(record.value, DataError):
            raise record.value
        origins.append(record.origin.removeprefix(f"{name}, "))
        rows.append(record.value if isinstance(record.value, dict) else {on: record.value})
    titles = dict.fromkeys(title for row in rows for title in row)
    columns = {title: [row.get(title) for row in rows] for title in titles}
    return _typed(name, columns, on, origin=origins.__getitem__, notes=reader.notes())


def _from_csv(file: CsvFile, on: str, notes: list[str]) -> UserTable:
    cells, lines = file.columns()
    notation = file.notation
    cells = {title: pc.if_else(pc.equal(texts, ""), None, texts) for title, texts in cells.items()}
    columns = {}
    for title, texts in cells.items():
        numbers = None if column_name(title) == column_name(on) else number_array(texts, notation)
        columns[title] = texts if numbers is None else numbers
    as_text = {title: _typed_column(texts)[0] for title, texts in cells.items()}
    return _typed(file.name, columns, on, cells=as_text, origin=lambda row: f"line {lines[row]}", notes=notes)


def _typed(name: str, columns: Mapping[str, Any], on: str, **about: Any) -> UserTable:
    namesakes = [on] if on in columns else [title for title in columns if column_name(title) == column_name(on)]
    if not namesakes:
        raise NoHeaderError(f"{name} has no column {on!r}, only: {some(list(columns)) or 'none'}.")
    typed = {}
    for title, values in columns.items():
        result = attempt(f"{name}, column {title}", _typed_column, values)
        if isinstance(result, DataError):
            raise result
        typed[plain(title)] = result
    if len({len(values) for values, _ in typed.values()}) > 1:
        lengths = some([f"{title} has {len(values):,}" for title, (values, _) in typed.items()])
        raise ValueError(f"{name} needs as many values in each column, but {lengths}.")
    keys, kind = typed.pop(namesakes[0])
    if kind == "json":  # numbers beside text
        keys = pa.array([each and str(json.loads(each)) for each in keys.to_pylist()], pa.large_string())
    return UserTable(name=name, keys=keys, columns=typed, **about)


def _typed_column(values: Any) -> tuple[Any, Type]:
    """Columns of plain numbers and text, which may have millions of rows, never become Python objects."""
    if hasattr(values, "__arrow_c_stream__") or hasattr(values, "__arrow_c_array__"):
        values = pa.chunked_array(values if hasattr(values, "__arrow_c_stream__") else [pa.array(values)])
        values = values.cast(values.type.value_type) if pa.types.is_dictionary(values.type) else values
        if kind := _plain_arrow_type(values.type):
            return values.cast(arrow_type(kind)).combine_chunks(), kind
        return _typed_values(_python_values(values))
    if isinstance(values, str | bytes | Mapping) or not hasattr(values, "__iter__"):
        raise DataError(f"it must be a list with a value for each row, but is a {type(values).__name__}")
    return _typed_values(values.tolist() if hasattr(values, "tolist") else list(values))


def _plain_arrow_type(kind: Any) -> str | None:
    if pa.types.is_integer(kind) and kind != pa.uint64():
        return "int"
    if pa.types.is_floating(kind) or is_decimal(kind):
        return "float"
    if kind in (pa.string(), pa.large_string(), pa.string_view()):
        return "text"
    return "bool" if kind == pa.bool_() else None


def _python_values(column: Any) -> list[Any]:
    values = []
    for row in python_rows(pa.table({"it": column})):
        if isinstance(row, DataError):
            raise row
        values.append(row["it"])
    return values


def _typed_values(values: list[Any]) -> tuple[Any, Type]:
    kinds = set(map(type, values)) - {type(None)}
    if len(kinds) == 1 and (kind := _PLAIN_TYPES.get(next(iter(kinds)))):
        return pa.array(list(map(plain, values)) if kind == "text" else values, arrow_type(kind)), kind
    if kinds == {int} and np.abs(np.array([each or 0 for each in values], float)).max() < 1 << 62:
        return pa.array(values, pa.int64()), "int"
    rows = [{"it": plain(value)} for value in values]
    types = ColumnTypes({"it": "null"})
    for row in rows:
        types.add(row)
    columns = types.columns()
    return pa.array([conform(row, columns)["it"] for row in rows], arrow_type(columns["it"])), columns["it"]


def comparable_keys(table: UserTable, kind: Any) -> Any:
    """The keys in the type of the dataset's column: a CSV has only text, and JSON may have 7 for the id "7"."""
    keys = table.keys
    is_numeric = pa.types.is_integer(kind) or pa.types.is_floating(kind)
    if is_numeric and keys.type == pa.large_string() and (numbers := number_array(keys)) is not None:
        keys = numbers
    try:
        return keys.cast(kind)
    except pa.ArrowException as error:
        reason = str(error).partition("\n")[0]
        raise DataError(f"{table.name} cannot be matched with a column of {kind} ({reason}). Check --on.") from None
