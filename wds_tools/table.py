"""One split or shared table, as its index describes it. Nothing here reads a shard."""

import json
from collections.abc import Callable, Iterator, Sequence
from functools import cache, cached_property, partial
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from wds_tools.cells import getter, numbers
from wds_tools.errors import DataError
from wds_tools.format.index import ABSENT, Sample, samples_from_arrow, tensor_names
from wds_tools.format.manifest import TableInfo
from wds_tools.format.tensors import TensorType, parse_type
from wds_tools.format.timing import TimeAxis, time_from_json

Rows = Sequence[int] | np.ndarray
_FEW_ROWS = 256  # up to here, picking them one by one is quicker than Arrow's take


def _pace(tensor: str, letter: str, time: dict[str, TimeAxis]) -> int:
    return getattr(time[tensor], letter) if tensor in time else 1


class Coded:
    """A column of few distinct texts: a code for each sample, and each text parsed when it is first needed."""

    def __init__(self, array: Any, parse: Callable[[str], Any]) -> None:
        self.codes, self.count = numbers(array.indices), len(array.dictionary)
        self.text = text = cache(lambda code: array.dictionary[code].as_py())

        def value(code: int) -> Any:
            try:
                return parse(text(code))
            except (ValueError, RecursionError):
                raise DataError(f"The index is damaged at {text(code)[:80]!r}. Run shardify index DATASET") from None

        self.value = cache(value)

    def distinct(self, samples: np.ndarray) -> set[int]:
        return {0} if self.count == 1 else set(self.codes[samples].tolist())

    def each(self, function: Callable[[Any], Any], samples: np.ndarray) -> np.ndarray:
        """`function` of the value of each sample, called once for each distinct one."""
        codes = self.codes[samples]
        if len(codes) < self.count:
            return np.array([function(self.value(code)) for code in codes.tolist()], np.int64)
        return np.array([function(self.value(code)) for code in range(self.count)], np.int64)[codes]


class StoredTensors:
    """One tensor's place in every sample. Memoryviews, because they hand out Python ints fastest."""

    def __init__(self, table: "Table", name: str) -> None:
        self.types = Coded(table.array(f"type:{name}"), parse_type)
        self.code = self.types.codes.data
        self.offset, self.size, self.checksum = (
            numbers(table.array(f"{part}:{name}")).data for part in ("offset", "size", "checksum")
        )


class Table:
    """A row is a clip, numbered in the source's order. Each has one or more samples."""

    def __init__(self, name: str, info: TableInfo, index: Any) -> None:
        self.name, self.info, self.index = name, info, index
        self._arrays: dict[str, Any] = {}
        self._getters: dict[str, Callable[[int], Any]] = {}
        self.tensors = tensor_names(index.schema)
        self.start, self.stop, self.shard = (numbers(self.array(each)) for each in ("start", "stop", "shard"))
        self._stored: dict[str, StoredTensors] = {}
        self.times = Coded(
            self.array("time"), lambda text: {axis.name: axis for axis in time_from_json(json.loads(text))}
        )
        if len(index) and (self.start[0] or not 0 <= self.shard.min() <= self.shard.max() < len(info.shards)):
            raise DataError(f"The index of {name} does not fit dataset.json. Rebuild it with: shardify index DATASET")

    def array(self, column: str) -> Any:
        if column not in self._arrays:
            chunks = self.index[column]
            self._arrays[column] = chunks.chunk(0) if chunks.num_chunks == 1 else chunks.combine_chunks()
        return self._arrays[column]

    @cached_property
    def first(self) -> np.ndarray:
        """The first sample of each row, and then the number of samples."""
        kind = np.int32 if len(self.start) < 1 << 31 else np.int64
        if not self.start.any():
            return np.arange(len(self.start) + 1, dtype=kind)
        return np.flatnonzero(np.append(self.start == 0, True)).astype(kind)

    def __len__(self) -> int:
        return len(self.first) - 1

    def stored(self, tensor: str) -> StoredTensors:
        if tensor not in self._stored:
            if tensor not in self.tensors:
                raise ValueError(f"{self.name} has no tensor {tensor!r}, only: {', '.join(self.tensors)}.")
            self._stored[tensor] = StoredTensors(self, tensor)
        return self._stored[tensor]

    def steps(self, rows: Rows) -> np.ndarray:
        """How many steps each clip's main tensor has; 1 without a time axis."""
        return self.stop[self.first[np.asarray(rows) + 1] - 1]

    def time(self, row: int) -> dict[str, TimeAxis]:
        """A clip's time axes by tensor, the main one first."""
        return self.times.value(self.times.codes.item(self.first.item(row)))

    def over_time(self, function: Callable[[dict[str, TimeAxis]], int], rows: Rows) -> np.ndarray:
        return self.times.each(function, self.first[rows])

    def over_types(self, tensor: str, function: Callable[[TensorType | None], int], rows: Rows) -> np.ndarray:
        """`function` of the tensor's type in each clip's first sample; of None where it has no such tensor."""
        return self.stored(tensor).types.each(function, self.first[rows])

    def has(self, tensor: str, rows: Rows) -> list[bool | None]:
        """True where a clip has the tensor, False where its source only declared it, and None otherwise."""
        stored = self.stored(tensor)
        texts = (stored.types.text(stored.code[sample]) for sample in self.first[rows].tolist())
        return [text != ABSENT if text else None for text in texts]

    def lengths(self, tensor: str, rows: Rows, axis: int | None = None) -> np.ndarray:
        """Each whole clip's length along `axis` of a tensor: by default its time axis, or else axis 0."""
        own = axis or 0
        lengths = self.over_types(tensor, lambda kind: kind.shape[own] if kind and own < len(kind.shape) else 0, rows)
        timed = self.over_time(lambda time: tensor in time and axis in (None, time[tensor].axis), rows) > 0
        if timed.any():
            a, b, c = (self.over_time(partial(_pace, tensor, letter), rows) for letter in "abc")
            lengths = np.where(timed, np.maximum((a * self.steps(rows) + b) // c, 0), lengths)
        return lengths

    def _take(self, column: str, rows: Rows) -> Any:
        samples = np.ascontiguousarray(self.first[rows], np.int64)
        return self.array(column).take(pa.Array.from_buffers(pa.int64(), len(samples), [None, pa.py_buffer(samples)]))

    def _values(self, column: str, rows: Rows) -> list[Any]:
        if len(rows) > _FEW_ROWS:
            return list(self._take(column, rows).to_pylist())
        if column not in self._getters:
            self._getters[column] = getter(self.array(column))
        return list(map(self._getters[column], self.first[rows].tolist()))

    def ids(self, rows: Rows) -> list[str]:
        return self._values("clip", rows)

    def keys(self, rows: Rows) -> list[str]:
        """The key of each clip's first sample."""
        return self._values("key", rows)

    def column(self, name: str, rows: Rows) -> Any:
        """One metadata column, as an Arrow array."""
        return self._take(self._meta_column(name), rows)

    def values(self, name: str, rows: Rows) -> list[Any]:
        """One metadata column, as Python values."""
        values = self._values(self._meta_column(name), rows)
        return [each and json.loads(each) for each in values] if self.info.columns[name] == "json" else values

    def _meta_column(self, name: str) -> str:
        if name not in self.info.columns:
            raise ValueError(f"{self.name} has no metadata column {name!r}, only: {', '.join(self.info.columns)}.")
        return f"meta:{name}"

    def meta(self, rows: Rows, columns: Sequence[str] | None = None) -> list[dict[str, Any]]:
        values = {name: self.values(name, rows) for name in (self.info.columns if columns is None else columns)}
        return [{name: each[i] for name, each in values.items()} for i in range(len(rows))]

    def clips(self, columns: Sequence[str] | None = None) -> Any:
        """An Arrow table: `clip`, `key`, `steps` and the metadata. Metadata wins a clash of names."""
        rows = np.arange(len(self))
        own = {
            "clip": lambda: self._take("clip", rows),
            "key": lambda: self._take("key", rows),
            "steps": lambda: self.steps(rows),
        }
        names = dict.fromkeys([*own, *self.info.columns] if columns is None else columns)
        return pa.table(
            {
                name: own[name]() if name in own and name not in self.info.columns else self.column(name, rows)
                for name in names
            }
        )

    def rows_where(self, column: str, matches: Callable[[Any], Any]) -> list[int]:
        samples = numbers(pc.indices_nonzero(matches(self.array(column)))).astype(np.int64)
        return list(np.unique(np.searchsorted(self.first, samples, "right") - 1).tolist())

    def samples(self, start: int, stop: int) -> Iterator[Sample]:
        return samples_from_arrow(self.index.slice(start, stop - start))
