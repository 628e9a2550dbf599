"""Nested dicts and tuples as flat tensors and metadata, and a description from which they can be put together again.

The description is JSON. A node is `["dict", [[key, node], ...]]`, `["tuple" or "list", [node, ...]]`,
`["tensor", name]`, or `["value", name, type]` for a metadata column.
"""

import json
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from wds_tools.errors import DataError
from wds_tools.format.metadata import MAX_DEPTH, plain
from wds_tools.format.tensors import RawTensor

STRUCTURE = "__structure__"  # the metadata column. It is null for a clip that is a flat dict of tensors
BARE = "tensor"  # the name of an array that is all that its file holds
MAX_LEAVES = 4096
Node = list[Any]


def is_tensor(value: Any) -> bool:
    if isinstance(value, np.ndarray):
        return value.dtype.kind not in "SU"
    return isinstance(value, RawTensor) or hasattr(value, "detach")


@dataclass
class Flattened:
    tensors: dict[str, Any] = field(default_factory=dict)
    values: dict[str, Any] = field(default_factory=dict)

    def add(self, item: Any, path: tuple[str, ...] = ()) -> Node:
        """Take the leaves of `item`, and return its description."""
        if len(path) > MAX_DEPTH:
            raise DataError(f"it is nested more than {MAX_DEPTH} deep")
        if isinstance(item, Mapping):
            if odd := [key for key in item if type(key) not in (str, int)]:
                raise DataError(f"a dict has a {type(odd[0]).__name__} as a key. Use text or whole numbers")
            return ["dict", [[key, self.add(value, (*path, str(key)))] for key, value in item.items()]]
        if isinstance(item, list | tuple) and (not path or _has_parts(item, len(path))):
            nodes = [self.add(value, (*path, str(number))) for number, value in enumerate(item)]
            return ["tuple" if isinstance(item, tuple) else "list", nodes]
        name = ".".join(path) or BARE
        if name in self.tensors or name in self.values or name == STRUCTURE:
            raise DataError(f"it has the name {name} twice. Rename one")
        if len(self.tensors) + len(self.values) >= MAX_LEAVES:
            raise DataError(f"it has over {MAX_LEAVES:,} tensors and values. Stack them")
        if is_tensor(item):
            self.tensors[name] = item
            return ["tensor", name]
        try:
            self.values[name] = plain(item)
        except DataError as error:
            raise DataError(f"in {name}, {error}") from None
        return ["value", name, "tuple" if isinstance(item, tuple) else type(item).__name__]


def _has_parts(items: Any, depth: int) -> bool:
    """A list of plain values is one value, however long it is."""
    if depth > MAX_DEPTH:
        return True
    return any(
        is_tensor(item) or isinstance(item, Mapping) or isinstance(item, list | tuple) and _has_parts(item, depth + 1)
        for item in items
    )


def as_column(node: Node) -> dict[str, str]:
    """The metadata that keeps a description. A flat dict of tensors needs none."""
    is_flat = node[0] == "dict" and all(child == ["tensor", key] for key, child in node[1])
    return {} if is_flat else {STRUCTURE: json.dumps(node, separators=(",", ":"), ensure_ascii=False)}


def rebuilt(node: Node, leaf: Callable[[Node], Any], *, keeps: Callable[[Node], bool], tuples: bool = True) -> Any:
    """The nesting of `node` around what `leaf` gives. A dict loses the leaves that `keeps` refuses."""

    def build(each: Node) -> Any:
        if each[0] == "dict":
            return {key: build(child) for key, child in each[1] if not _is_leaf(child) or keeps(child)}
        if _is_leaf(each):
            return leaf(each) if keeps(each) else None
        items = list(map(build, each[1]))
        return tuple(items) if tuples and each[0] == "tuple" else items

    return build(node)


def _is_leaf(node: Node) -> bool:
    return node[0] in ("tensor", "value")


def leaves(node: Node) -> Iterator[Node]:
    if _is_leaf(node):
        yield node
        return
    for child in node[1]:
        yield from leaves(child[1] if node[0] == "dict" else child)
