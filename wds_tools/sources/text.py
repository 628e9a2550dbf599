"""Text files as people save them. Every source turns its bytes into text through one `TextReader`."""

import codecs
import io
import json
import re

from wds_tools.errors import DataError
from wds_tools.sources.files import SourcePath, open_file
from wds_tools.units import some

MAX_TEXT_BYTES = 4 << 30
WESTERN = "windows-1252"
_PACKED = {
    b"\x1f\x8b": "gzip",
    b"PK\x03\x04": "zip",
    b"\x28\xb5\x2f\xfd": "zstd",
    b"\xfd7zXZ": "xz",
    b"BZh91AY": "bzip2",
}
_BINARY = re.compile("[\x00-\x06]")
# Text in these can be valid UTF-8 by its bytes, so UTF-8 must not get the first try.
_MISTAKEN_FOR_UTF8 = ("utf-16", "utf-32", "utf-7", "iso2022", "hz")


def check_encoding(encoding: str | None) -> None:
    try:
        "a".encode(encoding or WESTERN)
    except (LookupError, TypeError):
        raise ValueError(f"--encoding must be a name such as cp1251 or shift_jis, got {encoding!r}") from None


class TextReader:
    """Reads Unicode as what it is, and other files as `encoding`. Without one it assumes Windows-1252, and says so."""

    def __init__(self, encoding: str | None = None) -> None:
        check_encoding(encoding)
        self.encoding = codecs.lookup(encoding).name if encoding else None
        self._assumed: set[str] = set()
        self._overruled: set[str] = set()

    @property
    def prefers_utf8(self) -> bool:
        return not (self.encoding or "").startswith(_MISTAKEN_FOR_UTF8)

    def read(self, path: SourcePath) -> str:
        with open_file(path) as file:
            if file.seek(0, io.SEEK_END) > MAX_TEXT_BYTES:
                raise DataError(f"{path}: a text file can have {MAX_TEXT_BYTES >> 30} GiB at most. Split it")
            file.seek(0)
            return self.decode(file.read(), str(path))

    def decode(self, data: bytes, name: str) -> str:
        """The text, with plain line ends, and without the byte-order marks that joining files leaves inside."""
        from bs4 import UnicodeDammit  # slow to import, and only some layouts have text

        _refuse_compressed(data, name)
        named = [] if self.prefers_utf8 else [str(self.encoding)]
        usual = [json.detect_encoding(data), self.encoding or WESTERN]  # json's also knows UTF-16 without a mark
        decoded = UnicodeDammit(data, known_definite_encodings=named, user_encodings=usual)

        text = decoded.unicode_markup or ""
        used = decoded.original_encoding
        marked = decoded.detector.sniffed_encoding
        allowed = named or ([marked] if marked else usual)  # when these fail, the library goes on to guess
        if data and (used not in allowed or decoded.contains_replacement_characters or _BINARY.search(text, 0, 4096)):
            raise DataError(
                f"{name}: this is not text in {' or '.join(dict.fromkeys(allowed))}. "
                "Save it as UTF-8, or name its encoding with --encoding"
            )
        if used == WESTERN:
            self._assumed.add(name)
        elif self.encoding not in (None, used) and used == "utf-8" and not text.isascii():
            self._overruled.add(name)  # a few letters of GBK can be valid UTF-8 by chance
        text = text.replace("\r\n", "\n").replace("\r", "\n")
        return text.replace("\n\ufeff", "\n").lstrip("\ufeff")

    def was_assumed(self, name: str) -> bool:
        """Whether that file was read as Windows-1252."""
        return name in self._assumed

    def notes(self, command: str = "convert") -> list[str]:
        if self._overruled:
            return [
                f"Warning: valid UTF-8, and so not read as {self.encoding}: {some(sorted(self._overruled))}. "
                f"If one is in {self.encoding} after all, save it as UTF-8 and {command} again."
            ]
        if not self._assumed:
            return []
        return [
            f"Warning: not Unicode, and read as Windows-1252: {some(sorted(self._assumed))}. "
            f"If that is wrong, {command} again with --encoding, such as --encoding cp1251."
        ]


def _refuse_compressed(data: bytes, name: str) -> None:
    for signature, packing in _PACKED.items():
        if data.startswith(signature):
            way_out = "Unpack it, or export a spreadsheet as CSV" if packing == "zip" else "Unpack it first"
            raise DataError(f"{name}: this is a {packing} file, not text. {way_out}")
