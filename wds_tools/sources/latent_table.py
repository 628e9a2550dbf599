"""The latent-table layout: a CSV manifest that points at rows of large safetensors files.

The manifest is the first of `latents_256_manifest_labeled.csv`, `latents_256_manifest.csv` and
`latents_256_manifests/part_*.csv` that the source has. Each line has a clip's id in `global_idx`, and points at a
`latent_row` of a `latent_file`. Its `caption_ids` are places in `captions.json`, and a line without any gets entry 0,
the empty caption. A clip's video is `source_file`, or else the second `__`-separated part of `clip_path`'s name.
"""

import json
import zlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

import numpy as np

from wds_tools.errors import DataError, attempt
from wds_tools.format.clips import Clip
from wds_tools.format.timing import TimeAxis
from wds_tools.number_text import Notation, whole_number, whole_numbers
from wds_tools.sources.base import Entry, Layout, option
from wds_tools.sources.csv_files import CsvFile
from wds_tools.sources.files import SourcePath, find, matching
from wds_tools.sources.json_files import Record
from wds_tools.sources.tensor_files import TensorFile
from wds_tools.units import counted, require_integer

CAPTIONS = "shared/captions"
STATS = "shared/stats"
_MANIFESTS = ("latents_256_manifest_labeled.csv", "latents_256_manifest.csv", "latents_256_manifests/part_*.csv")
_REQUIRED = ("global_idx", "latent_file", "latent_row")
_TYPED = {*_REQUIRED, "clip_idx", "n_copies", "caption_ids", "clip_path", "source_file"}  # the layout knows their types
_STATS = ("latents_mean", "latents_std")
_LINKS = {"caption_ids": CAPTIONS}


@dataclass(kw_only=True)
class LatentTable(Layout):
    layout = "latent-table"
    looks_for = ", ".join(_MANIFESTS)
    telling_options = ("manifest",)
    near_extensions = ("csv",)
    near_advice = f"CSV files, but no {_MANIFESTS[1]} and no packed latents. Name another manifest with --manifest"

    lists_its_clips = True

    manifest: str | None = option(None, "FILE", "the CSV manifest (default: the best one in SOURCE)", file=True)
    captions: str | None = option(None, "FILE", "the captions (default: captions.json beside the manifest)", file=True)
    text_embeds: str | None = option(None, "FILE", "safetensors with emb and mask, a row for each caption", file=True)
    val_mod: int = option(100, "N", "hold out one video in N", int)

    def __post_init__(self) -> None:
        require_integer("--val-mod", self.val_mod, 1)
        self._other_columns: set[str] = set()
        self._notations: set[Notation] = set()

    def _manifests(self) -> list[SourcePath]:
        if self.manifest:
            return [self.files.at(self.manifest)]
        return next((found for pattern in _MANIFESTS if (found := matching(self.root, pattern))), [])

    def evidence(self) -> str | None:
        return next((path.name for path in self._manifests()), None)

    def scan(self) -> Iterator[Entry | DataError | str]:
        manifests = self._manifests()
        if not manifests:
            raise DataError(f"{self.path} has none of {self.looks_for}. Pass --manifest FILE.")
        more = f" and {counted(len(manifests) - 1, 'more part')}" if len(manifests) > 1 else ""
        yield f"Manifest: {manifests[0]}{more}."
        captions = list(self._scan_captions(manifests[0].parent))
        yield from captions

        files: dict[str, TensorFile] = {}
        entries = []
        for record in self._records(manifests):
            entry = attempt(record.origin, self._entry, record.origin, record.value, files, len(captions))
            if isinstance(entry, DataError):
                yield entry
            else:
                entries.append(entry)
        yield from sorted(entries, key=lambda entry: entry.meta["global_idx"])
        if blank := sum(not _video(entry.meta) for entry in entries):
            yield f"No video is named on {counted(blank, 'line')}. They count as one video, which goes to val."
        yield from _scan_stats(list(files.values()))

    def path_of(self, entry: Entry) -> str:
        return str(entry.meta["latent_file"])

    def _records(self, manifests: list[SourcePath]) -> Iterator[Record]:
        for path in manifests:
            file = CsvFile(self.text.read(path), str(path), _REQUIRED)
            self._other_columns |= set(file.header) - _TYPED
            self._notations.add(file.notation)
            yield from file.records()

    def settle(self, entries: Sequence[Entry]) -> Iterator[str]:
        clips = [entry for entry in entries if entry.table not in (CAPTIONS, STATS)]
        notation = Notation.POINTS if Notation.POINTS in self._notations else max(self._notations)
        self.make_numbers(clips, self._other_columns, notation)
        return super().settle(entries)

    def _scan_captions(self, beside: SourcePath) -> Iterator[Entry]:
        found = (folder / "captions.json" for folder in (beside, self.root))
        path = self.files.at(self.captions) if self.captions else next((each for each in found if each.exists()), None)
        if path is None:
            if self.text_embeds:
                raise DataError(f"--text-embeds needs captions, but {beside} has no captions.json. Pass --captions.")
            return
        texts = self.json.read(path)
        if isinstance(texts, list):
            texts = ["" if text is None else text for text in texts]
        if not isinstance(texts, list) or not all(isinstance(text, str) for text in texts) or texts[:1] != [""]:
            raise DataError(f'{path}: it must be a list of texts whose entry 0 is "". Mend it.')
        size = 0
        stamp = ""
        if self.text_embeds:
            file = TensorFile(self.files.at(self.text_embeds))
            for name in ("emb", "mask"):
                if (rows := file.need(name, 1)[0]) != len(texts):
                    raise DataError(
                        f"{file.path}: {name} has {rows:,} rows for {len(texts):,} captions. Encode them again."
                    )
            size = file.size // len(texts)
            stamp = file.stamp
        for row, text in enumerate(texts):
            origin = f"{path}, entry {row}"
            yield Entry(
                table=CAPTIONS, id=str(row), size=size, meta={"text": text}, ref=row, origin=origin, stamp=stamp
            )

    def _entry(self, origin: str, line: Any, files: dict[str, TensorFile], captions: int) -> Entry:
        if isinstance(line, DataError):
            raise line
        meta: dict[str, Any] = line | {name: whole_number(line[name], name) for name in ("global_idx", "latent_row")}
        for name in meta.keys() & {"clip_idx", "n_copies"}:
            meta[name] = whole_number(meta[name], name) if meta[name] else None
        for name in meta.keys() & {"latent_file", "clip_path"}:
            meta[name] = meta[name].replace("\\", "/")
        if meta["latent_file"] not in files:
            files[meta["latent_file"]] = TensorFile(find(line["latent_file"], [self.root]))
        file = files[meta["latent_file"]]
        row = meta["latent_row"]
        if not 0 <= row < (rows := file.need("latents", 3)[0]):
            raise DataError(f"latent_row is {row}, but {file.path} has {counted(rows, 'row')}. Mend the line")
        if "caption_ids" in meta:
            ids = whole_numbers(meta["caption_ids"] or [], "caption_ids")
            if beyond := [each for each in ids if not 0 <= each < captions]:
                there = (
                    f"there are {captions:,} captions" if captions else "no captions.json was found (see --captions)"
                )
                raise DataError(f"caption_ids has {beyond[0]}, but {there}. Mend the line")
            meta["caption_ids"] = list(map(str, ids))
        return Entry(
            table="train" if zlib.crc32(_video(meta).encode()) % self.val_mod else "val",
            id=str(meta["global_idx"]),
            size=file.size // rows,
            meta=meta,
            ref=file.path,
            origin=origin,
            stamp=file.stamp,
            links=_LINKS if "caption_ids" in meta and captions else None,
        )

    def read(self, entries: Sequence[Entry]) -> Iterator[Clip | DataError]:
        embeds = self.files.at(self.text_embeds or self.path)
        opened = lru_cache(16)(TensorFile)

        def read(entry: Entry) -> Clip:
            if entry.table == STATS:
                return Clip(
                    tensors={
                        name: np.array(each, np.float32).reshape(1, -1, 1, 1, 1) for name, each in entry.ref.items()
                    }
                )
            if entry.table == CAPTIONS:
                names = ("emb", "mask") if self.text_embeds else ()
                return Clip(tensors={name: opened(embeds).row(name, entry.ref) for name in names})
            latents = opened(entry.ref).row("latents", entry.meta["latent_row"])
            return Clip(tensors={"latents": latents}, time=[TimeAxis("latents", 1)])

        return (attempt(entry.origin, read, entry) for entry in entries)


def _video(meta: dict[str, Any]) -> str:
    """What the split goes by, so that no video has clips on both sides."""
    if "source_file" in meta:
        return str(meta["source_file"])
    parts = meta.get("clip_path", "").rpartition("/")[2].split("__")
    if len(parts) < 2:
        raise DataError("the split needs a source_file column, or a clip_path like 0001__VIDEO__c0.mp4. Add one")
    return str(parts[1])


def _stats_of(file: TensorFile) -> dict[str, list[float]]:
    try:
        stats = {
            name: [float(each) for each in json.loads(file.metadata[name])] for name in _STATS if name in file.metadata
        }
    except (ValueError, TypeError, RecursionError):
        stats = dict.fromkeys(_STATS, [])
    if any(len(values) != file.shapes["latents"][1] for values in stats.values()):
        raise DataError(f"{file.path}: {' and '.join(_STATS)} must be JSON lists with one number a channel.")
    return stats


def _scan_stats(files: list[TensorFile]) -> Iterator[Entry | str]:
    files = [file for file in files if len(file.shapes.get("latents", ())) >= 3]
    stats = _stats_of(files[0]) if files else {}
    for file in files[1:]:
        if _stats_of(file) != stats:
            raise DataError(
                f"{file.path} and {files[0].path} disagree on {' or '.join(_STATS)}, so their latents were normalised "
                "differently. Encode them alike, or convert them apart."
            )
    yield (
        Entry(table=STATS, id="stats", size=0, ref=stats, stamp=repr(stats))
        if stats
        else "The files hold no statistics."
    )
