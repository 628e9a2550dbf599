"""The index's rows and columns: one row a sample, four columns a tensor."""

import json
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from operator import attrgetter
from typing import Any, NamedTuple

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from wds_tools.errors import DataError
from wds_tools.format.metadata import Columns, arrow_type
from wds_tools.format.tensors import SHRUNK_MARK, parse_type, place_in_header
from wds_tools.format.timing import time_from_json

MAX_TENSOR_NAMES = 4096
ABSENT = "absent"  # the type of a tensor that the source declares but this clip lacks
AUDIO = "audio"  # the index's name for encoded audio, whose type is its extension
SAMPLE_COLUMNS = {
    "key": pa.large_string(),
    "clip": pa.large_string(),
    "start": pa.int64(),
    "stop": pa.int64(),
    "shard": pa.int32(),
    "offset": pa.int64(),
    "time": pa.string(),
}
TENSOR_COLUMNS = {"type": pa.string(), "offset": pa.int64(), "size": pa.int64(), "checksum": pa.uint64()}


class Stored(NamedTuple):
    """Where one tensor, or one encoded member, lies in its shard."""

    type: str = ""
    offset: int = 0
    size: int = 0
    checksum: int = 0


@dataclass(kw_only=True, slots=True)
class Sample:
    key: str
    clip: str
    start: int
    stop: int
    shard: int = 0
    offset: int
    time: str
    tensors: dict[str, Stored]
    meta: dict[str, Any]


def tensor_names(schema: Any) -> list[str]:
    return [name.removeprefix("type:") for name in schema.names if name.startswith("type:")]


def index_schema(names: Sequence[str], columns: Columns) -> Any:
    if len(names) > MAX_TENSOR_NAMES:
        raise DataError(
            f"A table can have {MAX_TENSOR_NAMES:,} tensor or member names, but this one has {len(names):,}, such as "
            f"{names[-1]}. Give each kind of tensor the same name in every clip."
        )
    tensors = [(f"{part}:{name}", kind) for name in names for part, kind in TENSOR_COLUMNS.items()]
    meta = [(f"meta:{name}", arrow_type(kind)) for name, kind in columns.items()]
    return pa.schema([*SAMPLE_COLUMNS.items(), *tensors, *meta])


class IndexRows:
    """An index as it is being written. It holds flat tuples, which cost the garbage collector nothing."""

    def __init__(self) -> None:
        self.samples: list[tuple[Any, ...]] = []  # as in SAMPLE_COLUMNS
        self.metas: list[Mapping[str, Any] | None] = []  # conformed, and None but for a clip's first sample
        self.tensors: dict[str, list[tuple[Any, ...]]] = defaultdict(list)  # the sample's number, and a Stored

    def to_arrow(self, columns: Columns) -> Any:
        names = self._names()
        schema = index_schema(names, columns)
        values: list[Sequence[Any]] = list(zip(*self.samples, strict=True)) or [()] * len(SAMPLE_COLUMNS)
        for places in map(self.tensors.__getitem__, names):
            values += list(zip(*self._for_every_sample(places), strict=True))[1:]
        for name in columns:
            values.append([None if meta is None else meta[name] for meta in self.metas])
        return pa.table([pa.array(each, kind) for each, kind in zip(values, schema.types, strict=True)], schema=schema)

    def _names(self) -> list[str]:
        """In the order in which they would first have come without shrinking, since buckets are numbered by it."""
        firsts = {name: places[0] for name, places in self.tensors.items()}
        if not any(f"]{SHRUNK_MARK}" in first[1] for first in firsts.values()):
            return list(firsts)

        def place(name: str) -> tuple[Any, ...]:
            sample, type_text = firsts[name][:2]
            tensor_type = parse_type(type_text)
            return (sample, *place_in_header(name, tensor_type)) if tensor_type else (sample,)

        return sorted(firsts, key=place)

    def _for_every_sample(self, places: list[tuple[Any, ...]]) -> list[tuple[Any, ...]]:
        if len(places) == len(self.samples):
            return places
        filled = [(0, *Stored())] * len(self.samples)
        for place in places:
            filled[place[0]] = place
        return filled


def samples_to_arrow(samples: Sequence[Sample], columns: Columns) -> Any:
    rows = IndexRows()
    for number, sample in enumerate(samples):
        rows.samples.append(attrgetter(*SAMPLE_COLUMNS)(sample))
        rows.metas.append(None if sample.start else sample.meta)
        for name, stored in sample.tensors.items():
            rows.tensors[name].append((number, *stored))
    return rows.to_arrow(columns)


def samples_from_arrow(rows: Any) -> Iterator[Sample]:
    """The inverse of `samples_to_arrow`. Only a clip's first sample has metadata."""
    names = tensor_names(rows.schema)
    meta_names = [name.removeprefix("meta:") for name in rows.schema.names if name.startswith("meta:")]
    for batch in rows.to_batches(4096):
        own = zip(*(_as_list(batch[name]) for name in SAMPLE_COLUMNS), strict=True)
        places = {name: _places_of(batch, name) for name in names}
        values = {name: batch[f"meta:{name}"].to_pylist() for name in meta_names}
        for row, (key, clip, start, stop, shard, offset, time) in enumerate(own):
            tensors = {name: stored[row] for name, stored in places.items() if stored[row].type}
            meta = {} if start else {name: column[row] for name, column in values.items()}
            yield Sample(
                key=key,
                clip=clip,
                start=start,
                stop=stop,
                shard=shard,
                offset=offset,
                time=time,
                tensors=tensors,
                meta=meta,
            )


def _places_of(batch: Any, tensor: str) -> list[Stored]:
    return list(map(Stored, *(_as_list(batch[f"{part}:{tensor}"]) for part in TENSOR_COLUMNS)))


def _as_list(column: Any) -> list[Any]:
    """Arrow's own way is many times slower for a column of codes."""
    if pa.types.is_dictionary(column.type):
        column = column.dictionary_decode()
    return list(column.to_pylist())


def needs_format_3(rows: Any) -> bool:
    """Whether any of these samples has what readers of earlier formats would misread."""
    types = (rows[f"type:{name}"].cast(pa.string()) for name in tensor_names(rows.schema))
    if any(pc.any(pc.match_substring(each, f"]{SHRUNK_MARK}")).as_py() for each in types):
        return True
    times = pc.unique(rows["time"].cast(pa.string())).to_pylist()
    return any(axis.surplus or axis.rule for text in times for axis in time_from_json(json.loads(text)))


def is_repetitive(column: str) -> bool:
    return column == "time" or column.startswith("type:")


def joined_schema(schemas: Iterable[Any], columns: Columns) -> Any:
    """The schema of one table's index, though each piece of it may know other tensors."""
    return index_schema(list(dict.fromkeys(name for schema in schemas for name in tensor_names(schema))), columns)


def as_field(values: Any, field: Any, count: int) -> Any:
    """A piece's column in the joined schema's type. `values` is None if the piece lacks that tensor or column."""
    if values is None and field.name.startswith("meta:"):
        return pa.nulls(count, field.type)
    if values is None:
        return pa.repeat("" if is_repetitive(field.name) else 0, count).cast(field.type)
    if values.type != field.type and pa.types.is_nested(values.type):  # Arrow miscasts lists of nulls
        return pa.array(values.to_pylist(), field.type)
    return values if values.type == field.type else values.cast(field.type)


def join_rows(parts: Sequence[Any], columns: Columns) -> Any:
    schema = joined_schema((part.schema for part in parts), columns)

    def conformed(part: Any) -> Any:
        own = dict(zip(part.column_names, part.columns, strict=True))
        return pa.table([as_field(own.get(field.name), field, len(part)) for field in schema], schema=schema)

    return pa.concat_tables(map(conformed, parts))


def encode_index(rows: Any) -> Any:
    sink = pa.BufferOutputStream()
    coded = [name for name in rows.schema.names if is_repetitive(name)]
    # Offsets and counts barely change from row to row, so as differences they take almost no room.
    rising = [
        name for name in rows.schema.names if name.partition(":")[0] in ("start", "stop", "shard", "offset", "size")
    ]
    encodings = dict.fromkeys(rising, "DELTA_BINARY_PACKED")
    pq.write_table(
        rows, sink, compression="zstd", use_dictionary=coded, column_encoding=encodings, write_statistics=False
    )
    return sink.getvalue()
