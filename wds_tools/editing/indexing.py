"""`shardify index`: adopting someone else's tars, or making our own index again after a loss."""

from dataclasses import replace
from functools import partial
from typing import Any

from wds_tools.dataset.opened import Dataset
from wds_tools.dataset.targets import open_target
from wds_tools.editing.adopting import adopt, with_unique_keys
from wds_tools.errors import BeingReplacedError, LostClaimError
from wds_tools.format.files import StoredFile, first_revision_in, index_path
from wds_tools.format.index import join_rows, samples_to_arrow
from wds_tools.format.manifest import Adoption, TableInfo
from wds_tools.format.time_rules import TimeOption, parse_time_rules, time_texts
from wds_tools.processes import map_shards
from wds_tools.sources.text import check_encoding
from wds_tools.storage import Files, Location, StorageOptions, open_store
from wds_tools.validating.contents import scan_listed
from wds_tools.validating.report import Fault, refuse_errors
from wds_tools.writing.assembly import write_index
from wds_tools.writing.summary import Summary, summarize
from wds_tools.writing.transaction import Transaction


def index(
    tars: Location,
    dest: Location | None = None,
    *,
    columns: bool = False,
    time_axis: TimeOption | None = None,
    encoding: str | None = None,
    overwrite: bool = False,
    progress: bool = True,
    storage_options: StorageOptions = None,
) -> Summary:
    """Adopt `tars` as a dataset at `dest`; or, given a dataset, rebuild its index."""
    adoption = _adoption(columns, time_axis or (), encoding)
    try:
        target = open_target(tars, storage_options)
    except BeingReplacedError:
        with Transaction(open_store(tars, storage_options)):  # which finishes a killed rebuild
            target = open_target(tars, storage_options)
    store = None if dest is None else open_store(dest, storage_options)
    if not isinstance(target, Dataset):
        if store is None:
            raise ValueError("Say where the index should go: shardify index 'shard-{000..099}.tar' DEST")
        return adopt(target, store, Files(storage_options), adoption, overwrite=overwrite, progress=progress)

    url = target.store.url
    if adoption and adoption != target.manifest.adoption:
        raise ValueError(
            f"{url} is a dataset already, and a rebuild keeps its options. To adopt tars anew, name them by a "
            "pattern: shardify index 'FOLDER/*.tar' DEST --columns --overwrite"
        )
    if store and store.identity("") != target.store.identity(""):
        raise ValueError(f"{url} is a dataset already. Leave DEST out to rebuild its index, or use copy.")
    return _rebuild(target, progress)


def _adoption(columns: bool, time_axis: TimeOption, encoding: str | None) -> Adoption | None:
    if not columns:
        if time_axis or encoding:
            raise ValueError("--time-axis and --encoding go with --columns.")
        return None
    parse_time_rules(time_axis)
    check_encoding(encoding)
    return Adoption(time_axis=time_texts(time_axis), encoding=encoding)


def _rows_of_shard(dataset: Dataset, job: tuple[str, int]) -> Any:
    table, number = job
    info = dataset.manifest.tables[table]
    shard = info.shards[number]
    scan = scan_listed(dataset, table, shard)
    if scan.checksum != shard.checksum:
        faults = [*scan.faults, Fault(shard.path, None, "its checksum is wrong")]
        refuse_errors(faults, "The index cannot be rebuilt from damaged shards")
    for sample in scan.samples:
        sample.shard = number
    return samples_to_arrow(scan.samples, info.columns_at(shard.revision))


def _write_again(
    transaction: Transaction, info: TableInfo, rows: list[Any], path: str, first: int, last: int
) -> StoredFile:
    """The index file of the revisions from `first` to `last`. `rows` has those of each shard."""
    parts = [own for own, shard in zip(rows, info.shards, strict=True) if first <= shard.revision <= last]
    return write_index(transaction, path, last, join_rows(parts, info.columns_at(last)))


def _rebuild(dataset: Dataset, progress: bool) -> Summary:
    store, manifest = dataset.store, dataset.manifest
    jobs = [(name, number) for name, info in manifest.tables.items() for number in range(len(info.shards))]
    with Transaction(store, is_edit=True) as transaction:
        if transaction.base != manifest:
            raise LostClaimError(f"Another writer has changed {store.url} meanwhile. Run this again.")
        rows = dict(zip(jobs, map_shards("index", partial(_rows_of_shard, dataset), jobs, progress), strict=True))
        if adopted := [job for job in jobs if manifest.holds_foreign_tars(job[0])]:
            rows |= zip(adopted, with_unique_keys([rows[job] for job in adopted]), strict=True)
        transaction.begin("index", replaces=True)
        tables = {}
        for name, info in manifest.tables.items():
            own_rows = [rows[name, number] for number in range(len(info.shards))]
            write = partial(_write_again, transaction, info, own_rows)
            revisions = sorted({shard.revision for shard in info.shards})
            files = tuple(write(index_path(name, revision), revision, revision) for revision in revisions)
            joined = tuple(write(file.path, first_revision_in(file.path), file.revision) for file in info.joined_index)
            tables[name] = replace(info, index=files, joined_index=joined)
        written = [file.path for info in tables.values() for file in (*info.index, *info.joined_index)]
        moves = {transaction.files.place(path): path for path in written}
        manifest = replace(manifest, tables=tables)
        transaction.commit(manifest, None, moves)
    return summarize(store, manifest, notes=["The index was rebuilt from the shards."])
