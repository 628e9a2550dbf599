"""Walking a tar strictly. `tarfile` takes a damaged header, or a missing end, for the end of the archive."""

import tarfile
import zlib
from collections.abc import Iterable, Iterator
from typing import NamedTuple

import xxhash

from wds_tools.errors import DataError
from wds_tools.format.shard_writer import BLOCK

MAX_EXTENDED_HEADER_BYTES = 1 << 20
PIECE = 1 << 20
_EXTENSIONS = (
    tarfile.XHDTYPE,
    tarfile.XGLTYPE,
    tarfile.SOLARIS_XHDTYPE,
    tarfile.GNUTYPE_LONGNAME,
    tarfile.GNUTYPE_LONGLINK,
)
_EMPTY = (tarfile.DIRTYPE, tarfile.LNKTYPE, tarfile.SYMTYPE, tarfile.CHRTYPE, tarfile.BLKTYPE, tarfile.FIFOTYPE)


class BrokenTarError(DataError):
    """Nothing after this point of the tar can be read."""


def gunzip(pieces: Iterable[memoryview]) -> Iterator[memoryview]:
    unzip = zlib.decompressobj(31)
    try:
        for piece in pieces:
            data = bytes(piece)
            while data:
                if unzip.eof:  # gzip files may be joined, or padded with zeros
                    data = data.lstrip(b"\0")
                    if not data:
                        break
                    unzip = zlib.decompressobj(31)
                yield memoryview(unzip.decompress(data, PIECE))
                data = unzip.unused_data if unzip.eof else unzip.unconsumed_tail
        yield memoryview(unzip.flush())
    except zlib.error as error:
        raise BrokenTarError(f"the gzip stream is damaged ({error})") from None
    if not unzip.eof:
        raise BrokenTarError("the gzip stream is cut off")


class Stream:
    """Bytes in order, from pieces that are only good until the next one is taken."""

    def __init__(self, pieces: Iterable[memoryview]) -> None:
        self.position = 0
        self._pieces = iter(pieces)
        self._held = memoryview(b"")

    def at_end(self) -> bool:
        while not len(self._held):
            if (piece := next(self._pieces, None)) is None:
                return True
            self._held = piece
        return False

    def views(self, size: int) -> Iterator[memoryview]:
        while size > 0:
            if self.at_end():
                raise BrokenTarError(
                    f"the tar is cut off at byte {self.position:,}, {size:,} bytes short of a member's end"
                )
            view = self._take_held(size)
            size -= len(view)
            yield view

    def read(self, size: int) -> bytes:
        if size <= len(self._held):
            return bytes(self._take_held(size))
        return b"".join(map(bytes, self.views(size)))

    def checksum(self, size: int) -> int:
        """Of the next `size` bytes."""
        if size <= len(self._held):
            return xxhash.xxh3_64_intdigest(self._take_held(size))
        digest = xxhash.xxh3_64()
        for view in self.views(size):
            digest.update(view)
        return digest.intdigest()

    def _take_held(self, size: int) -> memoryview:
        view = self._held[:size]
        self._held = self._held[size:]
        self.position += len(view)
        return view

    def skip_to(self, position: int) -> None:
        for _ in self.views(position - self.position):
            pass

    def rest_is_zero(self) -> bool:
        while not self.at_end():
            if any(self.read(len(self._held)).strip(b"\0")):
                return False
        return True


class Member(NamedTuple):
    name: str
    type: bytes
    header_offset: int
    offset: int
    size: int


def walk(stream: Stream) -> Iterator[Member]:
    """Each member, with `stream` at its first byte. The caller may read any part of it."""
    extended: dict[str, str] = {}
    begin = 0
    while True:
        at = stream.position
        if stream.at_end():
            raise BrokenTarError(f"the tar has no end marker, so it was probably cut off after byte {at:,}")
        block = stream.read(BLOCK)
        if block == bytes(BLOCK):
            if not stream.rest_is_zero():
                raise BrokenTarError(f"there is data after the end marker at byte {at:,}, which readers never see")
            if stream.position < at + 2 * BLOCK or extended:
                raise BrokenTarError(f"the tar is cut off in its end marker, at byte {stream.position:,}")
            return
        header = _parse(block, at)
        if header.type in _EXTENSIONS:
            if header.size > MAX_EXTENDED_HEADER_BYTES:
                raise BrokenTarError(
                    f"the extended header at byte {at:,} has {header.size:,} bytes; the limit is 1 MiB"
                )
            extended |= _extension(header.type, stream.read(header.size), at)
            stream.read(-header.size % BLOCK)
            continue
        size = 0 if header.type in _EMPTY else int(extended.get("size", header.size))
        sparse = any(name.startswith("GNU.sparse") for name in extended)
        kind = tarfile.GNUTYPE_SPARSE if sparse else header.type
        member = Member(extended.get("path", header.name), kind, begin, stream.position, size)
        yield member
        stream.skip_to(member.offset + size + -size % BLOCK)
        extended = {}
        begin = stream.position


def _parse(block: bytes, at: int) -> tarfile.TarInfo:
    try:
        header = tarfile.TarInfo.frombuf(block, "utf-8", "backslashreplace")
    except (tarfile.TarError, ValueError):
        header = None
    if header is None or header.size < 0:
        doubt = "" if at else ", or this is not a tar"
        raise BrokenTarError(f"the header at byte {at:,} is damaged{doubt}")
    return header


def _extension(kind: bytes, data: bytes, at: int) -> dict[str, str]:
    """What an extended header says about the member that follows it."""
    if kind in (tarfile.GNUTYPE_LONGNAME, tarfile.GNUTYPE_LONGLINK):
        name = "path" if kind == tarfile.GNUTYPE_LONGNAME else "link"
        return {name: data.partition(b"\0")[0].decode(errors="backslashreplace")}
    records = _pax_records(data, at)
    return {} if kind == tarfile.XGLTYPE else records


def _pax_records(data: bytes, at: int) -> dict[str, str]:
    """Each record is `LENGTH NAME=VALUE` and a line end, where LENGTH counts the whole record."""
    records = {}
    position = 0
    while position < len(data) and data[position]:
        digits = data[position : position + 9].partition(b" ")[0]
        record = data[position : position + int(digits)] if digits.isdigit() else b""
        name, equals, value = record[len(digits) + 1 : -1].decode(errors="backslashreplace").partition("=")
        is_bad_size = name == "size" and not (value.isdecimal() and len(value) < 20)
        if not equals or not record.endswith(b"\n") or is_bad_size:
            raise BrokenTarError(f"the PAX header at byte {at:,} is damaged")
        records[name] = value
        position += len(record)
    return records
