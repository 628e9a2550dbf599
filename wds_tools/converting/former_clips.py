"""What a repack remembers of the clips that edits dropped or changed, and that it so does not hold as written.

With that, appending the grown source does the same after a repack as before it. Only hashes are kept, so a dropped
clip's id and content are still gone.
"""

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
import xxhash

from wds_tools.converting.matching import Match, Matcher
from wds_tools.dataset.clips import clips_of, stored_digest
from wds_tools.dataset.draft import Draft, WrittenSplit
from wds_tools.dataset.opened import Dataset
from wds_tools.dataset.views import is_undone
from wds_tools.dataset.where import select_clips
from wds_tools.errors import DataError
from wds_tools.format.files import StoredFile, family
from wds_tools.sources.base import Source
from wds_tools.sources.datasets import StoredDatasets

_LOW_64_BITS = (1 << 64) - 1


class FormerClip(NamedTuple):
    id: int  # a hash
    span: int
    tensors: int  # a hash of them in spans of that length


FormerClips = Counter[FormerClip]


def encode_former_clips(former: FormerClips) -> bytes:
    rows = np.array(sorted(former.elements()), np.uint64)
    sink = pa.BufferOutputStream()
    pq.write_table(pa.table(dict(zip(FormerClip._fields, rows.T, strict=True))), sink, use_dictionary=False)
    return bytes(sink.getvalue())


def read_former_clips(dataset: Dataset) -> FormerClips:
    """Each `repack --append` may have added a file."""
    former: FormerClips = Counter()
    for file in dataset.manifest.former_clips:
        data = load_former_file(dataset, file)
        columns = pq.ParquetFile(pa.BufferReader(data)).read(use_threads=False).to_pydict()
        former.update(map(FormerClip, *(columns[name] for name in FormerClip._fields)))
    return former


def load_former_file(dataset: Dataset, file: StoredFile) -> bytes:
    data = dataset.store.read(file.path, 1 << 36)
    if xxhash.xxh3_64_hexdigest(data) != file.checksum:
        raise DataError(f"{dataset.store.name(file.path)} is damaged. Copy it again.")
    return data


def left_behind(source: StoredDatasets) -> FormerClips:
    """What a repack of these datasets must remember. That includes what they remember themselves."""
    former: FormerClips = Counter()
    for dataset in source.datasets:
        former |= read_former_clips(dataset)
        if dataset.manifest.edits:
            former |= Counter(_edited_clips(source, dataset))
    return former


def _edited_clips(source: StoredDatasets, dataset: Dataset) -> Iterator[FormerClip]:
    for split in Draft(dataset).splits:
        written = dataset.written_table(split.name)
        ids = written.clip_column("clip")
        counts = ~is_undone(dataset, written)
        is_edited = counts & _is_edited(source, dataset, split)
        is_namesake = np.asarray(pc.is_in(ids, ids.filter(is_edited)))  # so that all with one id can be counted
        is_wanted_sample = np.repeat(counts & is_namesake, np.diff(written.first))
        for samples in clips_of(written.samples_where(is_wanted_sample)):
            yield FormerClip(_hash_of(samples[0].clip), samples[0].stop, stored_digest(samples) & _LOW_64_BITS)


def _is_edited(source: StoredDatasets, dataset: Dataset, split: WrittenSplit) -> np.ndarray:
    """A clip that only `where` leaves out is not, and neither is one that `map` changes: an append should see those."""
    is_edited = np.asarray(split.now.is_null())
    overlay = dataset.manifest.overlay
    has_new_values = overlay.columns or overlay.tensors or overlay.hidden_columns or overlay.hidden_tensors
    if has_new_values and source.gives_stored_tensors:
        is_edited = is_edited | np.isin(np.arange(len(is_edited)), select_clips(split.table, source.where))
    return is_edited


def _hash_of(clip_id: str) -> int:
    return xxhash.xxh3_64_intdigest(clip_id.encode(errors="surrogatepass"))


def part_from_former(
    source: Source, dataset: Dataset, matcher: Matcher, matches: Sequence[Match]
) -> tuple[list[Match], list[Match]]:
    """The matches that still count, and those of entries that the dataset had before a repack."""
    if isinstance(source, StoredDatasets) or not dataset.manifest.former_clips:
        return list(matches), []
    former = list(_recognised(source, read_former_clips(dataset), matcher, matches))
    left_out = set(map(id, former))
    others = [match for match in matches if id(match) not in left_out]

    # A shared row that went with the dropped clips does not come back either.
    unused_rows = _rows_linked(former) - _rows_linked(others)
    return [match for match in others if match.stored or (match.entry.table, match.entry.id) not in unused_rows], former


def _recognised(source: Source, former: FormerClips, matcher: Matcher, matches: Sequence[Match]) -> Iterator[Match]:
    """A former clip stands for one entry. Entries that are stored as they are take theirs first."""
    spans = defaultdict(set)
    for clip in former:
        spans[clip.id].add(clip.span)
    clips = [match for match in matches if not family(match.entry.table)]
    open_ids = {match.entry.id for match in clips if not match.stored and _hash_of(match.entry.id) in spans}
    suspects = sorted((match for match in clips if match.entry.id in open_ids), key=lambda match: not match.stored)

    to_read = [(match.entry, spans[_hash_of(match.entry.id)]) for match in suspects]
    for match, digests in zip(suspects, matcher.digests_by_span(source, to_read), strict=True):
        forms = (FormerClip(_hash_of(match.entry.id), span, digest & _LOW_64_BITS) for span, digest in digests)
        if found := next((form for form in forms if former[form]), None):
            former[found] -= 1
            if not match.stored:
                yield match


def _rows_linked(matches: Iterable[Match]) -> set[tuple[str, str]]:
    rows: set[tuple[str, str]] = set()
    for entry in (match.entry for match in matches):
        for column, table in (entry.links or {}).items():
            value = entry.meta.get(column)
            rows.update((table, str(each)) for each in (value if isinstance(value, list) else [value]))
    return rows
