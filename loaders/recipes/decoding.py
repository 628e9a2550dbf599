"""A handler for webdataset's `decode`."""

import io
from typing import Any

import numpy as np

from loaders.planning.dtypes import as_tensor, torch_dtype
from wds_tools.format.tensors import read_header


def decode(key: str, data: bytes) -> dict[str, Any] | None:
    """Turn a `safetensors` member into a dict of tensors, and leave other members to the next handler.

    Use it as `wds.WebDataset(urls).decode(loaders.decode)`.
    """
    if key.rpartition(".")[2].lower() != "safetensors":
        return None
    header = read_header(io.BytesIO(data).read, len(data))
    tensors = {}
    for name, (tensor_type, offset) in header.tensors.items():
        own_bytes = np.frombuffer(data, np.uint8, tensor_type.size, offset).copy()
        tensors[name] = as_tensor(own_bytes, torch_dtype(tensor_type.dtype), tensor_type.shape)
    return tensors
