"""Noticing that a folder's files are halves of clips, such as latents and text, and saying how to pair them."""

import itertools
import os
import re
import shlex
from collections.abc import Mapping, Sequence
from typing import Any

from wds_tools.format.structure import BARE
from wds_tools.names import free_name
from wds_tools.sources.pairing import ID, NamePattern, count_paired
from wds_tools.units import counted, some

UNPAIRED_OPTION = (False, "", "make a clip of each file, even if the files are of different kinds")
_MOST_KINDS_PAIRED = 4
_FILES_TRIED = 2000  # of each kind

_Tensors = frozenset[tuple[str, int]]  # names, and for a bare array its number of axes, as it has no name to go by


class Kinds:
    """Files are of one kind if they have a tensor in common, directly or through other files."""

    def __init__(self) -> None:
        self._files: dict[_Tensors, list[str]] = {}
        self._bare_shapes: dict[str, set[tuple[int, ...]]] = {}  # by the last word of the files' names

    def add(self, path: str, shapes: Mapping[str, Sequence[int]]) -> None:
        tensors = frozenset((name, len(shape) if name == BARE else 0) for name, shape in shapes.items())
        if tensors:
            self._files.setdefault(tensors, []).append(path)
        if BARE in shapes:
            self._bare_shapes.setdefault(_last_word(path), set()).add(tuple(shapes[BARE]))

    def _kinds(self) -> list[tuple[list[str], list[str]]]:
        """The names of each kind's tensors, and its files."""
        kinds: dict[_Tensors, list[str]] = {}
        for tensors, paths in self._files.items():
            paths = list(paths)
            for related in [each for each in kinds if each & tensors]:
                tensors |= related
                paths += kinds.pop(related)
            kinds[tensors] = paths
        return _in_order([(sorted({name for name, _ in tensors}), paths) for tensors, paths in kinds.items()])

    def _finer_kinds(self) -> list[tuple[list[str], list[str]]]:
        """Halves that look alike: each has a tensor of its own beside a common one, or is bare with its own shapes."""
        if len(self._files) > _MOST_KINDS_PAIRED or len(self._bare_shapes) > _MOST_KINDS_PAIRED:
            return []
        if self._bare_shapes:
            if any(one & other for one, other in itertools.combinations(self._bare_shapes.values(), 2)):
                return []
            paths = [path for paths in self._files.values() for path in paths]
            words = [word for word in self._bare_shapes if word.isalpha()]
            return _in_order([([BARE], [path for path in paths if _last_word(path) == word]) for word in words])
        if any(one < other for one, other in itertools.permutations(self._files, 2)):
            return []
        return _in_order([(sorted(name for name, _ in tensors), paths) for tensors, paths in self._files.items()])

    def refuse_several(self, source: Any) -> None:
        kinds = self._kinds()
        are_surely_apart = len(kinds) > 1 and any(names != [BARE] for names, _ in kinds)  # not images beside videos
        if len(kinds) < 2:
            kinds = self._finer_kinds()
        if len(kinds) < 2:
            return
        patterns = _patterns_for([paths for _, paths in kinds])
        if not patterns and not are_surely_apart:
            return
        found = [f"{counted(len(paths), 'file')} such as {paths[0]}, with {some(names, 3)}" for names, paths in kinds]
        flags = _as_flags(patterns) if patterns else f"--match NAME=PATTERN for each kind, as in video='{ID}.latent.pt'"
        raise ValueError(
            f"{source} has files of {len(kinds)} kinds, with different tensors: {'; '.join(found[:5])}. "
            f"If they are parts of the same clips, pair them: {flags}. "
            "If each file is a whole clip, pass --unpaired. Move files that are neither out of the source."
        )


def _last_word(path: str) -> str:
    return re.split(r"[._/-]", path.rpartition(".")[0])[-1]


def _in_order(kinds: list[tuple[list[str], list[str]]]) -> list[tuple[list[str], list[str]]]:
    """With the latents first, and each kind's files sorted."""
    kinds = [(names, sorted(paths)) for names, paths in kinds]
    return sorted(kinds, key=lambda kind: ("latent" not in kind[1][0].lower(), kind[1][0]))


def _patterns_for(kinds: list[list[str]]) -> list[str] | None:
    """A pattern for each kind, if there are any under which most of the files have partners."""
    if len(kinds) > _MOST_KINDS_PAIRED:
        return None
    folders = _without_shared_ends([_common_folders(paths) for paths in kinds], "/")
    names = [[path.rpartition("/")[2] for path in paths] for paths in kinds]
    endings = _without_shared_starts([_common_ending(each) for each in names])
    stems = [[name.removesuffix(ending) for name in each] for each, ending in zip(names, endings, strict=True)]
    beginnings = _without_shared_ends([_common_beginning(each) for each in stems], "._-")

    tried = [path for paths in kinds for path in paths[:_FILES_TRIED]]
    choices = []
    are_numbered = all(re.search(r"[_-]\d{1,6}\.\w+$", name) for own in names for name in own)
    wildcards = [""] if are_numbered else ["", "_*", "-*"]  # cat_1 is not cat with a hash
    for folder, beginning, ending in zip(folders, beginnings, endings, strict=True):
        choices.append([f"{folder}{beginning}{ID}{wildcard}{ending}" for wildcard in wildcards])
    needed = min(min(map(len, kinds)), _FILES_TRIED) / 2
    simplest_first = sorted(itertools.product(*choices), key=lambda each: "".join(each).count("*"))
    for may_repeat, patterns in itertools.product((False, True), simplest_first):
        are_usable = all(pattern.count(ID) == 1 and pattern.count("*") < 2 for pattern in patterns)
        if are_usable and count_paired(list(map(NamePattern, patterns)), tried, may_repeat=may_repeat) > needed:
            return list(patterns)
    return None


def _common_folders(paths: list[str]) -> str:
    """The innermost folders that all share, as in `a/text/x` and `b/text/y`; or else the outermost."""
    folders = [path.split("/")[:-1] for path in paths]
    innermost = os.path.commonprefix([each[::-1] for each in folders])[::-1]
    return "".join(f"{name}/" for name in innermost or os.path.commonprefix(folders))


def _common_ending(names: list[str]) -> list[str]:
    """As words that each begin with a separator."""
    return list(os.path.commonprefix([re.findall(r"[._-][^._-]*", name)[::-1] for name in names]))[::-1]


def _common_beginning(stems: list[str]) -> str:
    return "".join(os.path.commonprefix([re.findall(r"[^._-]*[._-]", stem) for stem in stems]))


def _without_shared_starts(endings: list[list[str]]) -> list[str]:
    """What all kinds have right after the id belongs to the id. The extension never does."""
    shared = len(os.path.commonprefix([words[:-1] for words in endings]))
    return ["".join(words[shared:]) for words in endings]


def _without_shared_ends(beginnings: list[str], separators: str) -> list[str]:
    """What all kinds have right before the id belongs to the id."""
    words = [re.findall(f"[^{separators}]*[{separators}]", beginning) for beginning in beginnings]
    shared = len(os.path.commonprefix([each[::-1] for each in words]))
    return ["".join(each[: len(each) - shared]) for each in words]


def _as_flags(patterns: list[str]) -> str:
    """Each kind is named by the first word of its pattern that the others lack."""
    words = [re.findall(r"[A-Za-z]{2,}", pattern) for pattern in patterns]
    shared = set.intersection(*map(set, words))
    named: dict[str, str] = {}
    for pattern, own in zip(patterns, words, strict=True):
        name = next((word for word in own if word not in shared), "text" if named else "latent")
        named[free_name(name, named)] = pattern
    return " ".join(f"--match {name}={shlex.quote(pattern)}" for name, pattern in named.items())
