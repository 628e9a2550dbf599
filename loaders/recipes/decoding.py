"""A handler for webdataset's `decode`."""

import io
from typing import Any

import numpy as np

from loaders.planning.dtypes import as_tensor, torch_dtype
from wds_tools.format.tensors import read_header


def decode(key: str, data: bytes) -> dict[str, Any] | None:
    """A handler for stock webdataset, as in `wds.WebDataset(urls).decode(loaders.decode)`.

    Args:
        key: A member's name. Only `safetensors` members are decoded, each into a dict of tensors.
        data: Its bytes.
    """
    if key.rpartition(".")[2].lower() != "safetensors":
        return None
    header = read_header(io.BytesIO(data).read, len(data))
    tensors = {}
    for name, (tensor_type, offset) in header.tensors.items():
        own_bytes = np.frombuffer(data, np.uint8, tensor_type.size, offset).copy()
        tensors[name] = as_tensor(own_bytes, torch_dtype(tensor_type.dtype), tensor_type.shape)
    return tensors
