"""`--match`: finding the files of one clip by patterns such as `{id}.latent.pt` and `_text/{id}_*.pt`."""

import re
from collections.abc import Collection, Sequence

ID = "{id}"
MAX_WILDCARDS = 4

Reading = dict[str, list[str]]  # a pattern's files, by the ids of their clips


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

    def readings(self, paths: Collection[str]) -> list[Reading]:
        """One for each length that every file's hash may have, the shortest first; and one with the longest ids."""
        by_hash_length = [{len(path) - len(clip): clip for clip in self.ids_in(path)} for path in paths]
        common_lengths = set.intersection(*map(set, by_hash_length)) if paths else set()
        choices = [[ids[length] for ids in by_hash_length] for length in sorted(common_lengths)]
        choices.append([ids[min(ids)] for ids in by_hash_length])

        readings = []
        for clips in choices:
            reading: Reading = {}
            for clip, path in zip(clips, paths, strict=True):
                reading.setdefault(clip, []).append(path)
            readings.append(reading)
        return readings


def _as_regex(text: str) -> str:
    return "[^/]*".join(map(re.escape, text.split("*")))


def _pairs(one: Reading, other: Reading) -> int:
    return sum(len(one[clip]) == len(other[clip]) == 1 for clip in one.keys() & other.keys())


def pair_files(patterns: Sequence[NamePattern], paths: Collection[str]) -> list[Reading]:
    """Each pattern's files, read so that the most clips have a partner. A file goes to the most exact that fits it."""
    files: dict[NamePattern, list[str]] = {pattern: [] for pattern in patterns}
    most_exact_first = sorted(patterns, key=lambda pattern: -pattern.fixed_length)
    for path in paths:
        if fitting := next((pattern for pattern in most_exact_first if pattern.ids_in(path)), None):
            files[fitting].append(path)

    firsts, *others = (pattern.readings(files[pattern]) for pattern in patterns)

    def partners_of(first: Reading) -> list[Reading]:
        return [max(readings, key=lambda reading: _pairs(first, reading)) for readings in others]

    best = max(firsts, key=lambda first: sum(_pairs(first, partner) for partner in partners_of(first)))
    return [best, *partners_of(best)]


def count_pairs(patterns: Sequence[NamePattern], paths: Collection[str]) -> int:
    """How many clips have one file for each pattern."""
    readings = pair_files(patterns, paths)
    return sum(all(len(reading.get(clip, ())) == 1 for reading in readings) for clip in readings[0])
