"""Finding the tensors in a batch, which a user's stages may have given any form."""

from collections.abc import Callable, Mapping
from typing import Any

import torch

_PLAIN_VALUES = {str, bytes, int, float, bool, type(None)}


def is_plain(tensor: torch.Tensor) -> bool:
    """Whether its bytes, its dtype and its shape are all that there is to it."""
    if type(tensor) is not torch.Tensor or tensor.layout != torch.strided or not tensor.is_cpu:
        return False
    return not (tensor.is_quantized or tensor.is_nested or tensor.requires_grad or tensor.is_conj() or tensor.is_neg())


def map_nested(item: Any, wanted: type | tuple[type, ...], function: Callable[[Any], Any]) -> Any:
    """`item`, with `function` applied to every `wanted` in its mappings, lists and tuples."""
    if type(item) in _PLAIN_VALUES:
        return item
    if isinstance(item, wanted):
        return function(item)
    if isinstance(item, Mapping):
        return {name: map_nested(value, wanted, function) for name, value in item.items()}
    if not isinstance(item, list | tuple):
        return item
    values = [map_nested(value, wanted, function) for value in item]
    is_named_tuple = hasattr(item, "_fields")
    return type(item)(*values) if is_named_tuple else type(item)(values)
