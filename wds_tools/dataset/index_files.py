"""Reading a table's index files, of which each append adds one, as the columns of a single index."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from itertools import groupby
from typing import Any, NamedTuple

import pyarrow as pa
import pyarrow.parquet as pq
import xxhash

from wds_tools.errors import DataError, MissingFileError
from wds_tools.format.files import StoredFile
from wds_tools.format.index import SAMPLE_COLUMNS, TENSOR_COLUMNS, as_field, is_repetitive, joined_schema, tensor_names
from wds_tools.format.manifest import TableInfo
from wds_tools.storage import Store

_FEW_SAMPLES = 2000
_REBUILD = "Rebuild it with: shardify index DATASET"


class _Part(NamedTuple):
    """A small one is decoded at once, to save calls. A large one is decoded column by column, to save memory."""

    name: str
    samples: int
    schema: Any
    read: Callable[[list[str]], Any]
    whole: Any = None


def decode_index(store: Store, info: TableInfo) -> Iterator[tuple[str, Any]]:
    """Each column in one chunk, the repetitive ones as dictionaries."""
    try:
        parts = _joined(store.side_by_side(partial(_open, store, info), info.fewest_index_files()))
        names = [set(part.schema.names) for part in parts]
        for field in joined_schema((part.schema for part in parts), info.columns):
            if is_repetitive(field.name):
                field = field.with_type(pa.dictionary(pa.int32(), pa.string()))
            pieces = (_column(part, field, field.name in own) for part, own in zip(parts, names, strict=True))
            rows = pa.concat_tables(pa.table({field.name: piece}) for piece in pieces)
            yield field.name, rows.unify_dictionaries().combine_chunks().column(0)
            del rows
    except (pa.ArrowException, OSError, UnicodeError) as error:
        raise DataError(f"{store.name(info.index[0].path)} cannot be read: {error}. {_REBUILD}") from None


def _require(is_sound: bool, name: str) -> None:
    if not is_sound:
        raise DataError(f"{name} is damaged: it is not what dataset.json describes. {_REBUILD}")


def _fetch(store: Store, file: StoredFile) -> bytearray:
    name = store.name(file.path)
    try:
        _require((store.remote or store.size(file.path) == file.size) and file.size <= 1 << 36, name)
        data = store.read_range(file.path, 0, file.size)
    except MissingFileError:
        raise MissingFileError(f"{name} does not exist. {_REBUILD}") from None
    _require(xxhash.xxh3_64_hexdigest(data) == file.checksum, name)
    return data


def _open(store: Store, info: TableInfo, file: StoredFile) -> _Part:
    name = store.name(file.path)
    data = _fetch(store, file)
    parquet = pq.ParquetFile(pa.BufferReader(data))
    schema = parquet.schema_arrow
    columns = set(schema.names)
    tensors = (f"{part}:{tensor}" for tensor in tensor_names(schema) for part in TENSOR_COLUMNS)
    metadata = (f"meta:{column}" for column in info.columns_at(file.revision))
    _require({*SAMPLE_COLUMNS, *tensors, *metadata} <= columns and len(columns) == len(schema), name)

    if file.samples <= _FEW_SAMPLES:
        whole = parquet.read(use_threads=False)
        _require(len(whole) == file.samples, name)
        return _Part(name, file.samples, schema, whole.select, whole)
    coded = pq.ParquetFile(pa.BufferReader(data), read_dictionary=list(filter(is_repetitive, columns)))
    return _Part(name, file.samples, schema, coded.read)


def _joined(parts: Sequence[_Part]) -> list[_Part]:
    """Small neighbours that have the same columns become one."""
    joined = []
    for schema, group in groupby(parts, lambda part: None if part.whole is None else part.schema):
        alike = list(group)
        if schema is not None:
            rows = pa.concat_tables(part.whole for part in alike).combine_chunks()
            alike = [_Part(alike[0].name, len(rows), schema, rows.select)]
        joined += alike
    return joined


def _column(part: _Part, field: Any, is_there: bool) -> Any:
    """In the type that it has in the whole index."""
    if not is_there:
        return as_field(None, field, part.samples)
    values = part.read([field.name])[field.name]
    _require(len(values) == part.samples and (field.name.startswith("meta:") or not values.null_count), part.name)
    values.validate(full=True)  # Parquet does not check that text is UTF-8
    return as_field(values, field, part.samples)
