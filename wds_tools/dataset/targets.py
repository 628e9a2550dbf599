"""Telling what a TARGET is: one of our datasets, or tars."""

import os
import re

from wds_tools.dataset.opened import Dataset, open_dataset
from wds_tools.errors import DataError, MissingFileError
from wds_tools.format.files import MANIFEST
from wds_tools.storage import Location, StorageOptions, expand, open_store, scheme_of, split_file
from wds_tools.storage.base import redact

_TARS = (".tar", ".tar.gz", ".tgz")


def open_target(target: Location, options: StorageOptions) -> Dataset | list[str]:
    """A folder without a manifest stands for the tars under it, unless it is plainly an unfinished dataset of ours."""
    text = os.fspath(target)
    if redact(text).endswith(f"/{MANIFEST}") or text == MANIFEST:
        text = split_file(text)[0]
    names_files = os.path.isfile(text) or redact(text).endswith(_TARS) or re.search(r"[*[{]", redact(text))
    if names_files and not _is_folder(text, options):
        return expand(text, options)
    try:
        return open_dataset(text, storage_options=options)
    except MissingFileError as missing:
        store = open_store(text, options)
        try:
            paths = sorted(store.list())
        except ValueError:
            raise missing from None
        tars = [path for path in paths if path.endswith(_TARS) and not os.path.basename(path).startswith(".")]
        if not tars or any(re.match(r"\.work/|index/.*\.parquet", path) for path in paths):
            raise
        return list(map(store.name, tars))


def _is_folder(location: str, options: StorageOptions) -> bool:
    """Whether what looks like a pattern is the name of a folder, as `latents[v2]` may be."""
    if not scheme_of(location):
        return os.path.isdir(location)
    if "[" not in location or redact(location).endswith(_TARS):
        return False
    try:
        return open_store(location, options).exists(MANIFEST)
    except DataError:
        return False
