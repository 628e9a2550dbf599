"""Checks of our datasets that need only the manifest, the index and the sizes of files."""

from collections.abc import Iterator
from itertools import combinations
from typing import Any

import numpy as np
import pyarrow.compute as pc

from wds_tools.dataset.edit_files import EditFile
from wds_tools.dataset.opened import Dataset
from wds_tools.dataset.references import references
from wds_tools.dataset.table import Table
from wds_tools.errors import DataError
from wds_tools.format.files import ADDED, StoredFile, shard_path
from wds_tools.format.manifest import ADOPTED
from wds_tools.processes import map_threads
from wds_tools.units import counted, some
from wds_tools.validating.foreign import repeated_keys
from wds_tools.validating.report import REBUILD, RESTORE, Fault
from wds_tools.writing.claim import WORK
from wds_tools.writing.ownership import noted_paths

_AGAIN = "Convert again."


def size_faults(dataset: Dataset) -> Iterator[Fault]:
    def check(shard: StoredFile) -> Fault | None:
        store, path = dataset.locate(shard.path)
        try:
            size = store.size(path)
        except DataError as error:
            return Fault(shard.path, None, str(error))
        problem = f"it has {size:,} bytes, not the {shard.size:,} in dataset.json: it is cut off, or another file"
        return None if size == shard.size else Fault(shard.path, None, problem, RESTORE)

    shards = [shard for table in dataset.manifest.tables.values() for shard in table.shards]
    return filter(None, map_threads(check, shards))


def extra_shards(dataset: Dataset) -> Iterator[Fault]:
    manifest = dataset.manifest
    if manifest.layout == ADOPTED:
        return
    try:
        paths = list(dataset.store.list_through_links())
    except (ValueError, DataError):  # a store that cannot be listed is asked for the next number
        following = (shard_path(name, len(table.shards)) for name, table in manifest.tables.items())
        paths = [path for path in following if _is_there(dataset, path)]
    extra = set(paths) - {file.path for file in manifest.own_files()}
    unfinished = noted_paths(dataset.store) if any(path.startswith(f"{WORK}/") for path in extra) else set()
    for path in sorted(extra):
        folder, _, name = path.rpartition("/")
        if name.endswith(".tar") and not name.startswith(".") and (folder in manifest.tables or name[:-4].isdigit()):
            problem = "this shard is extra: dataset.json does not list it, but readers that glob will take it"
            if path in unfinished:
                yield Fault(path, None, problem, "Finish the command that is writing it.", True)
            else:
                yield Fault(path, None, problem, "Remove it.")


def _is_there(dataset: Dataset, path: str) -> bool:
    try:
        return dataset.store.exists(path)
    except DataError:  # without the right to list, S3 answers 403 for a missing file
        return False


def _at(table: Table, sample: Any) -> tuple[str, str]:
    return table.info.shards[table.shard[sample]].path, table.array("key")[int(sample)].as_py()


def index_faults(dataset: Dataset, tables: dict[str, Table]) -> Iterator[Fault]:
    """`tables` are as written."""
    for table in tables.values():
        yield from _span_faults(table)
    if dataset.layout != ADOPTED:
        copied = dataset.manifest.brought_tables | {name for name in tables if name.startswith(ADDED)}
        own = [table for name, table in tables.items() if name not in copied]  # copied tars keep their keys
        yield from repeated_keys({table.info.index[0].path: table.array("key") for table in own})


def edit_file_faults(dataset: Dataset) -> Iterator[Fault]:
    for edit in dataset.manifest.edits:
        if edit.file:
            try:
                EditFile.load(dataset.store, edit.file)
            except DataError as error:
                yield Fault(None, None, str(error))


def view_faults(dataset: Dataset) -> Iterator[Fault]:
    """What a loader would meet, with the edits applied."""
    tables = {name: dataset.table(name) for name in dataset.table_names}
    for table in tables.values():
        yield from _reference_faults(table, tables)
    splits = [tables[name] for name in dataset.splits]
    for one, other in combinations(splits, 2):
        yield from _leaks(one, other)
    for name in dataset.manifest.overlay.tensors:
        for table in splits:
            lacking = [row for row, has in enumerate(table.has(name, np.arange(len(table)))) if has is None]
            if lacking:
                problem = f"{name} is missing from {counted(len(lacking), 'clip')} of {table.name}, appended after it"
                yield Fault(None, table.keys(lacking[:1])[0], problem, "Add it with shardify add --tensors.", True)


def _span_faults(table: Table) -> Iterator[Fault]:
    counts = [shard.samples for shard in table.info.shards]
    if (np.diff(table.shard) < 0).any() or np.bincount(table.shard, minlength=len(counts)).tolist() != counts:
        yield Fault(
            table.info.index[0].path, None, "the index and dataset.json disagree on the shards' samples", REBUILD
        )
    start, stop = table.start, table.stop
    clips = table.array("clip")
    # These have a value for each sample but the first.
    is_same_clip = np.asarray(pc.equal(clips[1:], clips[:-1])) & (table.shard[1:] == table.shard[:-1])
    goes_on = is_same_clip & (start[1:] == stop[:-1])
    for sample in np.flatnonzero((start[1:] != 0) & ~goes_on) + 1:
        reached = stop[sample - 1] if is_same_clip[sample - 1] else 0
        what = "a gap" if reached < start[sample] else "an overlap"
        problem = f"the clip's spans have {what}: this one starts at {start[sample]}, after one ending at {reached}"
        yield Fault(*_at(table, sample), problem, _AGAIN)
    for sample in np.flatnonzero(stop <= start):
        yield Fault(*_at(table, sample), "the span is empty", _AGAIN)


def _reference_faults(table: Table, tables: dict[str, Table]) -> Iterator[Fault]:
    for column, target in table.info.references.items():
        numbers, rows = references(table, column)
        count = len(tables[target]) if target in tables else 0
        exists = (numbers >= 0) & (numbers < count)
        if count:
            exists[exists] = ~tables[target].is_gap(numbers[exists])
        for place in np.flatnonzero(~exists):
            problem = f"{column} refers to row {numbers[place]} of {target}, which has {counted(count, 'row')}"
            yield Fault(*_at(table, table.first[rows[place]]), problem, _AGAIN)


def _contents(table: Table, ids: Any) -> dict[tuple[Any, ...], int]:
    """The first sample of each clip with one of `ids`, by its id and checksums."""
    rows = table.rows_where("clip", lambda clips: pc.is_in(clips, ids))
    contents = {}
    for row, clip in zip(rows, table.ids(rows), strict=True):
        firsts = (table.table_storing(name).spans(name, row)[0] for name in sorted(table.tensors))
        contents[(clip, *(stored.checksum for stored in firsts if stored.size))] = table.first.item(row)
    return contents


def _leaks(one: Table, other: Table) -> Iterator[Fault]:
    ids = pc.unique(other.array("clip").filter(pc.is_in(other.array("clip"), one.array("clip"))))
    if not len(ids):
        return
    theirs = _contents(one, ids)
    namesakes = []
    for content, sample in _contents(other, ids).items():
        if content in theirs and len(content) > 1:
            problem = f"clip {content[0]} is in two splits: {one.name} and {other.name}"
            yield Fault(*_at(other, sample), problem, "Take it out of one in the source, and convert again.")
        else:
            namesakes.append(content[0])
    if namesakes:
        problem = f"{one.name} and {other.name} both have the ids {some(namesakes, 5)}, with other content"
        yield Fault(None, None, problem, "Check that they are different recordings.", True)
