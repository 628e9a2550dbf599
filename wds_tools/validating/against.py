"""A dataset against the source that it was converted from."""

from collections.abc import Iterator
from typing import Any

from wds_tools.converting.matching import match_entries, stored_clips
from wds_tools.converting.plan import default_workers
from wds_tools.converting.run import io_errors, open_source
from wds_tools.converting.scan import scan_source
from wds_tools.dataset import Dataset
from wds_tools.storage import StorageOptions
from wds_tools.validating.report import Fault

_KEEP = "Keep the source, and convert again."


def source_faults(
    dataset: Dataset, location: Any, options: StorageOptions, *, workers: int | None, progress: bool
) -> Iterator[Fault]:
    with io_errors():
        source, _ = open_source(location, None, {}, options, dataset.manifest)
        scan, stored = scan_source(source, skip_bad=True, progress=progress), stored_clips(dataset)
        workers = workers or default_workers(scan.entries)
        matches = match_entries(dataset, stored, source, scan.entries, workers=workers, progress=progress)
    yield from (Fault(None, None, line, "It is not in the dataset.") for line in scan.skipped)
    yield from (
        Fault(None, None, note, "These exist only in the source.", True)
        for note in scan.notes
        if note.startswith("Left out")
    )

    def shard_of(table: str, row: int) -> str:
        found = dataset.table(table)
        return found.info.shards[found.shard[found.first[row]]].path

    accounted = {match.stored.key for match in matches if match.stored}
    for match in (match for match in matches if not match.stored):
        namesakes = (each for each in match.namesakes if each.key not in accounted)
        if namesake := next(namesakes, None):
            accounted.add(namesake.key)
            problem = str(match.error or f"its tensors or metadata differ from {match.entry.origin}")
            yield Fault(shard_of(namesake.table, namesake.row), namesake.key, problem, _KEEP)
        else:
            yield Fault(None, None, f"{match.entry.origin}: {match.entry.id} is not in the dataset", _KEEP)
    unmatched = [clip for clips in stored.values() for clip in clips if clip.key not in accounted]
    if unmatched and dataset.revision > 1:
        problem = f"{len(unmatched):,} stored clips or shared rows are not in this source"
        yield Fault(None, unmatched[0].key, problem, "Check the appended sources too.", True)
    else:
        yield from (
            Fault(shard_of(clip.table, clip.row), clip.key, "it is not in the source", _KEEP) for clip in unmatched
        )
