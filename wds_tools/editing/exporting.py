"""`export`: whole clips as plain files or plain tars, for programs that know nothing of this format."""

import json
import re
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import partial
from itertools import pairwise
from typing import Any

import numpy as np
import pyarrow.compute as pc

from wds_tools.dataset.cells import repeated_values
from wds_tools.dataset.clips import ClipReader, restored
from wds_tools.dataset.groups import kept_groupings
from wds_tools.dataset.opened import Dataset, open_dataset
from wds_tools.dataset.table import Table
from wds_tools.errors import DataError
from wds_tools.format.clips import Clip
from wds_tools.format.exported import MARKER, members_of
from wds_tools.format.files import family, shard_path
from wds_tools.format.index import AUDIO
from wds_tools.format.keys import Stems, stem_of
from wds_tools.format.manifest import ADOPTED, DEFAULT_SHARD_SIZE
from wds_tools.format.shard_writer import BLOCK, MAX_MEMBER_BYTES, SAMPLE_OVERHEAD, member_header
from wds_tools.format.tensors import RawTensor
from wds_tools.names import renamed_apart
from wds_tools.processes import default_workers, map_processes, map_threads, progress_bar
from wds_tools.sources.datasets import check_adopted, kept_options
from wds_tools.storage import Location, StorageOptions, Store, open_store
from wds_tools.units import counted, some
from wds_tools.writing.summary import Summary

_FORMS = ("files", "webdataset")
_CLIPS_A_TASK = 256
# An absolute path, a part that is empty or is dots, or what no file's name may have.
_UNFIT_ID = r"(^|/)\.{0,2}(/|$)|[\x00-\x1f\\]"
_LONGEST_PART_BYTES = 200
_LONGEST_BYTES = 800


@dataclass(frozen=True)
class _Task:
    table: str
    rows: range
    number: int  # among its table's


def export(
    dataset: Location,
    dest: Location,
    to: str = "files",
    *,
    workers: int | None = None,
    progress: bool = True,
    storage_options: StorageOptions = None,
) -> Summary:
    """Write whole clips, with their edits and original types. After a kill, the same call goes on.

    A clip's shared rows are joined in as COLUMN.NAME, or from a list as COLUMN.0.NAME and so on. A shared table that no
    column refers to is written like a split, under `shared/`. `convert` reads the result back.

    Args:
        dataset: A folder or a URL.
        dest: A new folder or URL.
        to: "files" for SPLIT/CLIP.safetensors and .json, or "webdataset" for SPLIT/000000.tar with the same members.
        workers: How many processes write. By default there is one for each core.
        progress: Show a bar, if stderr is a terminal.
        storage_options: Settings for the stores, as docs/storage.md lists them.
    """
    if to not in _FORMS:
        raise ValueError(f"--to must be {' or '.join(_FORMS)}, got {to!r}")
    source = open_dataset(dataset, storage_options=storage_options)
    store = open_store(dest, storage_options)
    if source.layout == ADOPTED:
        check_adopted(source)
    tables = _tables(source)
    if to == "files":
        for table in tables:
            _check_ids(table)
    note = {"dataset": source.fingerprint, "revision": source.revision, "to": to}
    note |= {"group_by": kept_groupings(source), "time_axis": kept_options(source).get("time_axis", [])}
    resumes = _begin(source, store, note)

    tasks = [task for table in tables for task in _tasks(source, table, to)]
    write = partial(_write_files if to == "files" else _write_tar, source, store, resumes)
    if not store.takes_writes_from_workers:
        workers = 1
    with progress_bar("export", sum(map(len, tables)), progress, " clips") as bar:
        for task, _ in map_processes(write, tasks, workers or default_workers()):
            bar.update(len(task.rows))
    store.write(MARKER, json.dumps(note | {"is_finished": True}).encode())
    store.flush()
    counts = [f"{counted(len(table), 'clip')} of {table.name}" for table in tables]
    return Summary(text=f"Exported {some(counts, 16)} to {store.url}.")


def _tables(dataset: Dataset) -> list[Table]:
    joined = dataset.table(dataset.splits[0]).info.references.values()
    return [dataset.table(name) for name in dataset.table_names if name not in joined]


def _is_unfit(clip: str) -> bool:
    longest_part = max(map(len, clip.encode().split(b"/")))
    return bool(re.search(_UNFIT_ID, clip)) or longest_part > _LONGEST_PART_BYTES or len(clip.encode()) > _LONGEST_BYTES


def _check_ids(table: Table) -> None:
    if family(table.name):  # its files are named by their rows
        return
    ids = table.array("clip")
    is_long = pc.greater(pc.binary_length(ids), _LONGEST_PART_BYTES)
    is_suspect = pc.or_(pc.match_substring_regex(ids, _UNFIT_ID), is_long)
    unfit = next(filter(_is_unfit, (clip.as_py() for clip in ids.filter(is_suspect))), None)
    if unfit is not None:
        raise DataError(
            f"The clip {unfit!r:.300} of {table.name} cannot be a file's name inside the destination. Drop it, or "
            "export with --to webdataset, whose keys are made safe."
        )
    repeated = repeated_values(table.clip_column("clip"))
    if len(repeated):
        raise DataError(
            f"Several clips of {table.name} have the id {repeated[0].as_py()!r:.300}, and so would be one file. Export "
            "with --to webdataset, whose keys are unique."
        )


def _begin(source: Dataset, store: Store, note: dict[str, Any]) -> bool:
    """Whether it goes on from an earlier run."""
    if store.lies_within(source.store) or source.store.lies_within(store):
        raise ValueError(f"{store.url} overlaps the dataset, which is never written to. Choose another DEST.")
    earlier = store.read_if_there(MARKER)
    if earlier in [json.dumps(note | {"is_finished": each}).encode() for each in (False, True)]:
        store.discard_unfinished(_Everything())
        return True
    if earlier or store.list():
        raise ValueError(f"{store.url} is not empty, and is no export of this revision. Choose another DEST.")
    store.write(MARKER, json.dumps(note | {"is_finished": False}).encode())
    return False


class _Everything:
    def __contains__(self, path: object) -> bool:
        return True


def _tasks(dataset: Dataset, table: Table, to: str) -> list[_Task]:
    if to == "files":
        edges = [*range(0, len(table), _CLIPS_A_TASK), len(table)]
    else:
        shared = [dataset.table(name) for name in table.info.references.values()]
        size = sum(map(_bytes_a_clip, [table, *shared]))
        edges = [*range(0, len(table), max(int(DEFAULT_SHARD_SIZE // size), 1)), len(table)]
    return [_Task(table.name, range(*pair), number) for number, pair in enumerate(pairwise(edges))]


def _bytes_a_clip(table: Table) -> float:
    """On average, with the original types."""
    size = 0
    for stored in map(table.stored, table.tensors):
        counts = np.bincount(stored.types.codes, minlength=stored.types.count).tolist()
        original = sum(count * each.size for count, each in zip(counts, stored.types.values(), strict=True) if each)
        size += max(original, int(stored.size.sum()))
    return size / len(table) + SAMPLE_OVERHEAD


def _joined_rows(column: str, value: Any) -> Iterator[tuple[str, int]]:
    if isinstance(value, list):
        for place, each in enumerate(value):
            yield from _joined_rows(f"{column}.{place}", each)
    elif value is not None:
        yield column, value


def _members(dataset: Dataset, table: Table, row: int) -> list[tuple[str, list[Any]]]:
    clip = restored(ClipReader(dataset, table).read(row))
    tensors = dict(clip.tensors)
    (meta,) = table.meta([row])
    for column, name in table.info.references.items():
        shared = dataset.table(name)
        for prefix, number in _joined_rows(column, meta.pop(column)):
            joined = _tensors_of(restored(ClipReader(dataset, shared).read(number)))
            tensors |= renamed_apart(tensors, _with_prefix(prefix, joined))
            meta |= renamed_apart(meta, _with_prefix(prefix, shared.meta([number])[0]))
    clip_id = str(row) if family(table.name) else table.ids([row])[0]
    return list(members_of(clip_id, replace(clip, tensors=tensors), meta))


def _tensors_of(row: Clip) -> dict[str, Any]:
    """A shared row's encoded audio becomes a tensor of its bytes."""
    audio = {AUDIO: RawTensor.of(np.frombuffer(row.audio[1], np.uint8))} if row.audio else {}
    return dict(row.tensors) | audio


def _with_prefix(prefix: str, values: dict[str, Any]) -> dict[str, Any]:
    return {f"{prefix}.{name}": value for name, value in values.items()}


def _rows(table: Table, task: _Task) -> list[int]:
    rows = np.array(task.rows)
    return list(rows[~table.is_gap(rows)].tolist())


def _write_files(dataset: Dataset, store: Store, resumes: bool, task: _Task) -> None:
    table = dataset.table(task.table)

    def write(row: int) -> None:
        stem = f"{table.name}/{row if family(table.name) else table.ids([row])[0]}"
        if resumes and store.exists(f"{stem}.safetensors"):  # which is written last
            return
        for extension, pieces in _members(dataset, table, row):
            with store.create(f"{stem}.{extension}") as sink:
                for piece in pieces:
                    sink.write(piece)

    for _ in map_threads(write, _rows(table, task), 4):
        pass


def _write_tar(dataset: Dataset, store: Store, resumes: bool, task: _Task) -> None:
    table = dataset.table(task.table)
    path = shard_path(table.name, task.number)
    if resumes and store.exists(path):
        return
    rows = _rows(table, task)
    with store.create(path) as sink:
        each_clips = map_threads(partial(_members, dataset, table), rows, 2)
        for key, members in zip(table.keys(rows), each_clips, strict=True):
            stem = Stems().claim(key) if dataset.layout == ADOPTED else stem_of(key)
            for extension, pieces in members:
                size = sum(map(len, pieces))
                if size > MAX_MEMBER_BYTES:
                    raise DataError(f"Clip {stem} has {size:,} bytes, which no tar member can. Export it --to files.")
                for piece in (member_header(f"{stem}.{extension}", size), *pieces, bytes(-size % BLOCK)):
                    sink.write(piece)
        sink.write(bytes(2 * BLOCK))
