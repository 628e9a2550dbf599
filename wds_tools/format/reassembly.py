"""Reading a whole clip back from its samples, plainly. The fast path is in `loaders`."""

import json
from collections.abc import Sequence

import numpy as np
import xxhash

from wds_tools.errors import DataError
from wds_tools.format.clips import Clip
from wds_tools.format.index import Sample
from wds_tools.format.tensors import RawTensor, parse_type
from wds_tools.format.timing import time_from_json
from wds_tools.storage import Store


def read_tensor(store: Store, path: str, sample: Sample, name: str) -> RawTensor | None:
    """None if `name` is absent, or encoded."""
    stored = sample.tensors[name]
    kind = parse_type(stored.type)
    if kind is None:
        return None
    data = store.read_range(path, stored.offset, stored.size)
    if xxhash.xxh3_64_intdigest(data) != stored.checksum:
        raise DataError(f"{store.name(path)}, key {sample.key}: {name} fails its checksum. Run shardify validate.")
    return RawTensor.from_buffer(data, kind)


def read_clip(store: Store, path: str, samples: Sequence[Sample]) -> Clip:
    time = time_from_json(json.loads(samples[0].time))
    tensors = {name: read_tensor(store, path, samples[0], name) for name in samples[0].tensors}
    for name, axis, *_ in time:
        pieces = list(filter(None, [tensors[name], *(read_tensor(store, path, each, name) for each in samples[1:])]))
        tensors[name] = RawTensor(pieces[0].dtype, np.concatenate([piece.bits for piece in pieces], axis))
    return Clip(tensors=tensors, time=time)
