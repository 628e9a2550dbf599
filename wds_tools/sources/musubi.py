"""The musubi layout: musubi-tuner's cache, with a latent file for each range of a video and one text file for all."""

import posixpath
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cache

from wds_tools.dataset.opened import Dataset
from wds_tools.errors import DataError, attempt
from wds_tools.format.clips import Clip
from wds_tools.format.tensors import RawTensor
from wds_tools.processes import map_files
from wds_tools.sources.architectures import ARCHITECTURE_OPTION, choose_architecture
from wds_tools.sources.base import Entry, Layout, option
from wds_tools.sources.tensor_files import TensorFile
from wds_tools.units import counted, some

TEXT = "shared/text"
VARLEN = "varlen_"
_SUFFIX = ".safetensors"
_LATENT_NAME = re.compile(r"(?P<stem>.+)_\d+x\d+_(?P<architecture>[a-z][a-z0-9]*)\.safetensors", re.DOTALL)
_RANGE = re.compile(r"(?P<stem>.+)_(?P<start>\d{1,18})-\d+(?:-\d+)?", re.DOTALL)
_DTYPE = re.compile(r"_(?:b?float\d+(?:_e\d+m\d+\w*)?|u?int\d+|complex\d+|bool)$")
_SHAPE = re.compile(r"_\d+x\d+(?:x\d+)?$")
_HEADERS_TRIED = 8


def stored_name(key: str) -> str:
    """`latents_21x60x104_bfloat16` is `latents`, and `varlen_t5_bfloat16` is `varlen_t5`."""
    name = _DTYPE.sub("", key)
    return _SHAPE.sub("", name) if name.removeprefix(VARLEN).startswith("latents_") else name


@dataclass(kw_only=True)
class MusubiCache(Layout):
    layout = "musubi"
    looks_for = "STEM_WxH_ARCH.safetensors, with architecture in its header"

    architecture: str | None = option(*ARCHITECTURE_OPTION)

    def _latent_names(self) -> list[re.Match[str]]:
        return [match for match in map(_LATENT_NAME.fullmatch, self.files.names) if match]

    def _is_cache(self, name: str) -> bool:
        file = attempt(name, TensorFile, self.root / name)
        return isinstance(file, TensorFile) and "architecture" in file.metadata

    def evidence(self) -> str | None:
        names = (match.string for match in self._latent_names()[:_HEADERS_TRIED])
        return next(filter(self._is_cache, names), None)

    def prepare(self) -> None:
        names: dict[str, list[str]] = {}
        for match in self._latent_names():
            names.setdefault(match["architecture"], []).append(match.string)
        found = [each for each in names if any(map(self._is_cache, names[each][:_HEADERS_TRIED]))]
        self.architecture = choose_architecture(self.architecture, found or names, self.root)

    @staticmethod
    def trainer_lines(dataset: Dataset, split: str) -> str:
        return (
            f"dataset = loaders.ShardDataset({dataset.store.url!r}, split={split!r}, batch_size=1, bucket=True)\n"
            "train_dataloader = loaders.Loader(dataset)  # in place of musubi-tuner's DataLoader"
        )

    def scan(self) -> Iterator[Entry | DataError | str]:
        present = set(self.files.names)
        text_file = cache(lambda name: attempt(name, TensorFile, self.root / name))

        def scan_one(match: re.Match[str]) -> tuple[Entry, Entry] | str:
            """The clip and its text, or only the clip's name if it has none."""
            file = TensorFile(self.root / match.string)
            is_video = "frame_count" in file.metadata  # an image's own name may look like a range
            frames = _RANGE.fullmatch(match["stem"]) if is_video else None
            stem = (frames or match)["stem"]
            text_name = f"{stem}_{self.architecture}_te{_SUFFIX}"
            if text_name not in present:
                return match.string
            text = text_file(text_name)
            if isinstance(text, DataError):
                raise DataError(f"its text cannot be read: {text}")
            clip = _entry("train", match.string, file)
            audio_tensors: list[str] = []
            if (audio_name := _audio_name(match.string)) in present:
                audio = TensorFile(self.root / audio_name)
                audio_tensors += map(_stored_audio_name, audio.shapes)
                clip.ref.append(audio_name)
                clip.size += audio.size
                clip.stamp += f" {audio.stamp}"
            _check_names(file, text, audio_tensors)
            row = _entry(TEXT, text_name, text)
            clip.links = {"text": TEXT}
            clip.meta |= {
                "stem": posixpath.basename(stem),
                "frame_start": int(frames["start"]) if frames else None,
                "caption": text.metadata.get("caption1", ""),
                "text": row.id,
            }
            return clip, row

        chosen = [match for match in self._latent_names() if match["architecture"] == self.architecture]
        texts = set()
        without_text = []
        for found in map_files(lambda match: attempt(str(self.root / match.string), scan_one, match), chosen):
            if isinstance(found, DataError):
                yield found
            elif isinstance(found, str):
                without_text.append(found)
            else:
                clip, text = found
                yield clip
                if text.id not in texts:
                    texts.add(text.id)
                    yield text
        yield f"Architecture {self.architecture}: {counted(len(texts), 'text file')} in use."
        known = {name for match in self._latent_names() for name in (match.string, _audio_name(match.string))}
        others = [name for name in self.files.names if name.endswith(_SUFFIX) and name not in known]
        if unread := [name for name in others if not name.endswith(f"_te{_SUFFIX}")]:
            yield f"Left out, being neither latents, audio nor text by their names: {some(unread)}."
        if without_text:
            yield (
                f"Left out, with no text file: {some(without_text, 50)}. Cache the text encoder's outputs for them, "
                "or pass --layout safetensors to store latents alone."
            )

    def read(self, entries: Sequence[Entry]) -> Iterator[Clip | DataError]:
        return (attempt(entry.origin, self._read, entry.ref) for entry in entries)

    def _read(self, names: list[str]) -> Clip:
        """A latent file and its audio file, if it has one; or a text file."""
        tensors: dict[str, RawTensor] = {}
        for name, rename in zip(names, (stored_name, _stored_audio_name), strict=False):
            tensors |= {rename(key): tensor for key, tensor in TensorFile(self.root / name).tensors().items()}
        return Clip(tensors=tensors)


def _audio_name(latent_name: str) -> str:
    """The LTX-2 edition of the trainer keeps a clip's audio in a second file."""
    return f"{latent_name.removesuffix(_SUFFIX)}_audio{_SUFFIX}"


def _stored_audio_name(key: str) -> str:
    return _SHAPE.sub("", _DTYPE.sub("", key))


def _entry(table: str, name: str, file: TensorFile) -> Entry:
    return Entry(
        table=table,
        id=name.removesuffix(_SUFFIX),
        size=file.size,
        meta=dict(file.metadata),
        ref=[name],
        origin=str(file.path),
        stamp=file.stamp,
    )


def _check_names(latents: TensorFile, text: TensorFile, audio_tensors: list[str]) -> None:
    """The files go into one batch, so no two of their keys may have one name."""
    keys: dict[str, str] = {}
    for key in (*latents.shapes, *text.shapes, *audio_tensors):
        name = stored_name(key).removeprefix(VARLEN)
        if name in keys:
            raise DataError(
                f"with {text.path.name}, it has both {keys[name]} and {key}, which would both be {name}. "
                "Delete the file, and cache it again"
            )
        keys[name] = key
    if not latents.shapes:
        raise DataError("it has no tensor. Delete the file, and cache it again")
