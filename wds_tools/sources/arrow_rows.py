"""The arrow-rows layout: one clip a row, in Parquet, Arrow IPC or Lance."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import groupby
from typing import Any

from wds_tools.errors import DataError, StoreError
from wds_tools.format.clips import Clip
from wds_tools.format.timing import TimeOption, parse_time_rules, resolve_time, time_texts
from wds_tools.sources.arrow_cells import is_nested_numbers, nested_tensor, triplet_names, triplet_size, triplet_tensor
from wds_tools.sources.arrow_files import SUFFIXES, ArrowFiles, RowGroup, is_lance
from wds_tools.sources.base import Entry, Layout, attempt, option
from wds_tools.sources.safetensors_folder import TIME_AXIS_OPTION, check_timed_names

_SPLITS = {"training_dataset": "train", "train": "train", "test_dataset": "test", "test": "test"}
_SPLITS |= dict.fromkeys(("validation_dataset", "val", "validation"), "val")
_BATCH_BYTES = 32 << 20
_SAMPLED_ROWS = 64


def _split_of(path: str) -> str:
    *folders, name = path.split("/")
    hub_name = re.match(r"(\w+)-\d{5}-of-\d{5}", name)
    names = [*folders, hub_name[1]] if hub_name else folders
    return next(
        (_SPLITS[each] for each in (each.removesuffix(".lance") for each in names[::-1]) if each in _SPLITS), "train"
    )


class _Columns:
    """Which columns of a schema are tensors."""

    def __init__(self, schema: Any, metadata: Sequence[str]) -> None:
        if len(set(schema.names)) < len(schema.names):
            raise DataError("two columns have one name. Rename one")
        self.triplets = triplet_names(schema)
        numbers = [each.name for each in schema if is_nested_numbers(each.type) and each.name not in metadata]
        self.nested = [] if self.triplets else numbers
        self.types = [
            name for each in self.triplets for name in (f"{each}_shape", f"{each}_dtype") if name in schema.names
        ]
        self.payload = [f"{name}_bytes" for name in self.triplets] + self.nested
        self.meta = [name for name in schema.names if name not in self.payload + self.types]

    def type_cells(self, row: dict[str, Any]) -> list[tuple[Any, Any]]:
        return [(row[f"{name}_shape"], row.get(f"{name}_dtype", "float32")) for name in self.triplets]


@dataclass(kw_only=True)
class ArrowRows(Layout):
    layout = "arrow-rows"
    looks_for = f"files that end in {', '.join(SUFFIXES)}, or a Lance dataset"
    distinctive = False
    reads_stores = True

    time_axis: TimeOption = option(*TIME_AXIS_OPTION, repeated=True)
    metadata: Sequence[str] = option((), "COLUMN", "keep this list column as metadata, not a tensor", repeated=True)

    def __post_init__(self) -> None:
        self.time_axis = time_texts(self.time_axis)
        self.metadata = (self.metadata,) if isinstance(self.metadata, str) else tuple(self.metadata)
        self._rules = parse_time_rules(self.time_axis)
        self._files = ArrowFiles(self.path, self.storage_options)
        self.fork_safe = True

    def evidence(self) -> str | None:
        return next(iter(self._files.listing()), None)

    def scan(self) -> Iterator[Entry | DataError | str]:
        count = 0
        tensors: set[str] = set()
        for path, stamp in self._files.listing().items():
            self.fork_safe &= not is_lance(path)  # Lance's threads hang in a forked child
            entries = attempt(self._files.name(path), self._scan_file, path, stamp, count, tensors)
            if isinstance(entries, DataError):
                yield entries
            else:
                count += len(entries)
                yield from entries
        if count:
            check_timed_names(self._rules, tensors)
            yield f"Tensors: {', '.join(sorted(tensors)) or 'none'}. The other columns are metadata."

    def _scan_file(self, path: str, stamp: str, rows_before: int, tensors: set[str]) -> list[Entry]:
        entries: list[Entry] = []
        name, table = self._files.name(path), _split_of(path)
        with self._files.faults(path):
            for number, group in enumerate(self._files.groups(path)):
                columns, first, place = _Columns(group.schema, self.metadata), len(entries), (path, number)
                tensors.update(columns.triplets + columns.nested)
                nested_size = _nested_size(group, columns.nested)
                for batch in group.batches(columns.meta + columns.types or columns.nested[:1], 1024):
                    rows = batch.to_pylist() if columns.meta + columns.types else [{}] * len(batch)
                    for row in rows:
                        entries.append(
                            Entry(
                                table=table,
                                id=str(rows_before + len(entries) if row.get("id") is None else row["id"]),
                                size=nested_size + sum(triplet_size(*cells) for cells in columns.type_cells(row)),
                                meta={key: row[key] for key in columns.meta},
                                ref=len(entries) - first,
                                origin=f"{name}, row {len(entries)}",
                                stamp=f"{path} {stamp} {len(entries)}",
                                group=place,
                                memory=group.memory,
                                id_may_repeat=True,
                            )
                        )
        return entries

    def read(self, entries: Sequence[Entry]) -> Iterator[Clip | DataError]:
        opened: dict[str, list[RowGroup]] = {}
        for place, members in groupby(entries, lambda entry: entry.group):
            path, number = place
            wanted, done = list(members), 0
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
        columns = _Columns(group.schema, self.metadata)
        if not columns.payload:
            yield from (Clip() for _ in entries)
            return
        # Few rows at a time: eight large ones would pass Arrow's limit of 2 GiB to an array.
        rows = min(max(1, _BATCH_BYTES // max(1, *(entry.size for entry in entries))), 1024)
        batches, batch, first = group.batches(columns.payload + columns.types, rows), (), 0
        for entry in entries:
            while entry.ref >= first + len(batch):
                first, batch = first + len(batch), ()
                batch = next(batches, None)  # type: ignore[assignment]
                if batch is None:
                    raise DataError(f"{entry.origin}: the row is gone. Do not change a source while it converts")
            yield attempt(entry.origin, self._clip, columns, batch, entry.ref - first)

    def _clip(self, columns: _Columns, batch: Any, row: int) -> Clip:
        tensors = {name: nested_tensor(name, batch[name], row) for name in columns.nested}
        cells = columns.type_cells({name: batch[name][row].as_py() for name in columns.types})
        for name, (shape, label) in zip(columns.triplets, cells, strict=True):
            tensors[name] = triplet_tensor(name, batch[f"{name}_bytes"][row].as_buffer(), shape, label)
        shapes = {name: tensor.bits.shape for name, tensor in tensors.items() if tensor}
        return Clip(tensors=tensors, time=resolve_time(self._rules, shapes))


def _nested_size(group: RowGroup, names: list[str]) -> int:
    """Lists do not say how long they are without being read, so the first rows stand for the rest."""
    batch = next(group.batches(names, _SAMPLED_ROWS), None) if names else None
    return int(batch.nbytes // max(len(batch), 1)) if batch is not None else 0
