"""The `.work` folder: what an unfinished conversion set out to do, and what of it is done."""

import json
import re
from collections.abc import Iterable, Mapping
from dataclasses import asdict, dataclass, field
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq
import xxhash

from wds_tools.errors import DataError, MissingFileError
from wds_tools.format.index import encode_index
from wds_tools.format.manifest import CARD, MANIFEST, MAX_MANIFEST_BYTES, Manifest, StoredFile, manifest_from_json
from wds_tools.storage import Store

WORK = ".work"
_JOURNAL = f"{WORK}/plan.json"
_OURS = re.compile(rf"(shared/)?\w+/\d{{6,}}\.tar|index/[\w-]+(\.\d+)?\.parquet|{CARD}|{MANIFEST}")


@dataclass(frozen=True, kw_only=True)
class Journal:
    manifest: Manifest  # the next revision, without the tasks' shards
    tasks: dict[str, str]  # digest -> table, in order
    owned: list[str]  # files that are ours to replace, and to remove if the result does not use them
    parts: int = 1
    skipped: list[str] = field(default_factory=list)  # by the scan

    def save(self, store: Store) -> None:
        store.write(_JOURNAL, json.dumps(vars(self) | {"manifest": self.manifest.to_json()}).encode())


def load_journal(store: Store) -> Journal | None:
    try:
        document = json.loads(store.read(_JOURNAL, MAX_MANIFEST_BYTES))
        return Journal(
            manifest=manifest_from_json(document["manifest"], store.name(_JOURNAL)),
            tasks=dict(document["tasks"]),
            owned=list(filter(_OURS.fullmatch, document["owned"])),
            parts=max(int(document["parts"]), 1),
            skipped=list(document["skipped"]),
        )
    except MissingFileError:
        return None
    except (ValueError, KeyError, TypeError, RecursionError):
        raise DataError(f"{store.name(_JOURNAL)} is damaged. Convert to a new DEST, or empty this one.") from None


@dataclass(frozen=True, kw_only=True)
class Receipt:
    """A finished task: its shards, and their index rows with `shard` counted from 0."""

    shards: list[StoredFile]
    rows: Any
    skipped: list[str]

    def save(self, store: Store, digest: str) -> None:
        about = json.dumps({"shards": list(map(asdict, self.shards)), "skipped": self.skipped})
        data = encode_index(self.rows.replace_schema_metadata({"receipt": about})).to_pybytes()
        store.write(receipt_path(digest), xxhash.xxh3_64_digest(data) + data)


def receipt_path(digest: str) -> str:
    return f"{WORK}/{digest}.receipt"


def load_receipt(store: Store, digest: str, sizes: Mapping[str, int]) -> Receipt | None:
    """The task's receipt, if it is whole and its shards are among `sizes` as it describes them."""
    if receipt_path(digest) not in sizes:
        return None
    data = store.read(receipt_path(digest), 1 << 36)
    if data[:8] != xxhash.xxh3_64_digest(data[8:]):
        return None
    rows = pq.ParquetFile(pa.BufferReader(data[8:])).read(use_threads=False)
    about = json.loads(rows.schema.metadata[b"receipt"])
    shards = [StoredFile(**each) for each in about["shards"]]
    if any(sizes.get(shard.path) != shard.size for shard in shards):
        return None
    return Receipt(shards=shards, rows=rows.replace_schema_metadata(), skipped=about["skipped"])


def drop_receipts(store: Store, *, keep: Iterable[str]) -> None:
    for path in store.list(WORK).keys() - set(map(receipt_path, keep)):
        if path.endswith(".receipt"):
            store.delete(path)


def clear_work(store: Store) -> None:
    for path in sorted(store.list(WORK), key=lambda path: path == _JOURNAL):
        store.delete(path)
