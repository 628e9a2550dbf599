"""A few clips of a dataset, each with its caption and a picture of its main tensor."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from wds_tools.dataset.clips import ClipReader, restored
from wds_tools.dataset.opened import Dataset
from wds_tools.dataset.table import Table
from wds_tools.inspecting.pictures import picture

_CLIPS = 3
_LARGEST_CLIP_BYTES = 512 << 20
_LONGEST_CAPTION = 600
_CAPTION_COLUMNS = ("caption", "text", "prompt", "txt")


class Figure(NamedTuple):
    clip: str
    caption: str
    tensor: str = ""  # the name and the type of the one in the picture
    png: bytes = b""


def figures(dataset: Dataset) -> Iterator[Figure]:
    table = dataset.table(dataset.splits[0])
    rows = np.unique(np.linspace(0, len(table) - 1, _CLIPS).astype(int))
    for row, clip in zip(rows.tolist(), table.ids(rows), strict=True):
        yield Figure(clip, _caption(dataset, table, row), *_picture(dataset, table, row))


def _caption(dataset: Dataset, table: Table, row: int) -> str:
    """The clip's own, or else that of a shared row which it refers to."""
    (meta,) = table.meta([row])
    candidates = [meta]
    for column, target in table.info.references.items():
        if meta[column] not in (None, []):
            candidates += dataset.table(target).meta(np.ravel(meta[column])[:1])
    values = (each.get(column) for column in _CAPTION_COLUMNS for each in candidates)
    caption = next((value for value in values if value and isinstance(value, str)), "")
    return caption[:_LONGEST_CAPTION]


def _picture(dataset: Dataset, table: Table, row: int) -> tuple[str, bytes]:
    spans = (span for name in table.tensors for span in table.table_storing(name).spans(name, row))
    if sum(span.size for span in spans) > _LARGEST_CLIP_BYTES:
        return "", b""
    clip = restored(ClipReader(dataset, table).read(row))
    tensors = {name: tensor for name, tensor in clip.tensors.items() if tensor and tensor.bits.size}
    if not tensors:
        return "", b""
    if clip.time and clip.time[0].name in tensors:
        name, time_axis = clip.time[0].name, clip.time[0].axis
    else:
        name = max(tensors, key=lambda name: (tensors[name].bits.ndim, tensors[name].bits.size))
        time_axis = None
    return f"{name}, {tensors[name].type.shown()}", picture(tensors[name], time_axis)
