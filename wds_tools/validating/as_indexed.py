"""The quick way through one of our shards: work out from the index what its bytes must be, and compare.

Comparing is many times quicker than parsing headers and JSON, and proves as much. A shard that differs in any way is
then parsed, to say how.
"""

from collections.abc import Iterable
from functools import lru_cache
from typing import NamedTuple

import xxhash

from wds_tools.errors import DataError, StoreError
from wds_tools.format.clips import AUDIO_EXTENSIONS
from wds_tools.format.files import StoredFile
from wds_tools.format.index import ABSENT, AUDIO, Sample, Stored
from wds_tools.format.keys import is_own_key
from wds_tools.format.metadata import Columns
from wds_tools.format.sample_json import MAX_JSON_BYTES, SampleJson, originals_json, with_span
from wds_tools.format.shard_writer import BLOCK, member_header
from wds_tools.format.tar_reader import Stream
from wds_tools.format.tensors import TensorType, build_header, parse_type
from wds_tools.storage import Store
from wds_tools.validating.shard import hashed_pieces


def is_as_indexed(store: Store, path: str, shard: StoredFile, samples: Iterable[Sample], columns: Columns) -> bool:
    """Whether the shard has its checksum, and is exactly what writing `samples` gives."""
    digest = xxhash.xxh3_64()
    try:
        if store.size(path) != shard.size:
            return False
        stream = Stream(hashed_pieces(store, path, shard.size, digest))
        return _has_samples(stream, samples, columns) and digest.hexdigest() == shard.checksum
    except StoreError:
        raise
    except (DataError, ValueError, TypeError):  # rows that no writer could have made
        return False


class _Member(NamedTuple):
    extension: str
    size: int
    header: bytes  # what comes before its tensors
    tensors: tuple[str, ...]


@lru_cache(4096)
def _layout_of(tensors: tuple[tuple[str, str, int], ...]) -> tuple[list[str], list[_Member], bytes]:
    """For a sample with these names, types and sizes: those absent, the members after its JSON, and its originals."""
    absent = []
    members = []
    types = {}
    for name, text, size in sorted(tensors):
        tensor_type = parse_type(text)
        if text == ABSENT:
            absent.append(name)
        elif name == AUDIO and text in AUDIO_EXTENSIONS:
            members.append(_Member(text, size, b"", (name,)))
        elif (
            tensor_type
            and type(tensor_type.stored) is TensorType
            and (str(tensor_type), tensor_type.stored.size) == (text, size)
        ):
            types[name] = tensor_type
        else:
            raise ValueError(f"{name} is not a tensor")
    if types or not members:
        stored = {name: each.stored for name, each in types.items()}
        header, order = build_header(stored)
        members.append(_Member("safetensors", len(header) + sum(each.size for each in stored.values()), header, order))
    return absent, members, originals_json(types)


def _has_samples(stream: Stream, samples: Iterable[Sample], columns: Columns) -> bool:
    """With the end marker after them."""
    sample_json = SampleJson(columns)
    first: Sample | None = None
    expected = b""  # the bytes up to the next tensor
    for sample in samples:
        key, tensors = sample.key, sample.tensors
        absent, members, originals = _layout_of(tuple([(name, each.type, each.size) for name, each in tensors.items()]))
        if not sample.start:
            first = sample
            about = sample_json.of_clip(sample.clip, sample.time, sample.meta, absent)
        elif absent or first is None or (sample.clip, sample.time) != (first.clip, first.time):
            return False
        text = with_span(about, sample.start, sample.stop, originals)
        if stream.position + len(expected) != sample.offset or len(text) > MAX_JSON_BYTES:
            return False
        if not is_own_key(key, sample.start, sample.stop):
            return False
        if absent and any(tensors[name] != Stored(ABSENT) for name in absent):
            return False

        expected += member_header(f"{key}.json", len(text)) + text + bytes(-len(text) % BLOCK)
        for extension, size, header, names in members:
            expected += member_header(f"{key}.{extension}", size) + header
            if stream.read(len(expected)) != expected:
                return False
            for name in names:
                stored = tensors[name]
                if stream.position != stored.offset or stream.checksum(stored.size) != stored.checksum:
                    return False
            expected = bytes(-size % BLOCK)
    expected += bytes(2 * BLOCK)
    return stream.read(len(expected)) == expected and stream.at_end()
