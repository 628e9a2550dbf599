"""What there is to say about one sample, as plain JSON values."""

import json
from fractions import Fraction
from typing import Any

import numpy as np
import pyarrow.compute as pc

from wds_tools.dataset.opened import Dataset
from wds_tools.dataset.table import Table
from wds_tools.errors import attempt
from wds_tools.format.index import Sample, Stored
from wds_tools.format.metadata import to_json
from wds_tools.format.tensors import parse_type
from wds_tools.format.time_rules import parse_rule, rate_of
from wds_tools.format.timing import TimeAxis
from wds_tools.inspecting.facts import Facts, type_facts
from wds_tools.storage import Files, StorageOptions
from wds_tools.storage.base import redact
from wds_tools.validating.any_samples import AnySamples


def find_sample(target: Dataset | list[str], key: str, options: StorageOptions) -> Facts:
    """The sample with this key, or else the whole clip with this id."""
    facts = _in_dataset(target, key) if isinstance(target, Dataset) else _in_tars(target, key, Files(options))
    if facts is None:
        raise ValueError(f"There is no key or clip {key!r}. Without KEY, inspect shows each table's first key.")
    return facts


def _in_dataset(dataset: Dataset, key: str) -> Facts | None:
    if not key:  # the gaps of a shared table have that key
        return None
    for column in ("key", "clip"):
        for table in map(dataset.table, dataset.table_names):
            number = pc.index(table.array(column), key).as_py()
            if number >= 0:
                facts = _stored_sample_facts(table, number)
                return facts if column == "key" else _of_whole_clip(facts, table, number)
    return None


def _in_tars(locations: list[str], key: str, files: Files) -> Facts | None:
    for location in locations:
        for sample in AnySamples(location).read(*files.locate(location)).samples:
            if sample.key == key:
                return _sample_facts(redact(location), sample, {})
    return None


def _stored_sample_facts(table: Table, number: int) -> Facts:
    """An added tensor has spans of its own, so the one at the same step is shown."""
    row = int(np.searchsorted(table.first, number, "right")) - 1
    (sample,) = table.samples(number, number + 1)
    for name in table.tensors:
        tensor_table = table.table_storing(name)
        if tensor_table is not table:
            starts = tensor_table.start[tensor_table.first[row] : tensor_table.first[row + 1]]
            stored = tensor_table.spans(name, row)[np.searchsorted(starts, sample.start, "right") - 1]
            if stored.type:
                sample.tensors[name] = stored
    meta = {name: table.column(name, [row])[0].as_py() for name in table.info.columns}
    spelled, _ = to_json(meta, table.info.columns)
    return _sample_facts(table.info.shards[sample.shard].path, sample, spelled)


def _of_whole_clip(of_first_span: Facts, table: Table, first_sample: int) -> Facts:
    row = int(np.searchsorted(table.first, first_sample))
    steps = int(table.steps([row])[0])
    time = table.time(row)
    (meta,) = table.meta([row])
    tensors = dict(of_first_span["tensors"])
    for name, axis in time.items():
        spans = table.table_storing(name).spans(name, row)
        shape = list(tensors[name]["shape"])
        shape[axis.axis] = axis.length(steps)
        tensors[name] |= {"shape": shape, "size": sum(span.size for span in spans), "spans": len(spans)}
        tensors[name] |= _rate_facts(axis, meta)
    return of_first_span | {"stop": steps, "time": [axis.as_json() for axis in time.values()], "tensors": tensors}


def _rate_facts(axis: TimeAxis, meta: dict[str, Any]) -> Facts:
    rule = parse_rule(axis.as_rule())
    rate = attempt("", rate_of, rule, meta) if rule.rate else None  # an edit may have dropped its column
    a_second = float(rate) if isinstance(rate, Fraction) else None
    return {"time_axis": axis.axis, "items_a_step": axis.a / axis.c, "causal": rule.causal or None, "rate": a_second}


def _sample_facts(shard: str, sample: Sample, meta: Any) -> Facts:
    return {
        "key": sample.key,
        "clip": sample.clip,
        "start": sample.start,
        "stop": sample.stop,
        "shard": shard,
        "time": json.loads(sample.time),
        "meta": meta,
        "tensors": {name: _tensor_facts(stored) for name, stored in sample.tensors.items()},
    }


def _tensor_facts(stored: Stored) -> Facts:
    place = {"offset": stored.offset, "size": stored.size, "checksum": f"{stored.checksum:016x}"}
    return type_facts(parse_type(stored.type) or stored.type) | place
