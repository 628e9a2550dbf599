"""The audio-manifest layout: JSON Lines that pair audio with text.

A line's audio is a path, or an object with `path`, with base64 `bytes`, or with `array` and `sampling_rate`. Paths are
tried against `--audio-root`, the manifest's folder, and then the working directory. Without `id`, a clip is named by
its file's stem, or else by its line number. Without `duration`, the audio is measured. WAV, FLAC, MP3 and Ogg are
stored as they came, and an array as a float32 WAV. Each reference is stored once.

- `offset` and `duration`, in seconds, choose a segment, which is stored as a WAV. `offset` alone runs to the end, and
  `duration` alone cuts nothing. A segment may pass the end by 0.02 s, or 0.1 s in an MP3 or Ogg; more is refused.
- A header's length is not trusted. An MP3 without a length, or a FLAC that was written to a pipe, comes whole.
- MP3s or Oggs that were joined with `cat` are decoded and stored as one WAV. Joined WAVs and FLACs are refused.
- A file that is shorter than its header says is refused. One that only may be cut off is named in a warning.
"""

import math
import sys
from collections.abc import Hashable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from itertools import chain
from pathlib import Path
from typing import Any, NamedTuple

import xxhash

from wds_tools.errors import DataError, attempt
from wds_tools.format.clips import Clip
from wds_tools.number_text import whole_number, whole_numbers
from wds_tools.processes import map_files, map_processes
from wds_tools.sources.audio.recordings import MAX_SECONDS, Recording, SegmentCutter, probe, probe_once, whole
from wds_tools.sources.audio.wav import inline_audio
from wds_tools.sources.base import Entry, Layout, option
from wds_tools.sources.csv_files import column_name
from wds_tools.sources.files import SourcePath, find, relative_name, size_and_stamp
from wds_tools.sources.json_files import Record

REFERENCES = "shared/references"
_RUN_LINES = 256
_RUN_BYTES = 1 << 20
_LINKS = {"ref_audio": REFERENCES}
_SUFFIXES = (".jsonl", ".json", ".ndjson")
_KNOWN = ("id", "text_ids", "offset", "duration", "is_prompt", "ref_audio", "ref_duration")
_TRUTHS = {"true": True, "1": True, "1.0": True, "yes": True} | dict.fromkeys(
    ("false", "0", "0.0", "no", "none", ""), False
)


class _Place(NamedTuple):
    table: str
    manifest: SourcePath
    folders: list[SourcePath]  # where a relative path is tried
    root: SourcePath


class _InLine(NamedTuple):
    """Audio inside a manifest's line. The plan keeps its place, not its bytes."""

    manifest: SourcePath
    offset: int
    key: str


class _Audio(NamedTuple):
    """An entry's `ref`."""

    held: SourcePath | _InLine | bytes
    recording: Recording
    segment: range | None = None


class _Line(NamedTuple):
    clip: Entry
    reference: Entry | None
    warnings: list[str]


@dataclass(kw_only=True)
class AudioManifest(Layout):
    layout = "audio-manifest"
    looks_for = "SOURCE itself to be a .jsonl or .json file"
    near_extensions = ("wav", "flac", "mp3", "ogg", "opus", "jsonl")
    near_advice = "audio files or JSON Lines, but SOURCE must be the manifest itself, with audio and text on each line"

    lists_its_clips = True

    val: str | None = option(None, "FILE", "the manifest of the val split", file=True)
    audio_root: str | None = option(None, "DIR", "where relative paths are tried first", file=True)
    text_column: str = option("text", "KEY", "the key of the text")
    audio_column: str = option("audio", "KEY", "the key of the audio")
    dataset_id_column: str = option("dataset_id", "KEY", "the key of the dataset id")

    def evidence(self) -> str | None:
        path = self.root
        name = path.name.lower().removesuffix(".gz")  # so that the error can say what to do with it
        return path.name if name.endswith(_SUFFIXES) and path.is_file() else None

    def scan(self) -> Iterator[Entry | DataError | str]:
        references: set[str] = set()
        warnings: dict[str, None] = {}
        for line in self._lines():
            if isinstance(line, DataError):
                yield line
                continue
            yield line.clip
            if line.reference and line.reference.id not in references:
                references.add(line.reference.id)
                yield line.reference
            warnings.update(dict.fromkeys(line.warnings))
        yield from warnings

    def path_of(self, entry: Entry) -> str:
        """With --val, the manifests alone decide."""
        held = entry.ref.held
        return "" if self.val or isinstance(held, bytes | _InLine) else relative_name(held, self.root.parent)

    def record_of(self, meta: Mapping[str, Any]) -> Hashable:
        """The lines that cut up one recording differ in their offsets."""
        return None if meta.get("offset") is None else (_number(meta["offset"]), meta.get("text"))

    def _lines(self) -> Iterator[_Line | DataError]:
        workers = self.scan_workers if sys.platform == "linux" else 1
        for table, manifest in (("train", self.path), ("val", self.val)):
            if manifest is None:
                continue
            runs = _runs(self.json.records(self.files.at(manifest)))
            scanned = map_processes(
                partial(self._scan_lines, table, self.files.at(manifest)), runs, workers, in_order=True
            )
            yield from chain.from_iterable(lines for _, lines in scanned)

    def _scan_lines(self, table: str, manifest: SourcePath, records: list[Record]) -> list[_Line | DataError]:
        folders = [*map(self.files.at, filter(None, [self.audio_root])), manifest.parent, Path.cwd()]
        place = _Place(table, manifest, folders, self.root.parent)
        return list(map_files(lambda record: attempt(record.origin, self._line, place, record), records))

    @cached_property
    def _known_names(self) -> dict[str, str]:
        names = (*_KNOWN, self.text_column, self.audio_column, self.dataset_id_column)
        return {column_name(name): name for name in names}

    def _keys_in(self, value: Any) -> dict[str, str]:
        """How the line spells each of the keys that this layout knows."""
        if isinstance(value, DataError):
            raise value
        if not isinstance(value, dict):
            raise DataError(f"it must be an object with {self.audio_column} and {self.text_column}. Mend it")
        known = self._known_names
        keys = {known[column_name(key)]: key for key in value if column_name(key) in known}
        keys |= {name: name for name in known.values() if name in value}
        if self.audio_column not in keys:
            raise DataError(f"it has no {self.audio_column}, only: {', '.join(value)}. Mend it, or pass --audio-column")
        if self.text_column not in keys and value.get(keys.get("text_ids")) in (None, ""):
            raise DataError(f"it has no {self.text_column}, only: {', '.join(value)}. Mend it, or pass --text-column")
        return keys

    def _line(self, place: _Place, record: Record) -> _Line:
        keys = self._keys_in(record.value)
        given = {name: record.value[key] for name, key in keys.items() if record.value[key] not in (None, "")}
        keys.pop("offset", None)  # it stays a column, to say where a segment came from

        clip, warnings = self._audio(place.table, place, record, keys[self.audio_column])
        seconds = clip.ref.recording.seconds
        if "offset" in given:
            seconds = _cut_to_segment(clip, given)
        name = given.get("id", _stem(record.value[keys[self.audio_column]]) or record.number)
        clip.id = str(int(name) if isinstance(name, float) and name.is_integer() else name)
        clip.id_may_repeat = True
        clip.meta = {key: value for key, value in record.value.items() if key not in keys.values()} | {
            "text": str(given.get(self.text_column, "")),
            "text_ids": _text_ids(given.get("text_ids", [])),
            "duration": _duration(given.get("duration", seconds)),
            "dataset_id": _small(whole_number(given.get(self.dataset_id_column, 0), self.dataset_id_column)),
            "is_prompt": _truth(given.get("is_prompt", False)),
        }
        if "ref_audio" not in given:
            return _Line(clip, None, warnings)
        reference, more_warnings = self._audio(REFERENCES, place, record, keys["ref_audio"])
        clip.links = _LINKS
        clip.meta["ref_audio"] = reference.id
        clip.meta["ref_duration"] = _duration(given.get("ref_duration", reference.ref.recording.seconds))
        return _Line(clip, reference, warnings + more_warnings)

    def _audio(self, table: str, place: _Place, record: Record, key: str) -> tuple[Entry, list[str]]:
        value = record.value[key]
        data = inline_audio(value) if isinstance(value, dict) else None
        held: SourcePath | _InLine | bytes
        if data is not None:
            held = data if record.offset is None else _InLine(place.manifest, record.offset, key)
            recording = probe(data)
            name = stamp = xxhash.xxh3_128_hexdigest(data)
            shown = f"the audio of {record.origin}"
        else:
            text = value.get("path") if isinstance(value, dict) else value
            if not isinstance(text, str) or not text.strip():
                raise DataError(f"{key} must be a path, or an object with path, bytes or array. Mend the line")
            held = find(text, place.folders)
            shown = str(held)
            name = relative_name(held, place.root)
            stamp = f"{size_and_stamp(held)[1]} {name}"
            recording = probe_once(held, stamp)
        ref = _Audio(held, recording)
        entry = Entry(table=table, id=name, size=recording.size, ref=ref, origin=record.origin, stamp=stamp)
        return entry, [f"Warning: {shown} {recording.warning}."] if recording.warning else []

    def read(self, entries: Sequence[Entry]) -> Iterator[Clip | DataError]:
        cutter = SegmentCutter()
        return (attempt(entry.origin, self._read, entry.ref, cutter) for entry in entries)

    def _read(self, audio: _Audio, cutter: SegmentCutter) -> Clip:
        held, recording = audio.held, audio.recording
        if isinstance(held, _InLine):
            held = inline_audio(self.json.reread(held.manifest, held.offset)[held.key]) or b""
        if audio.segment:
            return Clip(audio=("wav", cutter.cut(held, recording, audio.segment)))
        return Clip(audio=(recording.extension, whole(held, recording)))


def _cut_to_segment(clip: Entry, given: dict[str, Any]) -> float:
    """Make `clip` stand for the segment that its line chooses, and return the segment's seconds."""
    recording: Recording = clip.ref.recording
    offset = _number(given["offset"])
    if not 0 <= offset < MAX_SECONDS:
        raise DataError(f"offset must be seconds such as 2.5, but is {str(given['offset'])[:40]!r}. Mend it")
    duration = _duration(given["duration"]) if "duration" in given else None
    frames = recording.segment(offset, duration)
    if frames is None:
        return recording.seconds
    clip.ref = clip.ref._replace(segment=frames)
    clip.size = recording.segment_size(frames)
    clip.stamp += f" {frames.start}:{frames.stop}"
    return len(frames) / recording.rate


def _runs(records: Iterable[Record]) -> Iterator[list[Record]]:
    """Enough lines to be worth sending to a process, but few of those that hold their audio."""
    run: list[Record] = []
    for record in records:
        run_bytes = (record.offset or 0) - (run[0].offset or 0) if run else 0
        if len(run) >= _RUN_LINES or run_bytes > _RUN_BYTES:
            yield run
            run = []
        run.append(record)
    if run:
        yield run


def _stem(audio: Any) -> str:
    path = audio.get("path") if isinstance(audio, dict) else audio
    return Path(path.strip().replace("\\", "/")).stem if isinstance(path, str) else ""


def _small(number: int) -> int:
    if not -(1 << 31) <= number < 1 << 31:
        raise DataError(f"{number} does not fit the 32 bits that ids have. Mend the line")
    return number


def _text_ids(value: Any) -> list[int] | None:
    if ids := whole_numbers(value, "text_ids"):
        _small(min(ids)), _small(max(ids))
    return ids or None


def _number(value: Any) -> float:
    try:
        return float(value)
    except (ValueError, TypeError, OverflowError):
        return math.nan


def _duration(value: Any) -> float:
    if not 0 < _number(value) < MAX_SECONDS:
        raise DataError(f"a duration must be seconds such as 2.5, but is {str(value)[:40]!r}. Mend it, or leave it out")
    return _number(value)


def _truth(value: Any) -> bool:
    if str(value).strip().lower() not in _TRUTHS:
        raise DataError(f"is_prompt must be true or false, but is {str(value)[:40]!r}. Mend the line")
    return _TRUTHS[str(value).strip().lower()]
