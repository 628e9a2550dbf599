"""`dataset.json`: what a dataset consists of."""

import json
import re
from dataclasses import asdict, dataclass, field, replace
from typing import Any

import xxhash

from wds_tools.errors import DataError
from wds_tools.format.metadata import Columns, is_type

FORMAT_VERSION = 1
MANIFEST = "dataset.json"
CARD = "README.md"
ADOPTED = "adopted"
SHARED = "shared/"
MAX_MANIFEST_BYTES = 256 << 20
_TABLE_NAME = re.compile(r"(shared/)?(?!(?:index|shared)$)[A-Za-z0-9][A-Za-z0-9_]{0,63}")


def check_table_name(name: str) -> None:
    if not isinstance(name, str) or not _TABLE_NAME.fullmatch(name):
        raise ValueError(f"{name!r} cannot name a table. Use up to 64 letters, digits and _, but not index or shared.")


def shard_path(table: str, number: int) -> str:
    return f"{table}/{number:06d}.tar"


def index_path(table: str, revision: int) -> str:
    # Flat, or Hugging Face datasets takes index/train/ for the data.
    return f"index/{table.replace('/', '-')}{f'.{revision}' if revision > 1 else ''}.parquet"


@dataclass(frozen=True, kw_only=True)
class StoredFile:
    """A shard or an index file, and the revision that added it."""

    path: str
    size: int
    samples: int
    checksum: str
    revision: int = 1


@dataclass(frozen=True, kw_only=True)
class TableInfo:
    columns: Columns = field(default_factory=dict)
    references: dict[str, str] = field(default_factory=dict)  # column -> the shared table whose rows it numbers
    shards: tuple[StoredFile, ...] = ()  # in the source's order
    index: tuple[StoredFile, ...] = ()

    @property
    def samples(self) -> int:
        return sum(shard.samples for shard in self.shards)

    @property
    def size(self) -> int:
        return sum(shard.size for shard in self.shards)


@dataclass(frozen=True, kw_only=True)
class Manifest:
    layout: str
    options: dict[str, Any] = field(default_factory=dict)
    inputs: dict[str, str] = field(default_factory=dict)  # options that name files, relative to the source
    revision: int = 1
    tables: dict[str, TableInfo] = field(default_factory=dict)

    @property
    def splits(self) -> list[str]:
        return [name for name in self.tables if not name.startswith(SHARED)]

    @property
    def fingerprint(self) -> str:
        checksums = {name: [shard.checksum for shard in table.shards] for name, table in self.tables.items()}
        return xxhash.xxh3_64_hexdigest(json.dumps(checksums, sort_keys=True, separators=(",", ":")).encode())

    def own_files(self) -> list[StoredFile]:
        """Shards and index files inside the dataset's folder. Adopted tars belong to someone else."""
        shards = [shard for table in self.tables.values() for shard in table.shards if self.layout != ADOPTED]
        return shards + [file for table in self.tables.values() for file in table.index]

    def at(self, revision: int) -> "Manifest":
        if type(revision) is not int or not 1 <= revision <= self.revision:
            raise ValueError(f"There is no revision {revision!r}: this dataset has revisions 1 to {self.revision}.")
        tables = {}
        for name, table in self.tables.items():
            if shards := tuple(each for each in table.shards if each.revision <= revision):
                index = tuple(each for each in table.index if each.revision <= revision)
                tables[name] = replace(table, shards=shards, index=index)
        return replace(self, revision=revision, tables=tables)

    def to_json(self) -> dict[str, Any]:
        train = self.tables.get("train", TableInfo()).shards
        shardlist = [{"url": each.path, "nsamples": each.samples, "filesize": each.size} for each in train]
        head = {"format": "wds-tools", "format_version": FORMAT_VERSION, "fingerprint": self.fingerprint}
        return head | asdict(self) | {"wids_version": 1, "shardlist": shardlist}

    def encode(self) -> bytes:
        return json.dumps(self.to_json(), indent=1, allow_nan=False).encode() + b"\n"


def parse_manifest(data: bytes, name: str) -> Manifest:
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


def manifest_from_json(document: Any, name: str) -> Manifest:
    if not isinstance(document, dict) or document.get("format") != "wds-tools":
        raise DataError(f"{name} is not a wds-tools manifest. To adopt other tars, see: shardify index --help")
    version = document.get("format_version")
    if type(version) is int and version > FORMAT_VERSION:
        raise DataError(f"{name} has format version {version}; this release reads {FORMAT_VERSION}. Upgrade wds-tools.")
    try:
        _need(version == FORMAT_VERSION, "format_version")
        layout, revision = _get(document, "layout", str), _get(document, "revision", int)
        tables = {name: _table(name, each, layout, revision) for name, each in _get(document, "tables", dict).items()}
        inputs = _get(document, "inputs", dict)
        _need(revision >= 1 and all(isinstance(path, str) for path in inputs.values()), "revision or inputs")
        options = _get(document, "options", dict)
        manifest = Manifest(layout=layout, options=options, inputs=inputs, revision=revision, tables=tables)
        _need(document.get("fingerprint") == manifest.fingerprint, "the fingerprint or a shard's checksum")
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


def _table(name: str, document: Any, layout: str, revision: int) -> TableInfo:
    check_table_name(name)
    columns, references = _get(document, "columns", dict), _get(document, "references", dict)
    _need(all(map(is_type, columns.values())), f"a column type of {name}")
    _need(all(each in columns and isinstance(to, str) for each, to in references.items()), f"a reference of {name}")
    shards = tuple(_file(each, revision) for each in _get(document, "shards", list))
    index = tuple(_file(each, revision) for each in _get(document, "index", list))
    # Only the format's own names pass, so no path can lead out of the dataset or to a user's other files.
    for file in index:
        _need(file.path == index_path(name, file.revision), f"the index path {file.path!r}")
    if layout != ADOPTED:
        expected = {shard_path(name, number) for number in range(len(shards))}
        _need({shard.path for shard in shards} == expected, f"a shard path of {name}, which must stay inside it,")
    table = TableInfo(columns=columns, references=references, shards=shards, index=index)
    _need(table.samples == sum(file.samples for file in index), f"a sample count of {name}")
    return table


def _file(document: Any, newest: int) -> StoredFile:
    kinds = {"path": str, "size": int, "samples": int, "checksum": str, "revision": int}
    file = StoredFile(**{name: _get(document, name, kind) for name, kind in kinds.items()})
    _need(
        bool(re.fullmatch("[0-9a-f]{16}", file.checksum)) and 1 <= file.revision <= newest, f"the entry {file.path!r}"
    )
    _need(bool(file.path) and file.path.isprintable(), f"the path {file.path!r}")
    return file
