"""Finding a source's entries in a dataset, by id, metadata and every tensor's checksum."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import groupby
from typing import Any, NamedTuple

import xxhash

from wds_tools.converting.scan import read_clips
from wds_tools.dataset import Dataset
from wds_tools.errors import DataError
from wds_tools.format.clips import CheckedClip
from wds_tools.format.index import ABSENT, AUDIO, Sample
from wds_tools.format.manifest import SHARED
from wds_tools.format.metadata import ColumnTypes, conform, same_values
from wds_tools.format.timing import time_to_text
from wds_tools.processes import map_processes, progress_bar
from wds_tools.sources.base import Entry, Source

_RUN_BYTES = 256 << 20
# What stands for a clip's content: its time axes, and for each span the type and checksum of each tensor.
Content = tuple[str, list[tuple[int, dict[str, tuple[str, int]]]]]


class StoredClip(NamedTuple):
    table: str
    row: int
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


def family(table: str) -> str:
    """Splits are one family: a clip is the same clip in whichever it landed."""
    return table if table.startswith(SHARED) else ""


def _digest(content: Content) -> int:
    time, spans = content
    return xxhash.xxh3_128_intdigest(repr((time, [(stop, sorted(parts.items())) for stop, parts in spans])).encode())


def _source_digest(clip: CheckedClip, span: int) -> int:
    spans = []
    for start, stop, tensors in clip.spans(span):
        parts = {name: (str(each.type), xxhash.xxh3_64_intdigest(each.data())) for name, each in tensors.items()}
        parts |= dict.fromkeys([] if start else clip.absent, (ABSENT, 0))
        parts |= {AUDIO: (clip.audio[0], xxhash.xxh3_64_intdigest(clip.audio[1]))} if clip.audio else {}
        spans.append((stop, parts))
    return _digest((time_to_text(clip.time), spans))


def clips_of(samples: Iterable[Sample]) -> Iterator[list[Sample]]:
    run: list[Sample] = []
    for sample in samples:
        if run and not sample.start:
            yield run
            run = []
        run.append(sample)
    if run:
        yield run


def stored_clips(dataset: Dataset) -> dict[tuple[str, str], list[StoredClip]]:
    """Every clip and shared row, by family and id."""
    found = defaultdict(list)
    for name in dataset.manifest.tables:
        table = dataset.table(name)
        for row, samples in enumerate(clips_of(table.samples(0, len(table.index)))):
            first = samples[0]
            spans = [
                (each.stop, {key: (part.type, part.checksum) for key, part in each.tensors.items()}) for each in samples
            ]
            clip = StoredClip(name, row, first.key, first.stop, _digest((first.time, spans)), first.meta)
            found[family(name), first.clip].append(clip)
    return dict(found)


def linked_meta(entry: Entry, rows: dict[tuple[str, str], int]) -> dict[str, Any]:
    """The entry's metadata, with the numbers of shared rows in place of their ids."""

    def number(table: str, value: Any) -> Any:
        if isinstance(value, list):
            return [number(table, each) for each in value]
        if value is not None and (table, str(value)) not in rows:
            raise DataError(f"{entry.origin}: it refers to row {value!r} of {table}, which does not exist.")
        return None if value is None else rows[table, str(value)]

    links = entry.links or {}
    return (
        entry.meta | {name: number(table, entry.meta.get(name)) for name, table in links.items()}
        if links
        else entry.meta
    )


def _same_meta(dataset: Dataset, entry: Entry, stored: StoredClip, rows: dict[tuple[str, str], int]) -> bool:
    columns = dataset.manifest.tables[stored.table].columns
    try:
        meta, types = linked_meta(entry, rows), ColumnTypes(columns)
        types.add(meta)
    except DataError:
        return False
    return types.columns() == columns and same_values(conform(meta, columns), stored.meta)


def _digests(source: Source, run: list[tuple[int, Entry, set[int]]]) -> list[dict[int, int] | DataError]:
    clips = zip(run, read_clips(source, [entry for _, entry, _ in run]), strict=True)
    return [
        clip if isinstance(clip, DataError) else {span: _source_digest(clip, span) for span in spans}
        for (*_, spans), clip in clips
    ]


def match_entries(
    dataset: Dataset,
    stored: dict[tuple[str, str], list[StoredClip]],
    source: Source,
    entries: Sequence[Entry],
    *,
    workers: int,
    progress: bool,
) -> list[Match]:
    """Pair entries with stored clips, each at most once. Only entries with a stored namesake are read."""
    matches, rows = [Match(entry) for entry in entries], {key: clips[0].row for key, clips in stored.items()}
    alike: dict[int, list[StoredClip]] = {}
    for number, match in enumerate(matches):
        if namesakes := stored.get((family(match.entry.table), match.entry.id)):
            match.namesakes = namesakes
            alike[number] = [each for each in namesakes if _same_meta(dataset, match.entry, each, rows)]

    runs: list[list[tuple[int, Entry, set[int]]]] = []
    wanted, size = sorted((number for number in alike if alike[number]), key=lambda number: entries[number].table), 0
    for (table, _), numbers in groupby(wanted, lambda n: (entries[n].table, entries[n].group or n)):
        if not runs or size >= _RUN_BYTES or runs[-1][0][1].table != table:
            runs.append([])
            size = 0
        for number in numbers:
            runs[-1].append((number, entries[number], {each.span for each in alike[number]}))
            size += entries[number].size

    digests: dict[int, dict[int, int] | DataError] = {}
    with progress_bar("compare", sum(entries[number].size for number in wanted), progress) as bar:
        fork = getattr(source, "fork_safe", True)
        for run, results in map_processes(partial(_digests, source), runs, workers, fork=fork):
            digests |= {number: result for (number, *_), result in zip(run, results, strict=True)}
            bar.update(sum(entry.size for _, entry, _ in run))
    taken = set()
    for number, found in sorted(digests.items()):
        if isinstance(found, DataError):
            matches[number].error = found
            continue
        same = (each for each in alike[number] if found[each.span] == each.digest and each.key not in taken)
        if clip := next(same, None):
            matches[number].stored = clip
            taken.add(clip.key)
    return matches
