"""An edit's file: values for some clips, each named by the split that it was written to and its row there."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
import xxhash

from wds_tools.errors import DataError
from wds_tools.format.files import StoredFile
from wds_tools.storage import Store


def encode_edit_file(rows: Mapping[str, np.ndarray], columns: Mapping[str, Any]) -> bytes:
    """`columns` have a value for each of `rows`, split after split."""
    codes = np.repeat(np.arange(len(rows), dtype=np.int32), [len(each) for each in rows.values()])
    names = {"table": pa.DictionaryArray.from_arrays(codes, list(rows)), "row": np.concatenate(list(rows.values()))}
    sink = pa.BufferOutputStream()
    pq.write_table(
        pa.table(names | dict(columns)),
        sink,
        compression="zstd",
        use_dictionary=["table", "split"],
        column_encoding={"row": "DELTA_BINARY_PACKED"},
        write_statistics=False,
    )
    return bytes(sink.getvalue())


class EditFile:
    def __init__(self, data: bytes, name: str) -> None:
        self._data = data
        self._name = name

    @classmethod
    def load(cls, store: Store, file: StoredFile) -> "EditFile":
        loaded = cls(data := store.read(file.path, 1 << 36), store.name(file.path))
        if xxhash.xxh3_64_hexdigest(data) != file.checksum:
            raise loaded.damage()
        return loaded

    def damage(self) -> DataError:
        return DataError(f"{self._name} is damaged. Copy it again, or use shardify revert to go back before that edit.")

    def column(self, name: str) -> Any:
        try:
            values = pq.ParquetFile(pa.BufferReader(self._data)).read([name], use_threads=False)[name]
        except (pa.ArrowException, OSError, KeyError):
            raise self.damage() from None
        return values.unify_dictionaries().combine_chunks()

    def positions(self, table: str, rows: np.ndarray) -> np.ndarray:
        """Where in this file each of these rows of a written split stands, or -1."""
        listed = np.flatnonzero(np.asarray(pc.equal(self.column("table"), table)))
        listed_rows = np.asarray(self.column("row"))[listed]
        is_wanted = (listed_rows >= 0) & (listed_rows <= rows.max(initial=-1))
        by_row = np.full(rows.max(initial=-1) + 1, -1)
        by_row[listed_rows[is_wanted]] = listed[is_wanted]
        return by_row[rows]


def take_or_null(values: Any, positions: np.ndarray) -> Any:
    return values.take(pa.array(positions, mask=positions < 0))
