"""`--shrink` and `--cast`: storing tensors in fewer bytes. `RawTensor.restored` is the way back."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from wds_tools.errors import DataError
from wds_tools.format.clips import CheckedClip
from wds_tools.format.tensors import DTYPES, DTYPES_BY_NAME, Dtype, RawTensor, float32_bits

CastOption = Mapping[str, Any] | Sequence[str] | str | None
OPTIONS = ("shrink", "cast")  # of the manifest, which has them only if they are used

_FLOAT32, _BFLOAT16, _FLOAT16 = (DTYPES[label] for label in ("F32", "BF16", "F16"))
_TRIMMED_DTYPES = ("F64", "F32", "BF16", "F16")
_FIRST_LOOK = 256  # values, which show at once that most tensors cannot be narrowed


@dataclass(frozen=True)
class Shrinking:
    shrink: bool = False
    cast: dict[str, str] = field(default_factory=dict)  # by tensor, the name of its dtype

    @classmethod
    def given(cls, shrink: bool, cast: CastOption) -> "Shrinking":
        """From a user's arguments."""
        if not isinstance(cast, Mapping):
            texts = [cast] if isinstance(cast, str) else cast or ()
            cast = {name: dtype for name, _, dtype in (str(text).rpartition("=") for text in texts)}
        dtypes = {name: str(dtype).removeprefix("torch.") for name, dtype in sorted(cast.items())}
        for name, dtype in dtypes.items():
            if not name or dtype not in (_BFLOAT16.name, _FLOAT16.name):
                raise ValueError(f"--cast should look like video=bfloat16 or video=float16, got {name}={dtype}.")
        return cls(bool(shrink), dtypes)

    @classmethod
    def recorded(cls, options: Mapping[str, Any]) -> "Shrinking":
        return cls.given(options.get("shrink", False), options.get("cast"))

    def as_options(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in OPTIONS if getattr(self, name)}

    def __bool__(self) -> bool:
        return bool(self.shrink or self.cast)

    def apply(self, clip: CheckedClip) -> CheckedClip:
        """It changes the clip, and notes there the largest error of each cast."""
        if not self:
            return clip
        timed = {axis.name for axis in clip.time}
        for name, tensor in clip.tensors.items():
            clip.tensors[name] = self._shrunk(name, tensor.restored(), clip.cast_errors, is_timed=name in timed)
        return clip

    def _shrunk(self, name: str, given: RawTensor, errors: dict[str, float], *, is_timed: bool) -> RawTensor:
        tensor = given
        if self.shrink and not is_timed:
            tensor = _without_zero_rows(tensor)
        if name in self.cast:
            tensor, errors[name] = _cast(name, tensor, DTYPES_BY_NAME[self.cast[name]])
        elif self.shrink and tensor.dtype == _FLOAT32:
            tensor = _narrowed_exactly(tensor)
        if self.shrink and not is_timed and name in self.cast:  # tiny values may have become zeros
            tensor = _without_zero_rows(tensor)
        return given if tensor.type == given.type else RawTensor(tensor.dtype, tensor.bits, given.type)


def largest_errors(*by_tensor: Mapping[str, float]) -> dict[str, float]:
    names = sorted({name for errors in by_tensor for name in errors})
    return {name: max(errors.get(name, 0.0) for errors in by_tensor) for name in names}


def _without_zero_rows(tensor: RawTensor) -> RawTensor:
    bits = tensor.bits
    if tensor.dtype.label not in _TRIMMED_DTYPES or not bits.ndim or not bits.size:
        return tensor
    without_sign = bits.dtype.type(np.iinfo(bits.dtype).max >> 1)
    if np.bitwise_or.reduce(bits[-1:], axis=None) & without_sign:
        return tensor
    has_values = np.bitwise_or.reduce(bits.reshape(len(bits), -1), axis=1) & without_sign
    rows = int(np.flatnonzero(has_values).max(initial=-1)) + 1
    return RawTensor(tensor.dtype, bits[:rows])


def _low_bits_are_zero(bits: np.ndarray, count: int) -> bool:
    low = np.uint32((1 << count) - 1)
    if np.bitwise_or.reduce(bits.flat[:_FIRST_LOOK]) & low:
        return False
    return not np.bitwise_or.reduce(bits, axis=None) & low


def _high_halves(bits: np.ndarray) -> np.ndarray:
    halves = np.empty(bits.shape, np.uint16)
    return np.right_shift(bits, np.uint32(16), out=halves, casting="unsafe")


def _narrowed_exactly(tensor: RawTensor) -> RawTensor:
    bits = tensor.bits
    if _low_bits_are_zero(bits, 16):
        return RawTensor(_BFLOAT16, _high_halves(bits))
    if not _low_bits_are_zero(bits, 13):
        return tensor
    values = bits.view(np.float32)
    with np.errstate(all="ignore"):
        narrow = values.astype(np.float16)
        # A NaN equals nothing. That is as well, since processors and GPUs widen its bits in different ways.
        is_exact = np.array_equal(narrow.astype(np.float32), values)
    return RawTensor(_FLOAT16, narrow.view(np.uint16)) if is_exact else tensor


def _rounded_to_bfloat16(bits: np.ndarray) -> np.ndarray:
    """To the nearest, and of two to the even one."""
    odd = (bits >> np.uint32(16)) & np.uint32(1)
    rounded = _high_halves(bits + odd + np.uint32(0x7FFF))
    return np.where(np.isnan(bits.view(np.float32)), np.uint16(0x7FC0), rounded)


def _cast(name: str, tensor: RawTensor, dtype: Dtype) -> tuple[RawTensor, float]:
    """With the largest error."""
    if tensor.dtype == dtype:
        return tensor, 0.0
    if tensor.dtype != _FLOAT32:
        raise DataError(f"{name} is {tensor.dtype.name}, but --cast takes only float32. Leave it out of --cast")
    values = tensor.bits.view(np.float32)
    with np.errstate(all="ignore"):
        bits = _rounded_to_bfloat16(tensor.bits) if dtype == _BFLOAT16 else values.astype(np.float16).view(np.uint16)
        rounded = float32_bits(dtype, bits).view(np.float32)
        error = float(np.fmax.reduce(np.abs(rounded - values), axis=None, initial=0))
    if error == np.inf:
        largest = np.abs(values[np.isfinite(values)]).max()
        raise DataError(
            f"{name} has the value {largest:g}, which overflows {dtype.name}. Use --shrink, or another dtype"
        )
    return RawTensor(dtype, bits), error
