"""The recipe of adopted tars."""

import gzip
import io
from dataclasses import dataclass
from typing import Any

import numpy as np
from webdataset import autodecode

from loaders.order.draws import Draws
from loaders.planning.field import Field
from loaders.recipes.base import Examples, Index, with_stored_tensors
from loaders.recipes.decoding import decode

# Named one by one, so that no handler that unpickles, today's or a later release's, is ever called.
_SAFE = {
    "txt",
    "text",
    "transcript",
    "cls",
    "cls2",
    "index",
    "inx",
    "id",
    "json",
    "jsn",
    "ten",
    "tb",
    "mp",
    "msg",
    "cbor",
}
_MAX_UNZIPPED_BYTES = 1 << 30


def decode_member(view: memoryview, member_name: str) -> Any:
    data = bytes(view)
    name = member_name.lower()
    if name.endswith(".gz"):
        name = name.removesuffix(".gz")
        data = gzip.GzipFile(fileobj=io.BytesIO(data)).read(_MAX_UNZIPPED_BYTES + 1)
        if len(data) > _MAX_UNZIPPED_BYTES:
            raise ValueError(f"it unzips to more than {_MAX_UNZIPPED_BYTES >> 30} GiB")
    extension = name.rpartition(".")[2]
    if extension in ("npy", "npz"):
        arrays = np.load(io.BytesIO(data), allow_pickle=False)
        return arrays if isinstance(arrays, np.ndarray) else dict(arrays)
    if extension == "safetensors":
        return decode(name, data)
    return autodecode.basichandlers(name, data) if extension in _SAFE else data


@dataclass(frozen=True)
class Members:
    """A list for each kind of member, decoded; None where a sample lacks it. Images and pickles stay bytes."""

    def examples(self, index: Index, clips: np.ndarray) -> Examples:
        return Examples(clips)

    def plan(self, index: Index, examples: Examples, draw: Draws) -> dict[str, Any]:
        table, rows = index.table, examples.clip
        members = {name: Field(table, rows, name, optional=True, decode=decode_member) for name in table.tensors}
        return with_stored_tensors({}, members)
