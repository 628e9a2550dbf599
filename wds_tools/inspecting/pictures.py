"""A tensor as a picture: a row of tiles for each channel, and a column for each moment."""

import math
import struct
import zlib

import numpy as np

from wds_tools.format.tensors import RawTensor, float32_bits

CHANNELS = 4
MOMENTS = 12
_TILE_PIXELS = 96
_BLUE = (33, 102, 172)
_ORANGE = (217, 95, 2)
_MAGENTA = (255, 0, 255)
_PALE = 247
_WHITE = 255


def picture(tensor: RawTensor, time_axis: int | None) -> bytes:
    """A PNG: blue below each channel's median, orange above, magenta where a value is not finite."""
    with np.errstate(all="ignore"):
        colours = _colours(_floats(_tiles(tensor, time_axis)))
    framed = np.pad(colours, ((0, 0), (0, 0), (0, 1), (0, 1), (0, 0)), constant_values=_WHITE)
    channels, moments, height, width, _ = framed.shape
    return _png(framed.swapaxes(1, 2).reshape(channels * height, moments * width, 3))


def _tiles(tensor: RawTensor, time_axis: int | None) -> RawTensor:
    """[channels, moments, height, width]. Without a time axis, axis 1 of four is taken for one."""
    bits = tensor.bits
    if time_axis is not None and bits.ndim >= 4:
        bits = np.moveaxis(bits, time_axis, -3)
    while bits.ndim > 4:
        bits = bits[0]
    if bits.ndim == 3:
        bits = bits[:, None]
    while bits.ndim < 4:
        bits = bits[None]
    _, steps, height, width = bits.shape
    moments = np.unique(np.linspace(0, steps - 1, MOMENTS).round().astype(int))
    row_step = math.ceil(height / _TILE_PIXELS)
    column_step = math.ceil(width / _TILE_PIXELS)
    return RawTensor(tensor.dtype, bits[:CHANNELS, moments, ::row_step, ::column_step])


def _floats(tensor: RawTensor) -> np.ndarray:
    bits = np.ascontiguousarray(tensor.bits)
    label = tensor.dtype.label
    if label == "BF16":
        values = float32_bits(tensor.dtype, bits).view(np.float32)
    elif label.startswith("F8") or label == "F4":  # sign and magnitude rank the values, which is enough to look at
        values = np.where(bits & 0x80, -1.0, 1.0) * (bits & 0x7F)
    else:
        values = np.real(bits.view(tensor.dtype.name)).astype(np.float32)
    return values.astype(np.float64)


def _colours(values: np.ndarray) -> np.ndarray:
    """It gains a last axis of red, green and blue. Each channel has a scale of its own."""
    is_finite = np.isfinite(values)
    values = np.where(is_finite, values, 0)
    values -= np.median(values, axis=(1, 2, 3), keepdims=True)
    scale = np.percentile(abs(values), 99, axis=(1, 2, 3), keepdims=True)
    strength = np.clip(values / np.maximum(scale, 1e-30), -1, 1)[..., None]
    hue = np.where(strength < 0, _BLUE, _ORANGE)
    colours = _PALE + abs(strength) * (hue - _PALE)
    return np.where(is_finite[..., None], colours, _MAGENTA).astype(np.uint8)


def _png(image: np.ndarray) -> bytes:
    height, width, _ = image.shape
    header = struct.pack(">IIBBBBB", width, height, 8, 2, 0, 0, 0)  # 8 bits each of red, green and blue
    rows = np.pad(image.reshape(height, -1), ((0, 0), (1, 0)))  # each begins with a 0, for "no filter"
    chunks = _chunk(b"IHDR", header), _chunk(b"IDAT", zlib.compress(rows.tobytes())), _chunk(b"IEND", b"")
    return b"\x89PNG\r\n\x1a\n" + b"".join(chunks)


def _chunk(kind: bytes, data: bytes) -> bytes:
    return struct.pack(">I", len(data)) + kind + data + struct.pack(">I", zlib.crc32(kind + data))
