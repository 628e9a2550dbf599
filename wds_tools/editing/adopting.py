"""Adopting someone else's tars: they stay where they lie, and the dataset is an index of them.

The fields of `info.json` are called `info.FIELD`. If a sample's JSON has a field such as `txt` beside a member of that
name, it is called `json.txt`. NaN is null, and captions lose the white space at their ends. An array that is
big-endian, text or objects is no tensor: indexing warns of it, and loading asks the user to drop its clip.
"""

import json
import os
import zlib
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import pyarrow as pa
import xxhash

from wds_tools.dataset.cells import repeated_values
from wds_tools.errors import DataError, attempt
from wds_tools.format.files import CARD, StoredFile, index_path, table_order
from wds_tools.format.index import samples_to_arrow, tensor_names
from wds_tools.format.manifest import ADOPTED, Adoption, Manifest, TableInfo
from wds_tools.format.metadata import Columns, ColumnTypes, arrow_type, conform
from wds_tools.format.time_rules import parse_time_rules
from wds_tools.processes import map_shards
from wds_tools.sources.sidecars import check_timed_names
from wds_tools.sources.split_names import splits_of_folders
from wds_tools.storage import Files, Store, scheme_of
from wds_tools.storage.base import redact
from wds_tools.units import some
from wds_tools.validating.adopted_samples import AdoptedSamples
from wds_tools.validating.any_samples import AnySamples
from wds_tools.validating.foreign import Survey
from wds_tools.validating.report import refuse_errors
from wds_tools.writing.assembly import commit_receipts
from wds_tools.writing.receipts import Receipt
from wds_tools.writing.summary import Summary, summarize
from wds_tools.writing.transaction import Transaction

_WARNINGS_SHOWN = 5


@dataclass(kw_only=True)
class _Tar:
    """What reading one tar gave. Its metadata waits as zipped JSON, until every tar has had its say on the types."""

    file: StoredFile
    rows: Any
    survey: Survey
    metadata: bytes = b""
    types: Columns = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)


def adopt(
    locations: list[str], store: Store, files: Files, adoption: Adoption | None, *, overwrite: bool, progress: bool
) -> Summary:
    inputs = list(map(files.locate, locations))
    places = [each.name(path) for each, path in inputs]
    _check_locations(locations, places)
    options = adoption.as_options() if adoption else {}
    job = f"index {xxhash.xxh3_64_hexdigest(ascii([*places, *options.values()]).encode())}"
    splits = _splits_of(places)
    paths = [CARD, *(index_path(split, 1) for split in set(splits))]
    with Transaction(store) as transaction:
        there = transaction.sound_base
        is_among_tars = any(place.startswith(f"{store.url}/") for place in places)
        if is_among_tars and there and there.layout != ADOPTED:
            raise ValueError(
                f"These tars belong to the dataset there. To rebuild its index: shardify index {store.url}"
            )
        is_new_beside_tars = is_among_tars and not transaction.has_dataset
        transaction.check_destination(overwrite=overwrite or is_new_beside_tars or transaction.finished_job == job)
        transaction.check_inputs(inputs, paths)  # before hours are spent on reading them

        tars = map_shards("index", partial(_read_tar, files, store, adoption), locations, progress)
        survey = Survey.of_all(tar.survey for tar in tars)
        if not survey.fields:
            raise DataError("These tars hold no sample. A sample's members are named KEY.EXTENSION.")
        if there:
            _refuse_served_shards(there, store, [tar.file for tar in tars])
        columns = _add_columns(tars, adoption, progress) if adoption else {}

        transaction.begin(job, paths, replaces=True)
        in_splits = sorted(zip(splits, tars, strict=True), key=lambda each: table_order(each[0]))
        receipts: dict[str, list[Receipt]] = {}
        for (split, tar), rows in zip(in_splits, with_unique_keys([tar.rows for _, tar in in_splits]), strict=True):
            receipts.setdefault(split, []).append(Receipt(shards=[tar.file], rows=rows))
        planned = Manifest(layout=ADOPTED, options=options, tables=dict.fromkeys(receipts, TableInfo(columns=columns)))
        manifest = commit_receipts(transaction, planned, receipts)

    notes = _warnings(tars, survey)
    if adoption:
        notes.insert(0, f"Columns: {some(list(columns), 12) or 'none'}.")
        notes.insert(1, f"Tensors and members: {some(_names_in(tars), 12)}.")
    return summarize(store, manifest, notes=notes)


def _splits_of(places: list[str]) -> list[str]:
    """By their folders and names, below the folder that they all share."""
    paths = [place.split("/") for place in places]
    shared = len(os.path.commonprefix([path[:-1] for path in paths]))
    names = [[*path[shared:-1], path[-1].removesuffix(".tar")] for path in paths]
    return [split or "train" for split in splits_of_folders(names)]


def with_unique_keys(rows_of_tars: Sequence[Any]) -> list[Any]:
    """A key that several tars have gains `@` and its tar's number. The clip's id stays what the tar calls it."""
    repeated = repeated_values(pa.chunked_array([each for rows in rows_of_tars for each in rows["key"].chunks]))
    if not len(repeated):
        return list(rows_of_tars)
    are_repeated = set(repeated.to_pylist())
    renamed = []
    for number, rows in enumerate(rows_of_tars):
        keys = [f"{key}@{number}" if key in are_repeated else key for key in rows["key"].to_pylist()]
        renamed.append(rows.set_column(rows.schema.get_field_index("key"), "key", pa.array(keys, pa.large_string())))
    return renamed


def _check_locations(locations: list[str], places: list[str]) -> None:
    for location in locations:
        if redact(location) != location:
            raise ValueError(
                f"{redact(location)} has a signature or password, which a manifest never keeps. Use s3://."
            )
    if len(set(places)) < len(places):
        raise ValueError("The pattern names a tar twice, so its samples would come twice an epoch.")


def _read_tar(files: Files, dest: Store, adoption: Adoption | None, location: str) -> _Tar:
    store, path = files.locate(location)
    name = store.name(path)
    scanner = AdoptedSamples(name, adoption) if adoption else AnySamples(name)
    scan = scanner.read(store, path)
    if scan.compressed:
        raise DataError(f"{name} is compressed, so its samples cannot be reached by offset. Run gunzip on it first.")
    # Loading goes by offset, so a stray member that belongs to no sample does no harm.
    refuse_errors([fault for fault in scan.faults if fault.key or not scan.whole], f"{name} cannot be adopted")

    recorded = name
    if not store.remote and not dest.remote:  # relative, so that both can move together
        recorded = os.path.relpath(os.path.join(os.path.realpath(store.url), path), os.path.realpath(dest.url))
    file = StoredFile(path=recorded, size=scan.size, samples=len(scan.samples), checksum=scan.checksum)
    tar = _Tar(file=file, rows=samples_to_arrow(scan.samples, {}), survey=Survey.of(scan, name))
    if isinstance(scanner, AdoptedSamples):
        types = ColumnTypes()
        for sample in scan.samples:
            if fault := attempt(f"{name}, key {sample.key}", types.add, sample.meta):
                raise DataError(f"{fault} Or leave --columns out.")
        tar.types = types.state()
        tar.metadata = zlib.compress(json.dumps([sample.meta for sample in scan.samples]).encode(), 1)
        tar.notes = scanner.text.notes("index")
    return tar


def _names_in(tars: Sequence[_Tar]) -> list[str]:
    return list(dict.fromkeys(name for tar in tars for name in tensor_names(tar.rows.schema)))


def _add_columns(tars: list[_Tar], adoption: Adoption, progress: bool) -> Columns:
    """Give each tar's rows their metadata, in types that suit all of the tars."""
    check_timed_names(parse_time_rules(adoption.time_axis), _names_in(tars))
    types = ColumnTypes()
    for tar in tars:
        types.merge(tar.types)
    columns = types.columns()
    arrays = map_shards("columns", partial(_as_arrays, columns), [tar.metadata for tar in tars], progress)
    for tar, own_arrays in zip(tars, arrays, strict=True):
        for name, array in own_arrays.items():
            tar.rows = tar.rows.append_column(f"meta:{name}", array)
    return columns


def _as_arrays(columns: Columns, metadata: bytes) -> dict[str, Any]:
    rows = [conform(meta, columns) for meta in json.loads(zlib.decompress(metadata))]
    return {name: pa.array([row[name] for row in rows], arrow_type(kind)) for name, kind in columns.items()}


def _refuse_served_shards(there: Manifest, store: Store, tars: Sequence[StoredFile]) -> None:
    """A server does not say where its files lie, so only their bytes can show that they are the dataset's own."""
    own = {file.checksum: file.path for file in there.own_files()}
    for tar in tars:
        is_served = scheme_of(tar.path) in ("http", "https")
        if is_served and tar.checksum in own:
            raise ValueError(
                f"{tar.path} has the bytes of {store.name(own[tar.checksum])}, which would be deleted, and may be "
                "that very file. Nothing was changed. Choose another destination."
            )


def _warnings(tars: Sequence[_Tar], survey: Survey) -> list[str]:
    faults = [*survey.faults, *survey.faults_between_samples()]
    lines = [f"Warning: {fault}" for fault in faults[:_WARNINGS_SHOWN]]
    if len(faults) > _WARNINGS_SHOWN:
        lines.append("shardify validate on the tars lists more.")
    return lines + next((tar.notes for tar in tars if tar.notes), [])
