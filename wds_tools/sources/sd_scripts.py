"""The sd-scripts layout: kohya's `.npz` caches of latents and text outputs, which lie beside the images.

The caption is the first line of `STEM.txt`, or else of `STEM.caption`, or else the `cat` of the folder `10_cat`. A
folder that is named by a date, such as `20240115_shoot` or `2024_shoot`, gives no repeats. In a folder that has images,
the cache of a deleted image is left out and reported. So is that of an image's earlier size, if there is a newer one.
Only then is an image opened, which needs the extra `images`.
"""

import posixpath
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cache
from typing import Any, NamedTuple

import numpy as np

from wds_tools.dataset.opened import Dataset
from wds_tools.errors import DataError, attempt
from wds_tools.format.clips import Clip
from wds_tools.processes import map_files
from wds_tools.sources.architectures import ARCHITECTURE_OPTION, choose_architecture
from wds_tools.sources.base import Entry, Layout, option
from wds_tools.sources.files import SourcePath, open_file, size_and_stamp
from wds_tools.sources.numpy_files import load_npz
from wds_tools.sources.sidecars import by_stem
from wds_tools.units import counted, some

TEXT = "shared/text"
MAX_REPEATS = 1_000_000
_IMAGES = ("png", "jpg", "jpeg", "webp", "bmp", "avif", "jxl")
_OLDER = ("sd", "sdxl")  # the architectures that a plain STEM.npz may be of
_LATENT_NAME = re.compile(r"(?P<stem>.+)_\d+x\d+_(?P<architecture>[a-z][a-z0-9]*)\.npz", re.DOTALL)
_TEXT_NAME = re.compile(r".+_(?:te_outputs|[a-z][a-z0-9]*_te)\.npz", re.DOTALL)
_LATENTS_KEY = re.compile(r"latents(_\d+x\d+)?")
_TENSORS = ("latents", "original_size", "crop_ltrb", "latents_flipped", "alpha_mask")
_FILES_TRIED = 16
# A year other than 2000, which may be a count; or a year with a month; or one with a month, a day and maybe a time.
_MONTH = "(?:0[1-9]|1[0-2])"
_DATE = re.compile(rf"20(?!00)[0-4]\d|(?:19|20)\d\d{_MONTH}|(?:19|20)?\d\d{_MONTH}(?:0[1-9]|[12]\d|3[01])\d{{0,6}}")
# The order of a batch's outputs. An architecture that is not here has them in its file's order.
_OUTPUTS = {
    "sdxl": ("hidden_state1", "hidden_state2", "pool2"),
    "flux": ("l_pooled", "t5_out", "txt_ids", "t5_attn_mask"),
    "sd3": ("lg_out", "t5_out", "lg_pooled", "clip_l_attn_mask", "clip_g_attn_mask", "t5_attn_mask"),
    "lumina": ("hidden_state", "input_ids", "attention_mask"),
    "hi": ("vlm_embed", "vlm_mask", "byt5_embed", "byt5_mask", "ocr_mask"),
    "anima": ("prompt_embeds", "attn_mask", "t5_input_ids", "t5_attn_mask", "caption_dropout_rate"),
}


class _Cache(NamedTuple):
    name: str
    stem: str  # its image's path, less the extension
    architecture: str | None  # None for the older name


@dataclass(kw_only=True)
class SdScriptsCache(Layout):
    layout = "sd-scripts"
    looks_for = "an .npz file with latents and crop_ltrb"
    near_extensions = _IMAGES
    near_advice = "images, but no cached latents beside them. Run the trainer once with --cache_latents_to_disk"

    has_checked_rows = True

    architecture: str | None = option(*ARCHITECTURE_OPTION)
    caption_extension: str | None = option(None, "EXT", "of caption files (default: .txt, or else .caption)")

    def _caches(self) -> list[_Cache]:
        images = by_stem(self.files.names, _IMAGES)
        caches = []
        for name in self.files.names:
            if name.endswith(".npz") and (name[:-4] in images or not _TEXT_NAME.fullmatch(name)):
                match = None if name[:-4] in images else _LATENT_NAME.fullmatch(name)
                caches.append(
                    _Cache(name, match["stem"], match["architecture"]) if match else _Cache(name, name[:-4], None)
                )
        return caches

    def _is_cache(self, name: str) -> bool:
        arrays = attempt(name, lambda: load_npz(self.root / name, shapes_only=True))
        return not isinstance(arrays, DataError) and any(f"crop_ltrb{ending}" in arrays for ending in _endings(arrays))

    def evidence(self) -> str | None:
        caches = sorted(self._caches(), key=lambda each: each.architecture is None)
        return next(filter(self._is_cache, (each.name for each in caches[:_FILES_TRIED])), None)

    def prepare(self) -> None:
        caches = self._caches()
        found = {each.architecture for each in caches if each.architecture}
        older = [each.name for each in caches if not each.architecture]
        if any(map(self._is_cache, older[:_FILES_TRIED])):
            if self.architecture in _OLDER:
                found.add(self.architecture)
            elif not found & set(_OLDER):
                found.add("sdxl" if any(name.endswith("_te_outputs.npz") for name in self.files.names) else "sd")
        self.architecture = choose_architecture(self.architecture, found, self.root)

    @staticmethod
    def trainer_lines(dataset: Dataset, split: str) -> str:
        return (
            "recipe = loaders.SdLatents(flip=False)  # pass tokenizer= if the text encoder runs while training\n"
            f"dataset = loaders.ShardDataset({dataset.store.url!r}, recipe, split={split!r}, bucket=True)\n"
            "train_dataloader = loaders.Loader(dataset)  # in place of sd-scripts' DataLoader"
        )

    def _chosen_caches(self) -> tuple[list[_Cache], list[str]]:
        """Those that the trainer would read, and the names of those whose image was deleted."""
        caches = self._caches()
        older = {each.stem for each in caches if not each.architecture} if self.architecture in _OLDER else set()
        wanted = [each for each in caches if each.architecture == (None if each.stem in older else self.architecture)]
        images = by_stem(self.files.names, _IMAGES)
        folders = set(map(posixpath.dirname, images))
        is_orphan = [each.stem not in images and posixpath.dirname(each.stem) in folders for each in wanted]
        kept = [each for each, orphan in zip(wanted, is_orphan, strict=True) if not orphan]
        return kept, [each.name for each, orphan in zip(wanted, is_orphan, strict=True) if orphan]

    def _without_stale(self, caches: list[_Cache]) -> tuple[list[_Cache], list[str], list[DataError]]:
        """A cache is named by its image's size, so one is left behind when an image is replaced.

        Returns the current caches, the names of the stale ones, and an error for each image that cannot tell.
        """
        by_image: dict[str, list[str]] = {}
        for each in caches:
            by_image.setdefault(each.stem, []).append(each.name)
        images = by_stem(self.files.names, _IMAGES)
        stale = []
        doubts = []
        left_out = set()
        for stem, names in by_image.items():
            if len(names) == 1:
                continue
            sizes = [_image_size(self.root / image) for image in images.get(stem, {}).values()]
            others = [name for name in names if _size_in_name(name) not in sizes]
            left_out.update(others)
            if len(others) < len(names):
                stale += others
            else:
                doubts.append(
                    DataError(
                        f"{self.root / stem} has caches for several sizes: {some(names)}. Its image has none of them, "
                        "or cannot be opened, for which the extra images is needed. Delete those that are stale."
                    )
                )
        return [each for each in caches if each.name not in left_out], stale, doubts

    def _text_name(self, stem: str) -> str:
        return f"{stem}_te_outputs.npz" if self.architecture == "sdxl" else f"{stem}_{self.architecture}_te.npz"

    def scan(self) -> Iterator[Entry | DataError | str]:
        caches, orphans = self._chosen_caches()
        caches, stale, doubts = self._without_stale(caches)
        yield from doubts
        present = set(self.files.names)
        has_text = any(self._text_name(each.stem) in present for each in caches)
        extensions = [self.caption_extension.lstrip(".").lower()] if self.caption_extension else ["txt", "caption"]
        captions = _captions(self.files.names, extensions)
        if self.caption_extension and not captions:
            raise ValueError(
                f"--caption-extension is {self.caption_extension}, but no file in {self.root} ends in that."
            )
        text_entry = cache(self._text_entry)

        def scan_one(each: _Cache) -> list[Entry]:
            clips = self._clip_entries(each, captions.get(each.stem))
            if not has_text or not clips:
                return clips
            if self._text_name(each.stem) not in present:
                raise DataError(f"others have a text file, but {self._text_name(each.stem)} is missing. Cache it too")
            text = text_entry(self._text_name(each.stem))
            for clip in clips:
                clip.links = {"text": TEXT}
                clip.meta["text"] = text.id
            return [text, *clips]

        seen_texts = set()
        others = []
        folders: Counter[tuple[str, int]] = Counter()
        scanned = map_files(lambda each: attempt(str(self.root / each.name), scan_one, each), caches)
        for each, entries in zip(caches, scanned, strict=True):
            if isinstance(entries, DataError):
                yield entries
                continue
            if not entries:
                others.append(each.name)
            for entry in entries:
                if entry.table != TEXT:
                    folders[posixpath.dirname(each.name) or self.root.name, entry.meta["repeats"]] += 1
                    yield entry
                elif entry.id not in seen_texts:
                    seen_texts.add(entry.id)
                    yield entry
        yield f"Architecture {self.architecture}, {'with' if has_text else 'without'} text outputs."
        repeats = [f"{name}: {counted(count, 'clip')} x {times}" for (name, times), count in folders.items()]
        yield f"Repeats in an epoch: {some(repeats, 100)}."
        foreign = [each.name for each in self._caches() if each.architecture not in (None, self.architecture)]
        for names, why in (
            (orphans, "as their images were deleted"),
            (stale, "as their images were replaced by ones of another size"),
            (others, "as they hold no latents"),
            (foreign, "as their names are of another architecture"),
        ):
            if names:
                yield f"Left out, {why}: {some(names, 50)}."

    def _clip_entries(self, cache_file: _Cache, caption_name: str | None) -> list[Entry]:
        """One for each resolution in the file."""
        path = self.root / cache_file.name
        arrays = load_npz(path, shapes_only=True)
        stamp = size_and_stamp(path)[1]
        if cache_file.architecture and not _endings(arrays):
            raise DataError(f"it has no latents, only: {some(list(arrays))}. Delete it, and cache it again")
        repeats, caption = _repeats_and_caption(
            posixpath.basename(posixpath.dirname(cache_file.name)) or self.root.name
        )
        if caption_name:
            caption = self.text.read(self.root / caption_name).partition("\n")[0].strip()

        entries = []
        for id_ending, ending in _resolutions(arrays).items():
            tensors = _tensors_of(arrays, ending)
            meta = {
                "stem": posixpath.basename(cache_file.stem),
                "caption": caption,
                "repeats": repeats,
                "resolution": ending[1:] or "x".join(map(str, tensors["latents"].shape[-2:])),
                # Copies, so that a batch's sizes and crops are known without reading.
                "original_size": tensors["original_size"].astype(float).tolist(),
                "crop_ltrb": tensors["crop_ltrb"].astype(float).tolist(),
            }
            entries.append(
                Entry(
                    id=cache_file.name[:-4] + id_ending.replace("_", "@"),
                    size=sum(array.nbytes for array in tensors.values()),
                    meta=meta,
                    ref=(cache_file.name, ending),
                    origin=str(path),
                    stamp=stamp,
                )
            )
        return entries

    def _text_entry(self, name: str) -> Entry:
        path = self.root / name
        arrays = load_npz(path, shapes_only=True, wanted=_is_output)
        outputs = list(_OUTPUTS.get(self.architecture or "", arrays))
        if missing := [output for output in outputs if output not in arrays]:
            raise DataError(f"{path} lacks {some(missing)}. Delete it, and cache it again")
        size = sum(array.nbytes for array in arrays.values())
        stamp = size_and_stamp(path)[1]
        meta = {"outputs": outputs}
        return Entry(table=TEXT, id=name[:-4], size=size, meta=meta, ref=(name, None), origin=str(path), stamp=stamp)

    def read(self, entries: Sequence[Entry]) -> Iterator[Clip | DataError]:
        return (attempt(entry.origin, self._read, *entry.ref) for entry in entries)

    def _read(self, name: str, ending: str | None) -> Clip:
        if ending is None:
            return Clip(tensors=load_npz(self.root / name, wanted=_is_output))
        keys = {tensor + ending for tensor in _TENSORS}
        return Clip(tensors=_tensors_of(load_npz(self.root / name, wanted=keys.__contains__), ending))


def _repeats_and_caption(folder: str) -> tuple[int, str]:
    """`10_cat` gives both. `20240115_shoot` is named by its date, and gives neither."""
    named = re.fullmatch(r"(\d{1,18})_(.*)", folder)
    if not named or _DATE.fullmatch(named[1]):
        return 1, ""
    if int(named[1]) > MAX_REPEATS:
        raise DataError(
            f"its folder's name asks for {int(named[1]):,} repeats; the limit is {MAX_REPEATS:,}. Rename it"
        )
    return int(named[1]), named[2]


def _size_in_name(name: str) -> tuple[int, ...]:
    return tuple(map(int, name.rsplit("_", 2)[1].split("x")))


def _image_size(path: SourcePath) -> tuple[int, int] | None:
    """Its width and height, from its header alone."""
    try:
        from PIL import Image

        with open_file(path) as file, Image.open(file) as image:
            return image.size
    except (ImportError, OSError, ValueError):
        return None


def _resolutions(arrays: dict[str, Any]) -> dict[str, str]:
    """The ending of each clip's id, and that of its keys.

    A newer trainer adds `latents_HxW` beside an older one's `latents`, and reads only that. They are one clip.
    """
    endings = {ending: ending for ending in _endings(arrays)}
    if "" in endings:
        twin = "_" + "x".join(map(str, arrays["latents"].shape[-2:]))
        endings[""] = endings.pop(twin, "")
    return endings


def _captions(names: list[str], extensions: list[str]) -> dict[str, str]:
    """By stem. An earlier extension wins, and one may have dots of its own, as `wd14.txt` does."""
    found: dict[str, str] = {}
    for extension in reversed(extensions):
        found |= {name[: -len(extension) - 1]: name for name in names if name.lower().endswith(f".{extension}")}
    return found


def _is_output(key: str) -> bool:
    return not key.startswith("apply_")


def _endings(arrays: dict[str, Any]) -> list[str]:
    """Such as `_64x96`, or empty text in a file that can hold only one resolution."""
    return [match[1] or "" for match in map(_LATENTS_KEY.fullmatch, arrays) if match]


def _tensors_of(arrays: dict[str, np.ndarray], ending: str) -> dict[str, np.ndarray]:
    tensors = {name: arrays[name + ending] for name in _TENSORS if name + ending in arrays}
    shapes = {name: array.shape for name, array in tensors.items()}
    fits = len(shapes.get("latents", ())) >= 3 and shapes.get("latents_flipped", shapes["latents"]) == shapes["latents"]
    fits &= (shapes.get("original_size"), shapes.get("crop_ltrb")) == ((2,), (4,))
    if not fits or any(array.dtype.kind not in "biuf" for array in tensors.values()):
        found = some([f"{name}{ending} {list(shape)}" for name, shape in shapes.items()])
        raise DataError(
            f"it needs latents [C, h, w], original_size [2] and crop_ltrb [4], but has {found}. "
            "Delete it, and cache it again"
        )
    return tensors
