"""Noticing that a folder's files are halves of clips, such as latents and text, and saying how to pair them."""

import itertools
import os
import re
import shlex
from collections.abc import Mapping, Sequence
from typing import Any

from wds_tools.format.structure import BARE
from wds_tools.names import free_name
from wds_tools.sources.pairing import ID, NamePattern, count_pairs
from wds_tools.units import counted, some

UNPAIRED_OPTION = (False, "", "make a clip of each file, even if the files are of kinds that share no tensor")
_MOST_KINDS_PAIRED = 4
_FILES_TRIED = 2000  # of each kind

_Tensors = frozenset[tuple[str, int]]  # names, and for a bare array its number of axes, as it has no name to go by


class Kinds:
    """Files are of one kind if they have a tensor in common, directly or through other files."""

    def __init__(self) -> None:
        self._files: dict[_Tensors, list[str]] = {}

    def add(self, path: str, shapes: Mapping[str, Sequence[int]]) -> None:
        tensors = frozenset((name, len(shape) if name == BARE else 0) for name, shape in shapes.items())
        if tensors:
            self._files.setdefault(tensors, []).append(path)

    def _kinds(self) -> list[tuple[list[str], list[str]]]:
        """The names of each kind's tensors, and its files."""
        kinds: dict[_Tensors, list[str]] = {}
        for tensors, paths in self._files.items():
            paths = list(paths)
            for related in [each for each in kinds if each & tensors]:
                tensors |= related
                paths += kinds.pop(related)
            kinds[tensors] = paths
        named = [(sorted({name for name, _ in tensors}), sorted(paths)) for tensors, paths in kinds.items()]
        return sorted(named, key=lambda kind: ("latent" not in kind[1][0].lower(), kind[1][0]))

    def refuse_several(self, source: Any) -> None:
        kinds = self._kinds()
        if len(kinds) < 2:
            return
        patterns = _patterns_for([paths for _, paths in kinds])
        are_bare_arrays = all(names == [BARE] for names, _ in kinds)
        if are_bare_arrays and not patterns:  # such as images beside videos
            return
        found = [f"{counted(len(paths), 'file')} such as {paths[0]}, with {some(names, 3)}" for names, paths in kinds]
        flags = _as_flags(patterns) if patterns else f"--match NAME=PATTERN for each kind, as in video='{ID}.latent.pt'"
        raise ValueError(
            f"{source} has files of {len(kinds)} kinds that have no tensor in common: {'; '.join(found[:5])}. "
            f"If they are parts of the same clips, pair them: {flags}. "
            "If each file is a whole clip, pass --unpaired. Move files that are neither out of the source."
        )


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
    for folder, beginning, ending in zip(folders, beginnings, endings, strict=True):
        choices.append([f"{folder}{beginning}{ID}{hashed}{ending}" for hashed in ("", "_*", "-*")])
    needed = min(min(map(len, kinds)), _FILES_TRIED) / 2
    for patterns in sorted(itertools.product(*choices), key=lambda each: "".join(each).count("*")):
        are_usable = all(pattern.count(ID) == 1 and pattern.count("*") < 2 for pattern in patterns)
        if are_usable and count_pairs(list(map(NamePattern, patterns)), tried) > needed:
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
        name = next((word for word in own if word not in shared), f"part{len(named) + 1}")
        named[free_name(name, named)] = pattern
    return " ".join(f"--match {name}={shlex.quote(pattern)}" for name, pattern in named.items())
