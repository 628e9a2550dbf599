"""A dataset against the source that it was converted from."""

from collections import defaultdict, deque
from collections.abc import Iterator
from typing import Any

from wds_tools.converting.differences import how_it_differs, leaked_entries
from wds_tools.converting.former_clips import part_from_former
from wds_tools.converting.matching import Matcher, StoredClip, StoredClips
from wds_tools.converting.plan import default_workers
from wds_tools.converting.run import io_errors, open_source
from wds_tools.converting.scan import scan_source
from wds_tools.dataset.opened import Dataset
from wds_tools.storage import StorageOptions
from wds_tools.units import counted
from wds_tools.validating.report import Fault

_KEEP = "Keep the source, and convert again."


def source_faults(
    dataset: Dataset,
    location: Any,
    options: StorageOptions,
    *,
    encoding: str | None,
    workers: int | None,
    progress: bool,
) -> Iterator[Fault]:
    with io_errors():
        source, _ = open_source(location, None, {"encoding": encoding} if encoding else {}, options, dataset, workers)
        scan = scan_source(source, skip_bad=True, progress=progress)
        workers = workers or default_workers(scan.entries)
        matcher = Matcher(dataset, StoredClips.of(dataset), workers=workers, progress=progress)
        matches, former = part_from_former(source, dataset, matcher, matcher.match(source, scan.entries))
    if former:
        problem = f"edits dropped or changed {counted(len(former), 'clip')} before a repack"
        yield Fault(None, None, problem, "The source has the tensors that they had then; no more was compared.", True)
    yield from (Fault(None, None, line, "It is not in the dataset.") for line in scan.skipped)
    yield from (
        Fault(None, None, note, "These exist only in the source.", True)
        for note in scan.notes
        if note.startswith("Left out")
    )

    def shard_of(table: str, row: int) -> str:
        return dataset.written_table(table).shard_of(row).path

    for match in leaked_entries(dataset, matches):
        assert match.stored
        problem = f"it is in train, but {match.entry.origin} belongs to {match.entry.table}"
        yield Fault(shard_of(match.stored.table, match.stored.row), match.stored.key, problem, _KEEP)

    left_over: dict[str, deque[StoredClip]] = defaultdict(deque)  # by the key of the first clip with their id
    edited_keys = {clip.key for match in former for clip in match.namesakes}
    unmatched_keys = {clip.key for clip in matcher.unmatched()} - edited_keys
    for match in matches:
        if match.stored:
            continue
        first = match.namesakes[0].key if match.namesakes else ""
        if first not in left_over:
            left_over[first].extend(clip for clip in match.namesakes if clip.key in unmatched_keys)
        if left_over[first]:
            namesake = left_over[first].popleft()
            unmatched_keys.remove(namesake.key)
            difference = how_it_differs(matcher, match.entry, namesake)
            problem = str(match.error or f"it differs from {match.entry.origin}: {difference}")
            yield Fault(shard_of(namesake.table, namesake.row), namesake.key, problem, _KEEP)
        else:
            yield Fault(None, None, f"{match.entry.origin}: {match.entry.id} is not in the dataset", _KEEP)
    unmatched = [clip for clip in matcher.unmatched() if clip.key in unmatched_keys]
    was_appended_to = any(
        shard.revision > 1 for name in dataset.manifest.written_splits for shard in dataset.manifest.tables[name].shards
    )
    if unmatched and was_appended_to:
        problem = f"{len(unmatched):,} stored clips or shared rows are not in this source"
        yield Fault(None, unmatched[0].key, problem, "Check the appended sources too.", True)
    else:
        yield from (
            Fault(shard_of(clip.table, clip.row), clip.key, "it is not in the source", _KEEP) for clip in unmatched
        )
