"""Adding to a dataset: only what it does not have, under the options that it was made with."""

from collections.abc import Mapping
from typing import Any

from wds_tools.converting.matching import StoredClip, match_entries
from wds_tools.converting.plan import default_workers
from wds_tools.converting.scan import Scan, skippable
from wds_tools.dataset import Dataset
from wds_tools.errors import DataError
from wds_tools.format.manifest import SHARED, Manifest
from wds_tools.sources import flag
from wds_tools.sources.base import Source
from wds_tools.units import counted, some


def check_same_options(existing: Manifest, layout: str, options: Mapping[str, Any]) -> None:
    before = {"layout": existing.layout, **existing.options}
    for name, value in {"layout": layout, **options}.items():
        if before.get(name) != value:
            raise ValueError(
                f"The dataset was made with {flag(name)} {before.get(name)}, so it cannot be appended to with {value}. "
                "Leave the option out, or convert to a new DEST."
            )


def keep_new(
    scan: Scan,
    source: Source,
    dataset: Dataset,
    stored: dict[tuple[str, str], list[StoredClip]],
    *,
    skip_bad: bool,
    workers: int | None,
    progress: bool,
) -> None:
    """Take from `scan` the entries that the dataset already holds."""
    workers = workers or default_workers(scan.entries)
    matches = match_entries(dataset, stored, source, scan.entries, workers=workers, progress=progress)
    scan.entries, repeats = [], []
    for match in matches:
        entry, shared = match.entry, match.entry.table.startswith(SHARED)
        fault = match.error
        if not fault and not match.stored and match.namesakes and not entry.id_may_repeat:
            fault = DataError(
                f"{entry.origin}: {entry.id} differs from {match.namesakes[0].key}, which the dataset already has. "
                "An append never changes what is stored: give it a new name, or convert again with --overwrite."
            )
        if fault and (shared or not skip_bad):
            raise fault if shared else skippable(fault)
        if fault:
            scan.skipped.append(str(fault))
        elif not match.stored:
            entry.table = entry.table_if_appended or entry.table
            scan.entries.append(entry)
            repeats += [entry.id] * bool(match.namesakes)
    held = sum(bool(match.stored) and not match.entry.table.startswith(SHARED) for match in matches)
    scan.notes.append(f"The dataset already has {counted(held, 'clip')} of this source.")
    if repeats:
        scan.notes.append(f"Added as new clips, with the id of a stored one but other content: {some(repeats)}.")
