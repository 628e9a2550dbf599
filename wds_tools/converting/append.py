"""Adding to a dataset: only what it does not have, under the options that it was made with."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from wds_tools.converting.differences import changed_entries, how_it_differs, leaked_entries, moved_entries
from wds_tools.converting.following import moves_to_follow
from wds_tools.converting.former_clips import part_from_former
from wds_tools.converting.matching import Match, Matcher, StoredClips
from wds_tools.converting.plan import default_workers
from wds_tools.converting.scan import Scan, skippable
from wds_tools.dataset.opened import Dataset
from wds_tools.errors import DataError, attempt
from wds_tools.format.files import SHARED, family
from wds_tools.format.manifest import Manifest
from wds_tools.sources import flag
from wds_tools.sources.base import Entry, Layout, Source
from wds_tools.sources.datasets import StoredDatasets
from wds_tools.units import counted, some
from wds_tools.writing.held_out import GroupRules, Move

OF_THE_FILES = ("encoding", "unpaired")  # options that belong to a source's files, and so may differ in an append


def check_same_options(existing: Manifest, layout: str, options: Mapping[str, Any]) -> None:
    before = {"layout": existing.layout, **existing.options}
    for name, value in {"layout": layout, **options}.items():
        if before.get(name) != value and name not in OF_THE_FILES:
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
) -> list[Move]:
    """Take from `scan` the entries that the dataset already holds. Returns the moves that stored clips need."""
    if isinstance(source, Layout):
        _split_as_part_of(stored, source, scan.entries)
    for entry in scan.entries:
        entry.table = entry.table_if_appended or entry.table
    matcher = Matcher(dataset, stored, workers=workers or default_workers(scan.entries), progress=progress)
    matches, former = part_from_former(source, dataset, matcher, matcher.match(source, scan.entries))
    moves = []
    if isinstance(source, StoredDatasets):
        moves = moves_to_follow(source, dataset, matches, matcher.unmatched())
    else:
        _refuse_leaks(dataset, matches)
        _refuse_moved(source, dataset, matcher, matches)
    _refuse_changed(source, matcher, matches)

    scan.entries = []
    for match, fault in _with_faults(source, dataset, matcher, matches):
        if fault is None:
            scan.entries.append(match.entry)
        elif match.entry.table.startswith(SHARED):
            raise fault
        elif skip_bad:
            scan.skipped.append(str(fault))
        else:
            raise skippable(fault)

    held = sum(bool(match.stored) and not match.entry.table.startswith(SHARED) for match in matches)
    if held:
        scan.notes.append(f"The dataset already has {counted(held, 'clip')} of this source.")
    if former:
        scan.notes.append(f"Passed over {counted(len(former), 'clip')} that edits dropped or changed before a repack.")
    if repeats := [match.entry.id for match in matches if _repeats_an_id(match)]:
        scan.notes.append(f"Added as new clips, with the id of a stored one but other content: {some(repeats)}.")
    return moves


def _split_as_part_of(stored: StoredClips, source: Layout, entries: Sequence[Entry]) -> None:
    """The source may be the `val` folder of an earlier source, unless it is the very folder that train came from."""
    in_train = {clip for (_, clip), clips in stored.by_id.items() if clips[0].table == "train"}
    is_elsewhere = source.root.is_dir() and in_train.isdisjoint(entry.id for entry in entries)
    source.split_by_folders(entries, [source.root.name] if is_elsewhere else [], in_train)


def _repeats_an_id(match: Match) -> bool:
    return bool(match.namesakes) and match.entry.id_may_repeat and not match.stored and not match.error


def _with_faults(
    source: Source, dataset: Dataset, matcher: Matcher, matches: Sequence[Match]
) -> Iterator[tuple[Match, DataError | None]]:
    """Each entry that is not stored, and what keeps it from being appended."""
    groups = GroupRules(dataset, followed=source.groupings if isinstance(source, StoredDatasets) else ())
    knows_metadata = isinstance(source, Layout | StoredDatasets)  # another may reveal more when it is read
    for match in matches:
        entry = match.entry
        if match.stored:
            continue
        fault = match.error
        if not fault and match.namesakes and not entry.id_may_repeat:
            namesake = match.namesakes[0]
            fault = DataError(
                f"{entry.origin}: {entry.id} differs from {namesake.key}, which the dataset already has: "
                f"{how_it_differs(matcher, entry, namesake)}. An append never changes what is stored: give it a new "
                "name, or convert again with --overwrite."
            )
        if not fault and knows_metadata and not family(entry.table):
            fault = attempt(entry.origin, groups.check, entry.meta, entry.table)
        yield match, fault


def _refuse_leaks(dataset: Dataset, matches: Sequence[Match]) -> None:
    if leaked := leaked_entries(dataset, matches):
        raise DataError(
            f"{dataset.store.url} has {counted(len(leaked), 'clip')} in train that the source holds out, such as "
            f"{leaked[0].entry.origin}. An append moves no clip: convert again with --overwrite, or drop those clips."
        )


def _refuse_moved(source: Source, dataset: Dataset, matcher: Matcher, matches: Sequence[Match]) -> None:
    for entry, clip in moved_entries(source, dataset, matcher, matches):
        raise DataError(
            f"{entry.origin} belongs to {entry.table}, but the dataset has its tensors in {clip.table}, as {clip.id}. "
            "An append moves no clip: convert again with --overwrite, or drop that clip first."
        )


def _refuse_changed(source: Source, matcher: Matcher, matches: Sequence[Match]) -> None:
    """Where ids may repeat, a stored clip that now reads differently would pass for a new one, and come twice."""
    for entry, clip in changed_entries(source, matcher, list(filter(_repeats_an_id, matches))):
        raise DataError(
            f"{entry.origin} is stored as {clip.key}, but now reads differently: {how_it_differs(matcher, entry, clip)}"
            ". The source has changed, or an earlier release or another --encoding misread it. An append never "
            "changes what is stored: convert again with --overwrite."
        )
