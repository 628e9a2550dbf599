"""Whole clips, read back plainly and checked, and digests that tell whether two are the same.

The fast read path is in `loaders`.
"""

import json
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import xxhash

from wds_tools.dataset.extents import clip_extents, runs_of_neighbours, tensor_tables_of
from wds_tools.dataset.opened import Dataset
from wds_tools.dataset.table import Table
from wds_tools.errors import DataError, attempt
from wds_tools.format.clips import CheckedClip, Clip
from wds_tools.format.index import ABSENT, AUDIO, Sample, Stored
from wds_tools.format.metadata import Columns, canonical, restore
from wds_tools.format.tensors import RawTensor, parse_type
from wds_tools.format.timing import TimeAxis, time_from_json, time_to_text
from wds_tools.storage import Store

# For each span: where it stops, and the type and checksum of each tensor.
_Spans = list[tuple[int, dict[str, tuple[str, int]]]]
Content = tuple[int, int]  # digests of the tensors and of the metadata


def clips_of(samples: Iterable[Sample]) -> Iterator[list[Sample]]:
    run: list[Sample] = []
    for sample in samples:
        if run and not sample.start:
            yield run
            run = []
        run.append(sample)
    if run:
        yield run


def _digest(time: str, spans: _Spans) -> int:
    return xxhash.xxh3_128_intdigest(repr((time, [(stop, sorted(parts.items())) for stop, parts in spans])).encode())


def stored_digest(samples: Sequence[Sample]) -> int:
    spans = []
    for sample in samples:
        spans.append((sample.stop, {name: (part.type, part.checksum) for name, part in sample.tensors.items()}))
    return _digest(samples[0].time, spans)


def clip_digest(clip: CheckedClip, span: int) -> int:
    """What `stored_digest` would be, were the clip stored in spans of this length."""
    spans = []
    for start, stop, tensors in clip.spans(span):
        parts = {
            name: (str(each.indexed_type), xxhash.xxh3_64_intdigest(each.data())) for name, each in tensors.items()
        }
        if not start:
            parts |= dict.fromkeys(clip.absent, (ABSENT, 0))
        if clip.audio:
            parts[AUDIO] = clip.audio[0], xxhash.xxh3_64_intdigest(clip.audio[1])
        spans.append((stop, parts))
    return _digest(time_to_text(clip.time), spans)


def content_of(clip: CheckedClip, meta: Mapping[str, Any], span: int = 1) -> Content:
    return clip_digest(clip, span), xxhash.xxh3_128_intdigest(canonical(meta).encode())


def stored_content(samples: list[Sample], columns: Columns) -> Content:
    return stored_digest(samples), xxhash.xxh3_128_intdigest(canonical(restore(samples[0].meta, columns)).encode())


def _read_checked(store: Store, path: str, key: str, name: str, stored: Stored) -> np.ndarray:
    data = np.empty(stored.size, np.uint8)
    store.read_into(path, stored.offset, data.data)
    if xxhash.xxh3_64_intdigest(data.data) != stored.checksum:
        raise DataError(f"{store.name(path)}, key {key}: {name} fails its checksum. Run shardify validate.")
    return data


class _StoredSpans(NamedTuple):
    """One tensor of one clip."""

    store: Store
    path: str
    spans: Sequence[Stored]


def _read_clip(key: str, stored: Mapping[str, _StoredSpans], time: Sequence[TimeAxis], span: int | None) -> Clip:
    time_axes = {each.name: each.axis for each in time}
    tensors: dict[str, RawTensor | None] = {}
    audio = None
    for name, (store, path, spans) in stored.items():
        read = partial(_read_checked, store, path, key, name)
        first_type = spans[0].type
        if parse_type(first_type):
            tensors[name] = _joined(spans, read, time_axes.get(name, 0))
        elif first_type == ABSENT:
            tensors[name] = None
        elif first_type and name == AUDIO:
            audio = first_type, read(spans[0]).tobytes()
    return Clip(tensors=tensors, time=time, span=span, audio=audio)


def _joined(spans: Sequence[Stored], read: Callable[[Stored], np.ndarray], axis: int) -> RawTensor:
    pieces = []
    for stored in spans:
        if tensor_type := parse_type(stored.type):
            pieces.append(RawTensor.from_buffer(read(stored), tensor_type))
    if len(pieces) == 1:
        return pieces[0]
    return pieces[0].with_bits(np.concatenate([piece.bits for piece in pieces], axis))


def restored(clip: Clip) -> Clip:
    """A clip that was read here, with its tensors as they were before they were shrunk."""
    return replace(clip, tensors={name: tensor and tensor.restored() for name, tensor in clip.tensors.items()})


def read_written_clip(store: Store, path: str, samples: Sequence[Sample]) -> Clip:
    """The tensors of one clip's samples in one shard."""
    first = samples[0]
    stored = {}
    for name in first.tensors:
        stored[name] = _StoredSpans(store, path, [sample.tensors.get(name, Stored()) for sample in samples])
    return _read_clip(first.key, stored, time_from_json(json.loads(first.time)), None)


class ClipReader:
    """Reads clips as a table has them, with any added tensors. Members of adopted tars are left out."""

    def __init__(self, dataset: Dataset, table: Table) -> None:
        self._dataset = dataset
        self._table = table

    def read_quickly(self, rows: Sequence[int]) -> Iterator[Clip | None]:
        """The clips that are small neighbours, which are read together. None stands for one that needs `read`."""
        table = self._table
        if len(rows) < 2 or not table.has_whole_clips or len(tensor_tables_of(table)) > 1:
            yield from [None] * len(rows)
            return
        for run in runs_of_neighbours(table, np.array(rows)):
            yield from self._read_run(run) if len(run) > 1 else [None]

    def _read_run(self, rows: np.ndarray) -> list[Clip | None]:
        """None stands for a clip that is not just sound tensors. Reading it alone deals with that."""
        table = self._table
        shard, starts, stops = clip_extents(table, rows)
        store, path = self._dataset.locate(table.info.shards[shard[0]].path)
        data = np.empty(stops[-1] - starts[0], np.uint8).data
        if attempt("", store.read_into, path, int(starts[0]), data):
            return [None] * len(rows)

        tensors_of_each: list[dict[str, RawTensor] | None] = [{} for _ in rows]
        for name in table.tensors:
            stored = table.stored(name)
            offsets = stored.offset[rows] - starts[0]
            places = np.column_stack([stored.types.codes[rows], offsets, stored.size[rows]]).tolist()
            checksums = stored.checksum[rows].tolist()
            for place, (code, offset, size) in enumerate(places):
                tensors = tensors_of_each[place]
                tensor_type = stored.types.value(code)
                own = data[offset : offset + size]
                if tensors is not None and tensor_type and xxhash.xxh3_64_intdigest(own) == checksums[place]:
                    tensors[name] = RawTensor.from_buffer(own, tensor_type)
                elif stored.types.text(code):
                    tensors_of_each[place] = None

        times = [tuple(table.times.value(code).values()) for code in table.times.codes[rows].tolist()]
        return [
            None if tensors is None else Clip(tensors=tensors, time=time, span=span)
            for tensors, time, span in zip(tensors_of_each, times, table.stop[rows].tolist(), strict=True)
        ]

    def read(self, row: int) -> Clip:
        table = self._table
        stored = {}
        for name in table.tensors:
            tensor_table = table.table_storing(name)
            store, path = self._dataset.locate(tensor_table.shard_of(row).path)
            stored[name] = _StoredSpans(store, path, tensor_table.spans(name, row))
        (key,) = table.keys([row])
        first_span = int(table.stop[table.first[row]])
        return _read_clip(key, stored, list(table.time(row).values()), first_span)
