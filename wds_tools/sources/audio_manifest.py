"""The audio-manifest layout: JSON Lines that pair audio with text."""

import math
import os
import sys
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import chain
from pathlib import Path
from typing import Any, NamedTuple

import xxhash

from wds_tools.errors import DataError
from wds_tools.format.clips import Clip
from wds_tools.processes import map_files, map_processes
from wds_tools.sources.audio_files import inline_audio, probe
from wds_tools.sources.base import Entry, Layout, attempt, option
from wds_tools.sources.files import find, open_file, stamp_of
from wds_tools.sources.text import Record, column_name, json_records, reread_record, whole_number, whole_numbers

REFERENCES = "shared/references"
_RUN_LINES, _RUN_BYTES = 256, 1 << 20
_LINKS = {"ref_audio": REFERENCES}
_KNOWN = ("id", "text_ids", "duration", "is_prompt", "ref_audio", "ref_duration")
_TRUTHS = {"true": True, "1": True, "1.0": True, "yes": True} | dict.fromkeys(
    ("false", "0", "0.0", "no", "none", ""), False
)


class _Place(NamedTuple):
    table: str
    manifest: Path
    folders: list[Path]  # where a relative path is tried
    root: Path


@dataclass(kw_only=True)
class AudioManifest(Layout):
    layout = "audio-manifest"
    looks_for = "SOURCE itself to be a .jsonl or .json file"

    val: str | None = option(None, "FILE", "the manifest of the val split", file=True)
    audio_root: str | None = option(None, "DIR", "where relative paths are tried first", file=True)
    text_column: str = option("text", "KEY", "the key of the text")
    audio_column: str = option("audio", "KEY", "the key of the audio")
    dataset_id_column: str = option("dataset_id", "KEY", "the key of the dataset id")

    def evidence(self) -> str | None:
        path = Path(self.path)
        return path.name if path.is_file() and path.suffix.lower() in (".jsonl", ".json", ".ndjson") else None

    def scan(self) -> Iterator[Entry | DataError | str]:
        references = set()
        for table, manifest in (("train", self.path), ("val", self.val)):
            if manifest is None:
                continue
            scan_lines, runs = partial(self._scan_lines, table, Path(manifest)), _runs(json_records(Path(manifest)))
            scanned = map_processes(
                scan_lines, runs, self.scan_workers if sys.platform == "linux" else 1, in_order=True
            )
            for found in chain.from_iterable(results for _, results in scanned):
                if isinstance(found, DataError):
                    yield found
                    continue
                yield found[0]
                if found[1:] and found[1].id not in references:
                    references.add(found[1].id)
                    yield found[1]

    def _scan_lines(self, table: str, manifest: Path, records: list[Record]) -> list[list[Entry] | DataError]:
        folders = [*map(Path, filter(None, [self.audio_root])), manifest.parent, Path.cwd()]
        place = _Place(table, manifest, folders, Path(self.path).parent)
        return list(map_files(lambda record: attempt(record.origin, self._entries, place, record), records))

    def _entries(self, place: _Place, record: Record) -> list[Entry]:
        """The line's clip, then its reference if it has one."""
        if isinstance(record.value, DataError):
            raise record.value
        if not isinstance(record.value, dict):
            raise DataError(f"it must be an object with {self.audio_column} and {self.text_column}. Mend it")
        wanted = {
            column_name(name): name for name in (*_KNOWN, self.text_column, self.audio_column, self.dataset_id_column)
        }
        keys = {wanted[column_name(key)]: key for key in record.value if column_name(key) in wanted}
        keys |= {name: name for name in wanted.values() if name in record.value}
        line = {name: record.value[key] for name, key in keys.items() if record.value[key] not in (None, "")}
        for name, option_name in ((self.audio_column, "--audio-column"), (self.text_column, "--text-column")):
            if name not in keys and not (name == self.text_column and "text_ids" in line):
                raise DataError(f"it has no {name}, only: {', '.join(record.value)}. Mend it, or pass {option_name}")

        clip, seconds = self._audio(place.table, place, record, keys[self.audio_column])
        name = line.get("id", _stem(record.value[keys[self.audio_column]]) or record.number)
        clip.id, clip.id_may_repeat = str(int(name) if isinstance(name, float) and name.is_integer() else name), True
        clip.meta = {key: value for key, value in record.value.items() if key not in keys.values()} | {
            "text": str(line.get(self.text_column, "")),
            "text_ids": _text_ids(line.get("text_ids", [])),
            "duration": _seconds(line.get("duration", seconds)),
            "dataset_id": _small(whole_number(line.get(self.dataset_id_column, 0), self.dataset_id_column)),
            "is_prompt": _truth(line.get("is_prompt", False)),
        }
        if "ref_audio" not in line:
            return [clip]
        reference, seconds = self._audio(REFERENCES, place, record, keys["ref_audio"])
        clip.links = _LINKS
        clip.meta |= {"ref_audio": reference.id, "ref_duration": _seconds(line.get("ref_duration", seconds))}
        return [clip, reference]

    def _audio(self, table: str, place: _Place, record: Record, key: str) -> tuple[Entry, float]:
        value = record.value[key]
        data = inline_audio(value) if isinstance(value, dict) else None
        if data is not None:
            # The plan keeps the line's place, not its audio, where the line can be found again.
            held: Any = data if record.offset is None else (place.manifest, record.offset, key)
            info, name = probe(data), xxhash.xxh3_128_hexdigest(data)
            stamp = name
        else:
            text = value.get("path") if isinstance(value, dict) else value
            if not isinstance(text, str) or not text.strip():
                raise DataError(f"{key} must be a path, or an object with path, bytes or array. Mend the line")
            held = find(text, place.folders)
            info, name, stamp = probe(held), os.path.relpath(held, place.root), stamp_of(held.stat())
            stamp += f" {name}"
        ref = (info.extension, held)
        return Entry(table=table, id=name, size=info.size, ref=ref, origin=record.origin, stamp=stamp), info.seconds

    def read(self, entries: Sequence[Entry]) -> Iterator[Clip | DataError]:
        return (attempt(entry.origin, _read, *entry.ref) for entry in entries)


def _runs(records: Iterable[Record]) -> Iterator[list[Record]]:
    """Enough lines to be worth sending to a process, but few of those that hold their audio."""
    run: list[Record] = []
    for record in records:
        if run and (len(run) >= _RUN_LINES or (record.offset or 0) - (run[0].offset or 0) > _RUN_BYTES):
            yield run
            run = []
        run.append(record)
    if run:
        yield run


def _read(extension: str, held: Any) -> Clip:
    if isinstance(held, Path):
        with open_file(held) as file:
            held = file.read()
    elif isinstance(held, tuple):
        manifest, offset, key = held
        held = inline_audio(reread_record(manifest, offset)[key])
    return Clip(audio=(extension, held))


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


def _seconds(value: Any) -> float:
    try:
        seconds = float(value)
    except (ValueError, TypeError, OverflowError):
        seconds = math.nan
    if not 0 < seconds < 1e7:
        raise DataError(f"a duration must be seconds such as 2.5, but is {str(value)[:40]!r}. Mend it, or leave it out")
    return seconds


def _truth(value: Any) -> bool:
    if str(value).strip().lower() not in _TRUTHS:
        raise DataError(f"is_prompt must be true or false, but is {str(value)[:40]!r}. Mend the line")
    return _TRUTHS[str(value).strip().lower()]
