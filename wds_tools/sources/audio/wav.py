"""Samples as a WAV file, for audio that has no file of its own."""

import base64
import binascii
import struct
from collections.abc import Mapping
from typing import Any

import numpy as np

from wds_tools.errors import DataError
from wds_tools.number_text import whole_number

HEADER_BYTES = 44
_PCM = 1
_FLOAT = 3
_MAX_CHANNELS = 8


def wav_bytes(wave: np.ndarray, rate: int) -> bytes:
    """`wave` is int16 or float32 [frames, channels].

    By hand, because libsndfile stamps a float WAV with the time, and shards must come out the same.
    """
    if wave.nbytes >= (1 << 32) - HEADER_BYTES:
        raise DataError("the decoded audio is over 4 GiB. Cut the recording into shorter ones")
    channels = wave.shape[1]
    width = wave.itemsize
    encoding = _FLOAT if wave.dtype.kind == "f" else _PCM
    riff = struct.pack("<4sI4s", b"RIFF", HEADER_BYTES - 8 + wave.nbytes, b"WAVE")
    frame = channels * width
    about = struct.pack("<4sIHHIIHH", b"fmt ", 16, encoding, channels, rate, rate * frame, frame, 8 * width)
    return riff + about + struct.pack("<4sI", b"data", wave.nbytes) + wave.tobytes()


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
    has_channels = wave.ndim == 1 or wave.ndim == 2 and min(wave.shape) <= _MAX_CHANNELS
    if not has_channels or not wave.size or not 0 < rate < 1 << 24:
        raise DataError(
            f"the audio needs an array of samples (or of up to {_MAX_CHANNELS} channels) and a sampling_rate. "
            "Mend the line"
        )
    wave = wave.reshape(len(wave), -1)
    if wave.shape[0] < wave.shape[1]:
        wave = wave.T
    return wav_bytes(wave, rate)
