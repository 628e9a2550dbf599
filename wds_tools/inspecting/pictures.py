"""A tensor as a picture: a row for each channel, a column for each moment."""

import struct
import zlib

import numpy as np

from wds_tools.format.tensors import DTYPES_BY_NAME, RawTensor

CHANNELS, MOMENTS = 4, 12
_TILE = 96


def _floats(tensor: RawTensor) -> np.ndarray:
    bits, label = np.ascontiguousarray(tensor.bits), tensor.dtype.label
    if label == "BF16":
        return (bits.astype("<u4") << 16).view("<f4")
    if label.startswith("F8") or label == "F4":  # sign and magnitude rank the values, which is enough to look at
        return np.where(bits & 0x80, -1.0, 1.0) * (bits & 0x7F)
    name = next(name for name, dtype in DTYPES_BY_NAME.items() if dtype == tensor.dtype)
    return np.real(bits.view(name)).astype(np.float32)


def _tiles(tensor: RawTensor, time_axis: int | None) -> RawTensor:
    """[channels, moments, height, width]. Without a time axis, axis 1 of four is taken for one."""
    bits = tensor.bits if time_axis is None or tensor.bits.ndim < 4 else np.moveaxis(tensor.bits, time_axis, -3)
    bits = bits[(0,) * max(bits.ndim - 4, 0)]
    bits = bits[:, None] if bits.ndim == 3 else bits.reshape((1,) * (4 - bits.ndim) + bits.shape)
    moments = np.unique(np.linspace(0, bits.shape[1] - 1, MOMENTS).round().astype(int))
    rows, columns = (-(-size // _TILE) for size in bits.shape[2:])
    return RawTensor(tensor.dtype, bits[:CHANNELS, moments, ::rows, ::columns])


def picture(tensor: RawTensor, time_axis: int | None) -> bytes:
    """A PNG: blue below each channel's median, orange above, magenta where a value is not finite."""
    with np.errstate(all="ignore"):
        values = _floats(_tiles(tensor, time_axis)).astype(np.float64)
        finite = np.isfinite(values)
        values = np.where(finite, values, 0)
        values -= np.median(values, axis=(1, 2, 3), keepdims=True)
        values = np.clip(
            values / np.maximum(np.percentile(abs(values), 99, axis=(1, 2, 3), keepdims=True), 1e-30), -1, 1
        )
    ends = np.where(values[..., None] < 0, (33, 102, 172), (217, 95, 2))
    colours = np.where(finite[..., None], 247 + abs(values[..., None]) * (ends - 247), (255, 0, 255)).astype(np.uint8)
    framed = np.pad(colours, ((0, 0), (0, 0), (0, 1), (0, 1), (0, 0)), constant_values=255)
    image = framed.transpose(0, 2, 1, 3, 4).reshape(len(framed) * framed.shape[2], -1)

    def chunk(kind: bytes, data: bytes) -> bytes:
        return struct.pack(">I", len(data)) + kind + data + struct.pack(">I", zlib.crc32(kind + data))

    header = struct.pack(">IIBBBBB", image.shape[1] // 3, len(image), 8, 2, 0, 0, 0)
    rows = zlib.compress(np.pad(image, ((0, 0), (1, 0))).tobytes())
    return b"\x89PNG\r\n\x1a\n" + chunk(b"IHDR", header) + chunk(b"IDAT", rows) + chunk(b"IEND", b"")
