"""Stored tensors as torch's, for a user's function. Importing this imports torch."""

import numpy as np
import torch

from wds_tools.format.tensors import RawTensor


def to_torch(tensor: RawTensor) -> torch.Tensor:
    """A copy, which may be changed in place."""
    integers = np.array(tensor.bits, order="C").view(f"<i{tensor.dtype.width}")
    return torch.from_numpy(integers).view(getattr(torch, tensor.dtype.name))
