"""The safetensors layout: one file a clip, with optional .txt and .json beside it."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from wds_tools.errors import DataError, attempt
from wds_tools.format.clips import Clip, check_steps
from wds_tools.format.time_rules import TimeOption, parse_time_rules, resolve_time, time_texts
from wds_tools.processes import map_files
from wds_tools.sources.base import Entry, Layout, option
from wds_tools.sources.files import SourcePath
from wds_tools.sources.kinds import UNPAIRED_OPTION, Kinds
from wds_tools.sources.sidecars import (
    TIME_AXIS_OPTION,
    VAL_FRACTION_OPTION,
    by_stem,
    check_timed_names,
    sidecar_columns,
    split_by_hash,
)
from wds_tools.sources.tensor_files import TENSOR_SUFFIXES, TensorFile
from wds_tools.units import require_fraction, some

_SUFFIX = ".safetensors"
_OTHER_TENSORS = tuple(suffix for suffix in TENSOR_SUFFIXES if suffix != _SUFFIX)


@dataclass(kw_only=True)
class SafetensorsFolder(Layout):
    layout = "safetensors"
    looks_for = f"files that end in {_SUFFIX}"
    distinctive = False

    time_axis: TimeOption = option(*TIME_AXIS_OPTION, repeated=True)
    val_fraction: float = option(*VAL_FRACTION_OPTION)
    unpaired: bool = option(*UNPAIRED_OPTION, switch=True, if_given=True)

    def __post_init__(self) -> None:
        self.time_axis = time_texts(self.time_axis)
        self._rules = parse_time_rules(self.time_axis)
        require_fraction("--val-fraction", self.val_fraction)

    @cached_property
    def _folder(self) -> SourcePath:
        return self.root if self.root.is_dir() else self.root.parent

    def _names(self) -> list[str]:
        if self._folder != self.root:
            return [self.root.name] if self.root.name.lower().endswith(_SUFFIX) else []
        return [name for name in self.files.names if name.lower().endswith(_SUFFIX)]

    def evidence(self) -> str | None:
        return next(iter(self._names()), None)

    def scan(self) -> Iterator[Entry | DataError | str]:
        is_single = self._folder != self.root
        files = sorted(path.name for path in self._folder.iterdir()) if is_single else self.files.names
        names = [self.root.name] if is_single else self._names()
        self._sidecar_names = by_stem(files, ("txt", "json"))
        tensors: set[str] = set()
        kinds = Kinds()
        yield from map_files(lambda name: attempt(str(self._folder / name), self._entry, name, tensors, kinds), names)
        self._sidecar_names = {}  # workers need none of them
        if not self.unpaired:
            kinds.refuse_several(self.root)
        if tensors:
            check_timed_names(self._rules, tensors)
        if not self._rules:
            yield "No --time-axis was given, so clips can only be loaded whole."
        if not is_single and (others := [name for name in files if name.lower().endswith(_OTHER_TENSORS)]):
            yield f"These were not read: {some(others, 3)}. To take every kind of tensor file, pass --layout files."
        if not is_single and (texts := [name for name in names if name.endswith(f"_te{_SUFFIX}")]):
            yield f"Warning: {texts[0]} became a clip. If this is a musubi-tuner cache, pass --layout musubi."

    def _entry(self, name: str, tensors: set[str], kinds: Kinds) -> Entry:
        file = TensorFile(self._folder / name)
        clip = name[: -len(_SUFFIX)]
        tensors.update(file.shapes)
        kinds.add(name, file.shapes)
        meta: dict[str, Any] = dict(file.metadata)
        for sidecar in self._sidecars(clip):
            meta |= sidecar_columns(self, sidecar, meta)
        for main in resolve_time(self._rules, file.shapes, meta)[:1]:
            check_steps(main.name, file.shapes[main.name], main.axis)
        table = split_by_hash(clip, self.val_fraction)
        return Entry(table=table, id=clip, size=file.size, meta=meta, ref=name, origin=str(file.path), stamp=file.stamp)

    def _sidecars(self, clip: str) -> Iterator[SourcePath]:
        """The caption, then the JSON, whichever case their extensions have."""
        for extension in ("txt", "json"):
            name = self._sidecar_names.get(clip, {}).get(extension)
            if name:
                yield self._folder / name

    def read(self, entries: Sequence[Entry]) -> Iterator[Clip | DataError]:
        return (attempt(entry.origin, self._read, entry) for entry in entries)

    def _read(self, entry: Entry) -> Clip:
        file = TensorFile(self._folder / entry.ref)
        return Clip(tensors=file.tensors(), time=resolve_time(self._rules, file.shapes, entry.meta))
