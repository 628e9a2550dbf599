"""A handler for webdataset's `decode`."""

import io
from typing import Any

import numpy as np
import torch

from loaders.assembly import torch_dtype
from wds_tools.format.tensors import read_header


def decode(key: str, data: bytes) -> dict[str, Any] | None:
    """Turn a `safetensors` member into a dict of tensors, and leave other members to the next handler.

    Use it as `wds.WebDataset(urls).decode(loaders.decode)`.
    """
    if key.rpartition(".")[2].lower() != "safetensors":
        return None
    tensors = {}
    for name, (kind, offset) in read_header(io.BytesIO(data).read, len(data)).tensors.items():
        dtype = torch_dtype(kind.dtype)
        own = np.frombuffer(data, np.uint8, kind.size, offset).copy()
        tensors[name] = (
            torch.frombuffer(own, dtype=dtype).view(kind.shape) if kind.size else torch.empty(kind.shape, dtype=dtype)
        )
    return tensors
