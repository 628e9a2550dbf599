"""Taking stock of a source."""

from collections import defaultdict
from collections.abc import Generator, Iterator, Sequence
from dataclasses import dataclass, field

from wds_tools.errors import DataError, attempt
from wds_tools.format.clips import CheckedClip, Clip
from wds_tools.format.files import check_table_name, family
from wds_tools.format.metadata import MAX_COLUMNS, leaves_of, plain
from wds_tools.processes import progress_bar
from wds_tools.sources.base import Entry, Layout, Source
from wds_tools.storage.local import store_error


@dataclass
class Scan:
    entries: list[Entry] = field(default_factory=list)
    skipped: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)


def skippable(error: DataError) -> DataError:
    return DataError(f"{str(error).rstrip('.')}. To leave such clips out instead, pass --skip-bad.")


def scan_source(source: Source, *, skip_bad: bool, progress: bool) -> Scan:
    scan = Scan()
    columns: dict[str, set[str]] = defaultdict(set)
    with progress_bar("scan", None, progress, " entries") as bar:
        for found in source.scan():
            if isinstance(found, Entry):
                found.origin = found.origin or f"Clip {found.id}"
                found = attempt(found.origin, _tidy, found, columns[family(found.table)])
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
    if isinstance(source, Layout):
        source.split_by_folders(scan.entries)
        scan.notes += source.settle(scan.entries)
    return scan


def _tidy(entry: Entry, columns: set[str]) -> Entry:
    """`columns` are those of the entries so far. It gains this entry's, if that is within the limits."""
    entry.id = plain(str(entry.id))
    entry.meta = plain(entry.meta)
    if not columns.issuperset(entry.meta):
        if len(columns | entry.meta.keys()) > MAX_COLUMNS:
            raise DataError(f"a table can have {MAX_COLUMNS:,} metadata columns. Put the rest inside one column")
        columns.update(entry.meta)
    return entry


def _read(source: Source, entries: Sequence[Entry]) -> Iterator[Clip | DataError]:
    yield from source.read(entries)


def read_clips(source: Source, entries: Sequence[Entry]) -> Generator[CheckedClip | DataError, None, None]:
    """One result for each entry."""
    clips = _read(source, entries)
    for entry in entries:
        try:
            clip = next(clips, None)
        except OSError as error:  # told here, or the shard that is being written would be blamed
            raise store_error(str(error.filename or entry.origin), error) from error
        if clip is None:
            raise ValueError(f"{type(source).__name__}.read must yield once for each entry, but ended at {entry.id}.")
        yield clip if isinstance(clip, DataError) else attempt(entry.origin, CheckedClip, clip)
        del clip  # before the next one is read


def skip_bad_shared_rows(scan: Scan, source: Source) -> None:
    """Leave out the shared rows that cannot be read, and the clips that refer to them.

    It reads them an extra time, because a row cannot be left out once the plan has numbered it.
    """
    if isinstance(source, Layout) and not source.has_checked_rows:
        return
    used = {row for entry in scan.entries for row in _rows_used_by(entry)}
    faults = {}
    for table in sorted({table for table, _ in used}):
        rows = [entry for entry in scan.entries if entry.table == table and (table, entry.id) in used]
        for entry, clip in zip(rows, read_clips(source, rows), strict=True):
            if isinstance(clip, DataError):
                faults[table, entry.id] = clip

    kept = []
    for entry in scan.entries:
        if bad_rows := [row for row in _rows_used_by(entry) if row in faults]:
            scan.skipped.append(f"{entry.origin}: it needs {faults[bad_rows[0]]}")
        elif (entry.table, entry.id) not in faults:
            kept.append(entry)
    scan.entries = kept


def _rows_used_by(entry: Entry) -> list[tuple[str, str]]:
    """The table and the id of each."""
    links = entry.links or {}
    return [(table, str(row)) for column, table in links.items() for row in leaves_of(entry.meta.get(column))]
