"""Writing one shard, and noting where everything in it lies."""

import json
import tarfile
from collections.abc import Mapping
from functools import lru_cache
from typing import Any

import xxhash

from wds_tools.errors import DataError
from wds_tools.format.clips import CheckedClip
from wds_tools.format.files import StoredFile
from wds_tools.format.index import ABSENT, AUDIO, Sample, Stored
from wds_tools.format.keys import make_key
from wds_tools.format.metadata import Columns, conform, to_json
from wds_tools.format.tensors import RawTensor, build_header
from wds_tools.format.timing import time_from_json, time_to_text
from wds_tools.storage.base import Sink

BLOCK = 512
SAMPLE_OVERHEAD = 2048  # two tar headers, the JSON and padding
MAX_MEMBER_BYTES = (8 << 30) - 1  # ustar has eleven octal digits for a size
MAX_JSON_BYTES = 64 << 20
# Hashed twice and written while it is still in the processor's cache.
_PIECE = 1 << 19
_JSON = json.JSONEncoder(ensure_ascii=False, allow_nan=False, separators=(",", ":"))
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


def check_member_sizes(clip: CheckedClip, span: int | None) -> None:
    """Refuse a clip that ustar cannot hold, before any of it is written."""
    sizes = [len(clip.audio[1])] if clip.audio else []
    if sum(tensor.bits.nbytes for tensor in clip.tensors.values()) > MAX_MEMBER_BYTES // 2:
        for _, _, tensors in clip.spans(span):
            header, _ = build_header({name: tensor.type for name, tensor in tensors.items()})
            sizes.append(len(header) + sum(tensor.bits.nbytes for tensor in tensors.values()))
    if max(sizes, default=0) > MAX_MEMBER_BYTES:
        raise DataError(
            f"one sample would have {max(sizes):,} bytes, but a tar member must stay under 8 GiB. "
            "Give it a --time-axis and a shorter --span"
        )


class SampleJson:
    """The JSON members of one clip's samples, which differ only in their spans. `meta` has been conformed."""

    def __init__(self, clip: str, time: str, meta: Mapping[str, Any], columns: Columns, absent: list[str]) -> None:
        spelled, nonfinite = to_json(meta, columns) if columns else ({}, [])
        rest = f'"time":{_time_json(time)},"meta":{_JSON.encode(spelled) if spelled else "{}"}'
        if absent:
            rest += f',"absent":{_JSON.encode(absent)}'
        if nonfinite:
            rest += f',"nonfinite":{_JSON.encode(nonfinite)}'
        self._clip = _JSON.encode(clip).encode()
        self._rest = rest.encode()

    def of_span(self, start: int, stop: int) -> bytes:
        return b'{"clip":%b,"start":%d,"stop":%d,%b}' % (self._clip, start, stop, self._rest)


@lru_cache(256)
def _time_json(index_text: str) -> str:
    """The index spells a tensor's name in ASCII, and a sample in UTF-8."""
    axes = time_from_json(json.loads(index_text))
    if time_to_text(axes) != index_text:
        raise DataError(f"{index_text[:80]} is not a list of time axes")
    return _JSON.encode([each._asdict() for each in axes])


class ShardWriter:
    def __init__(self, sink: Sink, columns: Columns) -> None:
        self.samples: list[Sample] = []
        self.size = 0
        self.columns = columns
        self._sink = sink
        self._hash = xxhash.xxh3_64()

    def add(self, stem: str, clip_id: str, meta: Mapping[str, Any], clip: CheckedClip, span: int | None) -> None:
        """A clip that the format cannot hold raises a DataError before any of it is written."""
        check_member_sizes(clip, span)
        meta = conform(meta, self.columns)
        time = time_to_text(clip.time)
        about = SampleJson(clip_id, time, meta, self.columns, clip.absent)
        longest_json = len(about.of_span(clip.steps, clip.steps))
        if longest_json > MAX_JSON_BYTES:
            raise DataError(
                f"Clip {clip_id} has {longest_json:,} bytes of metadata; the limit is {MAX_JSON_BYTES:,}. "
                "Store what is large as a tensor."
            )
        for start, stop, tensors in clip.spans(span):
            key = make_key(stem, start, stop)
            offset = self.size
            text = about.of_span(start, stop)
            self._begin(f"{key}.json", len(text), text)
            stored = dict.fromkeys([] if start else clip.absent, Stored(ABSENT))
            if clip.audio:
                extension, data = clip.audio
                self._begin(f"{key}.{extension}", len(data))
                stored[AUDIO] = self._payload(extension, memoryview(data))
            if tensors or not clip.audio:
                stored |= self._put_tensors(key, tensors)
            self._put(bytes(-self.size % BLOCK))
            self.samples.append(
                Sample(
                    key=key, clip=clip_id, start=start, stop=stop, offset=offset, time=time, tensors=stored, meta=meta
                )
            )

    def _put_tensors(self, key: str, tensors: Mapping[str, RawTensor]) -> dict[str, Stored]:
        header, order = build_header({name: tensor.type for name, tensor in tensors.items()})
        size = len(header) + sum(tensor.nbytes for tensor in tensors.values())
        self._begin(f"{key}.safetensors", size, header)
        return {name: self._payload(str(tensors[name].type), tensors[name].data()) for name in order}

    def finish(self, path: str) -> StoredFile:
        self._put(bytes(2 * BLOCK))
        return StoredFile(path=path, size=self.size, samples=len(self.samples), checksum=self._hash.hexdigest())

    def _begin(self, name: str, size: int, first: bytes = b"") -> None:
        self._put(bytes(-self.size % BLOCK) + member_header(name, size) + first)

    def _payload(self, kind: str, data: memoryview) -> Stored:
        offset = self.size
        own = xxhash.xxh3_64()
        for begin in range(0, len(data), _PIECE):
            piece = data[begin : begin + _PIECE]
            own.update(piece)
            self._put(piece)
        return Stored(kind, offset, len(data), own.intdigest())

    def _put(self, data: bytes | memoryview) -> None:
        self._hash.update(data)
        self._sink.write(data)
        self.size += len(data)
