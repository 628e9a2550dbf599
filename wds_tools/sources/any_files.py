"""The files layout: tensor files of any kind, in one folder or in parallel ones. It covers LTX and DiffSynth-Studio."""

import json
import posixpath
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from wds_tools.dataset.opened import Dataset
from wds_tools.errors import DataError, attempt
from wds_tools.format.clips import Clip, check_steps
from wds_tools.format.metadata import MAX_DEPTH
from wds_tools.format.structure import BARE, STRUCTURE, Flattened, Node, is_flat
from wds_tools.format.timing import TimeOption, parse_time_rules, resolve_time, time_texts
from wds_tools.processes import map_files
from wds_tools.sources.base import Entry, Layout, option
from wds_tools.sources.files import SourcePath, size_and_stamp, walk
from wds_tools.sources.numpy_files import load_npy, load_npz
from wds_tools.sources.sidecars import (
    TIME_AXIS_OPTION,
    VAL_FRACTION_OPTION,
    by_stem,
    check_timed_names,
    sidecar_columns,
    split_by_hash,
)
from wds_tools.sources.tensor_files import TENSOR_EXTENSIONS, TensorFile
from wds_tools.sources.torch_files import DroppedObject, HasObjectsError, load_saved
from wds_tools.units import require_fraction, some

_SIDECARS = ("txt", "caption", "json")
_LTX_LATENTS = ("latents", "audio_latents")
_LTX_CONDITIONS = "conditions"

ClipFiles = list[tuple[str, SourcePath]]  # each with the NAME of its folder, or with empty text


class _Folder:
    def __init__(
        self, name: str, path: SourcePath, names: list[str] | None = None, extensions: Sequence[str] = TENSOR_EXTENSIONS
    ) -> None:
        self.name = name
        self.path = path
        names = sorted(walk(path)) if names is None else names
        self.clips = by_stem(names, extensions)
        self.sidecars = by_stem(names, _SIDECARS)

    def files_of(self, clip: str) -> ClipFiles:
        return [(self.name, self.path / name) for name in self.clips.get(clip, {}).values()]


@dataclass
class _Loaded:
    """All the files of one clip."""

    flat: Flattened = field(default_factory=Flattened)
    structure: Node = field(default_factory=list)
    headers: dict[str, str] = field(default_factory=dict)
    dropped: set[str] = field(default_factory=set)


@dataclass(kw_only=True)
class AnyFiles(Layout):
    layout = "files"
    looks_for = f"files that end in .{', .'.join(TENSOR_EXTENSIONS)}"
    telling_options = ("folder", "drop_objects")

    folder: Sequence[str] | Mapping[str, str] = option(
        (), "NAME=FOLDER", "one of several folders whose files match by name; the first lists the clips", repeated=True
    )
    time_axis: TimeOption = option(*TIME_AXIS_OPTION, repeated=True)
    val_fraction: float = option(*VAL_FRACTION_OPTION)
    drop_objects: bool = option(False, "", "store None in place of objects in .pt files, such as images", switch=True)

    def __post_init__(self) -> None:
        self.folder, self.time_axis = time_texts(self.folder), time_texts(self.time_axis)
        self._rules = parse_time_rules(self.time_axis)
        require_fraction("--val-fraction", self.val_fraction)
        pairs = [re.fullmatch(r"([^=]+)=(.+)", text) for text in self.folder]
        self._named = {match[1]: match[2] for match in pairs if match}
        if len(self._named) < len(pairs):
            raise ValueError(f"Each --folder needs a name of its own, as in video=latents, got {some(self.folder)}.")

    def _ltx_root(self) -> SourcePath | None:
        if not self.root.is_dir():
            return None
        for root in (self.root, self.root / ".precomputed"):
            conditions = root / _LTX_CONDITIONS
            has_folders = conditions.is_dir() and any((root / name).is_dir() for name in _LTX_LATENTS)
            if has_folders and any(name.endswith(".pt") for name in walk(conditions)):
                return root
        return None

    def evidence(self) -> str | None:
        """Chosen folders or LTX's show the layout for certain."""
        if self._named or self.drop_objects:
            return "--folder" if self._named else "--drop-objects"
        return f"LTX's {_LTX_CONDITIONS}/" if self._ltx_root() else None

    def last_evidence(self) -> str | None:
        return next((name for files in self._single_folder().clips.values() for name in files.values()), None)

    @staticmethod
    def trainer_lines(dataset: Dataset, split: str) -> str:
        table = dataset.table(split)
        location = dataset.store.url
        structure = table.values(STRUCTURE, [0])[0] if STRUCTURE in table.info.columns else None
        if structure and structure.startswith('["tuple"'):
            return (
                f"dataset = loaders.ShardDataset({location!r}, loaders.Collated(single=True), split={split!r})\n"
                "for batch in loaders.Loader(dataset):\n"
                '    inputs = batch["inputs"]  # what one file held, as DiffSynth-Studio takes it'
            )
        return (
            f"dataset = loaders.ShardDataset({location!r}, split={split!r}, batch_size=1, bucket=True)\n"
            "dataloader = loaders.Loader(dataset)  # in place of the trainer's DataLoader"
        )

    def _single_folder(self) -> _Folder:
        if self.root.is_dir():
            return _Folder("", self.root, self.files.names)
        beside = [path.name for path in self.root.parent.iterdir() if path.stem == self.root.stem]
        return _Folder("", self.root.parent, sorted(beside))

    def _folders(self, ltx_root: SourcePath | None) -> list[_Folder]:
        """The first one lists the clips."""
        if ltx_root:
            names = sorted(path.name for path in ltx_root.iterdir() if path.is_dir() and path.name[0] != ".")
            paths = [ltx_root / name for name in names]
            folders = [_Folder(path.name, path, extensions=["pt"]) for path in paths]
            ranks = {name: rank for rank, name in enumerate(_LTX_LATENTS)}
            folders = sorted((each for each in folders if each.clips), key=lambda each: ranks.get(each.name, 2))
            if folders[0].name not in _LTX_LATENTS:
                raise DataError(
                    f"{ltx_root} has LTX's {_LTX_CONDITIONS}/, but no .pt file in latents/. Finish preprocessing, or "
                    "name the folders with --folder."
                )
            return folders
        for name, folder in self._named.items():
            if not (self.root / folder).is_dir():
                raise ValueError(f"--folder {name}={folder} names {self.root / folder}, which is not a folder.")
        return [_Folder(name, self.root / folder) for name, folder in self._named.items()] or [self._single_folder()]

    def scan(self) -> Iterator[Entry | DataError | str]:
        ltx_root = None if self._named else self._ltx_root()
        folders = self._folders(ltx_root)
        tensors: set[str] = set()
        dropped: set[str] = set()
        left_out: list[str] = []

        def scan_one(clip: str) -> Entry | None:
            files = _ltx_files(folders, clip) if ltx_root else _partners(folders, clip)
            if not files:
                left_out.append(clip)
                return None
            loaded = self._load(files, shapes_only=True)
            tensors.update(loaded.flat.tensors)
            dropped.update(loaded.dropped)
            return self._entry(clip, files, loaded, folders)

        first = folders[0]
        origins = {clip: str(first.files_of(clip)[0][1]) for clip in first.clips}
        yield from filter(None, map_files(lambda clip: attempt(origins[clip], scan_one, clip), sorted(first.clips)))
        if tensors:
            check_timed_names(self._rules, tensors)
        if first.name:
            yield f"Folders: {some([folder.name for folder in folders], 20)}."
        if left_out:
            yield f"Left out, with no {_LTX_CONDITIONS}: {some(sorted(left_out), 50)}."
        listed = first.clips.keys() | (set(map(_older_condition, first.clips)) if ltx_root else set())
        for folder in folders[1:]:
            if unused := sorted(folder.clips.keys() - listed):
                yield f"Left out, being in {folder.name} but not in {first.name}: {some(unused)}."
        if dropped:
            yield f"Objects were replaced by None under: {some(sorted(dropped), 50)}."

    def _entry(self, clip: str, files: ClipFiles, loaded: _Loaded, folders: list[_Folder]) -> Entry:
        tensors = loaded.flat.tensors
        if not tensors:
            raise DataError("it holds no tensor. Move it out of the source")
        shapes = {name: tuple(tensor.shape) for name, tensor in tensors.items()}
        for main in resolve_time(self._rules, shapes)[:1]:
            check_steps(main.name, shapes[main.name], main.axis)
        meta = loaded.headers | loaded.flat.values
        for path in _sidecars(folders, clip):
            meta |= sidecar_columns(self, path, {*meta, STRUCTURE})
        if not is_flat(loaded.structure):
            meta[STRUCTURE] = json.dumps(loaded.structure, separators=(",", ":"), ensure_ascii=False)
        sizes, stamps = zip(*(size_and_stamp(path) for _, path in files), strict=True)
        return Entry(
            table=split_by_hash(clip, self.val_fraction),
            id=clip,
            size=sum(map(_bytes_in, tensors.values())),
            meta=meta,
            ref=files,
            origin=str(files[0][1]),
            stamp=" ".join(stamps),
            memory=sum(sizes),
        )

    def _load(self, files: ClipFiles, *, shapes_only: bool) -> _Loaded:
        loaded = _Loaded()
        by_folder: dict[str, list[Any]] = {}
        for name, path in files:
            content = self._content(path, loaded, shapes_only)
            if self.drop_objects:
                content = _without_objects(content, (name,) if name else (), loaded.dropped)
            by_folder.setdefault(name, []).append(content)
        merged = {name: _merged(contents) for name, contents in by_folder.items()}
        loaded.structure = loaded.flat.add(merged.get("", merged))
        return loaded

    def _content(self, path: SourcePath, loaded: _Loaded, shapes_only: bool) -> Any:
        extension = path.suffix.lower()
        if extension == ".npy":
            return load_npy(path, shapes_only=shapes_only)
        if extension == ".npz":
            return load_npz(path, shapes_only=shapes_only)
        if extension == ".safetensors":
            file = TensorFile(path)
            loaded.headers |= file.metadata
            return file.outlines() if shapes_only else file.tensors()
        try:
            return load_saved(path, drop_objects=self.drop_objects, shapes_only=shapes_only)
        except HasObjectsError as error:
            if self.drop_objects:
                raise
            raise DataError(f"{error}, or pass --drop-objects to store None in place of the rest") from None

    def read(self, entries: Sequence[Entry]) -> Iterator[Clip | DataError]:
        return (attempt(entry.origin, self._read, entry.ref) for entry in entries)

    def _read(self, files: ClipFiles) -> Clip:
        tensors = self._load(files, shapes_only=False).flat.tensors
        shapes = {name: tuple(tensor.shape) for name, tensor in tensors.items()}
        return Clip(tensors=tensors, time=resolve_time(self._rules, shapes))


def _bytes_in(tensor: Any) -> int:
    if str(getattr(tensor, "layout", "torch.strided")) != "torch.strided":
        raise DataError("it holds a sparse tensor. Save it dense")
    return int(tensor.nbytes)


def _partners(folders: list[_Folder], clip: str) -> ClipFiles:
    for folder in folders:
        if clip not in folder.clips:
            raise DataError(f"{folder.path} has no file for the clip {clip}. Write it")
    return [file for folder in folders for file in folder.files_of(clip)]


def _older_condition(clip: str) -> str:
    parent, name = posixpath.split(clip)
    return posixpath.join(parent, re.sub("^latent_", "condition_", name))


def _ltx_files(folders: list[_Folder], clip: str) -> ClipFiles:
    """Empty if the clip has no conditions. Other partners are optional, as a silent video has no audio."""
    files = []
    for folder in folders:
        own = folder.files_of(clip)
        if folder.name == _LTX_CONDITIONS:
            own = own or folder.files_of(_older_condition(clip))
            if not own:
                return []
        files += own
    return files


def _sidecars(folders: list[_Folder], clip: str) -> Iterator[SourcePath]:
    """One caption and one JSON, each from the first folder that has it."""
    for extensions in (("txt", "caption"), ("json",)):
        for folder in folders:
            if name := next(filter(None, map(folder.sidecars.get(clip, {}).get, extensions)), None):
                yield folder.path / name
                break


def _merged(contents: list[Any]) -> Any:
    """The files of one clip in one folder."""
    if len(contents) == 1:
        return contents[0]
    merged: dict[Any, Any] = {}
    for content in contents:
        if not isinstance(content, Mapping):
            content = dict(enumerate(content)) if isinstance(content, list | tuple) else {BARE: content}
        if repeated := merged.keys() & content.keys():
            raise DataError(f"two of the clip's files both have {min(map(str, repeated))}. Remove or rename one")
        merged |= content
    return merged


def _without_objects(item: Any, path: tuple[str, ...], dropped: set[str]) -> Any:
    if item is DroppedObject or isinstance(item, DroppedObject):
        dropped.add(".".join(path))
        return None
    if len(path) > MAX_DEPTH:
        return item  # it is refused later
    if isinstance(item, Mapping):
        return {key: _without_objects(value, (*path, str(key)), dropped) for key, value in item.items()}
    if type(item) in (list, tuple):
        # The objects of one list are reported once, under its name.
        paths = [path if isinstance(each, DroppedObject) else (*path, str(n)) for n, each in enumerate(item)]
        return type(item)(_without_objects(each, own, dropped) for each, own in zip(item, paths, strict=True))
    return item
