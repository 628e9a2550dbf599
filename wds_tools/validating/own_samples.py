"""Reading one of our shards into the rows that the index should have."""

from typing import Any

import xxhash

from wds_tools.errors import DataError
from wds_tools.format.clips import AUDIO_EXTENSIONS
from wds_tools.format.index import ABSENT, AUDIO, Sample, Stored
from wds_tools.format.keys import split_key
from wds_tools.format.members import parse_json
from wds_tools.format.metadata import Columns, from_json, plain
from wds_tools.format.sample_json import MAX_JSON_BYTES, indexed_type, originals_in
from wds_tools.format.tar_reader import Member, Stream
from wds_tools.format.tensors import read_header
from wds_tools.format.timing import time_from_json, time_to_text
from wds_tools.validating.shard import Payload, Scanner


class OwnSamples(Scanner):
    """`columns` are those of the shard's table."""

    def __init__(self, shown: str, columns: Columns, *, values: bool = False) -> None:
        super().__init__(shown, values=values)
        self._columns = columns
        self._time_axes: dict[str, int] = {}
        self._originals: dict[str, Any] = {}

    def read_member(self, stream: Stream, member: Member, suffix: str, sample: Sample) -> None:
        payload = Payload(stream)
        is_json = suffix == "json"
        is_first = member.header_offset == sample.offset
        if is_json != is_first or (is_json and member.size > MAX_JSON_BYTES):
            raise DataError("a sample is its JSON, then its tensors or its audio")
        if is_json:
            self._time_axes = {}
            self._originals = {}
            self._describe(sample, parse_json(payload.take(member.size)))
        elif suffix in AUDIO_EXTENSIONS:
            sample.tensors[AUDIO] = Stored(suffix, member.offset, member.size, self._read_audio(payload, member))
        else:
            for name, (tensor_type, offset) in read_header(payload.take, member.size).tensors.items():
                checksum = self.read_tensor(payload, name, tensor_type, self._time_axes.get(name))
                text = str(indexed_type(tensor_type, self._originals.pop(name, None)))
                sample.tensors[name] = Stored(text, member.offset + offset, tensor_type.size, checksum)
            if self._originals:
                raise DataError(f"its JSON gives an original type to {min(self._originals)}, which it lacks")

    def _read_audio(self, payload: Payload, member: Member) -> int:
        if not self.values:
            return payload.checksum(member.size)
        data = payload.take(member.size)
        self.check_audio(member, data)
        return xxhash.xxh3_64_intdigest(data)

    def _describe(self, sample: Sample, about: Any) -> None:
        match about:
            case {"clip": str(clip), "start": int(start), "stop": int(stop), "time": time, "meta": dict(meta)}:
                key_parts = split_key(sample.key)
                if not key_parts or key_parts[1:] != (start, stop):
                    raise DataError(f"its span, {start}-{stop}, is not the one in its key")
            case _:
                raise DataError("it lacks clip, start, stop, time or meta")
        axes = time_from_json(time)
        absent = about.get("absent", [])
        if not isinstance(absent, list) or not all(isinstance(name, str) for name in absent):
            raise DataError("absent must be a list of names")
        self._time_axes = {each.name: each.axis for each in axes}
        self._originals = originals_in(about)
        sample.clip = plain(clip)
        sample.start = start
        sample.stop = stop
        sample.time = time_to_text(axes)
        sample.meta = from_json(meta, about.get("nonfinite", []), self._columns)
        if not start:
            sample.tensors = dict.fromkeys(absent, Stored(ABSENT))
