"""Reading `dataset.json`. Every field is checked before anything relies on it."""

import json
import re
from dataclasses import replace
from typing import Any

from wds_tools.errors import BeingReplacedError, DataError
from wds_tools.format import edits as kinds
from wds_tools.format.edits import Edit
from wds_tools.format.files import (
    ADDED,
    SHARED,
    StoredFile,
    check_table_name,
    edit_path,
    family,
    former_clips_path,
    index_path,
    joined_index_path,
    shard_path,
)
from wds_tools.format.manifest import ADOPTED, NEWEST_VERSION, SWAP_NOTICE, Manifest, TableInfo
from wds_tools.format.metadata import is_type

_MAX_REVISIONS = 1_000_000
_SPLIT_SUMMARY = re.compile(
    r"Moved [\d,]+ clips?(?: in [\d,]+ groups? of (.+?))? to \w+(?: and [\d,]+ clip|, from train)"
)


def parse_manifest(data: bytes, name: str) -> Manifest:
    if data == SWAP_NOTICE:
        raise BeingReplacedError(
            f"{name} is being replaced by an overwrite. Wait for it, or if it was cut short, run it again to finish."
        )
    try:
        document = json.loads(data)
    except (ValueError, RecursionError):
        raise DataError(f"{name} is not valid JSON. Copy it again.") from None
    manifest = manifest_from_json(document, name)
    for table, info in manifest.tables.items():  # only an unfinished conversion has empty tables
        first = min((shard.revision for shard in info.shards), default=0)
        if not any(file.revision <= first for file in info.index):
            raise DataError(f"{name} is damaged: the index of {table} is missing. Copy it again.")
    return manifest


def is_damaged_manifest(data: bytes) -> bool:
    """Whether bytes that do not parse were a manifest that this release could have written."""
    version = re.search(rb'"format_version": *(\d{1,9})', data[:256])
    is_ours = b'"wds-tools"' in data[:256] or b'{\n "format": "wds-tools"'.startswith(data)
    return is_ours and not (version and int(version[1]) > NEWEST_VERSION)


def manifest_from_json(document: Any, name: str) -> Manifest:
    if not isinstance(document, dict) or document.get("format") != "wds-tools":
        raise DataError(f"{name} is not a wds-tools manifest. To adopt other tars, see: shardify index --help")
    version = document.get("format_version")
    if type(version) is int and version > NEWEST_VERSION:
        raise DataError(f"{name} has format version {version}; this release reads {NEWEST_VERSION}. Upgrade wds-tools.")
    try:
        layout = _get(document, "layout", str)
        revision = _get(document, "revision", int)
        tables = {name: _table(name, each, layout, revision) for name, each in _get(document, "tables", dict).items()}
        inputs = _get(document, "inputs", dict)
        _need(1 <= revision <= _MAX_REVISIONS, "revision")
        _need(all(isinstance(path, str) for path in inputs.values()), "inputs")
        options = _get(document, "options", dict)
        listed = _get(document, "edits", list) if "edits" in document else []
        edits = tuple(_edit(each, number, tables, revision) for number, each in enumerate(listed, 1))
        group_by = tuple(_get(document, "group_by", list)) if "group_by" in document else ()
        _need(all(isinstance(column, str) for column in group_by), "group_by")
        manifest = Manifest(
            layout=layout,
            options=options,
            inputs=inputs,
            revision=revision,
            tables=tables,
            edits=tuple(_with_grouping(edit, layout, tables) for edit in edits),
            group_by=group_by,
            former_clips=_former_clips(document, revision),
        )
        _need(document.get("fingerprint") == manifest.fingerprint, "the fingerprint or a shard's checksum")
        _need(version == manifest.format_version, "format_version")
    except ValueError as error:
        raise DataError(f"{name} is damaged: {error} Copy it again.") from None
    return manifest


def _need(holds: bool, what: str) -> None:
    if not holds:
        raise ValueError(f"{what} is missing or wrong.")


def _get(document: Any, name: str, kind: type) -> Any:
    value = document.get(name) if isinstance(document, dict) else None
    _need(type(value) is kind and (not isinstance(value, int) or 0 <= value < 1 << 62), name)
    return value


def _former_clips(document: Any, revision: int) -> tuple[StoredFile, ...]:
    listed = _get(document, "former_clips", list) if "former_clips" in document else []
    files = tuple(_file(each, revision) for each in listed)
    _need(all(file.path == former_clips_path(file.revision) for file in files), "a path of former_clips")
    return files


def _table(name: str, document: Any, layout: str, revision: int) -> TableInfo:
    if not re.fullmatch(rf"{ADDED}\d{{1,9}}", name):
        check_table_name(name)
    columns = _get(document, "columns", dict)
    references = _get(document, "references", dict)
    _need(all(map(is_type, columns.values())), f"a column type of {name}")
    _need(all(each in columns and isinstance(to, str) for each, to in references.items()), f"a reference of {name}")
    shards = tuple(_file(each, revision) for each in _get(document, "shards", list))
    index = tuple(_file(each, revision) for each in _get(document, "index", list))
    # Only the format's own names pass, so no path can lead out of the dataset or to a user's other files.
    for file in index:
        _need(file.path == index_path(name, file.revision), f"the index path {file.path!r}")
    listed = _get(document, "joined_index", list) if "joined_index" in document else []
    joined = tuple(_file(each, revision) for each in listed)
    for file in joined:
        paths = (joined_index_path(name, each.revision, file.revision) for each in index)
        _need(file.path in paths, f"the index path {file.path!r}")
    if layout != ADOPTED or name.startswith(ADDED):
        expected = {shard_path(name, number) for number in range(len(shards))}
        _need({shard.path for shard in shards} == expected, f"a shard path of {name}, which must stay inside it,")
    numbered = tuple(_get(document, "numbered_by_id", list)) if "numbered_by_id" in document else ()
    _need(all(type(each) is int and name.startswith(SHARED) for each in numbered), f"numbered_by_id of {name}")
    since = _get(document, "columns_since", dict) if "columns_since" in document else {}
    _need(all(type(each) is int for each in since.values()), f"columns_since of {name}")
    errors = _get(document, "cast_errors", dict) if "cast_errors" in document else {}
    _need(all(type(each) is float for each in errors.values()), f"cast_errors of {name}")
    table = TableInfo(
        columns=columns,
        references=references,
        shards=shards,
        index=index,
        joined_index=joined,
        numbered_by_id=numbered,
        columns_since=since,
        cast_errors=errors,
        has_format_3_samples=bool(document.get("has_format_3_samples")),
    )
    for files in (index, table.fewest_index_files()):
        _need(table.samples == sum(file.samples for file in files), f"a sample count of {name}")
    return table


def _file(document: Any, newest: int) -> StoredFile:
    types = {"path": str, "size": int, "samples": int, "checksum": str, "revision": int}
    file = StoredFile(**{name: _get(document, name, kind) for name, kind in types.items()})
    _need(
        bool(re.fullmatch("[0-9a-f]{16}", file.checksum)) and 1 <= file.revision <= newest, f"the entry {file.path!r}"
    )
    _need(bool(file.path) and file.path.isprintable(), f"the path {file.path!r}")
    return file


def _edit(document: Any, number: int, tables: dict[str, TableInfo], newest: int) -> Edit:
    _need(isinstance(document, dict), "an edit")
    document = {"splits": {}, "columns": {}, "tensors": [], "table": "", "to": 0, "group_by": ""} | document
    types = {"revision": int, "kind": str, "summary": str, "splits": dict, "columns": dict, "table": str, "to": int}
    edit = Edit(
        file=_file(document["file"], newest) if "file" in document else None,
        tensors=tuple(_get(document, "tensors", list)),
        references=_get(document, "references", dict) if "references" in document else {},
        group_by=_get(document, "group_by", str),
        **{name: _get(document, name, kind) for name, kind in types.items()},
    )
    needs_file = edit.kind in (kinds.PLACE, kinds.ADD_COLUMNS, kinds.ADD_TENSORS)
    holds = [
        edit.kind in kinds.KINDS and edit.to < edit.revision <= newest,
        edit.file.path == edit_path(number) if edit.file else not needs_file,
        all(map(is_type, edit.columns.values())),
        all(isinstance(name, str) for name in edit.tensors),
        edit.kind != kinds.ADD_TENSORS or edit.table.startswith(ADDED) and edit.table in tables,
        all(name in edit.columns and str(table) in tables for name, table in edit.references.items()),
        edit.kind != kinds.REVERT or edit.to >= 1,
    ]
    for split, sources in edit.splits.items():
        check_table_name(split)
        holds.append(isinstance(sources, dict) and all(name in tables and not family(name) for name in sources))
    _need(all(holds), f"edit {number}")
    return edit


def _with_grouping(edit: Edit, layout: str, tables: dict[str, TableInfo]) -> Edit:
    """A split without the field `group_by` names its grouping in its summary, unless that was the default."""
    said = _SPLIT_SUMMARY.match(edit.summary)
    if edit.kind != kinds.PLACE or edit.group_by or not said:
        return edit
    columns = {column for name, info in tables.items() if not family(name) for column in info.columns}
    return replace(edit, group_by=said[1] or kinds.default_grouping(layout, columns))
