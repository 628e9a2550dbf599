"""The safetensors layout: one file a clip, with optional .txt and .json beside it."""

import os
import re
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import xxhash

from wds_tools.errors import DataError, attempt
from wds_tools.format.clips import Clip, check_steps
from wds_tools.format.timing import TimeOption, TimeRule, parse_time_rules, resolve_time, time_texts
from wds_tools.processes import map_files
from wds_tools.sources.base import Entry, Layout, option
from wds_tools.sources.files import TensorFile, walk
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


def _sidecar_names(files: Sequence[str]) -> dict[tuple[str, str], str]:
    """By clip and lower-case extension. Of `a.TXT` and `a.txt`, the second sorts last and wins."""
    names = {}
    for name in files:
        clip, _, extension = name.rpartition(".")
        if extension.lower() in ("txt", "json"):
            names[clip, extension.lower()] = name
    return names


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
        files = sorted(os.listdir(self._root) if self._only else walk(self._root))
        names = self._only or [name for name in files if name.lower().endswith(_SUFFIX)]
        self._sidecar_names = _sidecar_names(files)
        self._refuse_musubi(names)
        tensors: set[str] = set()
        yield from map_files(lambda name: attempt(str(self._root / name), self._entry, name, tensors), names)
        self._sidecar_names = {}  # workers need none of them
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
        for main in resolve_time(self._rules, file.shapes)[:1]:
            check_steps(main.name, file.shapes[main.name], main.axis)
        meta: dict[str, Any] = dict(file.metadata)
        for sidecar in self._sidecars(clip):
            meta |= self._sidecar_columns(sidecar, meta)
        held_out = xxhash.xxh3_64_intdigest(clip.encode(errors="replace")) < self.val_fraction * 2**64
        table = "val" if held_out else "train"
        return Entry(table=table, id=clip, size=file.size, meta=meta, ref=name, origin=str(file.path), stamp=file.stamp)

    def _sidecars(self, clip: str) -> Iterator[Path]:
        """The caption, then the JSON, whichever case their extensions have."""
        for extension in ("txt", "json"):
            name = self._sidecar_names.get((clip, extension))
            if name and (name.endswith(extension) or not self.first_release_rules):
                yield self._root / name

    def _sidecar_columns(self, path: Path, taken: Collection[str]) -> dict[str, Any]:
        extension = path.suffix[1:]
        is_caption = extension.lower() == "txt"
        found = {"text": self.text.read(path).strip()} if is_caption else self.json.read(path)
        if not isinstance(found, dict):
            found = {"json": found}
        columns = {f"{extension.lower()}_{key}" if key in taken else key: value for key, value in found.items()}
        if self.precedent and not extension.islower():
            # Release 0.1 passed over such files, and a dataset gains no columns by an append.
            return {key: value for key, value in columns.items() if key in self.precedent.columns}
        return columns

    def read(self, entries: Sequence[Entry]) -> Iterator[Clip | DataError]:
        return (attempt(entry.origin, self._read, entry.ref) for entry in entries)

    def _read(self, name: str) -> Clip:
        file = TensorFile(self._root / name)
        return Clip(tensors=file.tensors(), time=resolve_time(self._rules, file.shapes))
