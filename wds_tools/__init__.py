"""Bytes at rest: write, check and open WebDataset shards of latents. Never imports torch on its own."""

import importlib
from typing import TYPE_CHECKING, Any

from wds_tools.errors import DataError

if TYPE_CHECKING:
    from wds_tools.converting.run import convert
    from wds_tools.dataset.opened import open_dataset
    from wds_tools.editing.change import edit
    from wds_tools.editing.exporting import export
    from wds_tools.editing.repacking import repack
    from wds_tools.format.clips import Clip
    from wds_tools.format.timing import TimeAxis
    from wds_tools.inspecting.statistics import stats
    from wds_tools.joining import join_spans
    from wds_tools.sources.base import Entry, Source
    from wds_tools.validating.run import validate
    from wds_tools.writing.commit import abandon, commit
    from wds_tools.writing.writer import DatasetWriter

__all__ = [
    "Clip",
    "DataError",
    "DatasetWriter",
    "Entry",
    "Source",
    "TimeAxis",
    "abandon",
    "commit",
    "convert",
    "edit",
    "export",
    "join_spans",
    "open_dataset",
    "repack",
    "stats",
    "validate",
]

# Imported on first use, so that `shardify --help` does not wait for NumPy and Arrow.
_HOMES = {
    "Clip": "format.clips",
    "DatasetWriter": "writing.writer",
    "Entry": "sources.base",
    "Source": "sources.base",
    "TimeAxis": "format.timing",
    "abandon": "writing.commit",
    "commit": "writing.commit",
    "convert": "converting.run",
    "edit": "editing.change",
    "export": "editing.exporting",
    "join_spans": "joining",
    "open_dataset": "dataset.opened",
    "repack": "editing.repacking",
    "stats": "inspecting.statistics",
    "validate": "validating.run",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'wds_tools' has no attribute {name!r}")
    value = globals()[name] = getattr(importlib.import_module(f"wds_tools.{_HOMES[name]}"), name)
    return value


def __dir__() -> list[str]:
    return list(__all__)
