"""Finding a source's entries in a dataset, by id, metadata and every tensor's checksum."""

import json
from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial
from itertools import groupby
from typing import Any, NamedTuple

import xxhash

from wds_tools.converting.scan import read_clips
from wds_tools.dataset.clips import clip_digest, clips_of, stored_digest
from wds_tools.dataset.opened import Dataset
from wds_tools.dataset.views import is_undone, shared_row_numbers
from wds_tools.errors import DataError, attempt
from wds_tools.format.clips import CheckedClip
from wds_tools.format.files import ADDED, SHARED, family
from wds_tools.format.keys import stem_of
from wds_tools.format.metadata import Columns, ColumnTypes, conform, restore, to_json
from wds_tools.format.shrinking import Shrinking
from wds_tools.processes import map_processes, progress_bar
from wds_tools.sources.base import Entry, Layout, Source
from wds_tools.sources.datasets import StoredDatasets
from wds_tools.sources.user_dataset import UserDataset

_RUN_BYTES = 256 << 20


class StoredClip(NamedTuple):
    table: str
    row: int
    number: int  # by which clips refer to a shared row
    id: str
    key: str
    span: int
    digest: int
    meta: dict[str, Any]


@dataclass
class Match:
    entry: Entry
    stored: StoredClip | None = None  # the clip that is the same in every way
    namesakes: Sequence[StoredClip] = ()  # those with its id
    error: DataError | None = None


@dataclass
class StoredClips:
    """What was written to a dataset. Dropped clips count, and those that a revert took back do not."""

    by_id: dict[tuple[str, str], list[StoredClip]] = field(default_factory=dict)  # by family and id
    stems: set[str] = field(default_factory=set)
    shared_rows: dict[str, int] = field(default_factory=dict)

    @classmethod
    def of(cls, dataset: Dataset) -> "StoredClips":
        stored = cls()
        for name in dataset.manifest.tables:
            if name.startswith(ADDED):
                continue
            table = dataset.written_table(name)
            is_shared = name.startswith(SHARED)
            numbers = shared_row_numbers(table).tolist()
            counts = (is_shared | ~is_undone(dataset, table)).tolist()
            for row, samples in enumerate(clips_of(table.samples(0, len(table.index)))):
                first = samples[0]
                stored.stems.add(stem_of(first.key))
                if counts[row]:
                    digest = stored_digest(samples)
                    clip = StoredClip(name, row, numbers[row], first.clip, first.key, first.stop, digest, first.meta)
                    stored.by_id.setdefault((family(name), first.clip), []).append(clip)
            if is_shared:
                stored.shared_rows[name] = max(numbers) + 1
        return stored


def linked_meta(entry: Entry, rows: dict[tuple[str, str], int]) -> dict[str, Any]:
    """The entry's metadata, with the numbers of shared rows in place of their ids."""

    def number(table: str, value: Any) -> Any:
        if isinstance(value, list):
            return [number(table, each) for each in value]
        if value is not None and (table, str(value)) not in rows:
            raise DataError(f"{entry.origin}: it refers to row {value!r} of {table}, which does not exist.")
        return None if value is None else rows[table, str(value)]

    if not entry.links:
        return entry.meta
    return entry.meta | {name: number(table, entry.meta.get(name)) for name, table in entry.links.items()}


def _meta_digest(conformed: dict[str, Any], columns: Columns) -> int:
    return xxhash.xxh3_128_intdigest(json.dumps(to_json(conformed, columns)).encode())


class _Comparison(NamedTuple):
    """An entry to read, and the span lengths at which its look-alikes are stored."""

    number: int
    entry: Entry
    spans: set[int]


class _Read(NamedTuple):
    digests: list[tuple[int, int]]  # each with its span length
    meta: dict[str, Any]  # that reading revealed


def _digests(clip: CheckedClip, spans: set[int], shrinking: Shrinking, *, may_be_as_it_is: bool) -> _Read:
    as_it_is = [(span, clip_digest(clip, span)) for span in spans if may_be_as_it_is and shrinking]
    shrinking.apply(clip)
    return _Read([*as_it_is, *((span, clip_digest(clip, span)) for span in spans)], clip.meta)


def _read_jobs(source: Source, digests: Callable[..., _Read], jobs: list[_Comparison]) -> list[_Read | DataError]:
    results: list[_Read | DataError] = []
    for job, clip in zip(jobs, read_clips(source, [job.entry for job in jobs]), strict=True):
        results.append(clip if isinstance(clip, DataError) else attempt(job.entry.origin, digests, clip, job.spans))
    return results


def _runs(jobs: list[_Comparison]) -> list[list[_Comparison]]:
    """A worker's share at a time. A run has one table, and never splits a group."""
    runs: list[list[_Comparison]] = []
    size = 0
    by_table = sorted(jobs, key=lambda job: job.entry.table)
    for (table, _), members in groupby(by_table, lambda job: (job.entry.table, job.entry.group or job.number)):
        if not runs or size >= _RUN_BYTES or runs[-1][0].entry.table != table:
            runs.append([])
            size = 0
        for job in members:
            runs[-1].append(job)
            size += job.entry.size
    return runs


# Stored clips with one id and the same metadata, by span length and then by content.
_LookAlikes = dict[int, dict[int, deque[StoredClip]]]


class Matcher:
    """Pairs entries with stored clips. Each clip is given out once, and only entries with a look-alike are read."""

    def __init__(self, dataset: Dataset, stored: StoredClips, *, workers: int, progress: bool) -> None:
        self._stored = stored.by_id
        self._shrinking = Shrinking.recorded(dataset.manifest.options)
        self._has_former_clips = bool(dataset.manifest.former_clips)
        self._workers = workers
        self._progress = progress
        self._columns = {family(name): info.columns for name, info in dataset.manifest.tables.items()}
        self._rows = {key: clips[0].number for key, clips in stored.by_id.items()}
        self._by_meta: dict[tuple[str, str], dict[int, _LookAlikes]] = {}
        self._spans: dict[tuple[str, str], set[int]] = {}
        self._taken: set[str] = set()
        self._revealed: dict[str, dict[str, Any]] = {}  # by origin: metadata that only reading gave, for messages

    def unmatched(self) -> list[StoredClip]:
        return [clip for clips in self._stored.values() for clip in clips if clip.key not in self._taken]

    def match(self, source: Source, entries: Sequence[Entry]) -> list[Match]:
        matches = [Match(entry, namesakes=self._stored.get((family(entry.table), entry.id), ())) for entry in entries]
        alike = [self._look_alikes(match, {}) for match in matches]
        spans = [
            set(clips) or self._unscanned_spans(source, match) for clips, match in zip(alike, matches, strict=True)
        ]
        jobs = [_Comparison(number, entries[number], lengths) for number, lengths in enumerate(spans) if lengths]
        for number, read in sorted(self._read(source, jobs).items()):
            if isinstance(read, DataError):
                matches[number].error = read
                continue
            clips = self._look_alikes(matches[number], read.meta) if read.meta else alike[number]
            queues = (clips.get(span, {}).get(digest) for span, digest in read.digests)
            if same := next(filter(None, queues), None):
                clip = matches[number].stored = same.popleft()
                self._taken.add(clip.key)
            elif read.meta:
                self._revealed[entries[number].origin] = read.meta
        return matches

    def digests_by_span(self, source: Source, entries: Sequence[tuple[Entry, set[int]]]) -> list[list[tuple[int, int]]]:
        """Of each entry's tensors, in spans of each of its lengths. An entry that cannot be read has none."""
        jobs = [_Comparison(number, entry, spans) for number, (entry, spans) in enumerate(entries)]
        digests: list[list[tuple[int, int]]] = [[] for _ in jobs]
        for number, read in self._read(source, jobs).items():
            if not isinstance(read, DataError):
                digests[number] = read.digests
        return digests

    def both_metadata(self, entry: Entry, clip: StoredClip) -> tuple[dict[str, Any], dict[str, Any]]:
        """The entry's and the clip's, in one form."""
        given = attempt(entry.origin, linked_meta, entry, self._rows)
        stored = restore(clip.meta, self._columns[family(clip.table)])
        scanned = entry.meta if isinstance(given, DataError) else given
        return scanned | self._revealed.get(entry.origin, {}), stored

    def _unscanned_spans(self, source: Source, match: Match) -> set[int]:
        """A user's source may reveal more metadata when it is read, so every namesake could be this entry."""
        if isinstance(source, Layout) or not match.namesakes:
            return set()
        key = family(match.entry.table), match.entry.id
        if key not in self._spans:
            self._spans[key] = {clip.span for clip in match.namesakes}
        return self._spans[key]

    def _look_alikes(self, match: Match, revealed: dict[str, Any]) -> _LookAlikes:
        if not match.namesakes:
            return {}
        key = family(match.entry.table), match.entry.id
        columns = self._columns[key[0]]
        try:
            meta = linked_meta(match.entry, self._rows) | revealed
            types = ColumnTypes(columns)
            types.add({name: value for name, value in meta.items() if value is not None})
        except DataError:
            return {}
        if types.columns() != columns:
            return {}
        if key not in self._by_meta:
            by_meta = self._by_meta[key] = {}
            for clip in match.namesakes:
                by_span = by_meta.setdefault(_meta_digest(clip.meta, columns), {})
                by_span.setdefault(clip.span, {}).setdefault(clip.digest, deque()).append(clip)
        return self._by_meta[key].get(_meta_digest(conform(meta, columns), columns), {})

    def _read(self, source: Source, jobs: list[_Comparison]) -> dict[int, _Read | DataError]:
        digests: dict[int, _Read | DataError] = {}
        fork = getattr(source, "fork_safe", True)
        # A repack may have stored or remembered its clips as they were, and not as its options would.
        may_be_as_it_is = isinstance(source, StoredDatasets) or self._has_former_clips
        digests_of = partial(_digests, shrinking=self._shrinking, may_be_as_it_is=may_be_as_it_is)
        read_jobs = partial(_read_jobs, source, digests_of)
        workers = 1 if isinstance(source, UserDataset) else self._workers  # it has its own
        with progress_bar("compare", sum(job.entry.size for job in jobs), self._progress) as bar:
            for run, results in map_processes(read_jobs, _runs(jobs), workers, fork=fork):
                digests |= {job.number: result for job, result in zip(run, results, strict=True)}
                bar.update(sum(job.entry.size for job in run))
        return digests
