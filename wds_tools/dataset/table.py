"""One split or shared table, as its index describes it. Nothing here reads a shard."""

import json
from collections.abc import Callable, Hashable, Iterator, Sequence
from functools import cache, cached_property, partial
from typing import Any, TypeVar

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from wds_tools.dataset.cells import getter, numbers
from wds_tools.errors import DataError
from wds_tools.format.files import StoredFile
from wds_tools.format.index import ABSENT, Sample, Stored, samples_from_arrow, tensor_names
from wds_tools.format.manifest import TableInfo
from wds_tools.format.tensors import SHRUNK_MARK, TensorType, parse_type
from wds_tools.format.timing import TimeAxis, time_from_json
from wds_tools.names import renamed_apart

T = TypeVar("T", bound=Hashable)
Rows = Sequence[int] | np.ndarray
CLIP_COLUMNS = ("clip", "key", "steps")  # what `clips` has besides the metadata
WRITTEN_SPLIT, WRITTEN_ROW = "written_split", "written_row"  # columns of an index whose clips an edit chose
_FEW_ROWS = 32  # up to here, picking them one by one is quicker than Arrow's take
_MANY_ROWS = 1 << 16  # beyond this, a Python list of them takes too much memory


def distinct(values: list[T]) -> tuple[list[T], np.ndarray]:
    """Each value once, in the order in which they come; and for each of `values`, its place among those."""
    found = list(dict.fromkeys(values))
    if len(found) == 1:
        return found, np.zeros(len(values), np.intp)
    places = {value: place for place, value in enumerate(found)}
    return found, np.fromiter(map(places.__getitem__, values), np.intp, len(values))


def distinct_numbers(values: np.ndarray) -> tuple[list[int], np.ndarray]:
    """`distinct` for an array, with no step for each value if all are equal."""
    if len(values) > _FEW_ROWS and values.min() == values.max():
        return [values.item(0)], np.zeros(len(values), np.intp)
    return distinct(values.tolist())


def _pace(tensor: str, name: str, time: dict[str, TimeAxis]) -> int:
    return getattr(time[tensor], name) if tensor in time else 1


def parse_times(text: str) -> dict[str, TimeAxis]:
    return {axis.name: axis for axis in time_from_json(json.loads(text))}


class Coded:
    """A column of few distinct texts: a code for each sample, and each text parsed when it is first needed."""

    def __init__(self, array: Any, parse: Callable[[str], Any]) -> None:
        self.codes = numbers(array.indices)
        self.count = len(array.dictionary)
        self.text = text = cache(lambda code: array.dictionary[code].as_py())

        def value(code: int) -> Any:
            try:
                return parse(text(code))
            except (ValueError, RecursionError):
                raise DataError(f"The index is damaged at {text(code)[:80]!r}. Run shardify index DATASET") from None

        self.value = cache(value)

    def values(self) -> list[Any]:
        return list(map(self.value, range(self.count)))

    def distinct(self, samples: np.ndarray) -> tuple[list[Any], np.ndarray]:
        """The different values of these samples, and for each sample the place of its own among them."""
        if self.count == 1:
            return [self.value(0)], np.zeros(len(samples), np.intp)
        if len(samples) > _MANY_ROWS:
            encoded = pa.array(self.codes[samples]).dictionary_encode()
            return list(map(self.value, encoded.dictionary.to_pylist())), numbers(encoded.indices)
        codes, code_of = distinct_numbers(self.codes[samples])
        return [self.value(code) for code in codes], code_of

    def each(self, function: Callable[[Any], Any], samples: np.ndarray) -> np.ndarray:
        """`function` of the value of each sample, called once for each distinct one."""
        codes = self.codes[samples]
        if len(codes) < self.count:
            return np.array([function(self.value(code)) for code in codes.tolist()], np.int64)
        return np.array([function(self.value(code)) for code in range(self.count)], np.int64)[codes]


class StoredTensors:
    """One tensor's place in every sample."""

    def __init__(self, table: "Table", name: str) -> None:
        self._type_texts = table.array(f"type:{name}")
        self.types = Coded(self._type_texts, parse_type)
        self.offset = numbers(table.array(f"offset:{name}"))
        self.size = numbers(table.array(f"size:{name}"))
        self.checksum = numbers(table.array(f"checksum:{name}"))

    @cached_property
    def original_types(self) -> Coded:
        """With the codes that `types` would have had without shrinking, by which buckets are numbered."""
        texts = self._type_texts.dictionary
        originals = pc.replace_substring_regex(texts, f"^.*{SHRUNK_MARK}", "")
        if originals.equals(texts):
            return self.types
        encoded = originals.dictionary_encode()
        codes = numbers(encoded.indices)[self.types.codes]
        return Coded(pa.DictionaryArray.from_arrays(codes, encoded.dictionary), parse_type)


class Table:
    """A row is a clip, numbered in the source's order. Each has one or more samples."""

    def __init__(self, name: str, info: TableInfo, index: Any) -> None:
        self.name = name
        self.info = info
        self.index = index
        self._arrays: dict[str, Any] = {}
        self._has_nulls: dict[str, bool] = {}
        self._getters: dict[str, Callable[[int], Any]] = {}
        self.tensors = tensor_names(index.schema)
        self.start, self.stop, self.shard = (numbers(self.array(each)) for each in ("start", "stop", "shard"))
        self._stored: dict[str, StoredTensors] = {}
        if len(index) and (self.start[0] or not 0 <= self.shard.min() <= self.shard.max() < len(info.shards)):
            raise DataError(f"The index of {name} does not fit dataset.json. Rebuild it with: shardify index DATASET")

    def array(self, column: str) -> Any:
        if column not in self._arrays:
            chunks = self.index[column]
            self._arrays[column] = chunks.chunk(0) if chunks.num_chunks == 1 else chunks.combine_chunks()
        return self._arrays[column]

    @cached_property
    def times(self) -> Coded:
        return Coded(self.array("time"), parse_times)

    @cached_property
    def sample_offsets(self) -> np.ndarray:
        """Where each sample's first tar header lies in its shard."""
        return numbers(self.array("offset"))

    @cached_property
    def first(self) -> np.ndarray:
        """The first sample of each row, and then the number of samples."""
        kind = np.int32 if len(self.start) < 1 << 31 else np.int64
        if not self.start.any():
            return np.arange(len(self.start) + 1, dtype=kind)
        return np.flatnonzero(np.append(self.start == 0, True)).astype(kind)

    def __len__(self) -> int:
        return len(self.first) - 1

    @property
    def has_whole_clips(self) -> bool:
        """Whether every clip is a single sample."""
        return len(self) == len(self.start)

    def describe(self, tensor: str, sample: int) -> str:
        """One stored tensor, for an error."""
        return f"{tensor} of key {self.array('key')[sample]} in {self.info.shards[self.shard[sample]].path}"

    def table_storing(self, tensor: str) -> "Table":
        """The table whose samples hold a tensor. It has the same rows, and is this one unless an edit added that."""
        return self

    def written_rows(self, rows: np.ndarray) -> np.ndarray:
        """Each clip's row in the split that it was written to, which no edit changes."""
        return numbers(self.array(WRITTEN_ROW))[self.first[rows]] if self._has_written_rows else rows

    def written_splits(self, rows: np.ndarray) -> np.ndarray:
        """For each clip, the place in the manifest's `sources_of` of the split that it was written to."""
        if not self._has_written_rows:
            return np.zeros(len(rows), np.int8)
        return numbers(self.array(WRITTEN_SPLIT))[self.first[rows]]

    @cached_property
    def _has_written_rows(self) -> bool:
        return WRITTEN_ROW in self.index.column_names

    def is_gap(self, rows: Rows) -> np.ndarray:
        """Which of these numbers no rank gave out. Only a shared table that several ranks wrote has any."""
        if not self.info.numbered_by_id:
            return np.zeros(len(rows), bool)
        return np.asarray(pc.equal(self._take("key", rows), ""))

    def revisions(self) -> np.ndarray:
        """For each row, the revision that wrote it."""
        return np.array([shard.revision for shard in self.info.shards])[self.shard[self.first[:-1]]]

    def shard_of(self, row: int) -> StoredFile:
        return self.info.shards[self.shard[self.first[row]]]

    def spans(self, tensor: str, row: int) -> list[Stored]:
        """A tensor's place in each sample of one clip. Ask the table that stores it."""
        stored = self.stored(tensor)
        spans = []
        for sample in range(self.first.item(row), self.first.item(row + 1)):
            place = (column.item(sample) for column in (stored.offset, stored.size, stored.checksum))
            spans.append(Stored(stored.types.text(stored.types.codes.item(sample)), *place))
        return spans

    def stores(self, tensor: str, rows: Rows) -> np.ndarray:
        """`has`, as an array that is false also where the tensor is only declared."""
        tensor_table = self.table_storing(tensor)
        if tensor not in tensor_table.tensors:
            return np.zeros(len(rows), bool)
        types = tensor_table.stored(tensor).types
        is_real = np.array([types.text(code) not in ("", ABSENT) for code in range(types.count)])
        return is_real[types.codes[tensor_table.first[rows]]]

    def stored(self, tensor: str) -> StoredTensors:
        """By sample of the table that stores the tensor."""
        if tensor not in self._stored:
            if tensor not in self.tensors:
                raise ValueError(f"{self.name} has no tensor {tensor!r}, only: {', '.join(self.tensors)}.")
            self._stored[tensor] = StoredTensors(self.table_storing(tensor), tensor)
        return self._stored[tensor]

    @cached_property
    def members(self) -> list[str]:
        """Those of `tensors` that are encoded bytes, such as `jpg`, in every clip that has them."""
        return [name for name in self.tensors if not any(self.stored(name).types.values())]

    def is_encoded(self, tensor: str, rows: Rows) -> np.ndarray:
        """Which of these clips have encoded bytes under that name."""
        types = self.stored(tensor).types
        codes = [code for code in range(types.count) if types.text(code) not in ("", ABSENT) and not types.value(code)]
        return np.isin(types.codes[self.table_storing(tensor).first[rows]], codes)

    def steps(self, rows: Rows) -> np.ndarray:
        """How many steps each clip's main tensor has; 1 without a time axis."""
        return self.stop[self.first[np.asarray(rows) + 1] - 1]

    def time(self, row: int) -> dict[str, TimeAxis]:
        """A clip's time axes by tensor, the main one first."""
        return self.times.value(self.times.codes.item(self.first.item(row)))

    def time_axes(self, rows: Rows) -> dict[str, TimeAxis]:
        """A time axis for each tensor that has one in any of these clips, the main one first."""
        found: dict[str, TimeAxis] = {}
        for time in self.times.distinct(self.first[rows])[0]:
            found |= time
        return found

    def over_time(self, function: Callable[[dict[str, TimeAxis]], int], rows: Rows) -> np.ndarray:
        return self.times.each(function, self.first[rows])

    def over_types(self, tensor: str, function: Callable[[TensorType | None], int], rows: Rows) -> np.ndarray:
        """`function` of the tensor's type in each clip's first sample; of None where it has no such tensor."""
        return self.stored(tensor).original_types.each(function, self.table_storing(tensor).first[rows])

    def has(self, tensor: str, rows: Rows) -> list[bool | None]:
        """True where a clip has the tensor, False where its source only declared it, and None otherwise."""
        types = self.stored(tensor).types
        if types.count == 1 and types.text(0) not in ("", ABSENT):
            return [True] * len(rows)
        codes = types.codes[self.table_storing(tensor).first[rows]].tolist()
        answers = {code: types.text(code) != ABSENT if types.text(code) else None for code in set(codes)}
        return list(map(answers.__getitem__, codes))

    def are_alike(self, rows: Rows) -> bool:
        """Whether these clips have the same tensors, with time along the same axes."""
        for tensor in self.tensors:
            if self.stored(tensor).types.count > 1 and len(set(self.has(tensor, rows))) > 1:
                return False
        times, _ = self.times.distinct(self.first[rows])
        return len({tuple((each.name, each.axis) for each in time.values()) for time in times}) == 1

    def lengths(self, tensor: str, rows: Rows, axis: int | None = None) -> np.ndarray:
        """Each whole clip's length along `axis` of a tensor: by default its time axis, or else axis 0."""

        def stored_length(tensor_type: TensorType | None) -> int:
            shape = tensor_type.shape if tensor_type else ()
            own_axis = axis or 0
            return shape[own_axis] if own_axis < len(shape) else 0

        def is_time_axis(time: dict[str, TimeAxis]) -> bool:
            return tensor in time and axis in (None, time[tensor].axis)

        lengths = self.over_types(tensor, stored_length, rows)
        is_timed = self.over_time(is_time_axis, rows) > 0
        if not is_timed.any():
            return lengths
        # A clip's first sample has only its own span, so the length follows from the pace, as in TimeAxis.length.
        a, b, c, surplus = (self.over_time(partial(_pace, tensor, name), rows) for name in ("a", "b", "c", "surplus"))
        timed_lengths = np.maximum((a * self.steps(rows) + b) // c, 0) + surplus
        return np.where(is_timed, timed_lengths, lengths)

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
        if self.info.columns[name] != "json":
            return values
        return [text and json.loads(text) for text in values]

    def has_nulls(self, name: str) -> bool:
        """Whether any clip lacks a value in this metadata column."""
        if name not in self._has_nulls:
            self._has_nulls[name] = bool(self.column(name, np.arange(len(self))).null_count)
        return self._has_nulls[name]

    def _meta_column(self, name: str) -> str:
        if name not in self.info.columns:
            raise ValueError(f"{self.name} has no metadata column {name!r}, only: {', '.join(self.info.columns)}.")
        return f"meta:{name}"

    def meta(self, rows: Rows, columns: Sequence[str] | None = None) -> list[dict[str, Any]]:
        metas: list[dict[str, Any]] = [{} for _ in range(len(rows))]
        names = self.info.columns if columns is None else columns
        for name in names:
            for meta, value in zip(metas, self.values(name, rows), strict=True):
                meta[name] = value
        return metas

    def metadata_names(self) -> dict[str, str]:
        """What `clips` calls each metadata column. One that is named like a column of its own gains an underscore."""
        shown = renamed_apart(CLIP_COLUMNS, {name: name for name in self.info.columns})
        return {name: shown_name for shown_name, name in shown.items()}

    def clip_column(self, name: str) -> Any:
        """One column of `clips`."""
        rows = np.arange(len(self))
        if name == "steps":
            return pa.array(self.steps(rows))
        if name in CLIP_COLUMNS:
            return self._take(name, rows)
        stored_names = {shown: stored for stored, shown in self.metadata_names().items()}
        return self.column(stored_names.get(name, name), rows)

    def clips(self) -> Any:
        """An Arrow table: `clip`, `key`, `steps` and the metadata."""
        names = [*CLIP_COLUMNS, *self.metadata_names().values()]
        return pa.table({name: self.clip_column(name) for name in names})

    def rows_where(self, column: str, matches: Callable[[Any], Any]) -> list[int]:
        samples = numbers(pc.indices_nonzero(matches(self.array(column)))).astype(np.int64)
        return list(np.unique(np.searchsorted(self.first, samples, "right") - 1).tolist())

    def samples(self, start: int, stop: int) -> Iterator[Sample]:
        return samples_from_arrow(self.index.slice(start, stop - start))

    def samples_where(self, is_wanted: np.ndarray) -> Iterator[Sample]:
        return samples_from_arrow(self.index.filter(is_wanted))
