"""`repack`: the converter, with datasets as its source."""

import os
from collections.abc import Sequence
from typing import Any

from wds_tools.converting.run import convert
from wds_tools.dataset.opened import open_dataset
from wds_tools.sources.datasets import StoredDatasets
from wds_tools.storage import Location, StorageOptions, open_store
from wds_tools.writing.summary import Summary


def repack(
    sources: Location | Sequence[Location],
    dest: Location,
    *,
    where: Sequence[Any] | None = None,
    shuffle: int | None = None,
    by_shape: bool = False,
    storage_options: StorageOptions = None,
    **options: Any,
) -> Summary:
    """Write the clips of one or more datasets as a new one, with their edits in its tars.

    `where` keeps only some clips, and `shuffle` is a seed for their order. `by_shape` stores clips of one shape
    together, for `shuffle="blocks"` with buckets. Other options are those of `convert`.
    """
    locations = [sources] if isinstance(sources, str | os.PathLike) else list(sources)
    datasets = [open_dataset(location, storage_options=storage_options) for location in locations]
    places = [dataset.store.identity("") for dataset in datasets]
    store = open_store(dest, storage_options)
    if not places or len(set(places)) < len(places):
        raise ValueError("Name one dataset or more to repack, and each only once.")
    if store.identity("") in places:
        raise ValueError(f"{store.url} is an input of this repack, and is never written to. Choose another DEST.")
    source = StoredDatasets(datasets, where, shuffle, by_shape)
    return convert(source, dest, storage_options=storage_options, **options)
