"""`repack(map=)`: datasets as a source, with each clip passed through a user's function."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

from wds_tools.dataset.opened import Dataset
from wds_tools.errors import DataError, attempt
from wds_tools.format.clips import Clip
from wds_tools.format.files import family
from wds_tools.format.tensors import RawTensor
from wds_tools.format.time_rules import parse_rule, resolve_time
from wds_tools.format.timing import TimeAxis
from wds_tools.sources.base import Entry, LeftOut
from wds_tools.sources.datasets import StoredDatasets
from wds_tools.sources.user_code import call_users, stamp_of_function

MapFunction = Callable[[dict[str, Any], dict[str, Any]], tuple[Mapping[str, Any], Mapping[str, Any] | None] | None]


class MappedDatasets(StoredDatasets):
    """Shared rows are not mapped, and the columns that refer to them always stay."""

    gives_stored_tensors = False

    def __init__(self, function: MapFunction, datasets: Sequence[Dataset], *arguments: Any) -> None:
        if not callable(function):
            raise ValueError(f"map must be a function of a clip's tensors and metadata, got {function!r:.200}")
        super().__init__(datasets, *arguments)
        self._function = function

    def options(self) -> dict[str, Any]:
        """What the function returns is not rounded, unless a cast is asked for again."""
        return {name: value for name, value in super().options().items() if name != "cast"}

    def scan(self) -> Iterator[Entry | DataError | str]:
        stamp = stamp_of_function(self._function)
        for found in super().scan():
            if isinstance(found, Entry) and not family(found.table):
                found.meta = {column: found.meta[column] for column in found.links or ()}
                found.stamp = f"{found.stamp} {stamp}"
            yield found

    def read(self, entries: Sequence[Entry]) -> Iterator[Clip | DataError]:
        for entry, clip in zip(entries, super().read(entries), strict=True):
            if isinstance(clip, DataError) or family(entry.table):
                yield clip
            else:
                yield attempt(entry.origin, self._mapped, entry, clip)

    def _mapped(self, entry: Entry, clip: Clip) -> Clip | LeftOut:
        from wds_tools.format.to_torch import to_torch

        number, table, row = entry.ref
        (meta,) = self.datasets[number].table(table).meta([row])
        present = {name: tensor.restored() for name, tensor in clip.tensors.items() if tensor}
        tensors = {name: to_torch(tensor) for name, tensor in present.items()}
        result = call_users("map", self._function, tensors, meta | entry.meta)
        match result:
            case None:
                return LeftOut()
            case (Mapping() as given, Mapping() | None as new_meta):
                new = {name: None if value is None else RawTensor.of(value) for name, value in given.items()}
            case _:
                raise ValueError(f"map must return (tensors, meta) or None, but gave {entry.id} {result!r:.200}")
        own_meta = {name: value for name, value in (new_meta or {}).items() if name not in entry.meta}
        absent = {name: None for name in clip.tensors if name not in present}
        return replace(clip, tensors=absent | new, time=_time_after(clip.time, present, new, own_meta), meta=own_meta)


def _time_after(
    time: Sequence[TimeAxis],
    before: Mapping[str, RawTensor],
    after: Mapping[str, RawTensor | None],
    meta: Mapping[str, Any],
) -> Sequence[TimeAxis]:
    """Each tensor keeps its time axis. If a length along it has changed, the paces are worked out again."""
    shapes = {name: tensor.shape for name, tensor in after.items() if tensor}
    kept = [axis for axis in time if axis.name in shapes]
    lengths_hold = all(shapes[each.name][each.axis :][:1] == before[each.name].shape[each.axis :][:1] for each in kept)
    if lengths_hold and kept[:1] == list(time[:1]):
        return kept
    return resolve_time([parse_rule(axis.as_rule()) for axis in time], shapes, meta)
