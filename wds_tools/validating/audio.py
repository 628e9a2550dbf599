"""Decoding audio from end to end, as training will."""

import importlib.util
from functools import cache

import numpy as np

from wds_tools.errors import DataError
from wds_tools.sources.audio.recordings import MAX_SECONDS
from wds_tools.sources.audio.sound_files import open_sound

_BLOCK_FRAMES = 1 << 18


@cache
def can_decode_audio() -> bool:
    return importlib.util.find_spec("soundfile") is not None


def audio_problem(data: bytes) -> str:
    frames = 0
    try:
        with open_sound(data, forward_only=True) as sound:
            stated, rate = sound.frames, sound.samplerate
            is_estimate = sound.format == "MP3" or stated > MAX_SECONDS * rate
            while len(block := sound.read(_BLOCK_FRAMES, dtype="float32")):
                if not np.isfinite(block).all():
                    return "has NaN or Inf among its samples"
                frames += len(block)
    except DataError:
        return "cannot be decoded"
    if frames < stated and not is_estimate:
        return f"cannot be decoded whole: it gives {frames / rate:.2f} of {stated / rate:.2f} seconds"
    return "" if frames else "has no samples"
