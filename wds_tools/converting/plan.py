"""Fixing every clip's table, key and shard before anything is written."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import groupby
from typing import Any

import xxhash

from wds_tools.converting.matching import StoredClip, linked_meta
from wds_tools.converting.scan import family
from wds_tools.errors import DataError
from wds_tools.format.keys import Stems, stem_of
from wds_tools.format.manifest import FORMAT_VERSION, SHARED, Manifest, TableInfo, shard_path
from wds_tools.format.metadata import Columns, ColumnTypes, widens
from wds_tools.processes import usable_cores, usable_memory
from wds_tools.sources.base import Entry

SAMPLE_OVERHEAD = 2048  # two tar headers, the JSON and padding


@dataclass(frozen=True, kw_only=True)
class Task:
    """A run of shards that one worker writes. `digest` changes whenever its bytes would."""

    table: str
    columns: Columns
    span: int | None
    shards: dict[str, list[tuple[str, Entry]]]  # path -> stems and entries
    digest: str

    @property
    def entries(self) -> list[Entry]:
        return [entry for placed in self.shards.values() for _, entry in placed]

    @property
    def size(self) -> int:
        return sum(entry.size for entry in self.entries)


@dataclass(frozen=True)
class Plan:
    manifest: Manifest  # the next revision, as yet without the tasks' shards
    tasks: list[Task]


def default_workers(entries: Sequence[Entry]) -> int:
    """A worker for each core, as far as half the memory goes."""
    needed = max((entry.memory + 3 * entry.size for entry in entries), default=0) + (200 << 20)
    return max(1, min(usable_cores(), 32, usable_memory() // 2 // needed))


def table_order(name: str) -> tuple[bool, bool, str]:
    return name.startswith(SHARED), name != "train", name


def make_plan(manifest: Manifest, entries: Sequence[Entry], stored: dict[tuple[str, str], list[StoredClip]]) -> Plan:
    """`manifest` and `stored` say what the dataset already has. Each entry's links become row numbers."""
    tables: dict[str, list[Entry]] = {name: [] for name in manifest.tables}
    for entry in entries:
        tables.setdefault(entry.table, []).append(entry)
    tables = {name: tables[name] for name in sorted(tables, key=table_order)}
    _number_links(tables, stored)
    infos = _describe_tables(manifest, tables)

    stems = Stems(stem_of(clip.key) for clips in stored.values() for clip in clips)
    tasks = []
    for name, members in tables.items():
        number = len(infos[name].shards)
        prefix = f"{name.removeprefix(SHARED)}-" if name.startswith(SHARED) else ""
        for run in _pack(members, manifest.options["shard_size"]):
            shards = {
                shard_path(name, number + offset): [(stems.claim(prefix + entry.id), entry) for entry in shard]
                for offset, shard in enumerate(run)
            }
            number += len(run)
            span = None if prefix else manifest.options["span"]
            digest = _digest(shards, FORMAT_VERSION, manifest.layout, manifest.options, infos[name].columns)
            tasks.append(Task(table=name, columns=infos[name].columns, span=span, shards=shards, digest=digest))
    return Plan(replace(manifest, tables=infos), tasks)


def _number_links(tables: dict[str, list[Entry]], stored: dict[tuple[str, str], list[StoredClip]]) -> None:
    rows = {key: clips[0].row for key, clips in stored.items() if key[0]}
    for name in filter(family, tables):
        first = sum(len(clips) for (table, _), clips in stored.items() if table == name)
        rows |= {(name, entry.id): first + number for number, entry in enumerate(tables[name])}
    for members in tables.values():
        for entry in members:
            entry.meta = linked_meta(entry, rows)


def _describe_tables(manifest: Manifest, tables: dict[str, list[Entry]]) -> dict[str, TableInfo]:
    """All splits get the same columns, so that code written for one reads the others."""
    before = {family(name): info for name, info in manifest.tables.items()}
    types = {family(name): ColumnTypes(before.get(family(name), TableInfo()).columns) for name in tables}
    references = {kin: dict(before.get(kin, TableInfo()).references) for kin in types}
    for name, members in tables.items():
        for entry in members:
            types[family(name)].add(entry.meta)
            references[family(name)] |= entry.links or {}
    columns = {kin: each.columns() for kin, each in types.items()}
    for kin, info in before.items():
        for name, kind in columns[kin].items():
            if name not in info.columns or not widens(info.columns[name], kind):
                was = f"is {info.columns[name]} in the dataset" if name in info.columns else "is not in the dataset"
                raise DataError(
                    f"The new clips cannot be appended: their metadata column {name} needs the type {kind}, but {was}. "
                    "Make the new clips' metadata match, or convert everything again with --overwrite."
                )
    empty = TableInfo()
    return {
        name: replace(
            manifest.tables.get(name, empty), columns=columns[family(name)], references=references[family(name)]
        )
        for name in tables
    }


def _pack(entries: list[Entry], limit: int) -> Iterator[list[list[Entry]]]:
    """Runs of shards. A run ends only where a shard and a group of entries end together."""
    run: list[list[Entry]] = []
    size = 0
    for _, members in groupby(entries, lambda entry: object() if entry.group is None else entry.group):
        group = list(members)
        sizes = [entry.size + SAMPLE_OVERHEAD for entry in group]
        # A half-full shard is closed early, or groups would chain shard to shard into one endless task.
        if run and (size + sizes[0] > limit or size + sum(sizes) > limit and 2 * size >= limit):
            yield run
            run = []
        for entry, needed in zip(group, sizes, strict=True):
            if not run or size + needed > limit:
                run.append([])
                size = 0
            run[-1].append(entry)
            size += needed
    if run:
        yield run


def _digest(shards: dict[str, list[tuple[str, Entry]]], *context: Any) -> str:
    digest = xxhash.xxh3_128(ascii(context).encode())
    for path, placed in shards.items():
        for stem, entry in placed:
            digest.update(ascii((path, stem, entry.id, entry.size, entry.stamp, entry.meta)).encode())
    return digest.hexdigest()
