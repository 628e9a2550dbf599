"""Tensors as plain bits, so that bfloat16 and float8 need no torch, and their safetensors form."""

import json
import math
import struct
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np

from wds_tools.errors import DataError

MAX_AXES = 32
MAX_HEADER_BYTES = 100_000_000  # the safetensors library's own limit
SHRUNK_MARK = "<"  # in a type's text, between the stored type and the original one
_CARRIERS = {width: np.dtype(f"<u{width}") for width in (1, 2, 4, 8)}


class Dtype(NamedTuple):
    label: str  # safetensors' name
    name: str  # torch's name
    width: int

    @property
    def bits(self) -> np.dtype:
        """The NumPy type that carries these values untouched."""
        return _CARRIERS[self.width]


# In the order in which the safetensors library lays tensors out. Widest first keeps each one aligned.
DTYPES = {
    label: Dtype(label, name, width)
    for label, name, width in [
        ("U64", "uint64", 8),
        ("I64", "int64", 8),
        ("F64", "float64", 8),
        ("C64", "complex64", 8),
        ("F32", "float32", 4),
        ("U32", "uint32", 4),
        ("I32", "int32", 4),
        ("BF16", "bfloat16", 2),
        ("F16", "float16", 2),
        ("U16", "uint16", 2),
        ("I16", "int16", 2),
        ("F8_E5M2FNUZ", "float8_e5m2fnuz", 1),
        ("F8_E4M3FNUZ", "float8_e4m3fnuz", 1),
        ("F8_E8M0", "float8_e8m0fnu", 1),
        ("F8_E4M3", "float8_e4m3fn", 1),
        ("F8_E5M2", "float8_e5m2", 1),
        ("I8", "int8", 1),
        ("U8", "uint8", 1),
        ("F4", "float4_e2m1fn_x2", 1),  # two values a byte: headers count values, torch and we count bytes
        ("BOOL", "bool", 1),
    ]
}
DTYPES_BY_NAME = {dtype.name: dtype for dtype in DTYPES.values()}
_RANKS = {label: rank for rank, label in enumerate(DTYPES)}


class TensorType(NamedTuple):
    dtype: Dtype
    shape: tuple[int, ...]

    @property
    def size(self) -> int:
        return math.prod(self.shape) * self.dtype.width

    def __str__(self) -> str:
        return f"{self.dtype.label}[{','.join(map(str, self.shape))}]"

    def shown(self) -> str:
        return f"{self.dtype.name} {list(self.shape)}"

    @property
    def stored(self) -> "TensorType":
        """The type of its bytes in the shard."""
        return self


class ShrunkType(TensorType):
    """The type that a tensor was given with. It is stored narrower, or without its last rows, or both."""

    _stored: TensorType

    def __new__(cls, original: TensorType, stored: TensorType) -> "ShrunkType":
        keeps_dtype = stored.dtype == original.dtype
        is_narrowed = original.dtype.label == "F32" and stored.dtype.label in ("BF16", "F16")
        keeps_axes = len(stored.shape) == len(original.shape) and stored.shape[1:] == original.shape[1:]
        if not (keeps_dtype or is_narrowed) or not keeps_axes or stored.shape[:1] > original.shape[:1]:
            raise ValueError(f"{original} cannot be stored as {stored}")
        shrunk = super().__new__(cls, *original)
        shrunk._stored = stored
        return shrunk

    def __reduce__(self) -> tuple[Any, ...]:
        return ShrunkType, (self.original, self._stored)

    @property
    def original(self) -> TensorType:
        return TensorType(*self)

    @property
    def stored(self) -> TensorType:
        return self._stored

    def __str__(self) -> str:
        return f"{self._stored}{SHRUNK_MARK}{self.original}"


class FortranType(TensorType):
    """Its first axis varies fastest in the stored bytes. Only an adopted `.npy` member can be like that."""

    def __str__(self) -> str:
        return f"{super().__str__()}F"


def tensor_type_of(dtype: np.dtype, shape: tuple[int, ...], *, is_fortran: bool) -> TensorType | None:
    """The type of a NumPy array's bytes as they lie. None unless they are little-endian numbers."""
    if dtype.name not in DTYPES_BY_NAME or dtype.byteorder == ">":
        return None
    return (FortranType if is_fortran else TensorType)(DTYPES_BY_NAME[dtype.name], shape)


@lru_cache(4096)
def parse_type(text: str) -> TensorType | None:
    """The inverse of `str(TensorType)`. None for an index's other types, such as `wav`."""
    stored_text, is_shrunk, original_text = text.partition(SHRUNK_MARK)
    if is_shrunk and SHRUNK_MARK not in original_text:
        stored, original = parse_type(stored_text), parse_type(original_text)
        if stored and original:
            return ShrunkType(original, stored)
    label, bracket, sizes = text.partition("[")
    if not bracket or label not in DTYPES:
        return None
    sizes, _, order = sizes.partition("]")
    shape = tuple(int(size) for size in sizes.split(",") if size)
    return (FortranType if order == "F" else TensorType)(DTYPES[label], shape)


def is_shape(shape: object) -> bool:
    return (
        isinstance(shape, list | tuple)
        and len(shape) <= MAX_AXES
        and all(type(size) is int and size >= 0 for size in shape)
        and math.prod(size or 1 for size in shape) < 1 << 59
    )


@lru_cache(256, typed=True)
def _dtype_named_by(numpy_or_torch: Any) -> Dtype | None:
    name = numpy_or_torch.name if isinstance(numpy_or_torch, np.dtype) else str(numpy_or_torch).removeprefix("torch.")
    return DTYPES_BY_NAME.get(name)


def _bits_of_torch(tensor: Any, dtype: Dtype) -> np.ndarray:
    try:
        return tensor.numpy().view(dtype.bits)
    except (TypeError, RuntimeError):  # NumPy lacks its dtype, or it is on a device or in a graph
        import torch  # already loaded: the caller has a tensor

        carrier = getattr(torch, f"int{8 * dtype.width}")
        return tensor.detach().cpu().resolve_conj().resolve_neg().view(carrier).numpy().view(dtype.bits)


def float32_bits(dtype: Dtype, bits: np.ndarray) -> np.ndarray:
    """The bits of bfloat16 or float16 values, widened."""
    if dtype.label == "F16":
        return bits.view(np.float16).astype(np.float32).view(np.uint32)
    wide = bits.astype(np.uint32)
    wide <<= np.uint32(16)
    return wide


@dataclass(slots=True)
class RawTensor:
    dtype: Dtype
    bits: np.ndarray
    original: TensorType | None = None  # if it has been shrunk

    @classmethod
    def from_buffer(cls, data: Any, kind: TensorType, offset: int = 0) -> "RawTensor":
        """A view of `data`, which it keeps alive."""
        if isinstance(kind, ShrunkType):
            stored = cls.from_buffer(data, kind.stored, offset)
            return cls(stored.dtype, stored.bits, kind.original)
        order: Any = "F" if isinstance(kind, FortranType) else "C"
        values = np.frombuffer(data, kind.dtype.bits, math.prod(kind.shape), offset)
        return cls(kind.dtype, values.reshape(kind.shape, order=order))

    @classmethod
    def of(cls, value: Any) -> "RawTensor":
        """The bits of a torch tensor or a NumPy array, copied only if they are on a device or byte-swapped."""
        if isinstance(value, RawTensor):
            return value
        if isinstance(value, np.ndarray | np.generic) and (dtype := _dtype_named_by(value.dtype)):
            array = np.asarray(value)
            if array.dtype.byteorder == ">":
                array = array.astype(array.dtype.newbyteorder("<"))
            return cls(dtype, array.view(dtype.bits))
        is_dense_torch = hasattr(value, "detach") and str(getattr(value, "layout", "")) == "torch.strided"
        if is_dense_torch and (dtype := _dtype_named_by(value.dtype)):
            return cls(dtype, _bits_of_torch(value, dtype))
        kind = getattr(value, "dtype", type(value).__name__)
        raise DataError(f"{kind} cannot be stored as a tensor. Give a dense tensor or array of a safetensors dtype.")

    @property
    def shape(self) -> tuple[int, ...]:
        return self.bits.shape

    @property
    def nbytes(self) -> int:
        return self.bits.nbytes

    @property
    def type(self) -> TensorType:
        return TensorType(self.dtype, self.bits.shape)

    @property
    def indexed_type(self) -> TensorType:
        return self.type if self.original is None else ShrunkType(self.original, self.type)

    def with_bits(self, bits: np.ndarray) -> "RawTensor":
        """Another stretch of the same tensor, of which no rows were trimmed."""
        return RawTensor(self.dtype, bits, self.original and TensorType(self.original.dtype, bits.shape))

    def restored(self) -> "RawTensor":
        """As it was before it was shrunk."""
        if self.original is None:
            return self
        dtype, shape = self.original
        bits = self.bits if dtype == self.dtype else float32_bits(self.dtype, self.bits)
        if bits.shape != shape:
            bits = np.concatenate([bits, np.zeros((shape[0] - len(bits), *shape[1:]), bits.dtype)])
        return RawTensor(dtype, bits)

    def cut(self, axis: int, start: int, stop: int) -> "RawTensor":
        index = [slice(None)] * self.bits.ndim
        index[axis] = slice(start, stop)
        return self.with_bits(self.bits[tuple(index)])

    def row(self, number: int) -> "RawTensor":
        return RawTensor(self.dtype, self.bits[number, ...])

    def data(self) -> memoryview:
        """The values in C order."""
        return self.bits.ravel().data.cast("B")


def place_in_header(name: str, tensor_type: TensorType) -> tuple[int, str]:
    """What safetensors sorts by: the widest values come first."""
    return _RANKS[tensor_type.dtype.label], name


def build_header(
    types: Mapping[str, TensorType], metadata: Mapping[str, str] | None = None
) -> tuple[bytes, tuple[str, ...]]:
    """A safetensors header, and the order in which the tensors must follow it.

    The library would copy every tensor to build a file; this lets them be written from where they lie.
    """
    return _header_of(tuple(types.items()), tuple((metadata or {}).items()))


@lru_cache(256)
def _header_of(
    tensors: tuple[tuple[str, TensorType], ...], metadata: tuple[tuple[str, str], ...]
) -> tuple[bytes, tuple[str, ...]]:
    types = dict(tensors)
    names = sorted(types, key=lambda name: place_in_header(name, types[name]))
    fields: dict[str, Any] = {"__metadata__": dict(metadata)} if metadata else {}
    offset = 0
    for name in names:
        dtype, shape = kind = types[name]
        counted = [*shape[:-1], 2 * shape[-1]] if dtype.label == "F4" else shape
        fields[name] = {"dtype": dtype.label, "shape": counted, "data_offsets": [offset, offset + kind.size]}
        offset += kind.size
    text = json.dumps(fields, separators=(",", ":"), ensure_ascii=False).encode()
    text += b" " * (-len(text) % 8)
    return struct.pack("<Q", len(text)) + text, tuple(names)


@dataclass(frozen=True)
class Header:
    """Tensors in the order of their bytes, each with its offset in the file."""

    tensors: dict[str, tuple[TensorType, int]]
    metadata: dict[str, str]


def read_header(read: Callable[[int], bytes], size: int) -> Header:
    """Parse the start of a safetensors file of `size` bytes, and check that its tensors fill the rest exactly."""
    if size < 8:
        raise DataError(f"{size} bytes are too few for a safetensors file")
    length = int.from_bytes(read(8), "little")
    if length > min(size - 8, MAX_HEADER_BYTES):
        raise DataError(f"it is cut off or not safetensors: the header claims {length:,} of its {size:,} bytes")
    try:
        fields = json.loads(read(length).decode())
    except (ValueError, RecursionError):
        fields = None
    if not isinstance(fields, dict):
        raise DataError("the safetensors header is not a JSON object")
    metadata = fields.pop("__metadata__", None) or {}
    if not isinstance(metadata, dict) or not all(isinstance(value, str) for value in metadata.values()):
        raise DataError("the safetensors header's __metadata__ must map text to text")
    placed = sorted(((*_parse_field(name, field), name) for name, field in fields.items()), key=lambda each: each[:2])
    tensors = {}
    end = 0
    for begin, stop, kind, name in placed:
        if begin != end:
            raise DataError(f"tensor {name} begins at byte {begin:,}, but the one before it ends at {end:,}")
        tensors[name] = (kind, 8 + length + begin)
        end = stop
    if 8 + length + end != size:
        fault = "is cut off" if size < 8 + length + end else "has stray bytes at its end"
        raise DataError(f"it {fault}: the header describes {8 + length + end:,} bytes, but there are {size:,}")
    return Header(tensors, dict(sorted(metadata.items())))


def _parse_field(name: str, field: Any) -> tuple[int, int, TensorType]:
    match field:
        case {"dtype": str(label), "shape": list(shape), "data_offsets": [int(begin), int(end)]} if is_shape(shape):
            if label not in DTYPES:
                raise DataError(f"tensor {name} has dtype {label}, which torch cannot hold")
            if label == "F4":
                if not shape or shape[-1] % 2:
                    raise DataError(f"tensor {name} is F4, so its last axis must be even, but its shape is {shape}")
                shape = [*shape[:-1], shape[-1] // 2]
            kind = TensorType(DTYPES[label], tuple(shape))
            if end - begin != kind.size:
                raise DataError(f"tensor {name} has {end - begin:,} bytes, but {kind.shown()} needs {kind.size:,}")
            return begin, end, kind
    raise DataError(f"tensor {name} has no usable dtype, shape and data_offsets in the safetensors header")
