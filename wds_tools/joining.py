"""`join_spans`: a stage for stock webdataset that puts each clip's spans together again."""

import io
import json
import re
from collections.abc import Iterable, Iterator
from functools import lru_cache
from typing import Any

import numpy as np

from wds_tools.dataset.opened import open_dataset
from wds_tools.errors import DataError
from wds_tools.format.keys import make_key, split_key, stem_of
from wds_tools.format.members import parse_json
from wds_tools.format.sample_json import indexed_type, originals_in
from wds_tools.format.tensors import RawTensor, build_header, read_header
from wds_tools.format.timing import time_from_json
from wds_tools.storage.base import redact

RawSample = dict[str, Any]
_SHARD_URL = re.compile(r"(?!pipe:)(?:file://|file:)?(|.*?/)((?:shared/|added/)?[^/]+/\d{6,}\.tar)(\?.*)?")
_PLACE_IT_FIRST = "Put join_spans before shuffle, select and decode."


def join_spans(samples: Iterable[RawSample]) -> Iterator[RawSample]:
    """A stage that gives stock webdataset whole clips, as in `wds.WebDataset(urls).compose(wds_tools.join_spans)`.

    A missing span raises a DataError. A sample does not say how long its clip is, so that is looked up in the dataset's
    index. If the tars were moved away from it, or are read through `pipe:`, a missing last span cannot be seen.

    Args:
        samples: As webdataset reads them, before `shuffle`, `select` and `decode`.
    """
    spans: list[RawSample] = []
    stem = ""
    stop = 0
    for sample in samples:
        own_stem, start, own_stop = _span_of(sample)
        if not start and spans:
            yield _joined(spans, stem, stop)
            spans = []
        reached = stop if spans and own_stem == stem else 0
        if start != reached:
            raise DataError(
                f"{_origin(sample)} starts at step {start}, but its clip has reached step {reached}, so a span is "
                f"missing or out of order. {_PLACE_IT_FIRST}"
            )
        spans.append(sample)
        stem, stop = own_stem, own_stop
    if spans:
        yield _joined(spans, stem, stop)


def _origin(sample: RawSample) -> str:
    return f"{redact(str(sample.get('__url__', 'A tar')))}, key {sample.get('__key__')}"


def _span_of(sample: RawSample) -> tuple[str, int, int]:
    span = split_key(str(sample.get("__key__")))
    if not span or "json" not in sample:
        raise DataError(f"{_origin(sample)} is not a sample that wds-tools wrote, so it has no span to join.")
    if not isinstance(sample["json"], bytes) or not isinstance(sample.get("safetensors", b""), bytes):
        raise ValueError(f"{_origin(sample)} is decoded already. {_PLACE_IT_FIRST}")
    return span


def _joined(spans: list[RawSample], stem: str, stop: int) -> RawSample:
    first = spans[0]
    steps = _steps_by_stem(str(first.get("__url__"))).get(stem, stop)
    if steps != stop:
        raise DataError(
            f"{_origin(spans[-1])} ends at step {stop}, but its clip has {steps}, so a span is missing. "
            f"{_PLACE_IT_FIRST}"
        )
    if len(spans) == 1 and b'"original":' not in first["json"]:
        return first
    try:
        about = parse_json(first["json"]) | {"stop": stop}
        about.pop("original", None)
        tensors = _joined_tensors(spans, {each.name: each.axis for each in time_from_json(about["time"])})
    except (DataError, KeyError, TypeError, ValueError) as error:
        raise DataError(f"{_origin(first)}: its spans do not fit together ({error}). Run shardify validate.") from None
    if "safetensors" not in first:
        return first
    header, order = build_header({name: tensor.type for name, tensor in tensors.items()})
    return first | {
        "__key__": make_key(stem, 0, stop),
        "json": json.dumps(about).encode(),
        "safetensors": b"".join([header, *(tensors[name].data() for name in order)]),
    }


def _joined_tensors(spans: list[RawSample], time_axes: dict[str, int]) -> dict[str, RawTensor]:
    """Tensors without a time axis are in the first span."""
    by_span = list(map(_tensors_in, spans))
    joined = dict(by_span[0])
    for name, axis in time_axes.items():
        bits = np.concatenate([tensors[name].bits for tensors in by_span], axis)
        joined[name] = RawTensor(joined[name].dtype, bits)
    return joined


def _tensors_in(span: RawSample) -> dict[str, RawTensor]:
    """With the types and shapes that they had before they were shrunk."""
    data = span.get("safetensors")
    if data is None:
        return {}
    originals = originals_in(parse_json(span["json"]))
    tensors = {}
    for name, (stored, offset) in read_header(io.BytesIO(data).read, len(data)).tensors.items():
        tensors[name] = RawTensor.from_buffer(data, indexed_type(stored, originals.get(name)), offset).restored()
    return tensors


@lru_cache(8)
def _dataset_at(location: str) -> Any:
    try:
        return open_dataset(location, storage_options={"retry_seconds": 10} if "://" in location else None)
    except (DataError, ValueError):
        return None


@lru_cache(64)
def _steps_by_stem(url: str) -> dict[str, int]:
    """For the clips of one shard. It is empty if the shard's dataset is not to be found."""
    match = _SHARD_URL.fullmatch(url)
    dataset = _dataset_at((match[1] or ".") + (match[3] or "")) if match else None
    if not match or dataset is None:
        return {}
    name = match[2].rpartition("/")[0]
    shards = dataset.manifest.tables[name].shards if name in dataset.manifest.tables else ()
    numbers = [number for number, shard in enumerate(shards) if shard.path == match[2]]
    if not numbers:
        return {}
    table = dataset.written_table(name)
    rows = np.flatnonzero(table.shard[table.first[:-1]] == numbers[0])
    return dict(zip(map(stem_of, table.keys(rows)), table.steps(rows).tolist(), strict=True))
