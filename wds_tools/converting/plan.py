"""Fixing every clip's table, key and shard before anything is written."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import count, groupby
from typing import Any

import xxhash

from wds_tools.converting.matching import StoredClips, linked_meta
from wds_tools.format.files import SHARED, family, shard_path, table_order
from wds_tools.format.keys import Stems
from wds_tools.format.manifest import Manifest, TableInfo
from wds_tools.format.metadata import Columns, ColumnTypes, check_appendable
from wds_tools.format.shard_writer import SAMPLE_OVERHEAD
from wds_tools.processes import usable_cores, usable_memory
from wds_tools.sources.base import Entry

_DIGEST_VERSION = 1  # receipts of earlier releases stay good while this does


@dataclass(frozen=True, kw_only=True)
class Task:
    """A run of shards that one worker writes. `digest` changes whenever its bytes would."""

    table: str
    columns: Columns
    types: Columns  # the ColumnTypes state behind `columns`, for clips that bring more when they are read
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
class ShardPlan:
    manifest: Manifest  # the next revision, as yet without the tasks' shards
    tasks: list[Task]


def default_workers(entries: Sequence[Entry]) -> int:
    """A worker for each core, as far as half the memory goes."""
    needed = max((entry.memory + 3 * entry.size for entry in entries), default=0) + (200 << 20)
    return max(1, min(usable_cores(), 32, usable_memory() // 2 // needed))


def make_plan(manifest: Manifest, entries: Sequence[Entry], stored: StoredClips) -> ShardPlan:
    """`manifest` and `stored` say what the dataset already has. Each entry's links become row numbers."""
    tables: dict[str, list[Entry]] = {name: [] for name in manifest.tables}
    for entry in entries:
        tables.setdefault(entry.table, []).append(entry)
    tables = {name: tables[name] for name in sorted(tables, key=table_order)}
    _number_links(tables, stored)
    types = _column_types(manifest, tables)
    infos = _describe_tables(manifest, tables, types)

    stems = Stems(stored.stems)
    tasks = []
    for name, members in tables.items():
        is_shared = name.startswith(SHARED)
        prefix = f"{name.removeprefix(SHARED)}-" if is_shared else ""
        span = None if is_shared else manifest.options["span"]
        columns = infos[name].columns
        numbers = count(len(infos[name].shards))
        for run in _fill_shards(members, manifest.options["shard_size"]):
            shards = {}
            for shard in run:
                shards[shard_path(name, next(numbers))] = [(stems.claim(prefix + entry.id), entry) for entry in shard]
            digest = _digest(shards, _DIGEST_VERSION, manifest.layout, manifest.options, columns)
            state = types[family(name)].state()
            tasks.append(Task(table=name, columns=columns, types=state, span=span, shards=shards, digest=digest))
    return ShardPlan(replace(manifest, tables=infos), tasks)


def _number_links(tables: dict[str, list[Entry]], stored: StoredClips) -> None:
    rows = {(table, row_id): clips[0].number for (table, row_id), clips in stored.by_id.items() if table}
    for name in filter(family, tables):
        first = stored.shared_rows.get(name, 0)
        rows |= {(name, entry.id): first + number for number, entry in enumerate(tables[name])}
    for members in tables.values():
        for entry in members:
            entry.meta = linked_meta(entry, rows)


def _column_types(manifest: Manifest, tables: dict[str, list[Entry]]) -> dict[str, ColumnTypes]:
    """By family: all splits get the same columns, so that code written for one reads the others."""
    stored = {family(name): info.columns for name, info in manifest.tables.items()}
    types = {family(name): ColumnTypes(stored.get(family(name))) for name in tables}
    for name, members in tables.items():
        for entry in members:
            types[family(name)].add(entry.meta)
    for kin, columns in stored.items():
        types[kin].widen_new(columns, {} if kin else manifest.overlay.added_types)
        check_appendable(columns, types[kin].columns())
    return types


def _describe_tables(
    manifest: Manifest, tables: dict[str, list[Entry]], types: dict[str, ColumnTypes]
) -> dict[str, TableInfo]:
    references = {family(name): dict(info.references) for name, info in manifest.tables.items()}
    for name, members in tables.items():
        links = references.setdefault(family(name), {})
        for entry in members:
            links |= entry.links or {}
    manifest.check_references(references.get("", {}))
    infos = {}
    for name in tables:
        info = manifest.tables.get(name, TableInfo())
        infos[name] = replace(info, columns=types[family(name)].columns(), references=references[family(name)])
    return infos


def _fill_shards(entries: list[Entry], limit: int) -> Iterator[list[list[Entry]]]:
    """Runs of shards. A run ends only where a shard and a group of entries end together."""
    run: list[list[Entry]] = []
    size = 0
    for _, members in groupby(entries, lambda entry: object() if entry.group is None else entry.group):
        group = list(members)
        sizes = [entry.size + SAMPLE_OVERHEAD for entry in group]
        # A half-full shard is closed early, or groups would chain shard to shard into one endless task.
        closes_early = size + sum(sizes) > limit and 2 * size >= limit
        if run and (size + sizes[0] > limit or closes_early):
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
