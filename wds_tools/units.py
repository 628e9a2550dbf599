"""Sizes, counts and names, as people type and read them."""

import re
from collections.abc import Sequence

_POWERS = {"": 0, "k": 1, "m": 2, "g": 3, "t": 4}
# Control characters, those that reverse the text after them, and the stand-ins for bytes that are no text.
_CONTROLS = re.compile("[\x00-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")


def parse_size(size: int | str) -> int:
    """Bytes in `size`. 1MB is 1,000,000 and 1MiB is 1,048,576."""
    match = re.fullmatch(r"(\d{1,18}(?:\.\d+)?)\s*(?:([kmgt])(i?))?b?", str(size).strip().lower())
    count = 0
    if match:
        number, prefix, is_binary = match.groups("")
        base = 1024 if is_binary else 1000
        count = int(float(number) * base ** _POWERS[prefix])
    if count <= 0:
        raise ValueError(f"{size!r} is not a size. Write it like 512MB, 2GiB or 1000000.")
    return count


def show_size(size: float) -> str:
    for unit, scale in (("TB", 1e12), ("GB", 1e9), ("MB", 1e6), ("kB", 1e3)):
        if size >= scale:
            return f"{size / scale:,.1f} {unit}"
    return f"{int(size)} B"


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def some(items: Sequence[object], most: int = 10) -> str:
    more = f" and {len(items) - most:,} more" if len(items) > most else ""
    return ", ".join(map(str, items[:most])) + more


def printable(text: str, *, keep: str = "") -> str:
    """`text` with its control characters spelled out, so that a file's name cannot command a terminal."""
    return _CONTROLS.sub(lambda found: found[0] if found[0] in keep else ascii(found[0])[1:-1], text)


def require_integer(name: str, value: object, least: int) -> None:
    if isinstance(value, bool) or not hasattr(value, "__index__") or value.__index__() < least:
        raise ValueError(f"{name} must be a whole number of at least {least}, got {value!r}")


def require_fraction(name: str, value: float) -> None:
    if not 0 <= value <= 1:
        raise ValueError(f"{name} must be between 0 and 1, got {value!r}")
