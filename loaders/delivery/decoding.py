"""Decoding the members of an Encoded output, such as audio, and stacking the results."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import torch

from loaders.delivery.buffers import BufferPool
from loaders.planning.dtypes import as_tensor, pad_bits
from loaders.planning.field import mask_and_length
from loaders.planning.lists import listed
from loaders.planning.outputs import Encoded
from wds_tools.errors import DataError


class Decoding:
    """Run every task, on any threads, and then take the results."""

    def __init__(self, name: str, encoded: Encoded, data: np.ndarray) -> None:
        self._name = name
        self._encoded = encoded
        self._data = data
        self._values: list[Any] = [None] * encoded.count

    def tasks(self, threads: int) -> list[Callable[[], None]]:
        members = range(len(self._encoded.samples))
        return [partial(self._decode, members[first::threads]) for first in members[:threads]]

    def _decode(self, members: range) -> None:
        encoded, field = self._encoded, self._encoded.field
        types = field.table.stored(field.tensor).types
        for member in members:
            sample = encoded.samples.item(member)
            extension = types.text(types.codes.item(sample))
            data = self._data[encoded.offsets[member] :][: encoded.sizes[member]]
            try:
                self._values[encoded.examples[member]] = encoded.decode(data.data, extension)
            except DataError as error:
                raise type(error)(f"Reading {field.table.describe(field.tensor, sample)}: {error}") from None
            except MemoryError:  # the member may be fine
                raise
            except Exception as error:
                problem = f"it cannot be decoded as {extension}: {error}"
                raise DataError(f"Reading {field.table.describe(field.tensor, sample)}: {problem}") from error

    def results(self, pool: BufferPool) -> dict[str, Any]:
        """The field's keys of the batch: a list, or with `pad_to` one padded tensor."""
        field = self._encoded.field
        if not field.pad_to:
            return {self._name: self._values}
        model = next((value for value in self._values if value is not None), np.empty(0, np.float32))
        arrays = [model[:0] if value is None else value for value in self._values]
        if field.as_list:
            return self._listed([array[: field.pad_to[0]] for array in arrays], pool)
        length = field.pad_to[0] or max(map(len, arrays))
        shape = (len(arrays), length, *model.shape[1:])
        dtype = getattr(torch, model.dtype.name)

        buffer = pool.take(int(np.prod(shape)) * model.itemsize)
        for target, array in zip(buffer.view(model.dtype).reshape(shape), arrays, strict=True):
            target[: len(array)] = array[:length]
            if len(array) < length:
                padding = target[len(array) :].view(f"i{model.itemsize}")
                padding[...] = pad_bits(field.pad_value, dtype, self._name)
        lengths = np.minimum([len(array) for array in arrays], length)
        return {self._name: as_tensor(buffer, dtype, shape)} | mask_and_length(field, lengths, length)

    def _listed(self, arrays: list[np.ndarray], pool: BufferPool) -> dict[str, Any]:
        count = sum(array.size for array in arrays)
        buffer = pool.take(count * arrays[0].itemsize)
        np.concatenate(arrays, axis=None, out=buffer.view(arrays[0].dtype))
        values = as_tensor(buffer, getattr(torch, arrays[0].dtype.name), (count,))
        results: dict[str, Any] = {self._name: listed(values, [array.shape for array in arrays])}
        if self._encoded.field.length:
            results[self._encoded.field.length] = torch.tensor(list(map(len, arrays)))
        return results
