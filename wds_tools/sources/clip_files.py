"""Which files make up each clip of the files layout: those of one folder, of parallel ones, or of patterns."""

import posixpath
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

from wds_tools.errors import DataError
from wds_tools.sources.files import SourcePath, walk
from wds_tools.sources.pairing import NamePattern, pair_files
from wds_tools.sources.sidecars import by_stem
from wds_tools.sources.tensor_files import TENSOR_EXTENSIONS, TENSOR_SUFFIXES
from wds_tools.units import some

LTX_CONDITIONS = "conditions"
_LTX_LATENTS = ("latents", "audio_latents")
_SIDECARS = ("txt", "caption", "json")

ClipFiles = list[tuple[str, SourcePath]]  # each with the NAME of its file set, or with empty text


@dataclass(frozen=True, kw_only=True)
class FileSet:
    """The files that one --folder or one --match names, or all of a plain source's."""

    name: str
    path: SourcePath
    clips: dict[str, list[str]]  # paths within `path`, by id
    sidecars: dict[str, dict[str, str]]
    pattern: str = ""

    @classmethod
    def in_folder(
        cls, name: str, path: SourcePath, names: list[str] | None = None, extensions: Sequence[str] = TENSOR_EXTENSIONS
    ) -> "FileSet":
        names = sorted(walk(path)) if names is None else names
        clips = {clip: list(files.values()) for clip, files in by_stem(names, extensions).items()}
        return cls(name=name, path=path, clips=clips, sidecars=by_stem(names, _SIDECARS))

    def files_of(self, clip: str) -> ClipFiles:
        return [(self.name, self.path / name) for name in self.clips.get(clip, ())]


def matched_sets(root: SourcePath, names: list[str], patterns: Mapping[str, NamePattern]) -> list[FileSet]:
    tensor_files = [name for name in names if name.lower().endswith(TENSOR_SUFFIXES)]
    sidecars = by_stem(names, _SIDECARS)
    file_sets = []
    for (name, pattern), clips in zip(patterns.items(), pair_files(list(patterns.values()), tensor_files), strict=True):
        if not clips:
            examples = some(tensor_files, 4) or "no tensor files"
            raise ValueError(f"--match {name}={pattern.text} matches no file in {root}, which has {examples}.")
        file_sets.append(FileSet(name=name, path=root, clips=clips, sidecars=sidecars, pattern=pattern.text))
    return file_sets


def partners(file_sets: list[FileSet], clip: str) -> ClipFiles:
    for each in file_sets:
        if clip not in each.clips:
            raise DataError(f"{each.pattern or each.path} has no file for the clip {clip}. Write it")
        if each.pattern and len(each.clips[clip]) > 1:
            raise DataError(
                f"{each.pattern} matches several files for the clip {clip}: {some(each.clips[clip], 4)}. "
                "Remove those that are stale or narrow the pattern. If they are several resolutions or captions, "
                "convert the trainer's own Dataset with --dataset"
            )
    return [file for each in file_sets for file in each.files_of(clip)]


def sidecars_of(file_sets: list[FileSet], clip: str) -> Iterator[SourcePath]:
    """One caption and one JSON, each from the first set that has it."""
    for extensions in (("txt", "caption"), ("json",)):
        for each in file_sets:
            if name := next(filter(None, map(each.sidecars.get(clip, {}).get, extensions)), None):
                yield each.path / name
                break


def find_ltx_root(source: SourcePath) -> SourcePath | None:
    if not source.is_dir():
        return None
    for root in (source, source / ".precomputed"):
        conditions = root / LTX_CONDITIONS
        has_folders = conditions.is_dir() and any((root / name).is_dir() for name in _LTX_LATENTS)
        if has_folders and any(name.endswith(".pt") for name in walk(conditions)):
            return root
    return None


def ltx_sets(root: SourcePath) -> list[FileSet]:
    names = sorted(path.name for path in root.iterdir() if path.is_dir() and path.name[0] != ".")
    folders = [FileSet.in_folder(name, root / name, extensions=["pt"]) for name in names]
    ranks = {name: rank for rank, name in enumerate(_LTX_LATENTS)}
    folders = sorted((each for each in folders if each.clips), key=lambda each: ranks.get(each.name, 2))
    if folders[0].name not in _LTX_LATENTS:
        raise DataError(
            f"{root} has LTX's {LTX_CONDITIONS}/, but no .pt file in latents/. Finish preprocessing, or "
            "name the folders with --folder."
        )
    return folders


def older_condition(clip: str) -> str:
    parent, name = posixpath.split(clip)
    return posixpath.join(parent, re.sub("^latent_", "condition_", name))


def ltx_files(folders: list[FileSet], clip: str) -> ClipFiles:
    """Empty if the clip has no conditions. Other partners are optional, as a silent video has no audio."""
    files = []
    for folder in folders:
        own = folder.files_of(clip)
        if folder.name == LTX_CONDITIONS:
            own = own or folder.files_of(older_condition(clip))
            if not own:
                return []
        files += own
    return files
