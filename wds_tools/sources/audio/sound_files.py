"""Opening audio with libsndfile in the way that the loader will: by content, never by a file's name."""

import io
import os
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any, BinaryIO

from wds_tools.errors import DataError, import_extra

UNREADABLE = "is empty, cut off, or not WAV, FLAC, MP3 or Ogg. Encode it again"


@cache
def _forward_only() -> Any:
    class ForwardOnly(import_extra("soundfile", "audio").SoundFile):  # type: ignore[misc]
        def seekable(self) -> bool:
            return False  # soundfile seeks after every read, which fails where the length is unknown

    return ForwardOnly


@contextmanager
def open_sound(audio: BinaryIO | bytes, *, forward_only: bool = False) -> Iterator[Any]:
    """A `soundfile.SoundFile`. Whatever libsndfile refuses inside the block becomes a DataError."""
    opener = _forward_only() if forward_only else import_extra("soundfile", "audio").SoundFile
    if isinstance(audio, bytes):
        source: Any = io.BytesIO(audio)
    else:
        source = os.dup(audio.fileno())  # libsndfile closes it, also when it fails
        os.lseek(source, 0, os.SEEK_SET)
    try:
        with opener(source) as sound:
            yield sound
    except RuntimeError:
        raise DataError(UNREADABLE) from None
