"""The arrow-rows layout: one clip a row, in Parquet, Arrow IPC or Lance.

Rows come in the order of their files' paths. Converted datasets in the tree are passed over, and so are files and
folders that begin with `_` or `.`. A split's name may be a folder (`split=valid/`), a file (`validation.parquet`), or
the first or last word of either; inside another word, as in `latest`, it means nothing. Ray Data's tensor columns,
Lance blobs and Lance's bfloat16 are tensors too. Each partition folder, such as `lang=en/`, is a column. Decimals
become numbers unless that would lose digits, and times keep microseconds.
"""

from collections import Counter
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import groupby
from typing import Any

from wds_tools.errors import DataError, StoreError, attempt
from wds_tools.format.clips import Clip
from wds_tools.format.time_rules import TimeOption, parse_time_rules, resolve_time, time_texts
from wds_tools.sources.arrow import cells
from wds_tools.sources.arrow.files import SUFFIXES, ArrowFiles, RowGroup, is_lance
from wds_tools.sources.arrow.paths import partition_columns, split_of
from wds_tools.sources.arrow.values import is_decimal, python_rows
from wds_tools.sources.base import Entry, Layout, option
from wds_tools.sources.sidecars import TIME_AXIS_OPTION, check_timed_names
from wds_tools.sources.tensor_files import TENSOR_SUFFIXES
from wds_tools.units import counted, some

_BATCH_BYTES = 32 << 20
_SAMPLED_ROWS = 64


class _Columns:
    """Which columns of a schema are tensors. Those named in `metadata` are not."""

    def __init__(self, schema: Any, metadata: Collection[str]) -> None:
        if len(set(schema.names)) < len(schema.names):
            raise DataError("two columns have one name. Rename one")
        self.schema = schema
        self.triplets = cells.triplet_names(schema)
        self.nested = [column.name for column in schema if column.name not in metadata and self._is_tensor(column)]
        about = [f"{name}_{part}" for name in self.triplets for part in ("shape", "dtype")]
        self.types = [name for name in about if name in schema.names]
        self.payload = [f"{name}_bytes" for name in self.triplets] + self.nested
        self.meta = [name for name in schema.names if name not in self.payload + self.types]

    def _is_tensor(self, column: Any) -> bool:
        # Beside tensors in bytes, plain lists are things like token ids and boxes.
        return cells.is_marked_tensor(column) or cells.is_nested_numbers(column) and not self.triplets

    def type_cells(self, row: dict[str, Any]) -> list[tuple[Any, Any]]:
        return [(row[f"{name}_shape"], row.get(f"{name}_dtype", "float32")) for name in self.triplets]


@dataclass
class _Findings:
    """What a scan learns from all files together."""

    rows: int = 0
    tensors: set[str] = field(default_factory=set)
    maybe_numbers: set[str] = field(default_factory=set)


@dataclass(kw_only=True)
class ArrowRows(Layout):
    layout = "arrow-rows"
    looks_for = f"files that end in {', '.join(SUFFIXES)}, or a Lance dataset"
    distinctive = False
    needs_listing = False

    time_axis: TimeOption = option(*TIME_AXIS_OPTION, repeated=True)
    metadata: Sequence[str] = option((), "COLUMN", "keep this list column as metadata, not a tensor", repeated=True)

    def __post_init__(self) -> None:
        self.time_axis = time_texts(self.time_axis)
        self.metadata = (self.metadata,) if isinstance(self.metadata, str) else tuple(self.metadata)
        self._rules = parse_time_rules(self.time_axis)
        self._files = ArrowFiles(self.path, self.storage_options)
        self._found = _Findings()
        self.fork_safe = True

    def evidence(self) -> str | None:
        listing = self._files.listing()
        paths = [*listing.stamps, *listing.leftovers]  # a single file is listed whatever its name
        return next((path for path in paths if not path.endswith(TENSOR_SUFFIXES)), None)

    def path_of(self, entry: Entry) -> str:
        return ""  # the scan has split the rows by their files

    def _columns(self, schema: Any) -> _Columns:
        stored_as_metadata = self.precedent.columns if self.precedent else ()
        return _Columns(schema, {*self.metadata, *stored_as_metadata})

    def scan(self) -> Iterator[Entry | DataError | str]:
        listing = self._files.listing()
        if listing.logged_format:
            raise DataError(
                f"{self._files.store.url} holds a {listing.logged_format} table, whose folder also keeps rows that "
                "were deleted or replaced. Export its current rows to plain Parquet, and convert that."
            )
        found = self._found = _Findings()
        for path, stamp in listing.stamps.items():
            self.fork_safe &= not is_lance(path)  # Lance's threads hang in a forked child
            entries = attempt(self._files.name(path), self._scan_file, path, stamp)
            if isinstance(entries, DataError):
                yield entries
            else:
                found.rows += len(entries)
                yield from entries
        if found.rows:
            check_timed_names(self._rules, found.tensors)
            yield f"Tensors: {', '.join(sorted(found.tensors)) or 'none'}. The other columns are metadata."
        if listing.leftovers:
            yield f"Passed over, as names that begin with _ or . mark unfinished work: {some(listing.leftovers)}."
        for split, files in Counter(map(split_of, listing.stamps)).items():
            if split != "train":
                example = next(path for path in listing.stamps if split_of(path) == split)
                yield f"Named as {split}: {counted(files, 'file')}, such as {example}."

    def settle(self, entries: Sequence[Entry]) -> Iterator[str]:
        self.make_numbers(entries, self._found.maybe_numbers)
        return super().settle(entries)

    def _partition(self, path: str, schema: Any) -> dict[str, str | None]:
        columns = {name: value for name, value in partition_columns(path).items() if name not in schema.names}
        self._found.maybe_numbers |= columns.keys()
        return columns

    def _scan_file(self, path: str, stamp: str) -> list[Entry | DataError]:
        entries: list[Entry | DataError] = []
        name = self._files.name(path)
        table = split_of(path)
        with self._files.faults(path):
            for number, group in enumerate(self._files.groups(path)):
                columns = self._columns(group.schema)
                place = (path, number)
                self._found.tensors.update(columns.triplets + columns.nested)
                self._found.maybe_numbers.update(each.name for each in group.schema if is_decimal(each.type))
                partition = self._partition(path, group.schema)
                nested_size = _nested_size(group, columns.nested)
                for row_in_group, row in enumerate(_small_cells(group, columns)):
                    origin = f"{name}, row {len(entries)}"
                    if isinstance(row, DataError):
                        entries.append(DataError(f"{origin}: {row}."))
                        continue
                    meta = {key: row[key] for key in columns.meta} | partition
                    entry = Entry(
                        table=table,
                        id=str(self._found.rows + len(entries) if meta.get("id") is None else meta["id"]),
                        size=nested_size + sum(cells.triplet_size(*each) for each in columns.type_cells(row)),
                        meta=meta,
                        ref=row_in_group,
                        origin=origin,
                        stamp=f"{path} {stamp} {len(entries)}",
                        group=place,
                        memory=group.memory,
                        id_may_repeat=True,
                    )
                    entries.append(entry)
        return entries

    def read(self, entries: Sequence[Entry]) -> Iterator[Clip | DataError]:
        opened: dict[str, list[RowGroup]] = {}
        for place, members in groupby(entries, lambda entry: entry.group):
            path, number = place
            wanted = list(members)
            done = 0
            try:
                with self._files.faults(path):
                    opened = {path: opened.get(path) or self._files.groups(path)}
                    for clip in self._read_group(opened[path][number], wanted):
                        done += 1
                        yield clip
            except StoreError:
                raise
            except DataError as error:
                yield from (DataError(f"{entry.origin}: {str(error).partition(': ')[2]}.") for entry in wanted[done:])

    def _read_group(self, group: RowGroup, entries: list[Entry]) -> Iterator[Clip | DataError]:
        columns = self._columns(group.schema)
        if not columns.payload:
            yield from (Clip() for _ in entries)
            return
        # Few rows at a time: eight large ones would pass Arrow's limit of 2 GiB to an array.
        rows = min(max(1, _BATCH_BYTES // max(1, *(entry.size for entry in entries))), 1024)
        batches = group.batches(columns.payload + columns.types, rows)
        batch = ()
        first = 0
        for entry in entries:
            while entry.ref >= first + len(batch):
                first = first + len(batch)
                batch = ()
                batch = next(batches, None)  # type: ignore[assignment]
                if batch is None:
                    raise DataError(f"{entry.origin}: the row is gone. Do not change a source while it converts")
            yield attempt(entry.origin, self._clip, columns, batch, entry.ref - first, entry.meta)

    def _clip(self, columns: _Columns, batch: Any, row: int, meta: dict[str, Any]) -> Clip:
        flat = self.precedent.flat_tensors if self.precedent else ()
        tensors = {}
        for name in columns.nested:
            tensors[name] = cells.nested_tensor(columns.schema.field(name), batch[name], row, keep_flat=name in flat)
        types = columns.type_cells({name: batch[name][row].as_py() for name in columns.types})
        for name, (shape, label) in zip(columns.triplets, types, strict=True):
            tensors[name] = cells.triplet_tensor(name, cells.cell_buffer(batch[f"{name}_bytes"][row]), shape, label)
        shapes = {name: tensor.bits.shape for name, tensor in tensors.items() if tensor}
        return Clip(tensors=tensors, time=resolve_time(self._rules, shapes, meta))


def _small_cells(group: RowGroup, columns: _Columns) -> Iterator[dict[str, Any] | DataError]:
    """Each row's metadata, shapes and dtypes."""
    names = columns.meta + columns.types
    for batch in group.batches(names or columns.nested[:1], 1024):
        yield from python_rows(batch.select(names)) if names else [{}] * len(batch)


def _nested_size(group: RowGroup, names: list[str]) -> int:
    """Lists do not say how long they are without being read, so the first rows stand for the rest."""
    batch = next(group.batches(names, _SAMPLED_ROWS), None) if names else None
    return int(batch.nbytes // max(len(batch), 1)) if batch is not None else 0
