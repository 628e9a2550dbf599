"""`--match`: finding the files of one clip by patterns such as `{id}.latent.pt` and `_text/{id}_*.pt`."""

import re
from collections.abc import Collection, Sequence

ID = "{id}"
MAX_WILDCARDS = 4
_MOST_VARIANTS = 8  # such as resolutions, which a trainer keeps of one image

FilesById = dict[str, list[str]]  # a pattern's files, by the ids of their clips


class NamePattern:
    """It matches at any depth, and the folders above it become part of the id. `*` never crosses a folder."""

    def __init__(self, text: str) -> None:
        self.text = text.replace("\\", "/").removeprefix("./")
        if self.text.count(ID) != 1 or self.text.count("*") > MAX_WILDCARDS:
            raise ValueError(
                f"A --match pattern has {ID} once, and up to {MAX_WILDCARDS} of *, as in video='{ID}.latent.pt'. "
                f"Got {text!r:.200}."
            )
        before, after = self.text.split(ID)
        # Lookaheads find every place where the id may end. In a reversed path, they find where it may begin.
        self._ends = re.compile(rf"(?={_as_regex(after)}\Z)")
        self._starts = re.compile(rf"(?=({_as_regex(before[::-1])})(?:/|\Z))")
        self.fixed_length = len(before + after) - self.text.count("*")

    def ids_in(self, path: str) -> set[str]:
        """A hash may hold the very character that parts it from the id, so there can be several."""
        ends = [found.start() for found in self._ends.finditer(path)]
        by_length: dict[int, str] = {}
        for found in self._starts.finditer(path[::-1]) if ends else ():
            start = len(path) - found.start()
            folders = path[: start - len(found[1])]
            for end in ends:
                if start < end:
                    by_length[len(folders) + end - start] = folders + path[start:end]  # the outermost match stays
        return set(by_length.values())

    def readings(self, paths: Collection[str]) -> list[FilesById]:
        """One for each length that every file's hash may have, the shortest first; and one with the longest ids."""
        by_hash_length = [{len(path) - len(clip): clip for clip in self.ids_in(path)} for path in paths]
        common_lengths = set.intersection(*map(set, by_hash_length)) if paths else set()
        choices = [[ids[length] for ids in by_hash_length] for length in sorted(common_lengths)]
        choices.append([ids[min(ids)] for ids in by_hash_length])

        readings = []
        for clips in choices:
            reading: FilesById = {}
            for clip, path in zip(clips, paths, strict=True):
                reading.setdefault(clip, []).append(path)
            readings.append(reading)
        return readings


def _as_regex(text: str) -> str:
    return "[^/]*".join(map(re.escape, text.split("*")))


def _fit(first: FilesById, others: Sequence[FilesById]) -> tuple[int, int]:
    """How many clips have partners, and then how many files those clips have."""
    pairs = [(first[clip], other[clip]) for other in others for clip in first.keys() & other.keys()]
    return len(pairs), sum(len(own) + len(partners) for own, partners in pairs)


def pair_files(patterns: Sequence[NamePattern], paths: Collection[str]) -> list[FilesById]:
    """Each pattern's files, read so that the most clips have a partner. A file goes to the most exact that fits it."""
    files: dict[NamePattern, list[str]] = {pattern: [] for pattern in patterns}
    most_exact_first = sorted(patterns, key=lambda pattern: -pattern.fixed_length)
    for path in paths:
        if fitting := next((pattern for pattern in most_exact_first if pattern.ids_in(path)), None):
            files[fitting].append(path)

    firsts, *others = (pattern.readings(files[pattern]) for pattern in patterns)

    def partners_of(first: FilesById) -> list[FilesById]:
        return [max(readings, key=lambda reading: _fit(first, [reading])) for readings in others]

    best = max(firsts, key=lambda first: _fit(first, partners_of(first)))
    return [best, *partners_of(best)]


def count_paired(patterns: Sequence[NamePattern], paths: Collection[str], *, may_repeat: bool) -> int:
    """How many of the first pattern's files have partners: one of each kind, or with `may_repeat` a few."""
    readings = pair_files(patterns, paths)
    allowed = range(1, 1 + (_MOST_VARIANTS if may_repeat else 1))
    paired = [clip for clip in readings[0] if all(len(reading.get(clip, ())) in allowed for reading in readings)]
    return sum(len(readings[0][clip]) for clip in paired)
