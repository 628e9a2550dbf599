"""Trainers keep the caches of several models in one folder, and tell them apart by a word in each name."""

from collections.abc import Collection

from wds_tools.units import some

ARCHITECTURE_OPTION = (None, "ARCH", "which model's cache to take, if SOURCE has several: the word in the files' names")


def choose_architecture(given: str | None, found: Collection[str], source: object) -> str | None:
    listed = some(sorted(found), 20)
    if given is None and len(found) > 1:
        raise ValueError(f"{source} has caches of several architectures: {listed}. Choose one with --architecture.")
    if given is not None and found and given not in found:
        raise ValueError(f"--architecture is {given}, but {source} has only: {listed}.")
    return given or next(iter(found), None)
