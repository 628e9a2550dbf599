"""Turning finished shards into a dataset: the index, the card, and last the manifest."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import xxhash

from wds_tools.converting.receipts import Journal, Receipt, clear_work, load_journal, load_receipt
from wds_tools.converting.summary import Summary, summarize
from wds_tools.copying import copy_file
from wds_tools.dataset import Dataset, read_manifest
from wds_tools.errors import DataError
from wds_tools.format.card import dataset_card
from wds_tools.format.index import AUDIO, encode_index, join_rows
from wds_tools.format.manifest import ADOPTED, CARD, MANIFEST, Manifest, StoredFile, TableInfo, index_path, shard_path
from wds_tools.format.tensors import parse_type
from wds_tools.processes import map_threads
from wds_tools.storage import Location, StorageOptions, Store, open_store
from wds_tools.units import some


def commit(dest: Location, *, storage_options: StorageOptions = None) -> Summary:
    """Finish a conversion whose parts have all run."""
    store = open_store(dest, storage_options)
    with store.lock():
        journal, manifest = load_journal(store), read_manifest(store)
        if manifest and (not journal or manifest.revision >= journal.manifest.revision):
            return summarize(store, manifest, notes=["It was committed already."])
        if not journal:
            raise DataError(f"No conversion has begun at {store.url}. Run shardify convert with --part I/N first.")
        manifest, skipped = commit_journal(store, journal)
    return summarize(store, manifest, skipped=journal.skipped + skipped)


def commit_journal(store: Store, journal: Journal) -> tuple[Manifest, list[str]]:
    """The new manifest, and the clips that tasks left out."""
    sizes, receipts, missing = store.list(), {}, set()  # type: ignore[var-annotated]
    found = map_threads(lambda digest: load_receipt(store, digest, sizes), journal.tasks)
    for number, (table, receipt) in enumerate(zip(journal.tasks.values(), found, strict=True)):
        if receipt is None:
            missing.add(number % journal.parts)
        else:
            receipts.setdefault(table, []).append(receipt)
    if missing:
        parts = [
            f"{part}/{journal.parts}" + f" (or {journal.parts}/{journal.parts})" * (not part)
            for part in sorted(missing)
        ]
        what = f"part {some(parts, 100)} has not finished" if journal.parts > 1 else "some shards are not written"
        raise DataError(f"{store.url} cannot be committed: {what}. Run that conversion again, then commit.")
    skipped = [line for each in receipts.values() for receipt in each for line in receipt.skipped]
    return publish(store, journal, receipts, skipped), skipped


def publish(
    store: Store, journal: Journal, receipts: Mapping[str, Sequence[Receipt]], skipped: Sequence[str] = ()
) -> Manifest:
    if (current := load_journal(store)) is None or current.tasks != journal.tasks:
        raise DataError(f"Another conversion has taken over {store.url}. Let one finish, and run only one at a time.")
    tables, members = {}, set()
    for name, info in journal.manifest.tables.items():
        if any(len(receipt.rows) for receipt in receipts.get(name, ())):
            info, rows = _extend(store, journal.manifest, name, info, receipts[name])
            members |= _members(rows) if name in journal.manifest.splits else set()
        if info.shards:
            tables[name] = info
    manifest = replace(journal.manifest, tables=tables)
    if not manifest.splits:
        raise DataError("Every clip was left out, so there is no dataset. " + " ".join(skipped[:3]))
    if manifest.revision > 1:
        before = Dataset(store, manifest.at(manifest.revision - 1))
        members |= {member for split in before.splits for member in _members(before.table(split).index)}
    store.write(CARD, dataset_card(manifest, sorted(members)))
    store.discard_unfinished({MANIFEST, *journal.owned})
    for path in set(journal.owned) - {CARD, *(file.path for file in manifest.own_files())}:
        store.delete(path)
    store.write(MANIFEST, manifest.encode())
    clear_work(store)
    return manifest


def _members(rows: Any) -> set[str]:
    """The extensions of the members that follow the JSON in these samples."""
    if f"type:{AUDIO}" not in rows.schema.names:
        return {"safetensors"}
    types = pc.unique(rows[f"type:{AUDIO}"].cast(pa.string())).to_pylist()
    return {"safetensors" if each in ("", "absent") or parse_type(each) else each for each in types}


def _extend(
    store: Store, manifest: Manifest, name: str, info: TableInfo, receipts: Sequence[Receipt]
) -> tuple[TableInfo, Any]:
    shards = [
        replace(shard, revision=manifest.revision) for receipt in receipts for shard in receipt.shards if shard.samples
    ]
    if manifest.layout != ADOPTED:
        shards = _close_gaps(store, name, len(info.shards), shards)
    rows = join_rows([receipt.rows for receipt in receipts], info.columns)
    numbers = np.repeat(np.arange(len(shards), dtype=np.int32) + len(info.shards), [shard.samples for shard in shards])
    rows = rows.set_column(rows.schema.get_field_index("shard"), "shard", pa.array(numbers, pa.int32()))
    index = write_index(store, name, manifest.revision, rows)
    return replace(info, shards=(*info.shards, *shards), index=(*info.index, index)), rows


def write_index(store: Store, table: str, revision: int, rows: Any) -> StoredFile:
    path, data = index_path(table, revision), encode_index(rows)
    store.write(path, data)
    return StoredFile(
        path=path, size=len(data), samples=len(rows), checksum=xxhash.xxh3_64_hexdigest(data), revision=revision
    )


def _close_gaps(store: Store, table: str, first: int, shards: list[StoredFile]) -> list[StoredFile]:
    """Where skipping emptied a shard, the last one takes its number. The list keeps the source's order."""
    wanted = dict.fromkeys(shard_path(table, first + number) for number in range(len(shards)))
    used = {shard.path for shard in shards}
    gaps = [path for path in wanted if path not in used]
    moved = dict(zip([shard for shard in reversed(shards) if shard.path not in wanted], gaps, strict=True))
    for shard, path in moved.items():
        copy_file(store, store, shard, path)
    return [replace(shard, path=moved.get(shard, shard.path)) for shard in shards]
