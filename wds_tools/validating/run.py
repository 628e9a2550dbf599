"""`validate`: choosing the checks for a target."""

import os
from dataclasses import replace
from typing import Any

from wds_tools.converting.former_clips import load_former_file
from wds_tools.dataset.index_files import decode_index
from wds_tools.dataset.opened import Dataset
from wds_tools.dataset.targets import open_target
from wds_tools.errors import DataError, attempt
from wds_tools.format.manifest import ADOPTED
from wds_tools.processes import default_workers
from wds_tools.storage import Location, StorageOptions
from wds_tools.storage.base import redact
from wds_tools.units import require_integer
from wds_tools.validating.against import source_faults
from wds_tools.validating.contents import content_faults
from wds_tools.validating.foreign import check_tars
from wds_tools.validating.report import Fault, InvalidError, Report
from wds_tools.validating.structure import edit_file_faults, extra_shards, index_faults, size_faults, view_faults


def validate(
    target: Location,
    *,
    quick: bool = False,
    values: bool = False,
    against: Any = None,
    encoding: str | None = None,
    workers: int | None = None,
    progress: bool = True,
    storage_options: StorageOptions = None,
) -> Report:
    """Check a dataset or anyone's tars, and return a report with `ok`, `errors`, `warnings`, `shards` and `samples`.

    If there are errors, it raises a DataError that has the report as `report`. Splits and references are checked with
    the edits applied, and bytes as they are stored. A bad value in what was dropped is not reported.

    Args:
        target: A dataset; or tars, named by a file, a folder, a glob, a brace pattern or a URL.
        quick: Use only the sizes and the index, or of others' tars only the end markers.
        values: Also find NaN, Inf, audio that cannot be decoded, and tensors that are all zero. Those are only a
            warning for integers, bools, masks, ids and crops, and are right for FLUX's `txt_ids`. It also warns of a
            dtype, rank or length that differs from 85% of its tensor's, time axes aside.
        against: The source, as `convert` took it. Every clip of it must be stored with the same tensors and metadata.
        encoding: That of the source's text files. By default it is the one that they were converted with.
        workers: How many processes read. By default there is one for each core.
        progress: Show a bar, if stderr is a terminal.
        storage_options: Settings for the store, as docs/storage.md lists them.
    """
    if quick and (values or against is not None):
        raise ValueError("--quick reads no tensors, so it cannot go with --values or --against.")
    if encoding and against is None:
        raise ValueError("--encoding is that of a source's text files, so it needs --against.")
    require_integer("--workers", 1 if workers is None else workers, 1)
    further = ", and values" if values else ""
    report = Report(redact(os.fspath(target)), "sizes and structure only" if quick else f"every byte{further}")
    settings: dict[str, Any] = {"values": values, "workers": workers or default_workers(), "progress": progress}
    try:
        found = open_target(target, storage_options)
        if against is not None and (not isinstance(found, Dataset) or found.layout == ADOPTED):
            raise ValueError("--against needs a dataset that shardify converted.")
        if isinstance(found, Dataset):
            _check_dataset(report, found, quick, settings)
            if against is not None:
                report.faults += source_faults(
                    found, against, storage_options, encoding=encoding, workers=workers, progress=progress
                )
                report.checked += ", and against the source"
        else:
            report.checked = "end markers only" if quick else f"structure (these tars have no checksums){further}"
            check_tars(report, found, storage_options, quick=quick, **settings)
    except DataError as error:
        report.faults.append(Fault(None, None, str(error)))
    report.faults = list(dict.fromkeys(report.faults))
    if not report.ok:
        raise InvalidError(report)
    return report


def _check_dataset(report: Report, dataset: Dataset, quick: bool, settings: dict[str, Any]) -> None:
    tables = {}
    for name, info in dataset.manifest.tables.items():
        report.shards += len(info.shards)
        report.samples += info.samples
        report.size += info.size
        try:
            tables[name] = dataset.written_table(name)
            if info.joined_index:  # earlier revisions still need the files that those repeat
                list(decode_index(dataset.store, replace(info, joined_index=())))
        except DataError as error:
            report.faults.append(Fault(None, None, str(error)))
    report.faults += [*size_faults(dataset), *extra_shards(dataset), *index_faults(dataset, tables)]
    for file in dataset.manifest.former_clips:
        if isinstance(damage := attempt("", load_former_file, dataset, file), DataError):
            report.faults.append(Fault(None, None, str(damage)))
    edit_faults = list(edit_file_faults(dataset))
    report.faults += edit_faults
    if not edit_faults and len(tables) == len(dataset.manifest.tables):
        report.faults += view_faults(dataset)
    if not quick:
        report.faults += content_faults(dataset, set(tables), **settings)
