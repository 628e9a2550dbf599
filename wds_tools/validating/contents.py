"""Every byte of our shards, against the manifest and the index."""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from functools import partial
from itertools import accumulate, zip_longest

import numpy as np

from wds_tools.dataset.opened import Dataset
from wds_tools.errors import DataError
from wds_tools.format.files import SHARED, StoredFile, family
from wds_tools.format.index import Sample
from wds_tools.format.manifest import ADOPTED
from wds_tools.format.metadata import same_values
from wds_tools.processes import map_processes, progress_bar
from wds_tools.validating.report import REBUILD, RESTORE, Fault
from wds_tools.validating.shard import ShardScan, scan_shard
from wds_tools.validating.values import TypeCensus

# A table, one of its shards, and the shard's first row in the index; None if the index cannot be read.
_Job = tuple[str, StoredFile, int | None]


def scan_listed(dataset: Dataset, table: str, shard: StoredFile, *, values: bool = False) -> ShardScan:
    columns = None if dataset.manifest.holds_foreign_tars(table) else dataset.manifest.tables[table].columns
    return scan_shard(*dataset.locate(shard.path), shard.path, columns, values=values)


def _differences(found: Sample, listed: Sample) -> Iterator[str]:
    for name in {**found.tensors, **listed.tensors}:
        ours, theirs = found.tensors.get(name), listed.tensors.get(name)
        if ours != theirs:
            same_place = ours and theirs and ours[:3] == theirs[:3]
            yield f"{name} fails its checksum" if same_place else f"{name} is not the tensor that the index describes"
    about = replace(found, tensors={}, meta={}, shard=0) == replace(listed, tensors={}, meta={}, shard=0)
    if not about or not (found.start or same_values(found.meta, listed.meta)):
        yield "its JSON or its place is not what the index says"


def _unused_values(dataset: Dataset, table: str, shard: StoredFile, bad_values: dict[Fault, str]) -> set[Fault]:
    """The faults in tensors that no split has any more, because they or their clips were dropped or replaced."""
    if table.startswith(SHARED) or dataset.layout == ADOPTED:
        return set()
    unused = set(bad_values)
    with suppress(DataError):  # a damaged index or edit is reported by itself
        for split in map(dataset.table, dataset.splits if bad_values else ()):
            for tensor in set(bad_values.values()) & set(split.tensors):
                holder = split.holder(tensor)
                numbers = [number for number, each in enumerate(holder.info.shards) if each == shard]
                keys = set(holder.array("key").filter(np.isin(holder.shard, numbers)).to_pylist())
                unused -= {fault for fault, name in bad_values.items() if name == tensor and fault.key in keys}
        return unused
    return set()


def _check(dataset: Dataset, values: bool, job: _Job) -> tuple[list[Fault], TypeCensus]:
    table, shard, first = job
    scan = scan_listed(dataset, table, shard, values=values)
    intact, faults = scan.checksum == shard.checksum, scan.faults
    if dataset.manifest.edits:
        unused = _unused_values(dataset, table, shard, scan.bad_values)
        faults = [fault for fault in faults if fault not in unused]
    if not intact and scan.checksum:
        every = (each for info in dataset.manifest.tables.values() for each in info.shards)
        if twin := next((each.path for each in every if each.checksum == scan.checksum), None):
            return [
                Fault(shard.path, None, f"it holds the bytes of {twin}: shards were swapped", "Swap them back.")
            ], scan.census
        faults.append(
            Fault(shard.path, None, f"its checksum is {scan.checksum}, not {shard.checksum} as written", RESTORE)
        )
    listed = dataset.written_table(table).samples(first, first + shard.samples) if first is not None else None
    remedy = REBUILD if intact else RESTORE
    for found, expected in zip_longest(scan.samples, listed) if listed and scan.checksum else ():
        if found is None or expected is None or found.key != expected.key:
            problem = "from this sample on, the shard does not hold what the index lists"
            faults.append(Fault(shard.path, (expected or found).key, problem, remedy))
            break
        faults += [Fault(shard.path, found.key, problem, remedy) for problem in _differences(found, expected)]
    return faults, scan.census


def content_faults(
    dataset: Dataset, indexed: set[str], *, values: bool, workers: int, progress: bool
) -> Iterator[Fault]:
    jobs: list[_Job] = []
    for name, info in dataset.manifest.tables.items():
        firsts = accumulate((shard.samples for shard in info.shards), initial=0)
        jobs += [
            (name, shard, first if name in indexed else None) for shard, first in zip(info.shards, firsts, strict=False)
        ]
    results = {}
    with progress_bar("check", sum(shard.size for _, shard, _ in jobs), progress) as bar:
        for job, result in map_processes(partial(_check, dataset, values), jobs, workers):
            results[job] = result
            bar.update(job[1].size)
    censuses: dict[str, TypeCensus] = {}
    for job in jobs:
        faults, census = results[job]
        censuses.setdefault(family(job[0]), TypeCensus()).merge(census)
        yield from faults
    for census in censuses.values() if values else ():
        yield from census.oddities()
