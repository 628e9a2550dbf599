"""safetensors files. Their headers are checked against their sizes before anything is trusted."""

import io
from functools import cached_property
from typing import BinaryIO

import numpy as np

from wds_tools.errors import DataError, StoreError
from wds_tools.format.tensors import Header, RawTensor, TensorType, read_header
from wds_tools.sources.files import SourcePath, file_data, open_file, size_and_stamp
from wds_tools.sources.remote_paths import RemotePath

TENSOR_EXTENSIONS = ("safetensors", "npy", "npz", "pt", "pth")  # of every kind of tensor file that some layout reads
TENSOR_SUFFIXES = tuple(f".{extension}" for extension in TENSOR_EXTENSIONS)


class TensorFile:
    """A safetensors file whose header agrees with its size."""

    def __init__(self, path: SourcePath) -> None:
        self.path = path
        with open_file(path) as file:
            self.size = file.seek(0, io.SEEK_END)
            file.seek(0)
            header = self._header(file)
        self.metadata = header.metadata
        self._places = header.tensors
        self.shapes = {name: kind.shape for name, (kind, _) in header.tensors.items()}

    def _header(self, file: BinaryIO) -> Header:
        try:
            return read_header(file.read, self.size)
        except StoreError:
            raise
        except DataError as error:
            raise DataError(f"{self.path}: {error}. Write or copy the file again") from None

    @cached_property
    def stamp(self) -> str:
        return size_and_stamp(self.path)[1]

    def need(self, name: str, axes: int | None = None) -> tuple[int, ...]:
        if name not in self.shapes:
            raise DataError(f"{self.path}: there is no tensor {name}, only: {', '.join(self.shapes) or 'nothing'}")
        if len(self.shapes[name]) < (axes or 0):
            raise DataError(f"{self.path}: {name} has shape {list(self.shapes[name])}, but needs {axes} axes or more")
        return self.shapes[name]

    @cached_property
    def _whole(self) -> dict[str, RawTensor]:
        data = file_data(self.path)
        if len(data) != self.size:
            raise DataError(f"{self.path}: it changed while it was being read. Run this again once it is complete")
        return {name: RawTensor.from_buffer(data, kind, offset) for name, (kind, offset) in self._places.items()}

    def tensors(self) -> dict[str, RawTensor]:
        """On a disk they are views of the mapped file, so nothing is read until it is used."""
        return dict(self._whole)

    def outlines(self) -> dict[str, RawTensor]:
        """Stand-ins with the tensors' types, for which nothing is read."""
        zeros = {name: np.zeros((), kind.dtype.bits) for name, (kind, _) in self._places.items()}
        return {
            name: RawTensor(kind.dtype, np.broadcast_to(zeros[name], kind.shape))
            for name, (kind, _) in self._places.items()
        }

    def row(self, name: str, number: int) -> RawTensor:
        """From a store, only that row is fetched."""
        if not isinstance(self.path, RemotePath):
            return self._whole[name].row(number)
        (dtype, shape), offset = self._places[name]
        row_type = TensorType(dtype, shape[1:])
        store, path = self.path.located()
        return RawTensor.from_buffer(store.read_range(path, offset + number * row_type.size, row_type.size), row_type)
