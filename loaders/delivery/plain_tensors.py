"""Telling which of a batch's tensors can be moved as bytes. A user's stages may have given them any form."""

import torch


def is_plain(tensor: torch.Tensor) -> bool:
    """Whether its bytes, its dtype and its shape are all that there is to it."""
    if type(tensor) is not torch.Tensor or tensor.layout != torch.strided or not tensor.is_cpu:
        return False
    return not (tensor.is_quantized or tensor.is_nested or tensor.requires_grad or tensor.is_conj() or tensor.is_neg())
