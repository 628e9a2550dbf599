"""`dataset.json`: what a dataset consists of."""

import json
from collections.abc import Mapping
from dataclasses import asdict, dataclass, field, replace
from functools import cached_property
from typing import Any

import xxhash

from wds_tools.format.edits import BY_ID, Edit, Overlay
from wds_tools.format.files import ADDED, SHARED, StoredFile, family, first_revision_in, table_order
from wds_tools.format.metadata import Columns

NEWEST_VERSION = 3
ADOPTED = "adopted"
CUSTOM = "custom"
DEFAULT_SHARD_SIZE = 512_000_000
MAX_MANIFEST_BYTES = 256 << 20
# It stands in the manifest's place while one dataset's files are exchanged for another's.
SWAP_NOTICE = b'{"format": "wds-tools", "being_replaced": true}\n'


@dataclass(frozen=True, kw_only=True)
class TableInfo:
    columns: Columns = field(default_factory=dict)
    references: dict[str, str] = field(default_factory=dict)  # column -> the shared table whose rows it numbers
    shards: tuple[StoredFile, ...] = ()  # in the source's order
    index: tuple[StoredFile, ...] = ()
    joined_index: tuple[StoredFile, ...] = ()  # each repeats the rows of a run of small index files
    numbered_by_id: tuple[int, ...] = ()  # revisions whose shared rows several ranks wrote, and so not in order
    columns_since: dict[str, int] = field(default_factory=dict)  # for each column that an append brought, its revision
    has_format_3_samples: bool = False
    cast_errors: dict[str, float] = field(default_factory=dict)  # the largest, by tensor

    @property
    def samples(self) -> int:
        return sum(shard.samples for shard in self.shards)

    @property
    def size(self) -> int:
        return sum(shard.size for shard in self.shards)

    def fewest_index_files(self) -> list[StoredFile]:
        """The whole index, with each joined file in place of those that it repeats."""
        files = list(self.index)
        for joined in self.joined_index:
            first = first_revision_in(joined.path)
            files = [file for file in files if not first <= file.revision <= joined.revision] + [joined]
        return sorted(files, key=lambda file: file.revision)

    def columns_at(self, revision: int) -> Columns:
        """Those that the shards and the index file of this revision have."""
        return {name: kind for name, kind in self.columns.items() if self.columns_since.get(name, 0) <= revision}

    def at(self, revision: int) -> "TableInfo":
        columns = self.columns_at(revision)
        return replace(
            self,
            columns=columns,
            references={name: table for name, table in self.references.items() if name in columns},
            columns_since={name: since for name, since in self.columns_since.items() if name in columns},
            shards=tuple(shard for shard in self.shards if shard.revision <= revision),
            index=tuple(file for file in self.index if file.revision <= revision),
            joined_index=tuple(file for file in self.joined_index if file.revision <= revision),
            numbered_by_id=tuple(each for each in self.numbered_by_id if each <= revision),
        )


@dataclass(frozen=True, kw_only=True)
class Adoption:
    """The options of `index --columns`."""

    time_axis: tuple[str, ...] = ()
    encoding: str | None = None

    def as_options(self) -> dict[str, Any]:
        return {"columns": True, "time_axis": list(self.time_axis), "encoding": self.encoding}


@dataclass(frozen=True, kw_only=True)
class Manifest:
    layout: str
    options: dict[str, Any] = field(default_factory=dict)
    inputs: dict[str, str] = field(default_factory=dict)  # options that name files, relative to the source
    revision: int = 1
    tables: dict[str, TableInfo] = field(default_factory=dict)
    edits: tuple[Edit, ...] = ()
    group_by: tuple[str, ...] = ()  # what the splits of the datasets that were repacked into this one went by
    former_clips: tuple[StoredFile, ...] = ()  # hashes of the clips that the edits of those datasets dropped or changed

    @cached_property
    def overlay(self) -> Overlay:
        return Overlay.of(self.edits)

    @property
    def format_version(self) -> int:
        """The oldest that can describe it, so that earlier releases go on reading what uses nothing new."""
        if any(table.columns_since or table.has_format_3_samples for table in self.tables.values()):
            return 3
        if self.brought_tables:
            return 3
        has_gaps = any(table.numbered_by_id for table in self.tables.values())
        return 2 if self.edits or has_gaps or self.adoption else 1

    @property
    def brought_tables(self) -> set[str]:
        """The shared tables that edits have made columns refer to."""
        return {table for edit in self.edits for table in edit.references.values()}

    @property
    def shared_tables(self) -> list[str]:
        """Without those that an edit brought, once no column refers to them any more."""
        written = {table for info in self.tables.values() for table in info.references.values()}
        gone = self.brought_tables - written - set(self.overlay.added_references.values())
        return [name for name in self.tables if name.startswith(SHARED) and name not in gone]

    def check_references(self, given: Mapping[str, str]) -> None:
        """Clips that are appended must number the same shared tables as those that are there."""
        for column, table in self.overlay.added_references.items():
            if given.get(column, table) != table:
                raise ValueError(
                    f"Since an edit, {column} refers to {table}, and not to {given[column]}. Refer to that table, or "
                    "append without the column and run shardify add --tensors again."
                )

    @property
    def groupings(self) -> list[str]:
        """The columns whose groups a split has held out whole."""
        return list(dict.fromkeys([*self.group_by, *(edit.group_by for edit in self.overlay.splittings)]))

    def is_written_after(self, revision: int) -> bool:
        """Whether clips were appended after this revision, and not taken back by a revert."""
        written = {shard.revision for split in self.written_splits for shard in self.tables[split].shards}
        return max(written - self.overlay.undone, default=0) > revision

    @property
    def adoption(self) -> Adoption | None:
        """None unless its tars were adopted with `--columns`."""
        if self.layout != ADOPTED or not self.options.get("columns"):
            return None
        return Adoption(time_axis=tuple(self.options.get("time_axis") or ()), encoding=self.options.get("encoding"))

    @property
    def written_splits(self) -> list[str]:
        """The splits that the tars lie in."""
        return [name for name in self.tables if not family(name)]

    @property
    def splits(self) -> list[str]:
        """The splits that have clips, after edits."""
        if not self.edits:
            return self.written_splits
        placed = self.overlay.placement.splits if self.overlay.placement else {}
        return sorted(filter(self.sources_of, {*self.written_splits, *placed}), key=table_order)

    def sources_of(self, split: str) -> list[str]:
        """The written splits that hold clips of `split`. Its own comes first."""
        placement = self.overlay.placement
        sources = set(placement.splits.get(split, ())) if placement else set()
        written = {shard.revision for shard in self.tables.get(split, TableInfo()).shards} - self.overlay.undone
        if max(written, default=0) > (placement.revision if placement else 0):
            sources.add(split)
        return sorted(sources, key=lambda name: (name != split, name))

    @property
    def fingerprint(self) -> str:
        parts: dict[str, Any] = {name: [each.checksum for each in info.shards] for name, info in self.tables.items()}
        if self.edits:
            parts["/edits"] = [_edit_json(replace(edit, group_by="")) for edit in self.edits]
        if self.layout == ADOPTED and self.options:
            parts["/options"] = self.options
        if numbered := {name: info.numbered_by_id for name, info in self.tables.items() if info.numbered_by_id}:
            parts["/numbered_by_id"] = numbered
        return xxhash.xxh3_64_hexdigest(json.dumps(parts, sort_keys=True, separators=(",", ":")).encode())

    def holds_foreign_tars(self, table: str) -> bool:
        return self.layout == ADOPTED and not table.startswith(ADDED)

    def own_files(self) -> list[StoredFile]:
        """Shards, indexes and edits inside the dataset's folder. Adopted tars belong to someone else."""
        own_tables = [info for name, info in self.tables.items() if not self.holds_foreign_tars(name)]
        files = [shard for info in own_tables for shard in info.shards]
        files += [file for info in self.tables.values() for file in (*info.index, *info.joined_index)]
        return [*files, *(edit.file for edit in self.edits if edit.file), *self.former_clips]

    def at(self, revision: int) -> "Manifest":
        if type(revision) is not int or not 1 <= revision <= self.revision:
            raise ValueError(f"There is no revision {revision!r}: this dataset has revisions 1 to {self.revision}.")
        tables = {name: info.at(revision) for name, info in self.tables.items()}
        tables = {name: info for name, info in tables.items() if info.shards}
        edits = tuple(edit for edit in self.edits if edit.revision <= revision)
        former_clips = tuple(file for file in self.former_clips if file.revision <= revision)
        return replace(self, revision=revision, tables=tables, edits=edits, former_clips=former_clips)

    def to_json(self) -> dict[str, Any]:
        document = {"format": "wds-tools", "format_version": self.format_version, "fingerprint": self.fingerprint}
        document |= asdict(replace(self, edits=()))
        del document["edits"]
        for table in document["tables"].values():  # type: ignore[attr-defined]
            for name in ("joined_index", "numbered_by_id", "columns_since", "has_format_3_samples", "cast_errors"):
                if not table[name]:
                    del table[name]
        for name in ("group_by", "former_clips"):
            if not document[name]:
                del document[name]
        if self.edits:
            document["edits"] = list(map(_edit_json, self.edits))
        train = self.tables.get("train", TableInfo()).shards
        shardlist = [{"url": each.path, "nsamples": each.samples, "filesize": each.size} for each in train]
        return document | {"wids_version": 1, "shardlist": shardlist}

    def encode(self) -> bytes:
        return json.dumps(self.to_json(), indent=1, allow_nan=False).encode() + b"\n"


def _edit_json(edit: Edit) -> dict[str, Any]:
    fields = {name: value for name, value in vars(edit).items() if value}
    if edit.group_by == BY_ID:  # which its summary says as well
        del fields["group_by"]
    return fields | {"file": vars(edit.file)} if edit.file else fields
