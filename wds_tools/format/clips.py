"""A clip's content, and how it is cut into samples."""

from bisect import insort
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import lru_cache
from typing import Any, NamedTuple

from wds_tools.errors import DataError
from wds_tools.format.index import AUDIO
from wds_tools.format.metadata import plain
from wds_tools.format.tensors import MAX_AXES, RawTensor
from wds_tools.format.timing import TimeAxis

AUDIO_EXTENSIONS = ("wav", "flac", "mp3", "ogg", "opus", "aiff", "au", "caf", "w64", "nist")
# Smaller spans waste less of each read; larger ones waste less on tar headers and requests.
_SPAN_BYTES = 1 << 20
MAX_EMPTY_STEPS = 1 << 16


@dataclass(frozen=True, kw_only=True)
class Clip:
    """What a source reads for one entry.

    Args:
        tensors: torch tensors or NumPy arrays. None marks one that the layout declares but this clip lacks.
        time: The time axes, with that of the main tensor first.
        span: How many steps a sample holds. By default, about 1 MiB of them.
        audio: An extension and encoded bytes, which are stored as they are.
        meta: Metadata that only reading reveals, which is added to the entry's. If clips differ in its columns or
            types, some shards are written twice.
        id: An id that only reading reveals. It replaces the entry's, which still begins the keys of its samples.
    """

    tensors: Mapping[str, Any] = field(default_factory=dict)
    time: Sequence[TimeAxis] = ()
    span: int | None = None
    audio: tuple[str, bytes] | None = None
    meta: Mapping[str, Any] | None = None
    id: str | None = None


class Span(NamedTuple):
    start: int
    stop: int
    tensors: dict[str, RawTensor]


def check_steps(name: str, shape: Sequence[int], axis: int) -> None:
    """An empty tensor costs no bytes however long it is, but each of its spans would be a sample."""
    if 0 in shape and shape[axis] > MAX_EMPTY_STEPS:
        raise DataError(
            f"{name} has shape {list(shape)}: it holds no values, but has over {MAX_EMPTY_STEPS:,} steps. "
            "Write it again, or choose another --time-axis"
        )


@lru_cache(256)
def _check_names(names: tuple[Any, ...]) -> None:
    for name in names:
        if not isinstance(name, str) or not name.isprintable() or name in ("", "__metadata__"):
            raise DataError(f"{name!r} cannot name a tensor")


class CheckedClip:
    """A clip that is known to fit the format."""

    def __init__(self, clip: Clip) -> None:
        self.id = clip.id
        self.audio = clip.audio
        self._span = clip.span
        self.meta: dict[str, Any] = plain(clip.meta) if clip.meta else {}
        self.absent: list[str] = []
        self.tensors: dict[str, RawTensor] = {}
        self.nbytes = 0  # as they were given
        self.cast_errors: dict[str, float] = {}
        _check_names(tuple(clip.tensors))
        for name, value in clip.tensors.items():
            if value is None:
                insort(self.absent, name)
                continue
            tensor = self.tensors[name] = RawTensor.of(value)
            self.nbytes += tensor.bits.nbytes
            if tensor.bits.ndim > MAX_AXES:
                raise DataError(f"a tensor can have {MAX_AXES} axes at most")
        if self.audio and (AUDIO in clip.tensors or clip.time or self.audio[0] not in AUDIO_EXTENSIONS):
            raise DataError(
                f"encoded audio is one of {', '.join(AUDIO_EXTENSIONS)}, and cannot stand beside a time axis or a "
                f"tensor named {AUDIO}"
            )
        self.set_time(clip.time)

    def set_time(self, time: Sequence[TimeAxis]) -> None:
        self.time = tuple(time)
        self.steps = self._length(self.time[0]) if self.time else 1
        if self.time:
            main = self.time[0]
            check_steps(main.name, self.tensors[main.name].bits.shape, main.axis)
        for each in self.time:
            if not self.steps or (each.at(0), each.length(self.steps)) != (0, self._length(each)):
                raise DataError(f"{each.name} has {self._length(each)} items, which do not fit {self.steps} steps")

    def _length(self, time: TimeAxis) -> int:
        if time.name not in self.tensors or not 0 <= time.axis < self.tensors[time.name].bits.ndim:
            raise DataError(f"there is no tensor {time.name} with an axis {time.axis} to be a time axis")
        return int(self.tensors[time.name].bits.shape[time.axis])

    def spans(self, length: int | None) -> Iterable[Span]:
        return self._spans_in_time(length) if self.time else [Span(0, 1, self.tensors)]

    def _spans_in_time(self, length: int | None) -> Iterator[Span]:
        timed = {each.name: each for each in self.time}
        timed_bytes = sum(self.tensors[name].indexed_type.size for name in timed)
        length = length or self._span or max(1, _SPAN_BYTES * self.steps // max(timed_bytes, 1))
        for start in range(0, self.steps, length):
            stop = min(start + length, self.steps)
            tensors = {name: tensor for name, tensor in self.tensors.items() if not start and name not in timed}
            for name, each in timed.items():
                first, end = each.within(start, self.steps), each.within(stop, self.steps)
                tensors[name] = self.tensors[name].cut(each.axis, first, end)
            yield Span(start, stop, tensors)
