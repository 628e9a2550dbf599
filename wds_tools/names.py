"""Keeping a user's names apart from ours. Ours stays as it is, and the user's gains an underscore."""

from collections.abc import Collection, Mapping
from typing import TypeVar

T = TypeVar("T")


def free_name(name: str, taken: Collection[str]) -> str:
    while name in taken:
        name += "_"
    return name


def renamed_apart(ours: Collection[str], theirs: Mapping[str, T]) -> dict[str, T]:
    """`theirs`, under names that are not among `ours`. Only those that clash are changed, and none is lost."""
    taken = {*ours, *theirs}
    renamed = {}
    for name, value in theirs.items():
        if name in ours:
            name = free_name(name, taken)
            taken.add(name)
        renamed[name] = value
    return renamed
