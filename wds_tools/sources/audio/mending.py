"""Audio whose header is wrong about its length, made into audio whose header is right. Sound files stay as they are."""

import contextlib
from typing import NamedTuple

import numpy as np

from wds_tools.errors import DataError
from wds_tools.sources.audio.mp3 import EncoderRun, read_mp3
from wds_tools.sources.audio.ogg import read_ogg
from wds_tools.sources.audio.sound_files import UNREADABLE, open_sound
from wds_tools.sources.audio.wav import wav_bytes

JOINED = "is several files joined end to end, and only the first would be heard. List them apart, or encode it again"
_FLAC_STARTS = (b"fLaC\x00\x00\x00\x22", b"fLaC\x80\x00\x00\x22")
_FLAC_COUNT = slice(21, 26)  # its last 36 bits count the samples


class Mended(NamedTuple):
    data: bytes  # the very object that was given, if nothing was wrong
    warning: str = ""


def mend(data: bytes, extension: str) -> Mended:
    """`extension` is what libsndfile takes the data for, and is empty if it cannot open it."""
    if extension == "flac":
        return Mended(_with_flac_count(data))
    if extension == "ogg":
        parts, warning = read_ogg(data)
        return Mended(data if parts == [data] else _joined(parts), warning)
    mp3 = read_mp3(data)
    if not mp3.parts:
        return Mended(data)
    if len(mp3.parts) == 1 and _plays_whole(data, mp3.parts[0]):
        return Mended(data, mp3.warning)
    in_frames = sum(stop - start for part in mp3.parts for start, stop in part.runs)
    if not extension and in_frames < (len(data) - data.count(0)) // 8:
        raise DataError(UNREADABLE)  # some other kind of file, with a few bytes that look like frames
    return Mended(_joined([part.playable(data) for part in mp3.parts]), mp3.warning)


def refuse_joined_flac(data: bytes) -> None:
    if data.count(b"fLaC") > 1 and sum(map(data.count, _FLAC_STARTS)) > 1:
        raise DataError(JOINED)


def _plays_whole(data: bytes, part: EncoderRun) -> bool:
    if len(part.runs) > 1:
        return False
    with contextlib.suppress(DataError), open_sound(data) as sound:
        if part.stated is None and not 0 <= sound.frames - part.samples <= 2 * part.kind.samples:
            return False
        # What follows the frames can make the decoder fail at the very end.
        tail = data[part.runs[0][1] :]
        if tail and not (tail.startswith(b"TAG") and len(tail) == 128):
            sound.read(dtype="float32")
        return True
    return False


def _with_flac_count(data: bytes) -> bytes:
    start = data.find(b"fLaC")
    field = slice(start + _FLAC_COUNT.start, start + _FLAC_COUNT.stop)
    bits = int.from_bytes(data[field], "big")
    if bits % (1 << 36):
        return data
    count = 0
    with open_sound(data, forward_only=True) as sound:
        while block := len(sound.read(1 << 16, dtype="int16")):
            count += block
    return data[: field.start] + (bits | count).to_bytes(5, "big") + data[field.stop :]


def _joined(parts: list[bytes]) -> bytes:
    """Several parts are decoded, since no header can describe the gaps that encoders leave between them."""
    if len(parts) == 1:
        return parts[0]
    waves = []
    kinds = set()
    for part in parts:
        with open_sound(part) as sound:
            waves.append(sound.read(dtype="float32", always_2d=True))
            kinds.add((sound.samplerate, sound.channels))
    if len(kinds) != 1:
        raise DataError("joins recordings of different rates or channels. List them apart, or encode it again")
    rate, _ = kinds.pop()
    return wav_bytes(np.concatenate(waves), rate)
