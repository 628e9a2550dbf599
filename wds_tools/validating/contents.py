"""Every byte of our shards, against the manifest and the index."""

from collections.abc import Iterator
from contextlib import suppress
from functools import partial
from itertools import accumulate, zip_longest
from operator import attrgetter
from typing import NamedTuple

import numpy as np

from wds_tools.dataset.opened import Dataset
from wds_tools.dataset.references import abandoned_rows
from wds_tools.errors import DataError, StoreError
from wds_tools.format.files import SHARED, StoredFile, family
from wds_tools.format.index import Sample
from wds_tools.format.metadata import same_values
from wds_tools.processes import map_processes, progress_bar
from wds_tools.validating.adopted_samples import AdoptedSamples
from wds_tools.validating.any_samples import AnySamples
from wds_tools.validating.as_indexed import is_as_indexed
from wds_tools.validating.own_samples import OwnSamples
from wds_tools.validating.report import REBUILD, RESTORE, Fault
from wds_tools.validating.shard import Scanner, ShardScan
from wds_tools.validating.values import TypeCensus


class _ShardCheck(NamedTuple):
    table: str
    shard: StoredFile
    first_row: int | None  # of the shard in the index. None if the index cannot be read

    def listed_samples(self, dataset: Dataset) -> Iterator[Sample]:
        assert self.first_row is not None
        return dataset.written_table(self.table).samples(self.first_row, self.first_row + self.shard.samples)


_place = attrgetter("type", "offset", "size")
_description = attrgetter("clip", "start", "stop", "offset", "time")


def scan_listed(dataset: Dataset, table: str, shard: StoredFile, *, values: bool = False) -> ShardScan:
    manifest = dataset.manifest
    columns = manifest.tables[table].columns_at(shard.revision)
    scanner: Scanner
    if not manifest.holds_foreign_tars(table):
        scanner = OwnSamples(shard.path, columns, values=values)
    elif manifest.adoption:
        scanner = AdoptedSamples(shard.path, manifest.adoption, columns, values=values)
    else:
        scanner = AnySamples(shard.path, values=values)
    return scanner.read(*dataset.locate(shard.path))


def _differences(found: Sample, listed: Sample) -> Iterator[str]:
    for name in {**found.tensors, **listed.tensors}:
        in_shard = found.tensors.get(name)
        in_index = listed.tensors.get(name)
        if not in_shard or not in_index or _place(in_shard) != _place(in_index):
            yield f"{name} is not the tensor that the index describes"
        elif in_shard.checksum != in_index.checksum:
            yield f"{name} fails its checksum"
    found_meta = dict.fromkeys(listed.meta) | found.meta  # a column that a later append brought is null here
    has_same_meta = found.start or same_values(found_meta, listed.meta)  # the index has it on a clip's first sample
    if _description(found) != _description(listed) or not has_same_meta:
        yield "its JSON or its place is not what the index says"


def _unused_values(dataset: Dataset, table: str, shard: StoredFile, bad_values: dict[Fault, str]) -> set[Fault]:
    """The faults in tensors that no split has any more, because they or their clips were dropped or replaced."""
    if not bad_values:
        return set()
    with suppress(DataError):  # a damaged index or edit is reported by itself
        if table.startswith(SHARED):
            shared = dataset.table(table)
            splits = [(split, np.arange(len(split))) for split in map(dataset.table, dataset.splits)]
            abandoned = set(shared.keys(abandoned_rows(dataset, shared, splits)))
            return {fault for fault in bad_values if fault.key in abandoned}
        unused = set(bad_values)
        for split in map(dataset.table, dataset.splits):
            for tensor in set(bad_values.values()) & set(split.tensors):
                tensor_table = split.table_storing(tensor)
                numbers = [number for number, each in enumerate(tensor_table.info.shards) if each == shard]
                name_in_tar = "clip" if dataset.manifest.holds_foreign_tars(table) else "key"
                keys = set(tensor_table.array(name_in_tar).filter(np.isin(tensor_table.shard, numbers)).to_pylist())
                unused -= {fault for fault, name in bad_values.items() if name == tensor and fault.key in keys}
        return unused
    return set()


def _is_sound_at_a_glance(dataset: Dataset, job: _ShardCheck) -> bool:
    if job.first_row is None or dataset.manifest.holds_foreign_tars(job.table):
        return False
    columns = dataset.manifest.tables[job.table].columns_at(job.shard.revision)
    return is_as_indexed(*dataset.locate(job.shard.path), job.shard, job.listed_samples(dataset), columns)


def _check(dataset: Dataset, values: bool, job: _ShardCheck) -> tuple[list[Fault], TypeCensus]:
    table, shard, first_row = job
    try:
        if not values and _is_sound_at_a_glance(dataset, job):
            return [], TypeCensus()
    except StoreError as error:
        return [Fault(shard.path, None, str(error))], TypeCensus()

    scan = scan_listed(dataset, table, shard, values=values)
    faults = scan.faults
    if dataset.manifest.edits:
        unused = _unused_values(dataset, table, shard, scan.bad_values)
        faults = [fault for fault in faults if fault not in unused]
    if not scan.checksum:  # it could not be read to its end
        return faults, scan.census
    is_intact = scan.checksum == shard.checksum
    if not is_intact:
        if twin := _shard_with(dataset, scan.checksum):
            swapped = Fault(shard.path, None, f"it holds the bytes of {twin}: shards were swapped", "Swap them back.")
            return [swapped], scan.census
        problem = f"its checksum is {scan.checksum}, not {shard.checksum} as written"
        faults.append(Fault(shard.path, None, problem, RESTORE))
    if first_row is not None:
        remedy = REBUILD if is_intact else RESTORE
        faults += _index_faults(shard, scan.samples, job.listed_samples(dataset), remedy)
    return faults, scan.census


def _shard_with(dataset: Dataset, checksum: str) -> str | None:
    shards = (shard for info in dataset.manifest.tables.values() for shard in info.shards)
    return next((shard.path for shard in shards if shard.checksum == checksum), None)


def _index_faults(shard: StoredFile, samples: list[Sample], listed: Iterator[Sample], remedy: str) -> Iterator[Fault]:
    for found, expected in zip_longest(samples, listed):
        if found is None or expected is None or found.key not in (expected.key, expected.clip):  # see with_unique_keys
            problem = "from this sample on, the shard does not hold what the index lists"
            yield Fault(shard.path, (expected or found).key, problem, remedy)
            return
        for problem in _differences(found, expected):
            yield Fault(shard.path, found.key, problem, remedy)


def _jobs(dataset: Dataset, indexed: set[str]) -> Iterator[_ShardCheck]:
    for name, info in dataset.manifest.tables.items():
        first_rows = accumulate((shard.samples for shard in info.shards), initial=0)
        for shard, first_row in zip(info.shards, first_rows, strict=False):
            yield _ShardCheck(name, shard, first_row if name in indexed else None)


def content_faults(
    dataset: Dataset, indexed: set[str], *, values: bool, workers: int, progress: bool
) -> Iterator[Fault]:
    """`indexed` are the tables whose index can be read."""
    jobs = list(_jobs(dataset, indexed))
    results = {}
    with progress_bar("check", sum(job.shard.size for job in jobs), progress) as bar:
        for job, result in map_processes(partial(_check, dataset, values), jobs, workers):
            results[job] = result
            bar.update(job.shard.size)
    censuses: dict[str, TypeCensus] = {}
    for job in jobs:
        faults, census = results[job]
        censuses.setdefault(family(job.table), TypeCensus()).merge(census)
        yield from faults
    if values:
        for census in censuses.values():
            yield from census.oddities()
