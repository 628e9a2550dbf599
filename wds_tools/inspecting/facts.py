"""What there is to say about a dataset, or about someone's tars, as plain JSON values."""

import math
from collections import Counter
from typing import Any

import numpy as np

from wds_tools.dataset.extents import small_samples_advice
from wds_tools.dataset.opened import Dataset
from wds_tools.dataset.references import references
from wds_tools.dataset.table import Table
from wds_tools.editing.history import changes_by_revision
from wds_tools.format.files import SHARED
from wds_tools.format.tensors import TensorType
from wds_tools.inspecting.estimates import saved_by_shrinking
from wds_tools.processes import default_workers
from wds_tools.sources import LAYOUTS
from wds_tools.storage import StorageOptions
from wds_tools.storage.base import redact
from wds_tools.validating.foreign import survey_tars

Facts = dict[str, Any]
ANY_LENGTH = -1  # in a bucket's shape, the time axis


def type_facts(tensor_type: TensorType | str) -> Facts:
    """Text stands for encoded bytes, such as `wav`."""
    if isinstance(tensor_type, str):
        return {"dtype": tensor_type, "shape": None}
    return {"dtype": tensor_type.dtype.name, "shape": list(tensor_type.shape)}


def _tally(types: Counter[Any]) -> list[Facts]:
    return [type_facts(tensor_type) | {"count": count} for tensor_type, count in types.most_common()]


def _with_length(tensor_type: TensorType, axis: int, length: int) -> TensorType:
    shape = list(tensor_type.shape)
    shape[axis] = length
    return TensorType(tensor_type.dtype, tuple(shape))


def _clip_types(table: Table, name: str, *, with_lengths: bool = True) -> Counter[Any]:
    """The types of whole clips, not of their spans."""
    rows = np.arange(len(table))
    types = table.stored(name).types
    codes = types.codes[table.table_storing(name).first[:-1]]
    axes = table.over_time(lambda time: time[name].axis if name in time else -1, rows)
    is_timed = axes >= 0
    lengths = table.lengths(name, rows) * is_timed if with_lengths else np.full(len(rows), ANY_LENGTH)
    kinds = np.stack([codes, axes, lengths], axis=1)
    if is_timed.any():
        _, firsts, counts = np.unique(kinds, axis=0, return_index=True, return_counts=True)
    else:  # the codes tell all, and sort far quicker
        _, firsts, counts = np.unique(codes, return_index=True, return_counts=True)

    found: Counter[Any] = Counter()
    for (code, axis, length), count in zip(kinds[firsts].tolist(), counts.tolist(), strict=True):
        tensor_type = types.value(code)
        if tensor_type and axis >= 0:
            found[_with_length(tensor_type, axis, length)] += count
        elif types.text(code):
            found[tensor_type or types.text(code)] += count
    return found


def _bucket_facts(table: Table, tensors: dict[str, list[Facts]]) -> Facts | None:
    """The shapes of the main tensor, time aside. Without a time axis, that is the tensor with the most axes."""
    shapes = {name: types[0]["shape"] for name, types in tensors.items() if types and types[0]["shape"] is not None}
    if not shapes:
        return None
    largest = max(shapes, key=lambda name: (len(shapes[name]), math.prod(shapes[name])))
    main = next(iter(table.time(0)), largest)
    return {"tensor": main, "shapes": _tally(_clip_types(table, main, with_lengths=False))}


def _table_facts(table: Table) -> Facts:
    time = table.time(0)
    steps, counts = np.unique(table.steps(np.arange(len(table))), return_counts=True)
    clips_by_steps = dict(zip(map(str, steps.tolist()), counts.tolist(), strict=True))
    tensors = {name: _tally(_clip_types(table, name)) for name in table.tensors}
    return {
        "clips": len(table),
        "samples": len(table.start),
        "shards": len(table.info.shards),
        "size": table.info.size,
        "shard_sizes": [shard.size for shard in table.info.shards],
        "shares_shards": len(table.start) < table.info.samples,  # with clips that are dropped or in another split
        "first_key": table.keys([0])[0],
        "steps": clips_by_steps if time else {},
        "time": {name: each.axis for name, each in time.items()},
        "tensors": tensors,
        "buckets": None if table.name.startswith(SHARED) else _bucket_facts(table, tensors),
        "columns": table.info.columns,
    }


def _uses_of_shared_rows(dataset: Dataset) -> dict[str, np.ndarray]:
    """For each shared table, how many clips refer to each of its rows."""
    uses: dict[str, np.ndarray] = {}
    for split in map(dataset.table, dataset.splits):
        for column, target in split.info.references.items():
            if target in dataset.manifest.tables:
                rows = len(dataset.table(target))
                numbers, _ = references(split, column)
                uses[target] = uses.get(target, 0) + np.bincount(numbers, minlength=rows)[:rows]
    return uses


def _saved_by_sharing(dataset: Dataset) -> int:
    """Against a copy of each shared row in every clip, or every example, that uses it."""
    layout = LAYOUTS.get(dataset.layout)
    size_as_examples = layout.size_as_examples(dataset) if layout else None
    if size_as_examples is not None:
        stored = sum(info.size for info in dataset.manifest.tables.values())
        return max(size_as_examples - stored, 0)
    saved = 0
    for target, uses in _uses_of_shared_rows(dataset).items():
        shared = dataset.table(target)
        for name in shared.tensors:
            row_sizes = np.add.reduceat(shared.stored(name).size, shared.first[:-1])
            saved += int(row_sizes @ np.maximum(uses - 1, 0))
    return saved


def _snippet(dataset: Dataset, split: str, *, has_small_samples: bool) -> str:
    layout = LAYOUTS.get(dataset.layout)
    lines = layout.trainer_lines(dataset, split) if layout else None
    if not lines:
        order = ', shuffle="blocks"' if has_small_samples and dataset.has_remote_shards() else ""
        lines = (
            f"dataset = loaders.ShardDataset({dataset.store.url!r}, split={split!r}, batch_size=1{order})\n"
            "for batch in loaders.Loader(dataset):\n    print(list(batch))"
        )
    return f"import loaders\n\n{lines}"


def dataset_facts(dataset: Dataset) -> Facts:
    tables = {name: _table_facts(dataset.table(name)) for name in dataset.table_names}
    overlay = dataset.manifest.overlay
    first_split = dataset.splits[0]
    advice = small_samples_advice(dataset.table(first_split))
    return {
        "location": dataset.store.url,
        "layout": dataset.layout,
        "revision": dataset.revision,
        "fingerprint": dataset.fingerprint,
        "options": dataset.manifest.options,
        "format_version": dataset.manifest.format_version,
        "revisions": list(changes_by_revision(dataset).values()),
        "reverted": sorted(overlay.undone),
        "added_columns": list(overlay.columns),
        "added_tensors": list(overlay.tensors),
        "splits": {name: facts for name, facts in tables.items() if not name.startswith(SHARED)},
        "shared": {name.removeprefix(SHARED): facts for name, facts in tables.items() if name.startswith(SHARED)},
        "saved_by_sharing": _saved_by_sharing(dataset),
        "saved_by_shrinking": saved_by_shrinking(dataset),
        "advice": advice,
        "snippet": _snippet(dataset, first_split, has_small_samples=bool(advice)),
    }


def tar_facts(target: str, locations: list[str], options: StorageOptions) -> Facts:
    survey = survey_tars(locations, options, quick=False, values=False, workers=default_workers(), progress=True)
    tensors = {name: _tally(Counter(member=count)) for name, count in survey.member_counts().items()}
    tensors |= {name: _tally(types) for name, types in survey.census.by_tensor().items()}
    keys = (key for _, key in survey.first_with.values())
    tars = {
        "clips": survey.fields.total(),
        "samples": survey.fields.total(),
        "shards": len(locations),
        "size": sum(survey.sizes),
        "first_key": next(keys, None),
        "shard_sizes": survey.sizes,
        "steps": {},
        "time": {},
        "tensors": tensors,
        "buckets": None,
        "columns": {},
    }
    return {
        "location": redact(target),
        "layout": "tars",
        "splits": {"tars": tars},
        "shared": {},
        "errors": [str(fault) for fault in survey.faults if not fault.warning],
        "snippet": "import loaders\n\ndataset = loaders.ShardDataset('DEST')  # after: shardify index TARS DEST",
    }
