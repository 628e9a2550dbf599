"""Encoded audio: telling what it is and how long, without decoding it."""

import base64
import binascii
import io
import struct
from collections.abc import Mapping
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

import numpy as np

from wds_tools.errors import DataError, import_extra
from wds_tools.format.clips import AUDIO_EXTENSIONS
from wds_tools.sources.files import open_file
from wds_tools.sources.text import whole_number

_STREAMED_WAV = 0x7FFF0000  # writers that cannot seek back leave a size of about this or more


class AudioInfo(NamedTuple):
    extension: str
    seconds: float
    size: int


def probe(audio: Path | bytes) -> AudioInfo:
    soundfile = import_extra("soundfile", "audio")
    name = audio if isinstance(audio, Path) else "the audio"
    file: BinaryIO = open_file(audio) if isinstance(audio, Path) else io.BytesIO(audio)
    with file:
        head, size = file.read(8), file.seek(0, io.SEEK_END)
        if head[:4] == b"RIFF" and size < int.from_bytes(head[4:], "little") < _STREAMED_WAV:
            raise DataError(f"{name} is cut off: it is shorter than its header says. Copy it again")
        file.seek(0)
        try:
            with soundfile.SoundFile(audio if isinstance(audio, Path) else file) as sound:
                extension = {"WAVEX": "wav", "RF64": "wav"}.get(sound.format, sound.format.lower())
                if extension == "flac":  # its header gives the length even if the end is gone
                    sound.seek(max(sound.frames - 1, 0))
                    sound.read(1)
                seconds = sound.frames / sound.samplerate
        except RuntimeError:
            extension, seconds = "", 0.0
    if extension not in AUDIO_EXTENSIONS or not 0 < seconds < 1e7:
        raise DataError(f"{name} is empty, cut off, or not WAV, FLAC, MP3 or Ogg. Encode it again")
    return AudioInfo(extension, seconds, size)


def inline_audio(value: Mapping[str, Any]) -> bytes | None:
    """The audio that a manifest's object holds itself. An array becomes a float32 WAV, which keeps its values."""
    if value.get("bytes"):
        try:
            return base64.b64decode("".join(value["bytes"].split()), validate=True)
        except (binascii.Error, ValueError, AttributeError):
            raise DataError("the audio's bytes are not base64. Mend the line") from None
    if value.get("array") is None:
        return None
    rate = whole_number(value.get("sampling_rate"), "sampling_rate")
    try:
        wave = np.array(value["array"], "<f4")
    except (ValueError, TypeError):
        wave = np.empty(())
    if wave.ndim not in (1, 2) or not wave.size or min(wave.shape) > 8 and wave.ndim == 2 or not 0 < rate < 1 << 24:
        raise DataError(
            "the audio needs an array of samples (or of up to 8 channels) and a sampling_rate. Mend the line"
        )
    wave = wave.reshape(len(wave), -1)
    wave = wave.T if wave.shape[0] < wave.shape[1] else wave
    channels = wave.shape[1]
    # By hand, because libsndfile stamps a float WAV with the time, and shards must come out the same.
    fields = (b"fmt ", 16, 3, channels, rate, 4 * rate * channels, 4 * channels, 32, b"data", wave.nbytes)
    return struct.pack("<4sI4s4sIHHIIHH4sI", b"RIFF", 36 + wave.nbytes, b"WAVE", *fields) + wave.tobytes()
