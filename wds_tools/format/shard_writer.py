"""Writing one shard, and noting where everything in it lies."""

import tarfile
from collections.abc import Mapping
from functools import lru_cache
from typing import Any, NamedTuple

import xxhash

from wds_tools.errors import DataError
from wds_tools.format.clips import CheckedClip
from wds_tools.format.files import StoredFile
from wds_tools.format.index import ABSENT, AUDIO, IndexRows, Stored
from wds_tools.format.keys import make_key
from wds_tools.format.metadata import Columns, conform
from wds_tools.format.sample_json import MAX_JSON_BYTES, SampleJson, originals_json, with_span
from wds_tools.format.tensors import DTYPES, RawTensor, ShrunkType, TensorType, build_header
from wds_tools.format.timing import time_to_text
from wds_tools.storage.base import Sink

BLOCK = 512
SAMPLE_OVERHEAD = 2048  # two tar headers, the JSON and padding
MAX_MEMBER_BYTES = (8 << 30) - 1  # ustar has eleven octal digits for a size
# Hashed twice and written while it is still in the processor's cache. Smaller things are gathered up to this size.
_PIECE = 1 << 18
_ZEROS = [bytes(count) for count in range(BLOCK)]
_BLANK_HEADER = tarfile.TarInfo().tobuf(tarfile.USTAR_FORMAT)
_BLANK_SUM = sum(_BLANK_HEADER[100:124] + _BLANK_HEADER[136:148] + b" " * 8 + _BLANK_HEADER[156:])


def member_header(name: str, size: int) -> bytes:
    """What `tarfile` writes for a plain file, whose own way took a fifth of the time of writing a small sample."""
    name_field = name.encode("ascii")
    if len(name_field) > 100:
        raise ValueError(f"{name} is too long a name for a tar member.")
    return name_field.ljust(100, b"\0") + _header_after_name(size, sum(name_field))


@lru_cache(4096)
def _header_after_name(size: int, sum_of_name: int) -> bytes:
    size_field = b"%011o\0" % size
    checksum = b"%06o\0 " % (_BLANK_SUM + sum_of_name + sum(size_field))
    blank = _BLANK_HEADER
    return blank[100:124] + size_field + blank[136:148] + checksum + blank[156:]


class _TensorsMember(NamedTuple):
    """All of a safetensors member but its values."""

    header: bytes
    size: int
    types: dict[str, str]  # as the index spells them, in the order in which the tensors follow the header
    originals: bytes  # for the sample's JSON


def _member_for(tensors: Mapping[str, RawTensor]) -> _TensorsMember:
    return _member_of(*[(name, each.dtype.label, each.bits.shape, each.original) for name, each in tensors.items()])


@lru_cache(1024)
def _member_of(*tensors: tuple[str, str, tuple[int, ...], TensorType | None]) -> _TensorsMember:
    stored = {name: TensorType(DTYPES[label], shape) for name, label, shape, _ in tensors}
    types = stored | {name: ShrunkType(original, stored[name]) for name, _, _, original in tensors if original}
    header, order = build_header(stored)
    size = len(header) + sum(each.size for each in stored.values())
    return _TensorsMember(header, size, {name: str(types[name]) for name in order}, originals_json(types))


def check_member_sizes(clip: CheckedClip, span: int | None) -> None:
    """Refuse a clip that ustar cannot hold, before any of it is written."""
    largest = len(clip.audio[1]) if clip.audio else 0
    if clip.nbytes > MAX_MEMBER_BYTES // 2:
        largest = max(largest, *(_member_for(tensors).size for _, _, tensors in clip.spans(span)))
    if largest > MAX_MEMBER_BYTES:
        raise DataError(
            f"one sample would have {largest:,} bytes, but a tar member must stay under 8 GiB. "
            "Give it a --time-axis and a shorter --span"
        )


class ShardWriter:
    """It adds a row to `rows` for each sample, in which this is shard `number`."""

    def __init__(self, sink: Sink, columns: Columns, rows: IndexRows, number: int) -> None:
        self.size = 0
        self._sink = sink
        self._rows = rows
        self._rows_before = len(rows.samples)
        self._number = number
        self._hash = xxhash.xxh3_64()
        self._gathered = memoryview(bytearray(_PIECE))
        self._written = 0
        self.set_columns(columns)

    def set_columns(self, columns: Columns) -> None:
        self._columns = columns
        self._json = SampleJson(columns)

    def add(self, stem: str, clip_id: str, meta: Mapping[str, Any], clip: CheckedClip, span: int | None) -> None:
        """A clip that the format cannot hold raises a DataError before any of it is written."""
        check_member_sizes(clip, span)
        meta = conform(meta, self._columns)
        time = time_to_text(clip.time)
        about = self._json.of_clip(clip_id, time, meta, clip.absent)
        longest_json = len(with_span(about, clip.steps, clip.steps))
        if longest_json > MAX_JSON_BYTES:
            raise DataError(
                f"Clip {clip_id} has {longest_json:,} bytes of metadata; the limit is {MAX_JSON_BYTES:,}. "
                "Store what is large as a tensor."
            )

        rows = self._rows
        for name in clip.absent:
            rows.tensors[name].append((len(rows.samples), *Stored(ABSENT)))
        for start, stop, tensors in clip.spans(span):
            key = make_key(stem, start, stop)
            offset = self.size
            member = _member_for(tensors)
            text = with_span(about, start, stop, member.originals)
            self._put(member_header(f"{key}.json", len(text)) + text + _ZEROS[-len(text) % BLOCK])
            if clip.audio:
                self._put_audio(key, *clip.audio)
            if tensors or not clip.audio:
                self._put_tensors(key, member, tensors)
            rows.samples.append((key, clip_id, start, stop, self._number, offset, time))
            rows.metas.append(None if start else meta)

    def _put_audio(self, key: str, extension: str, data: bytes) -> None:
        self._put(member_header(f"{key}.{extension}", len(data)))
        self._put_payload(AUDIO, extension, memoryview(data))
        self._put(_ZEROS[-self.size % BLOCK])

    def _put_tensors(self, key: str, member: _TensorsMember, tensors: Mapping[str, RawTensor]) -> None:
        self._put(member_header(f"{key}.safetensors", member.size) + member.header)
        for name, type_text in member.types.items():
            self._put_payload(name, type_text, tensors[name].data())
        self._put(_ZEROS[-self.size % BLOCK])

    def finish(self, path: str) -> StoredFile:
        self._put(bytes(2 * BLOCK))
        self._flush()
        samples = len(self._rows.samples) - self._rows_before
        return StoredFile(path=path, size=self.size, samples=samples, checksum=self._hash.hexdigest())

    def _put_payload(self, name: str, type_text: str, data: memoryview) -> None:
        offset = self.size
        if len(data) <= _PIECE:
            checksum = xxhash.xxh3_64_intdigest(data)
            self._put(data)
        else:
            own = xxhash.xxh3_64()
            for begin in range(0, len(data), _PIECE):
                piece = data[begin : begin + _PIECE]
                own.update(piece)
                self._put(piece)
            checksum = own.intdigest()
        self._rows.tensors[name].append((len(self._rows.samples), type_text, offset, len(data), checksum))

    def _put(self, data: bytes | memoryview) -> None:
        begin = self.size - self._written
        end = begin + len(data)
        if end < _PIECE:
            self._gathered[begin:end] = data
            self.size += len(data)
        else:
            self._flush()
            self.size += len(data)
            self._write(data)

    def _flush(self) -> None:
        self._write(self._gathered[: self.size - self._written])

    def _write(self, data: bytes | memoryview) -> None:
        self._hash.update(data)
        self._sink.write(data)
        self._written += len(data)
