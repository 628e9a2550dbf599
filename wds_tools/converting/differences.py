"""How a source differs from the dataset that was made of it, for `--append` and for `validate --against`."""

import posixpath
from collections import defaultdict
from collections.abc import Iterator, Sequence
from functools import cache

from wds_tools.converting.matching import Match, Matcher, StoredClip
from wds_tools.dataset.opened import Dataset
from wds_tools.dataset.views import splits_now
from wds_tools.format.files import family
from wds_tools.format.metadata import canonical
from wds_tools.sources.base import Entry, Layout, Source
from wds_tools.units import some


def how_it_differs(matcher: Matcher, entry: Entry, clip: StoredClip) -> str:
    """For an entry that does not equal the clip."""
    given, stored = matcher.both_metadata(entry, clip)
    differences = []
    for name in given | stored:
        if canonical(given.get(name)) != canonical(stored.get(name)):
            differences.append(f"{name} is {given.get(name)!r:.60} in the source but {stored.get(name)!r:.60} stored")
    return some(differences, 3) or "its tensors are not the stored ones"


def leaked_entries(dataset: Dataset, matches: Sequence[Match]) -> list[Match]:
    """Those that the source holds out, but that were written to train and are still there."""
    splits = cache(lambda: splits_now(dataset, "train"))
    leaked = []
    for match in matches:
        entry, clip = match.entry, match.stored
        is_held_out = (entry.table_if_appended or entry.table) != "train"
        if is_held_out and clip and clip.table == "train" and splits()[clip.row].as_py() == "train":
            leaked.append(match)
    return leaked


def moved_entries(
    source: Source, dataset: Dataset, matcher: Matcher, matches: Sequence[Match]
) -> Iterator[tuple[Entry, StoredClip]]:
    """New entries whose file was moved into or out of train's folder, each with the clip that it was stored as."""
    splits = cache(lambda name: splits_now(dataset, name))
    by_name = defaultdict(list)
    for clip in matcher.unmatched():
        if not family(clip.table):
            by_name[posixpath.basename(clip.id)].append(clip)

    suspects = []
    for entry in (match.entry for match in matches if not match.stored and match.entry.size):
        namesakes = by_name.get(posixpath.basename(entry.id), ())
        across = [clip for clip in namesakes if (clip.table == "train") != (entry.table == "train")]
        if across := [clip for clip in across if splits(clip.table)[clip.row].as_py() == clip.table]:
            suspects.append((entry, across))

    to_read = [(entry, {clip.span for clip in clips}) for entry, clips in suspects]
    for (entry, clips), digests in zip(suspects, matcher.digests_by_span(source, to_read), strict=True):
        yield from ((entry, clip) for clip in clips if (clip.span, clip.digest) in digests)


def changed_entries(source: Source, matcher: Matcher, matches: Sequence[Match]) -> Iterator[tuple[Entry, StoredClip]]:
    """Of entries that equal no stored clip, each that one was made of all the same, with that clip.

    The two have the same tensors, or the layout takes them for the same record. No other entry equals the clip.
    """
    left_over = {clip.key: clip for clip in matcher.unmatched() if not family(clip.table)}
    suspects = []
    for match in matches:
        if namesakes := [clip for clip in match.namesakes if clip.key in left_over]:
            suspects.append((match.entry, namesakes))

    if isinstance(source, Layout):
        for entry, namesakes in suspects:
            if record := source.record_of(entry.meta):
                yield from ((entry, clip) for clip in namesakes if source.record_of(clip.meta) == record)

    by_digest = {clip.digest: clip for clip in left_over.values()}
    to_read = [(entry, {clip.span for clip in namesakes}) for entry, namesakes in suspects if entry.size]
    for (entry, _), digests in zip(to_read, matcher.digests_by_span(source, to_read), strict=True):
        yield from ((entry, by_digest[digest]) for _, digest in digests if digest in by_digest)
