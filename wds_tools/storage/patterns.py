"""Brace patterns and globs, which mean the same on a disk and on a store."""

import re
from collections.abc import Sequence
from fnmatch import fnmatchcase

from braceexpand import braceexpand

from wds_tools.storage.base import redact

MAX_PATTERN_FILES = 1_000_000
MAX_BRACE_DEPTH = 32
_MAX_NAME_LENGTH = 8192
_BRACE_TOKEN = re.compile(r"\\.|\{(-?\d+)\.\.(-?\d+)(?:\.\.-?(\d+))?\}|\{([A-Za-z])\.\.([A-Za-z])\}|[{},]")


def expand_braces(pattern: str) -> list[str]:
    shown = redact(pattern)[:200]
    if _count_names(pattern, shown) > MAX_PATTERN_FILES:
        raise ValueError(f"{shown} names more than {MAX_PATTERN_FILES:,} files. Narrow the pattern.")
    names = []
    try:
        for name in braceexpand(pattern):
            names.append(name)
            if len(name) > _MAX_NAME_LENGTH or len(names) > MAX_PATTERN_FILES:
                break
        else:
            return names
    except ValueError:
        raise ValueError(f"{shown} has unbalanced braces. Write it like shard-{{000..099}}.tar") from None
    raise ValueError(f"{shown} gives too many names, or one of over {_MAX_NAME_LENGTH:,} characters. Narrow it.")


def _count_names(pattern: str, shown: str) -> int:
    """By arithmetic, because braceexpand holds a whole range in memory before it yields the first name."""
    groups = [[1]]  # for each open brace, the number of names of each alternative so far
    for token in _BRACE_TOKEN.finditer(pattern):
        if token[0] == "{":
            groups.append([1])
        elif token[0] == "," and len(groups) > 1:
            groups[-1].append(1)
        elif token[0] == "}" and len(groups) > 1:
            alternatives = groups.pop()
            groups[-1][-1] *= sum(alternatives)
        elif token[1]:
            groups[-1][-1] *= abs(int(token[2]) - int(token[1])) // (int(token[3] or 1) or 1) + 1
        elif token[4]:
            groups[-1][-1] *= abs(ord(token[5]) - ord(token[4])) + 1
        if len(groups) > MAX_BRACE_DEPTH + 1:
            raise ValueError(f"{shown} has braces nested more than {MAX_BRACE_DEPTH} deep. Simplify the pattern.")
        if groups[-1][-1] > MAX_PATTERN_FILES:
            break
    return max(map(sum, groups))


def glob_matches(pattern: Sequence[str], path: Sequence[str]) -> bool:
    """Both are split at `/`. As in a shell, only `**` crosses folders, and no wildcard matches a leading dot."""
    if not pattern or not path:
        return not pattern and not path
    is_hidden = path[0].startswith(".") and not pattern[0].startswith(".")
    if pattern[0] != "**":
        return not is_hidden and fnmatchcase(path[0], pattern[0]) and glob_matches(pattern[1:], path[1:])
    if glob_matches(pattern[1:] or ["*"], path):
        return True
    return not is_hidden and glob_matches(pattern, path[1:])
