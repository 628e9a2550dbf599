"""The safetensors layout: one file a clip, with optional .txt and .json beside it."""

import re
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import xxhash

from wds_tools.errors import DataError
from wds_tools.format.clips import Clip
from wds_tools.format.timing import TimeOption, TimeRule, parse_time_rules, resolve_time, time_texts
from wds_tools.processes import map_files
from wds_tools.sources.base import Entry, Layout, attempt, option
from wds_tools.sources.files import TensorFile, walk
from wds_tools.sources.text import read_json, read_text
from wds_tools.units import require_fraction, some

_SUFFIX = ".safetensors"
TIME_AXIS_OPTION = (
    (),
    "NAME=AXIS",
    "a tensor's time axis; the first named is the main one; AXIS:causal4 for 4T-3 items",
)


def check_timed_names(rules: Sequence[TimeRule], tensors: Collection[str]) -> None:
    for rule in rules:
        if rule.name not in tensors:
            raise ValueError(f"--time-axis names {rule.name}, which no clip has. They have: {some(sorted(tensors))}.")


@dataclass(kw_only=True)
class SafetensorsFolder(Layout):
    layout = "safetensors"
    looks_for = f"files that end in {_SUFFIX}"
    distinctive = False

    time_axis: TimeOption = option(*TIME_AXIS_OPTION, repeated=True)
    val_fraction: float = option(0.0, "F", "share of clips to hold out, chosen by a hash of their names", float)

    def __post_init__(self) -> None:
        self.time_axis = time_texts(self.time_axis)
        self._rules = parse_time_rules(self.time_axis)
        require_fraction("--val-fraction", self.val_fraction)
        source = Path(self.path)
        self._root, self._only = (source.parent, [source.name]) if source.is_file() else (source, [])

    def _names(self) -> Iterator[str]:
        return (name for name in self._only or walk(self._root) if name.lower().endswith(_SUFFIX))

    def evidence(self) -> str | None:
        return next(self._names(), None)

    def scan(self) -> Iterator[Entry | DataError | str]:
        names = sorted(self._names())
        self._refuse_musubi(names)
        tensors: set[str] = set()
        yield from map_files(lambda name: attempt(str(self._root / name), self._entry, name, tensors), names)
        if tensors:
            check_timed_names(self._rules, tensors)
        if not self._rules:
            yield "No --time-axis was given, so clips can only be loaded whole."

    def _refuse_musubi(self, names: list[str]) -> None:
        texts = [name for name in names if name.endswith(f"_te{_SUFFIX}")]
        if texts and any(re.search(r"_\d+x\d+_", name) for name in names + self._first_tensor_names(names)):
            raise DataError(
                f"{self._root} looks like a musubi-tuner cache ({texts[0]}): each clip is split over two files, and "
                "this layout takes one file a clip. Write the pairs with wds_tools.DatasetWriter."
            )

    def _first_tensor_names(self, names: list[str]) -> list[str]:
        latents = [name for name in names if not name.endswith(f"_te{_SUFFIX}")][:1]
        files = [attempt(name, TensorFile, self._root / name) for name in latents]
        return [
            re.sub(r"_\d+x(?=\d+x)", "_", name)
            for file in files
            if isinstance(file, TensorFile)
            for name in file.shapes
        ]

    def _entry(self, name: str, tensors: set[str]) -> Entry:
        file, clip = TensorFile(self._root / name), name[: -len(_SUFFIX)]
        tensors.update(file.shapes)
        resolve_time(self._rules, file.shapes)
        meta: dict[str, Any] = dict(file.metadata)
        text, extra = self._root / f"{clip}.txt", self._root / f"{clip}.json"
        if text.exists():
            meta["txt_text" if "text" in meta else "text"] = read_text(text).strip()
        if extra.exists():
            found = read_json(extra)
            for key, value in found.items() if isinstance(found, dict) else [("json", found)]:
                meta[f"json_{key}" if key in meta else key] = value
        held_out = xxhash.xxh3_64_intdigest(clip.encode(errors="replace")) < self.val_fraction * 2**64
        table = "val" if held_out else "train"
        return Entry(table=table, id=clip, size=file.size, meta=meta, ref=name, origin=str(file.path), stamp=file.stamp)

    def read(self, entries: Sequence[Entry]) -> Iterator[Clip | DataError]:
        return (attempt(entry.origin, self._read, entry.ref) for entry in entries)

    def _read(self, name: str) -> Clip:
        file = TensorFile(self._root / name)
        return Clip(tensors=file.tensors(), time=resolve_time(self._rules, file.shapes))
