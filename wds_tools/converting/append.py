"""Adding to a dataset: only what it does not have, under the options that it was made with."""

from collections.abc import Mapping, Sequence
from typing import Any

from wds_tools.converting.matching import Match, Matcher, StoredClips
from wds_tools.converting.plan import default_workers
from wds_tools.converting.scan import Scan, skippable
from wds_tools.dataset.opened import Dataset
from wds_tools.errors import DataError
from wds_tools.format.files import SHARED
from wds_tools.format.manifest import Manifest
from wds_tools.sources import flag
from wds_tools.sources.base import Layout, Source
from wds_tools.units import counted, some


def check_same_options(existing: Manifest, layout: str, options: Mapping[str, Any]) -> None:
    before = {"layout": existing.layout, **existing.options}
    for name, value in {"layout": layout, **options}.items():
        if before.get(name) != value and name != "encoding":  # which belongs to the files, not to the dataset
            raise ValueError(
                f"The dataset was made with {flag(name)} {before.get(name)}, so it cannot be appended to with {value}. "
                "Leave the option out, or convert to a new DEST."
            )


def keep_new(
    scan: Scan,
    source: Source,
    dataset: Dataset,
    stored: StoredClips,
    *,
    skip_bad: bool,
    workers: int | None,
    progress: bool,
) -> None:
    """Take from `scan` the entries that the dataset already holds."""
    workers = workers or default_workers(scan.entries)
    matcher = Matcher(dataset, stored, workers=workers, progress=progress)
    matches = matcher.match(source, scan.entries)
    if matcher.differs_from_namesake(matches):
        matcher.match_misread(source, matches)

    scan.entries = []
    repeats = []
    for match in matches:
        entry = match.entry
        if fault := _fault_of(match):
            if entry.table.startswith(SHARED):
                raise fault
            if not skip_bad:
                raise skippable(fault)
            scan.skipped.append(str(fault))
        elif not match.stored:
            entry.table = entry.table_if_appended or entry.table
            scan.entries.append(entry)
            if match.namesakes:
                repeats.append(entry.id)

    held = sum(bool(match.stored) and not match.entry.table.startswith(SHARED) for match in matches)
    scan.notes.append(f"The dataset already has {counted(held, 'clip')} of this source.")
    if repeats:
        scan.notes.append(f"Added as new clips, with the id of a stored one but other content: {some(repeats)}.")
    if matcher.misread:
        scan.notes.append(f"Warning: {matcher.misread_problem()}. To correct them, convert again with --overwrite.")
    if isinstance(source, Layout) and _has_earlier_splits(source, matches):
        for entry in scan.entries:
            entry.table = source.earlier_table(entry)
        scan.notes.append(
            "Warning: this dataset has rows in train whose files are named as held out, so new rows are split as "
            "those were. To hold them out, convert again with --overwrite."
        )


def _fault_of(match: Match) -> DataError | None:
    entry = match.entry
    if match.error or match.stored or not match.namesakes or entry.id_may_repeat:
        return match.error
    return DataError(
        f"{entry.origin}: {entry.id} differs from {match.namesakes[0].key}, which the dataset already has. "
        "An append never changes what is stored: give it a new name, or convert again with --overwrite."
    )


def _has_earlier_splits(source: Layout, matches: Sequence[Match]) -> bool:
    """Whether stored clips lie where release 0.1 put them, and not where they would go now."""
    moved = (match for match in matches if match.stored and match.stored.table != match.entry.table)
    return any(match.stored and match.stored.table == source.earlier_table(match.entry) for match in moved)
