"""Running means and spreads, which stay exact to float64 however many values pass and however far from 0 they lie."""

import numpy as np

from wds_tools.format.tensors import RawTensor, float32_bits

_VALUES_AT_ONCE = 1 << 16  # as float64 they fit a core's own cache
_LONGEST_PRODUCT = 8192


def as_numbers(tensor: RawTensor) -> np.ndarray:
    if tensor.dtype.label in ("BF16", "F16"):
        return float32_bits(tensor.dtype, tensor.bits).view(np.float32)
    if tensor.dtype.label.startswith("F8"):
        from wds_tools.format.to_torch import to_torch

        return to_torch(tensor).float().numpy()
    if tensor.dtype.label in ("C64", "F4"):
        raise ValueError(f"There are no statistics of {tensor.dtype.name}.")
    return tensor.bits.view(tensor.dtype.name)


class Moments:
    """The arrays have a value for each of `size` rows."""

    def __init__(self, size: int) -> None:
        self.count = 0
        self.mean = np.zeros(size)
        self.squares = np.zeros(size)  # summed, of the distances from the mean
        self.min = np.full(size, np.inf)
        self.max = np.full(size, -np.inf)

    def add(self, values: np.ndarray) -> None:
        """`values` has those rows, and any number of columns."""
        rows, columns = values.shape
        centre = self._centre(values)
        is_off_centre = centre.any()
        sums = np.zeros(rows)
        squares = np.zeros(rows)
        width = min(max(_VALUES_AT_ONCE // rows, 64), _LONGEST_PRODUCT)
        ones = np.ones((min(width, columns), 1))
        with np.errstate(all="ignore"):
            for start in range(0, columns, width):
                piece = values[:, start : start + width].astype(np.float64, order="C")
                if is_off_centre:
                    piece -= centre[:, None]
                # A product for each row is the quickest way, and too small for BLAS to start threads.
                sums += (piece[:, None] @ ones[: piece.shape[1]]).ravel()
                squares += (piece[:, None] @ piece[:, :, None]).ravel()
            own = Moments(rows)
            own.count = columns
            own.mean = centre + sums / columns
            own.squares = np.maximum(squares - sums * sums / columns, 0)
            own.min = values.min(axis=1).astype(np.float64)
            own.max = values.max(axis=1).astype(np.float64)
        self.merge(own)

    def _centre(self, values: np.ndarray) -> np.ndarray:
        """What to subtract before squaring, lest the spread be lost to rounding. That is nothing for a mean near 0."""
        if not self.count:
            return np.asarray(values[:, :256].mean(axis=1, dtype=np.float64))
        is_near_zero = (self.mean * self.mean * self.count <= 100 * self.squares).all()
        return np.zeros_like(self.mean) if is_near_zero else self.mean

    def merge(self, other: "Moments") -> None:
        if not other.count:
            return
        count = self.count + other.count
        with np.errstate(all="ignore"):
            distance = other.mean - self.mean
            self.squares = self.squares + other.squares + distance * distance * (self.count * other.count / count)
            self.mean = self.mean + distance * (other.count / count)
        self.min = np.minimum(self.min, other.min)
        self.max = np.maximum(self.max, other.max)
        self.count = count
