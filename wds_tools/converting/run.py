"""`convert`: opening the source and the destination. `Conversion` does the rest."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from wds_tools.converting.conversion import Conversion, ConversionSettings
from wds_tools.dataset.opened import Dataset, no_dataset, open_dataset
from wds_tools.format.manifest import CUSTOM
from wds_tools.format.shrinking import CastOption, Shrinking
from wds_tools.processes import usable_cores
from wds_tools.sources import find_source, flag, make_source, recorded_options, user_dataset
from wds_tools.sources.base import Layout, Source
from wds_tools.sources.precedent import Precedent
from wds_tools.sources.user_dataset import UserDataset
from wds_tools.storage import Location, StorageOptions, Store, open_store
from wds_tools.storage.local import store_error
from wds_tools.units import parse_size
from wds_tools.writing.roster import spare_closed_ranks
from wds_tools.writing.summary import Summary
from wds_tools.writing.transaction import Transaction, check_unused

_WAYS = "--overwrite to replace it or --append to add to it"


@contextmanager
def io_errors() -> Iterator[None]:
    """A source's failed read is the store's fault, and is told as one."""
    try:
        yield
    except OSError as error:
        raise store_error(str(error.filename or "The source"), error) from error


def open_source(
    source: Any,
    layout: str | None,
    options: dict[str, Any],
    storage_options: StorageOptions,
    dataset: Dataset | None,
    workers: int | None,
) -> tuple[Source, list[str]]:
    """The source, and a note on how its layout was told. An existing `dataset` supplies what was not given."""
    if hasattr(source, "scan") and hasattr(source, "read"):
        if options or layout:
            raise ValueError(f"A source object takes no layout or options, but got {layout or min(options)}.")
        return source, []
    if not isinstance(source, str | os.PathLike):
        return _user_dataset(source, options | ({"layout": layout} if layout else {}), dataset, workers), []
    path = find_source(source, storage_options)
    if not dataset:
        return make_source(path, layout, options, storage_options)
    if layout is None and dataset.layout != CUSTOM:
        layout = dataset.layout
    options = recorded_options(path, layout or "", dataset.manifest, storage_options) | options
    return make_source(path, layout, options, storage_options, Precedent.of(dataset))


def _user_dataset(given: Any, options: dict[str, Any], stored: Dataset | None, workers: int | None) -> UserDataset:
    if not user_dataset.is_dataset(given) and not callable(given):
        raise ValueError(
            f"A {type(given).__name__} cannot be converted: it is no location, and has no __len__ and __getitem__. To "
            "store what a loop gives, pass each item to wds_tools.DatasetWriter."
        )
    if unknown := options.keys() - user_dataset.OPTIONS:
        raise ValueError(f"{flag(min(unknown))} is not an option of a Dataset, which has: --id, --time-axis.")
    recorded = stored.manifest.options if stored else {}
    options = {name: recorded[name] for name in user_dataset.OPTIONS if name in recorded} | options
    return UserDataset(given, workers, scans_ids=stored is not None, **options)


def convert(
    source: Location | Source | Any,
    dest: Location,
    *,
    layout: str | None = None,
    shard_size: int | str | None = None,
    span: int | None = None,
    shrink: bool = False,
    cast: CastOption = None,
    workers: int | None = None,
    skip_bad: bool = False,
    append: bool = False,
    overwrite: bool = False,
    dry_run: bool = False,
    ray: str | None = None,
    part: str | None = None,
    progress: bool = True,
    storage_options: StorageOptions = None,
    **layout_options: Any,
) -> Summary:
    """Write a source as shards, as `shardify convert` does. After a crash, the same call goes on.

    For example, `convert(MyDataset(), "s3://bucket/latents", id="name", time_axis={"video": 1}, workers=8)`.

    Args:
        source: A folder, a URL or a manifest; or any object with `__len__` and `__getitem__`; or a function that
            returns such an object, which each worker calls; or a `Source`.
        dest: A new folder or URL.
        layout: The name of the source's layout, if it should not be detected.
        shard_size: The size to aim for, such as "512MB", which is the default.
        span: How many steps of the main tensor a sample holds. By default the layout chooses.
        shrink: Store float32 as bfloat16 or float16 where that is exact, and leave out trailing rows of zeros.
        cast: For some float32 tensors, "bfloat16" or "float16", to store them so although that rounds.
        workers: How many processes. By default there is one for each core, but a Dataset object is read in this one.
        skip_bad: Leave out the clips whose data is at fault, and list them in the summary.
        append: Add the clips that the dataset at `dest` lacks.
        overwrite: Replace the dataset at `dest`.
        dry_run: Return the plan, and write nothing.
        ray: The address of a Ray cluster to run on, or "auto" or "local".
        part: "I/N", to write one share of N. When all are written, call `commit`.
        progress: Show a bar, if stderr is a terminal.
        storage_options: Settings for the stores, as docs/storage.md lists them.
        layout_options: Those of the layout, which docs/layouts.md lists. A Dataset has `time_axis`, and `id` for the
            key that holds an item's id; without that, the id is the item's number.
    """
    settings = ConversionSettings(
        shard_size=None if shard_size is None else parse_size(shard_size),
        span=span,
        shrinking=Shrinking.given(shrink, cast),
        workers=workers,
        skip_bad=skip_bad,
        append=append,
        overwrite=overwrite,
        ray=ray,
        part=part,
        progress=progress,
    )
    given = {name: value for name, value in layout_options.items() if value is not None}
    store = open_store(dest, storage_options)

    def open_reader(existing: Dataset | None) -> tuple[Source, list[str]]:
        # Ray pickles a Dataset, which can only be done while this process has opened none of its handles.
        readers = max(workers or 0, 2) if ray else workers
        reader, notes = open_source(source, layout, given, storage_options, existing, readers)
        _check_apart(reader, store)
        if isinstance(reader, Layout):
            reader.scan_workers = min(workers or 32, usable_cores())
        return reader, notes

    with io_errors():
        if dry_run:
            existing = open_dataset(dest, storage_options=storage_options) if append else None
            conversion = Conversion(*open_reader(existing), settings, existing)
            if not append and not overwrite:
                check_unused(store, store.list_through_links(), _WAYS)
            return conversion.dry_run()
        opened = None if append else open_reader(None)  # first, so that a wrong call leaves no trace
        with Transaction(store, shared=bool(part)) as transaction:
            spare_closed_ranks(store)  # before any time is spent on the source
            existing = _dataset_to_append_to(transaction) if append else None
            conversion = Conversion(*(opened or open_reader(existing)), settings, existing)
            if not append and not overwrite and conversion.was_committed(transaction):
                return conversion.tidy_up(transaction)
            if not append:
                transaction.check_destination(overwrite=overwrite, ways=_WAYS)
            return conversion.run(transaction)


def _dataset_to_append_to(transaction: Transaction) -> Dataset:
    if transaction.base is None:
        raise no_dataset(transaction.store)
    return Dataset(transaction.store, transaction.base)


def _check_apart(source: Source, store: Store) -> None:
    if not isinstance(source, Layout):
        return
    source_store = open_store(source.path, source.storage_options)
    if store.lies_within(source_store):
        raise ValueError(f"{store.url} is inside the source, which is never written to. Choose another DEST.")
