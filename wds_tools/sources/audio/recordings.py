"""A recording's true length, and the bytes to store for it or for a segment of it."""

import contextlib
import os
import re
from collections.abc import Iterator
from functools import lru_cache
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

from wds_tools.errors import DataError
from wds_tools.format.clips import AUDIO_EXTENSIONS
from wds_tools.sources.audio.mending import JOINED, mend, refuse_joined_flac
from wds_tools.sources.audio.sound_files import UNREADABLE, open_sound
from wds_tools.sources.audio.wav import HEADER_BYTES, wav_bytes
from wds_tools.sources.files import SourcePath, file_data, open_file
from wds_tools.sources.remote_paths import RemotePath

MAX_SECONDS = 1e7
_STREAMED_SIZE = 0x7F000000  # writers that cannot seek back leave a size of about this or more
_UNKNOWN_FRAMES = 1 << 40
_CUT_OFF = "is cut off: it is shorter than its header says. Copy it again"
_FITS_16_BITS = ("PCM_16", "PCM_S8", "PCM_U8", "ULAW", "ALAW")
_LOSSY = ("mp3", "ogg")
# How far a segment may pass the end: manifests round their times, and tools disagree on a lossy file's length.
_SLACK_SECONDS = 0.02
_LOSSY_SLACK_SECONDS = 0.1


class Recording(NamedTuple):
    """What will be stored, after any mending."""

    extension: str
    frames: int
    rate: int
    channels: int
    fits_16_bits: bool
    size: int
    mend_as: str | None = None  # the format to mend it as, if it needs that
    warning: str = ""

    @property
    def seconds(self) -> float:
        return self.frames / self.rate

    def segment(self, offset: float, duration: float | None) -> range | None:
        """The frames of a segment, or None if it is the whole recording."""
        end = self.seconds if duration is None else offset + duration
        slack = _LOSSY_SLACK_SECONDS if self.extension in _LOSSY else _SLACK_SECONDS
        frames = range(round(offset * self.rate), min(round(end * self.rate), self.frames))
        if not frames or end > self.seconds + slack:
            raise DataError(
                f"its segment from {offset:g} s to {end:g} s is empty or passes the end of the audio, which lasts "
                f"{self.seconds:g} s. Mend offset or duration"
            )
        return None if len(frames) == self.frames else frames

    def segment_size(self, frames: range) -> int:
        return HEADER_BYTES + len(frames) * self.channels * (2 if self.fits_16_bits else 4)


@contextlib.contextmanager
def _opened(audio: SourcePath | bytes) -> Iterator[BinaryIO | bytes]:
    """Faults inside the block are told with the file's name in front."""
    held = file_data(audio) if isinstance(audio, RemotePath) else audio  # libsndfile would make many small requests
    with open_file(held) if isinstance(held, Path) else contextlib.nullcontext(held) as source:
        try:
            yield source
        except DataError as error:
            raise DataError(f"{'the audio' if isinstance(audio, bytes) else audio} {error}") from None


def _part_of(source: BinaryIO | bytes, start: int, size: int) -> bytes:
    return source[start : start + size] if isinstance(source, bytes) else os.pread(source.fileno(), size, start)


def _all_of(source: BinaryIO | bytes) -> bytes:
    if isinstance(source, bytes):
        return source
    source.seek(0)
    return source.read()


def probe(audio: SourcePath | bytes) -> Recording:
    """WAV and FLAC are judged by their header and their end. MP3 and Ogg are read through, but seldom decoded."""
    with _opened(audio) as source:
        size = len(source) if isinstance(source, bytes) else os.fstat(source.fileno()).st_size
        _check_riff_size(source, size)
        try:
            found = _by_header(source, size)
        except DataError as error:
            if str(error) != UNREADABLE:
                raise
            found = None  # it may be an MP3 behind padding
        is_doubtful = found is None or found.extension in _LOSSY or found.frames > _UNKNOWN_FRAMES
        if is_doubtful:
            found = _after_mending(_all_of(source), found)
        if found is None or found.extension not in AUDIO_EXTENSIONS or not 0 < found.seconds < MAX_SECONDS:
            raise DataError(UNREADABLE)
        return found


@lru_cache(256)
def probe_once(path: SourcePath, stamp: str) -> Recording:
    """A long recording is named by many lines. `stamp` changes with the file."""
    return probe(path)


def _check_riff_size(source: BinaryIO | bytes, size: int) -> None:
    head = _part_of(source, 0, 8)
    if head[:4] != b"RIFF":
        return
    stated = int.from_bytes(head[4:], "little")
    if size < stated < _STREAMED_SIZE:
        raise DataError(_CUT_OFF)
    if size > stated + 8 and b"RIFF" in _part_of(source, stated + 8, 5):
        raise DataError(JOINED)


def _by_header(source: BinaryIO | bytes, size: int) -> Recording:
    with open_sound(source) as sound:
        extension = {"WAVEX": "wav", "RF64": "wav"}.get(sound.format, sound.format.lower())
        if extension == "flac" and sound.frames < _UNKNOWN_FRAMES:  # the header gives a length even if the end is gone
            sound.seek(max(sound.frames - 1, 0))
            sound.read(1)
        elif sound.format in ("AIFF", "AU", "CAF", "RF64", "W64"):
            _check_logged_sizes(sound.extra_info)
        elif sound.format == "NIST":
            stated = re.search(rb"sample_count -i (\d+)", _part_of(source, 0, 1024))
            if stated and int(stated[1]) > sound.frames and int(stated[1]) != sound.frames * sound.channels:
                raise DataError(_CUT_OFF)
        fits_16_bits = sound.subtype in _FITS_16_BITS
        return Recording(extension, sound.frames, sound.samplerate, sound.channels, fits_16_bits, size)


def _check_logged_sizes(log: str) -> None:
    """libsndfile reads what is left of these formats, and only notes in its log that more was promised."""
    for stated, present in re.findall(r"(\d+) \(should be (\d+)\)", log):
        if int(present) + 8 < int(stated) and not _STREAMED_SIZE <= int(stated) < 1 << 32:
            raise DataError(_CUT_OFF)


def _after_mending(data: bytes, found: Recording | None) -> Recording | None:
    extension = found.extension if found else ""
    if found is None and data.startswith(b"OggS"):
        extension = "ogg"
    mended = mend(data, extension)
    if mended.data is not data:
        found = _by_header(mended.data, len(mended.data))._replace(mend_as=extension)
    return found._replace(warning=mended.warning) if found else None


def whole(audio: SourcePath | bytes, recording: Recording) -> bytes:
    with _opened(audio) as source:
        data = _all_of(source)
        if recording.extension == "flac":
            refuse_joined_flac(data)
        return data if recording.mend_as is None else mend(data, recording.mend_as).data


class SegmentCutter:
    """Cuts segments as WAV, which holds the decoded samples exactly. A recording is fetched and mended only once."""

    def __init__(self) -> None:
        self._whole = lru_cache(1)(whole)

    def cut(self, audio: SourcePath | bytes, recording: Recording, frames: range) -> bytes:
        is_read_whole = recording.mend_as is not None or isinstance(audio, RemotePath)
        with _opened(self._whole(audio, recording) if is_read_whole else audio) as source, open_sound(source) as sound:
            wave = _read_frames(sound, recording, frames)
            if len(wave) < len(frames):
                raise DataError("ends before the segment does. Copy it again, or mend offset or duration")
        return wav_bytes(wave, recording.rate)


def _read_frames(sound: Any, recording: Recording, frames: range) -> Any:
    # After a seek, a lossy decoder needs earlier frames before its samples are right.
    lead_in = min(frames.start, recording.rate) if recording.extension in _LOSSY else 0
    if not sound.seekable():
        lead_in = frames.start
    elif frames.start > lead_in:
        sound.seek(frames.start - lead_in)
    dtype = "int16" if recording.fits_16_bits else "float32"
    return sound.read(lead_in + len(frames), dtype=dtype, always_2d=True)[lead_in:]
