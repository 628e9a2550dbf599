"""Taking stock of a source."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

from wds_tools.errors import DataError
from wds_tools.format.clips import CheckedClip
from wds_tools.format.manifest import check_table_name
from wds_tools.format.metadata import plain
from wds_tools.processes import progress_bar
from wds_tools.sources.base import Entry, Source, attempt


@dataclass
class Scan:
    entries: list[Entry] = field(default_factory=list)
    skipped: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)


def skippable(error: DataError) -> DataError:
    return DataError(f"{str(error).rstrip('.')}. To leave such clips out instead, pass --skip-bad.")


def scan_source(source: Source, *, skip_bad: bool, progress: bool) -> Scan:
    scan = Scan()
    with progress_bar("scan", None, progress, " entries") as bar:
        for found in source.scan():
            if isinstance(found, Entry):
                found.origin = found.origin or f"Clip {found.id}"
                found = attempt(found.origin, _tidy, found)
            if isinstance(found, Entry):
                scan.entries.append(found)
                bar.update()
            elif isinstance(found, str):
                scan.notes.append(found)
            elif skip_bad:
                scan.skipped.append(str(found))
            else:
                raise skippable(found)
    for table in {entry.table for entry in scan.entries}:
        check_table_name(table)
    return scan


def _tidy(entry: Entry) -> Entry:
    entry.id, entry.meta = plain(str(entry.id)), plain(entry.meta)
    return entry


def read_clips(source: Source, entries: Sequence[Entry]) -> Iterator[CheckedClip | DataError]:
    """One result for each entry."""
    clips = iter(source.read(entries))
    for entry in entries:
        clip = next(clips, None)
        if clip is None:
            raise ValueError(f"{type(source).__name__}.read must yield once for each entry, but ended at {entry.id}.")
        yield clip if isinstance(clip, DataError) else attempt(entry.origin, CheckedClip, clip)
        del clip  # before the next one is read
