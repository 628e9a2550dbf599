"""Keys: `<stem>__<start>-<stop>`, where the stem is the clip's id made safe."""

import re
from collections.abc import Iterable
from functools import lru_cache

import xxhash

# Leaves room, within ustar's 100 bytes, for two numbers of ten digits and ".safetensors".
_MAX_STEM = 65
_SAFE = "A-Za-z0-9_+=,@-"
# webdataset skips members whose names are wrapped in "__", and tools take a leading "-" for an option.
_STEM = re.compile(f"(?!__|-)[{_SAFE}]{{1,{_MAX_STEM}}}")
_KEY = re.compile(r"(.+)__(\d{6,18})-(\d{6,18})", re.ASCII)


def make_key(stem: str, start: int, stop: int) -> str:
    return f"{stem}__{_span_text(start, stop)}"


@lru_cache(4096)
def _span_text(start: int, stop: int) -> str:
    return f"{start:06d}-{stop:06d}"


def split_key(key: str) -> tuple[str, int, int] | None:
    match = _KEY.fullmatch(key)
    return (match[1], int(match[2]), int(match[3])) if match else None


def is_own_key(key: str, start: int, stop: int) -> bool:
    """Whether a writer could have given it to a sample with this span."""
    stem, _, span = key.rpartition("__")
    return span == _span_text(start, stop) and 0 <= start < stop < 10**18 and bool(_STEM.fullmatch(stem))


def stem_of(key: str) -> str:
    return key.rpartition("__")[0]


class Stems:
    """Gives each clip a stem that no other clip of the dataset has."""

    def __init__(self, taken: Iterable[str] = ()) -> None:
        self._taken = set(taken)
        self._repeats: dict[str, int] = {}

    def claim(self, clip: str) -> str:
        stem = clip if _STEM.fullmatch(clip) else _cleaned(clip, 0)
        while stem in self._taken:
            self._repeats[clip] = self._repeats.get(clip, 0) + 1
            stem = _cleaned(clip, self._repeats[clip])
        self._taken.add(stem)
        return stem


def _cleaned(clip: str, repeat: int) -> str:
    readable = re.sub(f"[^{_SAFE}]+", "_", clip).strip("_-")[:40] or "clip"
    digest = xxhash.xxh3_64_hexdigest(clip.encode(errors="surrogatepass"))[:10]
    return f"{readable}-{digest}" + (f"-{repeat + 1}" if repeat else "")
