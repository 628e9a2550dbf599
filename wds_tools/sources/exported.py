"""The exported layout: what `shardify export` wrote, as files or as tars."""

import tarfile
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import groupby
from typing import Any, NamedTuple

from wds_tools.errors import DataError, attempt
from wds_tools.format.clips import AUDIO_EXTENSIONS, Clip
from wds_tools.format.exported import MARKER, About, read_about
from wds_tools.format.files import SHARED, family
from wds_tools.format.members import parse_json
from wds_tools.format.tensors import Header, RawTensor, read_header
from wds_tools.format.time_rules import TimeOption, parse_time_rules, resolve_time, time_texts
from wds_tools.processes import map_files
from wds_tools.sources.base import Entry, Layout, option
from wds_tools.sources.files import open_file, size_and_stamp
from wds_tools.sources.sidecars import TIME_AXIS_OPTION
from wds_tools.storage import open_store


class _FileRange(NamedTuple):
    file: str
    offset: int
    size: int


_Members = dict[str, _FileRange]  # of one clip, by extension


@dataclass(kw_only=True)
class Exported(Layout):
    layout = "exported"
    looks_for = f"the file {MARKER}, which shardify export writes"

    time_axis: TimeOption = option(*TIME_AXIS_OPTION, repeated=True)

    def __post_init__(self) -> None:
        self.time_axis = time_texts(self.time_axis)
        self._rules = parse_time_rules(self.time_axis)
        if not self.time_axis and self.evidence():  # each clip has its own, but later appends go by these
            self.time_axis = time_texts(self._listed("time_axis"))

    def evidence(self) -> str | None:
        return MARKER if (self.root / MARKER).exists() else None

    def path_of(self, entry: Entry) -> str:
        return ""  # its table is known, and folders in its id mean nothing

    @property
    def groupings(self) -> list[str]:
        """What the exported dataset's splits went by."""
        return self._listed("group_by")

    def _listed(self, name: str) -> list[str]:
        listed = self._note.get(name)
        return list(map(str, listed)) if isinstance(listed, list) else []

    @cached_property
    def _note(self) -> dict[str, Any]:
        with open_file(self.root / MARKER) as file:
            note = parse_json(file.read())
        if not isinstance(note, dict) or not note.get("is_finished"):
            raise DataError(f"The export in {self.root} is not finished. Run shardify export again.")
        return note

    def scan(self) -> Iterator[Entry | DataError | str]:
        note = self._note
        sizes = open_store(self.path, self.storage_options).list()  # with ids that begin with a dot
        clips = self._in_tars(sizes) if note.get("to") == "webdataset" else _as_files(sizes)
        entries = list(map_files(lambda members: attempt(self._origin(members), self._entry, members), clips))
        yield from sorted(entries, key=_shared_rows_by_number)

    def _origin(self, members: _Members) -> str:
        member = members["safetensors"]
        return f"{self.root / member.file}" + (f", byte {member.offset:,}" if member.offset else "")

    def _in_tars(self, sizes: dict[str, int]) -> Iterator[_Members]:
        for name in sorted(name for name in sizes if name.endswith(".tar")):
            try:
                with open_file(self.root / name) as file, tarfile.open(fileobj=file, mode="r:") as tar:
                    listed = tar.getmembers()
            except tarfile.TarError as error:
                raise DataError(f"{self.root / name} is damaged ({error}). Delete it, and export again.") from None
            for _, group in groupby(listed, lambda member: member.name.partition(".")[0]):
                members = {each.name.partition(".")[2]: _FileRange(name, each.offset_data, each.size) for each in group}
                if "safetensors" in members:
                    yield members

    def _bytes(self, members: _Members, extension: str) -> bytes:
        if extension not in members:
            raise DataError(f"it has no .{extension} beside it. Export it again")
        member = members[extension]
        with open_file(self.root / member.file) as file:
            file.seek(member.offset)
            return file.read(member.size)

    def _described(self, members: _Members) -> tuple[Header, About]:
        member = members["safetensors"]
        with open_file(self.root / member.file) as file:
            file.seek(member.offset)
            header = read_header(file.read, member.size)
        return header, read_about(header.metadata, self._bytes(members, "json"))

    def _entry(self, members: _Members) -> Entry:
        _, about = self._described(members)
        file = members["safetensors"].file
        table = "/".join(file.split("/")[: 2 if file.startswith(SHARED) else 1])
        size = sum(member.size for member in members.values())
        stamp = size_and_stamp(self.root / file)[1]
        origin = self._origin(members)
        return Entry(table=table, id=about.clip, size=size, meta=about.meta, ref=members, origin=origin, stamp=stamp)

    def read(self, entries: Sequence[Entry]) -> Iterator[Clip | DataError]:
        return (attempt(entry.origin, self._read, entry) for entry in entries)

    def _read(self, entry: Entry) -> Clip:
        header, about = self._described(entry.ref)
        data = self._bytes(entry.ref, "safetensors")
        tensors = {name: RawTensor.from_buffer(data, *place) for name, place in header.tensors.items()}
        time = about.time
        if self._rules and not family(entry.table):
            time = resolve_time(self._rules, {name: each.shape for name, each in tensors.items()}, about.meta)
        audio = (about.audio, self._bytes(entry.ref, about.audio)) if about.audio else None
        return Clip(tensors=dict.fromkeys(about.absent) | tensors, time=time, audio=audio)


def _as_files(sizes: dict[str, int]) -> Iterator[_Members]:
    for stem in sorted(name.removesuffix(".safetensors") for name in sizes if name.endswith(".safetensors")):
        names = {extension: f"{stem}.{extension}" for extension in ("safetensors", "json", *AUDIO_EXTENSIONS)}
        yield {extension: _FileRange(name, 0, sizes[name]) for extension, name in names.items() if name in sizes}


def _shared_rows_by_number(found: Entry | DataError) -> int:
    is_row = isinstance(found, Entry) and family(found.table) and found.id.isdecimal()
    return int(found.id) if is_row and isinstance(found, Entry) else -1
