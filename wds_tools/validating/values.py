"""Suspect values, told from their bits so that bfloat16 and float8 need no torch; and shapes that stand out."""

import re
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field

import numpy as np

from wds_tools.format.tensors import Dtype, TensorType
from wds_tools.units import counted, some
from wds_tools.validating.report import Fault

# The bits of infinity. With the sign cleared, anything greater is NaN.
_INFINITY = {"F64": 0x7FF << 52, "F32": 0xFF << 23, "C64": 0xFF << 23, "F16": 0x7C00, "BF16": 0x7F80, "F8_E5M2": 0x7C}
# These have no infinity, and one pattern for NaN: (mask, pattern).
_ONLY_NAN = {"F8_E4M3": (0x7F, 0x7F), "F8_E4M3FNUZ": (0xFF, 0x80), "F8_E5M2FNUZ": (0xFF, 0x80), "F8_E8M0": (0xFF, 0xFF)}
_NEARLY_ALL = 0.85


def is_zero_by_design(tensor: str) -> bool:
    """FLUX gives every token of a text the position 0."""
    return tensor.rpartition(".")[2] in ("txt_ids", "text_ids")


def may_be_zero(tensor: str) -> bool:
    """Floats that are all zero for good reason: masks, ids, a crop at the origin, or the glyphs of no quoted text."""
    return bool(re.search(r"mask|_ids$|crop|byt5", tensor))


class ValueCheck:
    """Takes one tensor's bytes, in pieces that hold whole values."""

    def __init__(self, dtype: Dtype) -> None:
        self._label = dtype.label
        self._bits = np.dtype("<u4" if dtype.label == "C64" else dtype.bits)
        self.is_float = dtype.label in _INFINITY or dtype.label in _ONLY_NAN
        self.count = self.nans = self.infinities = 0
        self.all_zero = True

    def add(self, data: bytes) -> None:
        bits = np.frombuffer(data, self._bits)
        self.count += len(bits)
        if self._label in _INFINITY:
            all_but_sign = (1 << (8 * bits.itemsize - 1)) - 1
            bits = bits & bits.dtype.type(all_but_sign)
            infinity = _INFINITY[self._label]
            if bits.max() >= infinity:
                self.nans += int((bits > infinity).sum())
                self.infinities += int((bits == infinity).sum())
        elif self._label in _ONLY_NAN:
            mask, pattern = _ONLY_NAN[self._label]
            bits = bits & np.uint8(mask)
            self.nans += int((bits == pattern).sum())
        self.all_zero = self.all_zero and not bits.any()

    def problem(self) -> str:
        found = [f"{count:,} {what}" for what, count in (("NaN", self.nans), ("Inf", self.infinities)) if count]
        if found:
            return f"has {' and '.join(found)} among {self.count:,} values"
        return "is all zero" if self.all_zero and self.count > 1 else ""


@dataclass
class TypeCensus:
    """How many samples have each type of each tensor, and a few of them. A time axis counts as length -1."""

    counts: Counter[tuple[str, TensorType]] = field(default_factory=Counter)
    places: dict[tuple[str, TensorType], list[tuple[str, str]]] = field(default_factory=dict)

    def add(self, name: str, kind: TensorType, shard: str, key: str) -> None:
        self.counts[name, kind] += 1
        if self.counts[name, kind] <= 3:
            self.places.setdefault((name, kind), []).append((shard, key))

    def merge(self, other: "TypeCensus") -> None:
        self.counts += other.counts
        for each, places in other.places.items():
            self.places[each] = sorted(self.places.get(each, []) + places)[:3]

    def by_tensor(self) -> dict[str, Counter[TensorType]]:
        found: dict[str, Counter[TensorType]] = {}
        for (name, kind), count in self.counts.items():
            found.setdefault(name, Counter())[kind] = count
        return found

    def oddities(self) -> Iterator[Fault]:
        """Axis by axis, so that a text's varying length does not hide its wrong width."""
        for name, kinds in self.by_tensor().items():
            tally: Counter[tuple[object, ...]] = Counter()
            for kind, count in kinds.items():
                tally.update(dict.fromkeys(_traits(kind), count))
            usual = {trait for trait, count in tally.items() if count >= _NEARLY_ALL * kinds.total()}
            for kind, count in kinds.items():
                if not usual <= set(_traits(kind)):
                    yield self._oddity(name, kind, count, commonest=kinds.most_common(1)[0][0])

    def _oddity(self, name: str, odd: TensorType, count: int, commonest: TensorType) -> Fault:
        (shard, key), *others = self.places[name, odd]
        problem = f"{name} is {show(odd)} in {counted(count, 'sample')}"
        if others:
            problem += f" (also {some([other_key for _, other_key in others])})"
        problem += f", unlike nearly all others, such as {show(commonest)}"
        return Fault(shard, key, problem, "Is it stale?", warning=True)


def _traits(kind: TensorType) -> list[tuple[object, ...]]:
    return [("dtype", kind.dtype), ("axes", len(kind.shape)), *enumerate(kind.shape)]


def show(kind: TensorType) -> str:
    return kind.shown().replace("-1", "T")
