"""`repack --append`: clips that the source has dropped or held out since the last repack go the same way."""

from collections import defaultdict
from collections.abc import Iterator, Sequence

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from wds_tools.converting.matching import Match, StoredClip
from wds_tools.dataset.clips import ClipReader, clip_digest
from wds_tools.dataset.draft import Draft
from wds_tools.dataset.opened import Dataset
from wds_tools.dataset.views import splits_now
from wds_tools.errors import DataError, attempt
from wds_tools.format.clips import CheckedClip
from wds_tools.format.files import family
from wds_tools.sources.datasets import StoredDatasets
from wds_tools.writing.held_out import Move


def moves_to_follow(
    source: StoredDatasets, dataset: Dataset, matches: Sequence[Match], unmatched: Sequence[StoredClip]
) -> list[Move]:
    """Clips only ever leave train or the dataset, so what the destination has dropped or held out itself stays so."""
    targets: list[tuple[StoredClip, str | None]] = []
    targets += [(match.stored, match.entry.table) for match in matches if match.stored]
    targets += _unscanned_targets(source, [clip for clip in unmatched if not family(clip.table)])

    splits = {name: splits_now(dataset, name).to_pylist() for name in dataset.manifest.written_splits}
    moves = []
    for clip, target in targets:
        now = None if family(clip.table) else splits[clip.table][clip.row]
        is_dropped = target is None and now is not None
        is_held_out = target != "train" and now == "train"
        if is_dropped or is_held_out:
            moves.append(Move(clip.table, clip.row, target))
    return moves


def _unscanned_targets(source: StoredDatasets, clips: Sequence[StoredClip]) -> Iterator[tuple[StoredClip, str | None]]:
    """The source's split of stored clips that its scan left out, because they were dropped or by `where`."""
    wanted = pa.array([clip.id for clip in clips], pa.large_string())
    namesakes = defaultdict(list)
    for dataset in source.datasets:
        for split in Draft(dataset).splits:
            reader = ClipReader(dataset, split.table)
            rows = np.flatnonzero(np.asarray(pc.is_in(split.table.clip_column("clip"), wanted)))
            found = zip(rows.tolist(), split.table.ids(rows), split.now.take(rows).to_pylist(), strict=True)
            for row, clip_id, now in found:
                namesakes[clip_id].append((reader, row, now))

    for clip in clips:
        if any(now != "train" for _, _, now in namesakes[clip.id]):
            splits = [now for reader, row, now in namesakes[clip.id] if _may_equal(reader, row, clip)]
            if splits:
                yield clip, next(filter(None, splits), None)  # it may have been appended again after a revert


def _may_equal(reader: ClipReader, row: int, clip: StoredClip) -> bool:
    """One that cannot be read counts by its id, since it was most likely dropped for that."""
    digest = attempt(clip.key, lambda: clip_digest(CheckedClip(reader.read(row)), clip.span))
    return isinstance(digest, DataError) or digest == clip.digest
