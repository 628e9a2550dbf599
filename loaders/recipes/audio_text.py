"""The recipe of the audio-manifest layout."""

import os
import struct
import tempfile
import warnings
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow.compute as pc

from loaders import compat
from loaders.order.draws import Draws
from loaders.planning.field import Field
from loaders.planning.lists import listed_rows
from loaders.recipes.base import Examples, Index
from loaders.recipes.parts.adding import TakesParts
from loaders.recipes.parts.base import Part
from wds_tools.dataset.table import Table
from wds_tools.errors import import_extra
from wds_tools.format.index import AUDIO
from wds_tools.units import require_integer

_PAD = -100
_COLUMNS = ("text", "text_ids", "dataset_id", "is_prompt")
_PLAIN_WAV = struct.Struct("<4s4x8sIHHI6xH4sI")


def _plain_wav(data: memoryview) -> tuple[np.ndarray, int] | None:
    """16-bit PCM under the plain 44-byte header is most speech data, and needs no decoder."""
    if len(data) < _PLAIN_WAV.size:
        return None
    riff, wave, length, encoding, channels, rate, bits, chunk, size = _PLAIN_WAV.unpack_from(data)
    if (riff, wave, length, encoding, bits, chunk) != (b"RIFF", b"WAVEfmt ", 16, 1, 16, b"data"):
        return None
    if not channels or not size or size != len(data) - _PLAIN_WAV.size or size % (2 * channels):
        return None
    pcm = np.frombuffer(data, "<i2", offset=_PLAIN_WAV.size).reshape(-1, channels)
    return np.multiply(pcm, np.float32(1 / 32768), dtype=np.float32), rate


def _samples(data: memoryview) -> tuple[np.ndarray, int]:
    """Float32 [frames, channels], and the rate."""
    if plain := _plain_wav(data):
        return plain
    # Given a descriptor, libsndfile decodes without calling back into Python, and so without taking the GIL.
    with open(compat.memory_file("audio"), "w+b") if compat.has_memory_files() else tempfile.TemporaryFile() as file:
        file.write(data)
        file.seek(0)
        return import_extra("soundfile", "audio").read(os.dup(file.fileno()), dtype="float32", always_2d=True)


@dataclass(frozen=True)
class AudioText(TakesParts):
    """The batch of VoxCPM and VocalRender: mono audio at one rate, with its text's token ids.

    It has `text_tokens`, `audio_tokens` and, if any line has a reference, `ref_audio_tokens`, all padded with -100. It
    also has `task_ids`, `dataset_ids`, `is_prompts` and `text`. An example's length is `len(text_ids) +
    ceil(ceil(duration · vae_fps) / patch_size) + 2`, and a reference adds its own patches and 2.

    Args:
        sample_rate: What the audio is resampled to, with soxr HQ.
        tokenizer: Turns a text into ids, for the lines that have no `text_ids`.
        vae_fps: The audio encoder's frames a second, for an example's length.
        patch_size: How many of those frames make a token.
        max_length: Leave out longer examples, with a warning.
        add: Parts from `loaders.parts`, by the name that they are to have in the batch.
    """

    sample_rate: int = 16000
    tokenizer: Callable[[str], Any] | None = None
    vae_fps: float = 25
    patch_size: int = 1
    max_length: int | None = None
    add: Mapping[str, Part] | None = None

    def __post_init__(self) -> None:
        require_integer("sample_rate", self.sample_rate, 1)
        require_integer("patch_size", self.patch_size, 1)
        if self.max_length is not None:
            require_integer("max_length", self.max_length, 1)
        if not self.vae_fps > 0:
            raise ValueError(f"vae_fps must be positive, got {self.vae_fps}")

    def examples(self, index: Index, clips: np.ndarray) -> Examples:
        index.require(self, "audio-manifest", columns=_COLUMNS, tensors=[AUDIO])
        for module in ("soundfile", "soxr"):
            import_extra(module, "audio")
        if self.tokenizer is None and (lacking := index.table.column("text_ids", clips).null_count):
            raise ValueError(f"{lacking:,} of {len(clips):,} lines have no text_ids. Pass AudioText(tokenizer=...).")
        if self.max_length is None:
            return Examples(clips)
        kept = clips[self.tokens(index, Examples(clips)) <= self.max_length]
        if len(kept) < len(clips):
            left_out = f"{len(clips) - len(kept):,} of {len(clips):,} examples"
            warnings.warn(f"max_length={self.max_length} leaves out {left_out}.", stacklevel=5)
        return Examples(kept)

    def _tokenize(self, text: str) -> Any:
        ids = self.tokenizer(text) if self.tokenizer else []
        return ids["input_ids"] if isinstance(ids, Mapping) else ids

    def _patches(self, table: Table, column: str, clips: np.ndarray) -> np.ndarray:
        """With their two markers, or 0 where there is no audio."""
        seconds = np.asarray(table.column(column, clips).cast("float64").fill_null(0.0))
        frames = np.ceil(seconds * self.vae_fps)
        patches = np.ceil(frames / self.patch_size).astype(np.int64)
        return np.where(seconds > 0, patches + 2, 0)

    def shapes(self, index: Index, examples: Examples) -> list[np.ndarray]:
        return []

    def tokens(self, index: Index, examples: Examples) -> np.ndarray:
        table, clips = index.table, examples.clip
        lengths = np.zeros(len(clips), np.int64)
        if table.info.columns["text_ids"] != "null":
            lengths += np.asarray(pc.list_value_length(table.column("text_ids", clips)).fill_null(0))
        lacking = np.flatnonzero(lengths == 0)
        lengths[lacking] = [len(self._tokenize(text)) for text in table.values("text", clips[lacking])]
        lengths += self._patches(table, "duration", clips)
        if "ref_audio" in table.info.references:
            lengths += self._patches(table, "ref_duration", clips)
        return lengths

    def _decode(self, data: memoryview, extension: str) -> np.ndarray:
        frames, rate = _samples(data)
        channels = frames.shape[1]
        # Channel by channel, because NumPy's mean is slow along a short last axis.
        wave = frames[:, 0] if channels == 1 else sum(frames.T[1:], frames.T[0]) / np.float32(channels)
        if rate == self.sample_rate:
            return wave
        return import_extra("soxr", "audio").resample(wave, rate, self.sample_rate, "HQ")

    def plan(self, index: Index, examples: Examples, draw: Draws) -> dict[str, Any]:
        table, clips = index.table, examples.clip
        texts, given_ids, dataset_ids, is_prompts = (table.values(name, clips) for name in _COLUMNS)
        ids = [each or self._tokenize(text) for each, text in zip(given_ids, texts, strict=True)]
        tokens = np.full((len(ids), max(map(len, ids))), _PAD, np.int32)
        for row, each in zip(tokens, ids, strict=True):
            row[: len(each)] = np.asarray(each)
        audio: dict[str, Any] = {"pad_to": {0: None}, "pad_value": _PAD, "decode": self._decode}
        plan = {
            "text_tokens": tokens,
            "audio_tokens": Field(table, clips, AUDIO, **audio),
            "task_ids": np.ones(len(clips), np.int32),
            "dataset_ids": np.array(dataset_ids, np.int32),
            "is_prompts": is_prompts,
            "text": texts,
        }
        if "ref_audio" in table.info.references:
            rows = [-1 if row is None else row for row in table.values("ref_audio", clips)]
            references = Field(index.shared("references"), rows, AUDIO, optional=True, **audio)
            plan["ref_audio_tokens"] = references if max(rows) >= 0 else np.full((len(rows), 1), _PAD, np.float32)
        return plan

    def packed_plan(self, index: Index, examples: Examples, draw: Draws) -> dict[str, Any]:
        plan = self.plan(index, examples, draw)
        for name, padded in plan.items():
            if name.endswith("_tokens") and isinstance(padded, np.ndarray):
                is_real = padded != _PAD
                plan[name] = listed_rows(padded[is_real], is_real.sum(axis=1))
        return plan
