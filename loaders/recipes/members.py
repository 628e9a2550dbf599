"""The recipe of adopted tars."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import numpy as np
from webdataset import autodecode

from loaders.order.draws import Draws
from loaders.planning.field import Field
from loaders.recipes.base import Examples, Index, with_stored_tensors
from loaders.recipes.decoding import decode
from loaders.recipes.recipe import Recipe
from wds_tools.dataset.table import Table
from wds_tools.errors import DataError
from wds_tools.format.members import member_value, unzipped

# Named one by one, so that no handler that unpickles, today's or a later release's, is ever called.
_LEFT_TO_WEBDATASET = ("ten", "tb", "mp", "msg", "cbor")


def decode_member(view: memoryview, member_name: str) -> Any:
    data, name = unzipped(bytes(view), member_name.lower())
    extension = name.rpartition(".")[2]
    if extension == "safetensors":
        return decode(name, data)
    if extension not in _LEFT_TO_WEBDATASET:
        return member_value(data, extension)
    try:
        return autodecode.basichandlers(name, data)
    except Exception:  # its library is missing, or the extension means something else here; validate checks neither
        return data


def member_field(table: Table, rows: np.ndarray, name: str) -> Field:
    return Field(table, rows, name, optional=True, decode=decode_member)


def check_adopted_tensors(index: Index, names: Iterable[str], clips: np.ndarray) -> None:
    """Refuse to read as tensors what was not indexed as such."""
    table = index.table
    if not index.has_adopted_columns:
        raise ValueError("These tars were adopted as whole members. For tensors, run shardify index with --columns.")
    for name in names:
        is_encoded = table.is_encoded(name, clips)
        if is_encoded.any():
            raise DataError(
                f"The {name} of clip {table.ids(clips[[is_encoded.argmax()]])[0]} is not an array of little-endian "
                "numbers, as those of other clips are. Leave it out with shardify drop --clips."
            )


@dataclass(frozen=True)
class Members(Recipe):
    """A list for each kind of member, decoded; None where a sample lacks it. Images and pickles stay bytes."""

    def examples(self, index: Index, clips: np.ndarray) -> Examples:
        return Examples(clips)

    def plan(self, index: Index, examples: Examples, draw: Draws) -> dict[str, Any]:
        members = {name: member_field(index.table, examples.clip, name) for name in index.table.tensors}
        return with_stored_tensors({}, members)
