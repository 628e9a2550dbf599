"""`repack`: the converter, with datasets as its source."""

import os
from collections.abc import Sequence
from typing import Any

from wds_tools.converting.run import convert
from wds_tools.dataset.opened import open_dataset
from wds_tools.sources.datasets import StoredDatasets
from wds_tools.sources.mapped import MapFunction, MappedDatasets
from wds_tools.storage import Location, StorageOptions, open_store
from wds_tools.writing.summary import Summary


def repack(
    sources: Location | Sequence[Location],
    dest: Location,
    *,
    where: Sequence[Any] | None = None,
    shuffle: int | None = None,
    by_shape: bool = False,
    map: MapFunction | None = None,
    storage_options: StorageOptions = None,
    **options: Any,
) -> Summary:
    """Write the clips of one or more datasets as a new one, with their edits in its tars.

    Args:
        sources: One dataset or several, each a folder or a URL.
        dest: A new folder or URL.
        where: Keep only the clips that meet these conditions, such as `[("score", ">=", 0.5)]`.
        shuffle: A seed, to write the clips in a random order.
        by_shape: Store clips of one shape together, for `shuffle="blocks"` with buckets.
        map: A function that is given a whole clip's torch tensors and its metadata. It returns new ones as
            `(tensors, meta)`, or None to leave the clip out. It runs on the workers.
        storage_options: Settings for the store, as docs/storage.md lists them.
        options: Those of `convert`, such as `shrink` and `workers`.
    """
    locations = [sources] if isinstance(sources, str | os.PathLike) else list(sources)
    datasets = [open_dataset(location, storage_options=storage_options) for location in locations]
    places = [dataset.store.identity("") for dataset in datasets]
    store = open_store(dest, storage_options)
    if not places or len(set(places)) < len(places):
        raise ValueError("Name one dataset or more to repack, and each only once.")
    if store.identity("") in places:
        raise ValueError(f"{store.url} is an input of this repack, and is never written to. Choose another DEST.")
    if map is None:
        source = StoredDatasets(datasets, where, shuffle, by_shape)
    elif options.get("append"):
        raise ValueError("append cannot tell which clips map has already given. Map the new clips apart, and merge.")
    else:
        source = MappedDatasets(map, datasets, where, shuffle, by_shape)
    return convert(source, dest, storage_options=storage_options, **options)
