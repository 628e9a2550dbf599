"""Datasets as a source, which is what `repack` converts. Their clips come as the edits have left them."""

import sys
from collections import Counter
from collections.abc import Iterator, Sequence
from itertools import chain, groupby
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import xxhash

from wds_tools.dataset.clips import ClipReader, clip_digest, restored
from wds_tools.dataset.groups import group_labels, kept_groupings, known_groups
from wds_tools.dataset.opened import Dataset
from wds_tools.dataset.table import Table
from wds_tools.dataset.where import select_clips
from wds_tools.errors import DataError, attempt
from wds_tools.format import shrinking
from wds_tools.format.clips import CheckedClip, Clip
from wds_tools.format.edits import BY_ID
from wds_tools.format.files import SHARED
from wds_tools.format.manifest import ADOPTED, CUSTOM
from wds_tools.format.members import COLUMN_EXTENSIONS
from wds_tools.format.metadata import common_type
from wds_tools.sources.base import Entry
from wds_tools.sources.by_shape import largest_first, shape_keys
from wds_tools.sources.shared_rows import Chosen, SharedRows
from wds_tools.storage.inputs import StoredPath
from wds_tools.units import require_integer, some

_APART = "Repack them apart and load them with loaders.Mix, or make them agree with shardify add and drop."


class StoredDatasets:
    gives_stored_tensors = True  # shrunk or not, as they are

    def __init__(
        self, datasets: Sequence[Dataset], where: Sequence[Any] | None, shuffle: int | None, by_shape: bool
    ) -> None:
        if shuffle is not None:
            require_integer("shuffle, which is a seed,", shuffle, 0)
        self.datasets = datasets
        self.where = where
        self._seed = shuffle
        self._by_shape = by_shape
        self.appends_to: Dataset | None = None
        self.layout = CUSTOM if datasets[0].layout == ADOPTED else datasets[0].layout
        for dataset in datasets:
            if dataset.layout == ADOPTED:
                check_adopted(dataset)
            _check_agreement(datasets[0], dataset)

    def options(self) -> dict[str, Any]:
        """The first dataset's. If spans differ among them, each clip keeps its own."""
        first = self.datasets[0]
        if first.layout == ADOPTED:
            return {}
        options = kept_options(first)
        if len({dataset.manifest.options.get("span") for dataset in self.datasets}) > 1:
            options["span"] = None
        for name in shrinking.OPTIONS:  # so that one dataset's cast never rounds another's clips
            if any(dataset.manifest.options.get(name) != options.get(name) for dataset in self.datasets):
                options.pop(name, None)
        return options

    @property
    def groupings(self) -> list[str]:
        return list(dict.fromkeys(chain.from_iterable(map(kept_groupings, self.datasets))))

    def _with_groups_whole(self, part: Chosen) -> list[str]:
        """The split of each of these clips. A clip or group that one of the datasets holds out is held out from all."""
        splits = pa.nulls(len(part.rows), pa.string())
        for number, other in enumerate(self.datasets):
            if part.table.name != "train" or number == part.dataset:
                continue
            for grouping in other.manifest.groupings:
                if grouping != BY_ID:  # ids mean nothing from one dataset to another
                    labels = group_labels(part.table, grouping).take(part.rows)
                    splits = pc.coalesce(splits, known_groups(other, grouping, other.revision).splits_for(labels))
            splits = pc.coalesce(splits, _splits_of_copies(self.datasets[part.dataset], part, other))
        return list(splits.fill_null(part.table.name).to_pylist())

    def files(self) -> Iterator[StoredPath]:
        return chain.from_iterable(dataset.files() for dataset in self.datasets)

    def scan(self) -> Iterator[Entry | DataError | str]:
        chosen = []
        for number, dataset in enumerate(self.datasets):
            for table in map(dataset.table, dataset.splits):
                chosen.append(Chosen(number, table, select_clips(table, self.where)))
        if not any(len(each.rows) for each in chosen):
            raise ValueError(f"No clip matches where={self.where!r:.200}.")
        shared = SharedRows(self.datasets, chosen, self.appends_to)
        for part, ids in shared.kept:
            for entry, new_id in zip(self._entries(part), ids, strict=True):
                entry.id = new_id
                yield entry
        clips = []
        for part in chosen:
            for entry, split in zip(self._entries(part), self._with_groups_whole(part), strict=True):
                entry.table = split
                clips.append(shared.linked(part, entry))
        if self._seed is not None:
            seed = int(self._seed)
            clips.sort(key=lambda entry: xxhash.xxh3_64_intdigest(repr(entry.ref).encode(), seed))
        if self._by_shape:
            _sort_by_shape(clips, chosen)
        yield from clips
        owners = Counter(clip for clip, _ in {(entry.id, entry.ref[0]) for entry in clips})
        if repeated := sorted(clip for clip, count in owners.items() if count > 1):
            yield f"Warning: more than one of the datasets has these ids, and each clip was kept: {some(repeated)}."

    def _entries(self, part: Chosen) -> Iterator[Entry]:
        dataset = self.datasets[part.dataset]
        table = part.table
        rows = part.rows
        fingerprint = dataset.fingerprint
        facts = zip(rows.tolist(), table.ids(rows), table.meta(rows), _sizes(table)[rows].tolist(), strict=True)
        for row, clip, meta, size in facts:
            yield Entry(
                id=clip,
                size=size,
                table=table.name,
                meta=meta,
                ref=(part.dataset, table.name, row),
                origin=f"{dataset.store.url}, clip {clip}",
                stamp=f"{fingerprint} {row}",
            )

    def read(self, entries: Sequence[Entry]) -> Iterator[Clip | DataError]:
        for (number, table), members in groupby(entries, lambda entry: entry.ref[:2]):
            reader = ClipReader(self.datasets[number], self.datasets[number].table(table))
            run = list(members)
            for entry, clip in zip(run, reader.read_quickly([entry.ref[2] for entry in run]), strict=True):
                yield clip or attempt(entry.origin, reader.read, entry.ref[2])


def kept_options(dataset: Dataset) -> dict[str, Any]:
    """Those that it was made with, and the time axes that its tensors have after edits."""
    options = dict(dataset.manifest.options)
    overlay = dataset.manifest.overlay
    if "time_axis" in options and (overlay.tensors or overlay.hidden_tensors):
        table = dataset.table(dataset.splits[0])
        options["time_axis"] = [axis.as_rule() for axis in table.time_axes(np.arange(len(table))).values()]
    return options


def _sort_by_shape(clips: list[Entry], chosen: Sequence[Chosen]) -> None:
    """Clips of one shape stay in their order."""
    tensors = largest_first([part.table for part in chosen])
    keys: dict[Any, tuple[Any, ...]] = {}
    for number, table, rows in chosen:
        refs = ((number, table.name, row) for row in rows.tolist())
        keys.update(zip(refs, shape_keys(table, rows, tensors), strict=True))
    clips.sort(key=lambda entry: keys[entry.ref])


def _splits_of_copies(dataset: Dataset, part: Chosen, other: Dataset) -> Any:
    """For each of these clips, the split in which `other` holds out one with its id and tensors, or null."""
    ids = part.table.clip_column("clip").take(part.rows)
    reader = ClipReader(dataset, part.table)
    splits: list[str | None] = [None] * len(ids)
    for table in (other.table(split) for split in other.splits if split != "train"):
        their_ids = table.clip_column("clip")
        their_reader = ClipReader(other, table)
        namesakes = np.flatnonzero(np.asarray(pc.is_in(their_ids, ids))).tolist()
        held_out = {(their_ids[row].as_py(), _digest(their_reader, row)) for row in namesakes}
        for place in np.flatnonzero(np.asarray(pc.is_in(ids, their_ids))).tolist():
            if (ids[place].as_py(), _digest(reader, int(part.rows[place]))) in held_out:
                splits[place] = table.name
    return pa.array(splits, pa.string())


def _digest(reader: ClipReader, row: int) -> int | DataError:
    """A clip that cannot be read equals no other. The repack reports it when it comes to it."""
    return attempt("", lambda: clip_digest(CheckedClip(restored(reader.read(row))), sys.maxsize))


def check_adopted(dataset: Dataset) -> None:
    """Our tars hold tensors and metadata, so any other member would be lost."""
    url = dataset.store.url
    if not dataset.manifest.adoption:
        raise ValueError(
            f"{url} has adopted tars, which cannot be repacked or exported unless shardify index is given --columns."
        )
    for table in map(dataset.table, dataset.splits):
        for name in table.tensors:
            is_metadata = name.rpartition(".")[2] in COLUMN_EXTENSIONS
            if not is_metadata and table.is_encoded(name, np.arange(len(table))).any():
                raise ValueError(
                    f"{name} in {url} is neither a tensor nor metadata, so it cannot be kept. To go on without "
                    f"it: shardify drop {url} --tensors {name}"
                )


def _sizes(table: Table) -> np.ndarray:
    sizes = np.zeros(len(table), np.int64)
    for name in table.tensors:
        sizes += np.add.reduceat(table.stored(name).size, table.table_storing(name).first[:-1])
    return sizes


def _tensor_kinds(dataset: Dataset, shared: Sequence[str]) -> dict[str, set[str]]:
    """For each tensor of the clips and of `shared`, what it is apart from its lengths, which may differ."""
    kinds: dict[str, set[str]] = {}
    for table in map(dataset.table, [*dataset.splits, *shared]):
        rows = np.arange(len(table))
        time = table.time_axes(rows)
        for name in table.tensors:
            types = table.stored(name).types.distinct(table.table_storing(name).first[rows])[0]
            axis = f", time on axis {time[name].axis}" if name in time else ""
            kinds.setdefault(f"{name} in {table.name}" if table.name in shared else name, set()).update(
                f"{each.dtype.name}, {len(each.shape)} axes{axis}" for each in types if each
            )
    return kinds


def _check_agreement(first: Dataset, other: Dataset) -> None:
    if first is other:
        return
    both = f"{first.store.url} and {other.store.url}"
    if first.layout != other.layout:
        raise DataError(f"{both} have different layouts: {first.layout} and {other.layout}. {_APART}")
    shared = [name for name in first.table_names if name.startswith(SHARED) and other.has_table(name)]
    ours = _tensor_kinds(first, shared)
    theirs = _tensor_kinds(other, shared)
    for name in sorted(ours.keys() | theirs.keys()):
        if name not in ours or name not in theirs:
            raise DataError(f"{both} have different tensors: only one has {name}. {_APART}")
        if not ours[name] <= theirs[name] and not theirs[name] <= ours[name]:
            raise DataError(f"{both} disagree on {name}: {min(ours[name])} against {min(theirs[name])}. {_APART}")
    one, two = (dataset.table(dataset.splits[0]).info for dataset in (first, other))
    for name in sorted(one.columns.keys() & two.columns.keys()):
        kinds = one.columns[name], two.columns[name]
        is_mixed = common_type(*kinds) == "json" and "json" not in kinds
        if is_mixed or one.references.get(name) != two.references.get(name):
            raise DataError(f"{both} disagree on what the column {name} holds. {_APART}")
