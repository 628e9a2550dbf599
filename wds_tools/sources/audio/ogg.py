"""Ogg pages. Decoders stop after the first of several joined streams, and take a cut-off file for a short one."""

from typing import NamedTuple

from wds_tools.errors import DataError

_HEADER = 27
_FIRST_PAGE = 2
_LAST_PAGE = 4


class Ogg(NamedTuple):
    parts: list[bytes]
    warning: str


def read_ogg(data: bytes) -> Ogg:
    starts = []
    at = 0
    flags = 0
    while at < len(data) and b"OggS".startswith(data[at : at + 4]):
        header = data[at : at + _HEADER]
        if len(header) < _HEADER:
            raise DataError("is cut off in the middle of a page. Copy it again")
        if header[5] & _FIRST_PAGE and not flags & _FIRST_PAGE:
            starts.append(at)
        flags = header[5]
        segments = header[26]
        at += _HEADER + segments + sum(data[at + _HEADER : at + _HEADER + segments])
    if at > len(data):
        raise DataError("is cut off in the middle of a page. Copy it again")
    if data.find(b"OggS", at) >= 0:
        raise DataError("is damaged between its pages. Copy it again")
    parts = [data[start:stop] for start, stop in zip(starts, [*starts[1:], at], strict=False)]
    return Ogg(parts, "" if flags & _LAST_PAGE else "has no end mark, so it may be cut off")
