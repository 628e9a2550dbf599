"""Making an index from tars: someone else's, which are adopted where they lie, or our own after a loss."""

import os
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import xxhash

from wds_tools.dataset.opened import Dataset
from wds_tools.dataset.targets import open_target
from wds_tools.errors import BeingReplacedError, DataError, LostClaimError
from wds_tools.format.files import CARD, StoredFile, index_path
from wds_tools.format.index import join_rows, samples_to_arrow
from wds_tools.format.manifest import ADOPTED, Manifest, TableInfo
from wds_tools.processes import map_processes, progress_bar, usable_cores
from wds_tools.storage import Files, Location, StorageOptions, Store, open_store, scheme_of
from wds_tools.storage.base import redact
from wds_tools.validating.contents import scan_listed
from wds_tools.validating.foreign import Survey
from wds_tools.validating.report import Fault
from wds_tools.validating.shard import scan_shard
from wds_tools.writing.assembly import commit_receipts, write_index
from wds_tools.writing.receipts import Receipt
from wds_tools.writing.summary import Summary, summarize
from wds_tools.writing.transaction import Transaction


def index(
    tars: Location,
    dest: Location | None = None,
    *,
    overwrite: bool = False,
    progress: bool = True,
    storage_options: StorageOptions = None,
) -> Summary:
    """Adopt `tars` as a dataset at `dest`; or, given a dataset, rebuild its index."""
    try:
        target = open_target(tars, storage_options)
    except BeingReplacedError:
        with Transaction(open_store(tars, storage_options)):  # which finishes a killed rebuild
            target = open_target(tars, storage_options)
    store = None if dest is None else open_store(dest, storage_options)
    if isinstance(target, Dataset):
        if store and store.identity("") != target.store.identity(""):
            raise ValueError(
                f"{target.store.url} is a dataset already. Leave DEST out to rebuild its index, or use copy."
            )
        return _rebuild(target, progress)
    if store is None:
        raise ValueError("Say where the index should go: shardify index 'shard-{000..099}.tar' DEST")
    return _adopt(target, store, Files(storage_options), overwrite, progress)


def _refuse(faults: Sequence[Fault], what: str) -> None:
    if errors := [str(fault) for fault in faults if not fault.warning]:
        raise DataError("\n".join([f"{what}. shardify validate lists every fault; the first are:", *errors[:5]]))


def _in_order(function: Any, items: Sequence[Any], progress: bool) -> list[Any]:
    results = {}
    with progress_bar("index", len(items), progress, " shards") as bar:
        for item, result in map_processes(function, items, min(usable_cores(), 32)):
            results[item] = result
            bar.update()
    return [results[item] for item in items]


def _index_foreign(files: Files, dest: Store, location: str) -> tuple[Receipt, Survey]:
    store, path = files.locate(location)
    name = store.name(path)
    scan = scan_shard(store, path, name, None)
    if scan.compressed:
        raise DataError(f"{name} is compressed, so its samples cannot be reached by offset. Run gunzip on it first.")
    # Loading goes by offset, so a stray member that belongs to no sample does no harm.
    _refuse([fault for fault in scan.faults if fault.key or not scan.whole], f"{name} cannot be adopted")
    if not store.remote and not dest.remote:  # relative, so that both can move together
        name = os.path.relpath(os.path.join(os.path.realpath(store.url), path), os.path.realpath(dest.url))
    file = StoredFile(path=name, size=scan.size, samples=len(scan.samples), checksum=scan.checksum)
    return Receipt(shards=[file], rows=samples_to_arrow(scan.samples, {}), skipped=[]), Survey.of(
        scan, store.name(path)
    )


def _refuse_served_shards(there: Manifest, store: Store, tars: Sequence[StoredFile]) -> None:
    """A server does not say where its files lie, so only their bytes can show that they are the dataset's own."""
    own = {file.checksum: file.path for file in there.own_files()}
    for tar in tars:
        served = scheme_of(tar.path) in ("http", "https")
        if served and tar.checksum in own:
            raise ValueError(
                f"{tar.path} has the bytes of {store.name(own[tar.checksum])}, which would be deleted, and may be "
                "that very file. Nothing was changed. Choose another destination."
            )


def _adopt(locations: list[str], store: Store, files: Files, overwrite: bool, progress: bool) -> Summary:
    for location in locations:
        if redact(location) != location:
            raise ValueError(
                f"{redact(location)} has a signature or password, which a manifest never keeps. Use s3://."
            )
    inputs = list(map(files.locate, locations))
    places = [each.name(path) for each, path in inputs]
    if len(set(places)) < len(places):
        raise ValueError("The pattern names a tar twice, so its samples would come twice an epoch.")
    with Transaction(store) as transaction:
        there = transaction.sound_base
        among_them = any(place.startswith(f"{store.url}/") for place in places)
        if among_them and there and there.layout != ADOPTED:
            raise ValueError(
                f"These tars belong to the dataset there. To rebuild its index: shardify index {store.url}"
            )
        job = f"index {xxhash.xxh3_64_hexdigest(ascii(places).encode())}"
        is_beside_tars = among_them and not transaction.has_dataset
        transaction.check_destination(overwrite=overwrite or is_beside_tars or transaction.finished_job == job)
        paths = [CARD, index_path("train", 1)]
        transaction.check_inputs(inputs, paths)  # before hours are spent on reading them
        found, survey = _in_order(partial(_index_foreign, files, store), locations, progress), Survey()
        for _, each in found:
            survey.add(each)
        if not survey.fields:
            raise DataError("These tars hold no sample. A sample's members are named KEY.EXTENSION.")
        if there:
            _refuse_served_shards(there, store, [receipt.shards[0] for receipt, _ in found])
        transaction.begin(job, paths, replaces=True)
        planned = Manifest(layout=ADOPTED, tables={"train": TableInfo()})
        manifest = commit_receipts(transaction, planned, {"train": [receipt for receipt, _ in found]})
    doubts = [*survey.faults, *survey.faults_between_samples()]
    notes = [f"Warning: {each}" for each in doubts[:5]] + ["shardify validate on the tars lists more."] * (
        len(doubts) > 5
    )
    return summarize(store, manifest, notes=notes)


def _index_own(dataset: Dataset, job: tuple[str, int]) -> Any:
    name, number = job
    info = dataset.manifest.tables[name]
    shard = info.shards[number]
    scan = scan_listed(dataset, name, shard)
    if scan.checksum != shard.checksum:
        _refuse(
            [*scan.faults, Fault(shard.path, None, "its checksum is wrong")],
            "The index cannot be rebuilt from damaged shards",
        )
    for sample in scan.samples:
        sample.shard = number
    return samples_to_arrow(scan.samples, info.columns)


def _rebuild(dataset: Dataset, progress: bool) -> Summary:
    store, manifest = dataset.store, dataset.manifest
    jobs = [(name, number) for name, info in manifest.tables.items() for number in range(len(info.shards))]
    with Transaction(store, is_edit=True) as transaction:
        if transaction.base != manifest:
            raise LostClaimError(f"Another writer has changed {store.url} meanwhile. Run this again.")
        rows = dict(zip(jobs, _in_order(partial(_index_own, dataset), jobs, progress), strict=True))
        transaction.begin("index", replaces=True)
        tables = {}
        for name, info in manifest.tables.items():
            files = []
            for revision in sorted({shard.revision for shard in info.shards}):
                parts = [rows[name, number] for number, shard in enumerate(info.shards) if shard.revision == revision]
                files.append(write_index(transaction, name, revision, join_rows(parts, info.columns)))
            tables[name] = replace(info, index=tuple(files))
        moves = {transaction.files.place(file.path): file.path for info in tables.values() for file in info.index}
        manifest = replace(manifest, tables=tables)
        transaction.commit(manifest, None, moves)
    return summarize(store, manifest, notes=["The index was rebuilt from the shards."])
