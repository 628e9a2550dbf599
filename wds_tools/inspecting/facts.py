"""What there is to say about a target, as plain JSON values."""

import json
from collections import Counter
from typing import Any

import numpy as np
import pyarrow.compute as pc

from wds_tools.dataset.extents import small_samples_advice
from wds_tools.dataset.opened import Dataset
from wds_tools.dataset.references import references
from wds_tools.dataset.table import Table
from wds_tools.editing.history import changes_by_revision
from wds_tools.format.files import SHARED
from wds_tools.format.index import Sample
from wds_tools.format.metadata import to_json
from wds_tools.format.tensors import TensorType, parse_type
from wds_tools.processes import default_workers
from wds_tools.sources import LAYOUTS
from wds_tools.storage import Files, StorageOptions
from wds_tools.storage.base import redact
from wds_tools.validating.any_samples import AnySamples
from wds_tools.validating.foreign import survey_tars

Facts = dict[str, Any]


def _type(kind: TensorType | str) -> Facts:
    return (
        {"dtype": kind, "shape": None}
        if isinstance(kind, str)
        else {"dtype": kind.dtype.name, "shape": list(kind.shape)}
    )


def _tally(kinds: Counter[Any]) -> list[Facts]:
    return [_type(kind) | {"count": count} for kind, count in kinds.most_common()]


def _clip_types(table: Table, name: str) -> Counter[Any]:
    """The types of whole clips, not of their spans."""
    rows, types = np.arange(len(table)), table.stored(name).types
    axes = table.over_time(lambda time: time[name].axis if name in time else -1, rows)
    columns = np.stack([types.codes[table.holder(name).first[:-1]], axes, table.lengths(name, rows) * (axes >= 0)], 1)
    plain = not (axes >= 0).any()  # then one column tells all, and sorts far quicker
    _, firsts, counts = np.unique(
        columns[:, 0] if plain else columns, return_index=True, return_counts=True, axis=None if plain else 0
    )
    found: Counter[Any] = Counter()
    for (code, axis, length), count in zip(columns[firsts].tolist(), counts.tolist(), strict=True):
        kind = types.value(code)
        if kind and axis >= 0:
            kind = TensorType(kind.dtype, (*kind.shape[:axis], length, *kind.shape[axis + 1 :]))
        if kind or types.text(code):
            found[kind or types.text(code)] += count
    return found


def _table_facts(table: Table) -> Facts:
    steps, counts = np.unique(table.steps(np.arange(len(table))), return_counts=True)
    return {
        "clips": len(table),
        "samples": len(table.start),
        "shards": len(table.info.shards),
        "size": table.info.size,
        "shard_sizes": [shard.size for shard in table.info.shards],
        "first_key": table.keys([0])[0],
        "steps": dict(zip(map(str, steps.tolist()), counts.tolist(), strict=True)) if table.time(0) else {},
        "time": {name: each.axis for name, each in table.time(0).items()},
        "tensors": {name: _tally(_clip_types(table, name)) for name in table.tensors},
        "columns": table.info.columns,
    }


def _saved_by_sharing(dataset: Dataset) -> int:
    """Against a copy of each shared row in every clip, or every example, that uses it."""
    tables = dataset.manifest.tables
    whole = LAYOUTS[dataset.layout].size_as_examples(dataset) if dataset.layout in LAYOUTS else None
    if whole is not None:
        return max(whole - sum(info.size for info in tables.values()), 0)
    uses: dict[str, np.ndarray] = {}
    for table in map(dataset.table, dataset.splits):
        for column, target in table.info.references.items():
            if target in tables:
                rows = len(dataset.table(target))
                uses[target] = uses.get(target, 0) + np.bincount(references(table, column)[0], minlength=rows)[:rows]
    saved = 0
    for target, counts in uses.items():
        shared = dataset.table(target)
        for name in shared.tensors:
            sizes = np.add.reduceat(np.asarray(shared.stored(name).size), shared.first[:-1])
            saved += int(sizes @ np.maximum(counts - 1, 0))
    return saved


def dataset_facts(dataset: Dataset) -> Facts:
    tables = {name: _table_facts(dataset.table(name)) for name in dataset.table_names}
    location, split = dataset.store.url, dataset.splits[0]
    lines = LAYOUTS[dataset.layout].trainer_lines(dataset, split) if dataset.layout in LAYOUTS else None
    advice = small_samples_advice(dataset.table(split))
    order = ', shuffle="blocks"' if advice and dataset.has_remote_shards() else ""
    lines = lines or (
        f"dataset = loaders.ShardDataset({location!r}, split={split!r}, batch_size=1{order})\n"
        "for batch in loaders.Loader(dataset, num_workers=2):\n    print(list(batch))"
    )
    return {
        "location": location,
        "layout": dataset.layout,
        "revision": dataset.revision,
        "fingerprint": dataset.fingerprint,
        "options": dataset.manifest.options,
        "format_version": dataset.manifest.format_version,
        "revisions": list(changes_by_revision(dataset).values()),
        "added_columns": list(dataset.manifest.overlay.columns),
        "added_tensors": list(dataset.manifest.overlay.tensors),
        "splits": {name: facts for name, facts in tables.items() if not name.startswith(SHARED)},
        "shared": {name.removeprefix(SHARED): facts for name, facts in tables.items() if name.startswith(SHARED)},
        "saved_by_sharing": _saved_by_sharing(dataset),
        "advice": advice,
        "snippet": f"import loaders\n\n{lines}",
    }


def tar_facts(target: str, locations: list[str], options: StorageOptions) -> Facts:
    survey = survey_tars(locations, options, quick=False, values=False, workers=default_workers(), progress=True)
    members: Counter[str] = Counter()
    for names, count in survey.fields.items():
        members.update(dict.fromkeys(names, count))
    tensors = {name: _tally(Counter({"member": count})) for name, count in members.items()}
    tensors |= {name: _tally(kinds) for name, kinds in survey.census.by_tensor().items()}
    count, first = survey.fields.total(), next(iter(survey.first_with.values()), (None, None))[1]
    facts: Facts = {
        "clips": count,
        "samples": count,
        "shards": len(locations),
        "size": sum(survey.sizes),
        "first_key": first,
    }
    facts |= {"shard_sizes": survey.sizes, "steps": {}, "time": {}, "tensors": tensors, "columns": {}}
    return {
        "location": redact(target),
        "layout": "tars",
        "splits": {"tars": facts},
        "shared": {},
        "errors": [str(fault) for fault in survey.faults if not fault.warning],
        "snippet": "import loaders\n\ndataset = loaders.ShardDataset('DEST')  # after: shardify index TARS DEST",
    }


def _sample_facts(shard: str, sample: Sample, meta: Any) -> Facts:
    tensors = {
        name: _type(parse_type(each.type) or each.type)
        | {"offset": each.offset, "size": each.size, "checksum": f"{each.checksum:016x}"}
        for name, each in sample.tensors.items()
    }
    about = {name: getattr(sample, name) for name in ("key", "clip", "start", "stop")}
    return about | {"shard": shard, "time": json.loads(sample.time), "meta": meta, "tensors": tensors}


def _stored_sample_facts(table: Table, number: int) -> Facts:
    """An added tensor has spans of its own, so the one at the same step is shown."""
    row = int(np.searchsorted(table.first, number, "right")) - 1
    (sample,) = table.samples(number, number + 1)
    for name in table.tensors:
        holder = table.holder(name)
        if holder is not table:
            starts = holder.start[holder.first[row] : holder.first[row + 1]]
            stored = holder.spans(name, row)[np.searchsorted(starts, sample.start, "right") - 1]
            sample.tensors |= {name: stored} if stored.type else {}
    meta = {name: table.column(name, [row])[0].as_py() for name in table.info.columns}
    return _sample_facts(table.info.shards[sample.shard].path, sample, to_json(meta, table.info.columns)[0])


def find_sample(target: Dataset | list[str], key: str, options: StorageOptions) -> Facts:
    """The sample with this key, or else the first sample of the clip with this id."""
    if isinstance(target, Dataset):
        for column in ("key", "clip"):
            for table in map(target.table, target.table_names):
                if key and (number := pc.index(table.array(column), key).as_py()) >= 0:
                    return _stored_sample_facts(table, number)
    else:
        files = Files(options)
        for location in target:
            for sample in AnySamples(location).read(*files.locate(location)).samples:
                if sample.key == key:
                    return _sample_facts(redact(location), sample, {})
    raise ValueError(f"There is no key or clip {key!r}. Without KEY, inspect shows each table's first key.")
