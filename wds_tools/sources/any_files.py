"""The files layout: tensor files of any kind, in one folder or in parallel ones. It covers LTX and DiffSynth-Studio."""

import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from wds_tools.dataset.opened import Dataset
from wds_tools.errors import DataError, attempt
from wds_tools.format.clips import Clip, check_steps
from wds_tools.format.metadata import MAX_DEPTH
from wds_tools.format.structure import BARE, STRUCTURE, Flattened, Node, as_column
from wds_tools.format.time_rules import TimeOption, parse_time_rules, resolve_time, time_texts
from wds_tools.processes import map_files
from wds_tools.sources.base import Entry, Layout, option
from wds_tools.sources.clip_files import (
    LTX_CONDITIONS,
    ClipFiles,
    FileSet,
    find_ltx_root,
    ltx_files,
    ltx_sets,
    matched_sets,
    older_condition,
    partners,
    sidecars_of,
)
from wds_tools.sources.files import SourcePath, size_and_stamp
from wds_tools.sources.kinds import UNPAIRED_OPTION, Kinds
from wds_tools.sources.numpy_files import load_npy, load_npz
from wds_tools.sources.pairing import NamePattern
from wds_tools.sources.sidecars import (
    TIME_AXIS_OPTION,
    VAL_FRACTION_OPTION,
    check_timed_names,
    sidecar_columns,
    split_by_hash,
)
from wds_tools.sources.tensor_files import TENSOR_EXTENSIONS, TENSOR_SUFFIXES, TensorFile
from wds_tools.sources.torch_files import DroppedObject, HasObjectsError, load_saved
from wds_tools.units import require_fraction, some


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
    telling_options = ("folder", "match", "drop_objects")

    folder: Sequence[str] | Mapping[str, str] = option(
        (), "NAME=FOLDER", "one of several folders whose files match by name; the first lists the clips", repeated=True
    )
    match: Sequence[str] | Mapping[str, str] = option(
        (),
        "NAME=PATTERN",
        "one kind of a clip's files, such as video='{id}.latent.pt'; * stands for a hash",
        repeated=True,
        if_given=True,
    )
    unpaired: bool = option(*UNPAIRED_OPTION, switch=True, if_given=True)
    time_axis: TimeOption = option(*TIME_AXIS_OPTION, repeated=True)
    val_fraction: float = option(*VAL_FRACTION_OPTION)
    drop_objects: bool = option(False, "", "store None in place of objects in .pt files, such as images", switch=True)

    def __post_init__(self) -> None:
        self.folder = time_texts(self.folder)
        self.match = time_texts(self.match)
        self.time_axis = time_texts(self.time_axis)
        self._rules = parse_time_rules(self.time_axis)
        require_fraction("--val-fraction", self.val_fraction)
        if self.folder and self.match:
            raise ValueError("--folder and --match both pair files. Pass one; a pattern may begin with a folder.")
        self._folders = _by_name("--folder", self.folder, "video=latents")
        patterns = _by_name("--match", self.match, "video='{id}.latent.pt'")
        self._patterns = {name: NamePattern(text) for name, text in patterns.items()}

    def evidence(self) -> str | None:
        """Its own options or LTX's folders show the layout for certain."""
        given = {"--folder": self.folder, "--match": self.match, "--drop-objects": self.drop_objects}
        if any(given.values()):
            return next(filter(given.get, given))
        return f"LTX's {LTX_CONDITIONS}/" if find_ltx_root(self.root) else None

    def last_evidence(self) -> str | None:
        return next((name for files in self._single_folder().clips.values() for name in files), None)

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

    def _single_folder(self) -> FileSet:
        if self.root.is_dir():
            return FileSet.in_folder("", self.root, self.files.names)
        beside = [path.name for path in self.root.parent.iterdir() if path.stem == self.root.stem]
        return FileSet.in_folder("", self.root.parent, sorted(beside))

    def _file_sets(self) -> list[FileSet]:
        """The first one lists the clips."""
        if self._patterns:
            return matched_sets(self.root, self.files.names, self._patterns)
        for name, folder in self._folders.items():
            if not (self.root / folder).is_dir():
                raise ValueError(f"--folder {name}={folder} names {self.root / folder}, which is not a folder.")
        named = [FileSet.in_folder(name, self.root / folder) for name, folder in self._folders.items()]
        return named or [self._single_folder()]

    def scan(self) -> Iterator[Entry | DataError | str]:
        ltx_root = None if self.folder or self.match else find_ltx_root(self.root)
        file_sets = ltx_sets(ltx_root) if ltx_root else self._file_sets()
        first = file_sets[0]
        kinds = Kinds()
        tensors: set[str] = set()
        dropped: set[str] = set()
        left_out: list[str] = []

        def scan_one(clip: str) -> Entry | None:
            files = ltx_files(file_sets, clip) if ltx_root else partners(file_sets, clip)
            if not files:
                left_out.append(clip)
                return None
            loaded = self._load(files, shapes_only=True)
            entry = self._entry(clip, files, loaded, file_sets)
            tensors.update(loaded.flat.tensors)
            dropped.update(loaded.dropped)
            kinds.add(first.clips[clip][0], {name: each.shape for name, each in loaded.flat.tensors.items()})
            return entry

        origins = {clip: str(first.files_of(clip)[0][1]) for clip in first.clips}
        yield from filter(None, map_files(lambda clip: attempt(origins[clip], scan_one, clip), sorted(first.clips)))
        if not first.name and not self.unpaired:
            kinds.refuse_several(self.root)
        if tensors:
            check_timed_names(self._rules, tensors)
        if self.match:
            yield from self._unmatched_notes(file_sets)
        elif first.name:
            yield f"Folders: {some([each.name for each in file_sets], 20)}."
        if left_out:
            yield f"Left out, with no {LTX_CONDITIONS}: {some(sorted(left_out), 50)}."
        listed = first.clips.keys() | (set(map(older_condition, first.clips)) if ltx_root else set())
        for each in file_sets[1:]:
            if unused := sorted(each.clips.keys() - listed):
                yield f"Left out, being in {each.name} but not in {first.name}: {some(unused)}."
        if dropped:
            yield f"Objects were replaced by None under: {some(sorted(dropped), 50)}."

    def _unmatched_notes(self, file_sets: list[FileSet]) -> Iterator[str]:
        matched = {name for each in file_sets for names in each.clips.values() for name in names}
        others = [name for name in self.files.names if name.lower().endswith(TENSOR_SUFFIXES) and name not in matched]
        if others:
            yield f"Left out, as no pattern matches them: {some(others)}."

    def _entry(self, clip: str, files: ClipFiles, loaded: _Loaded, file_sets: list[FileSet]) -> Entry:
        tensors = loaded.flat.tensors
        if not tensors:
            raise DataError("it holds no tensor. Move it out of the source")
        shapes = {name: tuple(tensor.shape) for name, tensor in tensors.items()}
        meta = loaded.headers | loaded.flat.values
        for path in sidecars_of(file_sets, clip):
            meta |= sidecar_columns(self, path, {*meta, STRUCTURE})
        for main in resolve_time(self._rules, shapes, meta)[:1]:
            check_steps(main.name, shapes[main.name], main.axis)
        meta |= as_column(loaded.structure)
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
        return (attempt(entry.origin, self._read, entry) for entry in entries)

    def _read(self, entry: Entry) -> Clip:
        tensors = self._load(entry.ref, shapes_only=False).flat.tensors
        shapes = {name: tuple(tensor.shape) for name, tensor in tensors.items()}
        return Clip(tensors=tensors, time=resolve_time(self._rules, shapes, entry.meta))


def _bytes_in(tensor: Any) -> int:
    if str(getattr(tensor, "layout", "torch.strided")) != "torch.strided":
        raise DataError("it holds a sparse tensor. Save it dense")
    return int(tensor.nbytes)


def _by_name(flag: str, texts: Sequence[str], example: str) -> dict[str, str]:
    pairs = [re.fullmatch(r"([^=]+)=(.+)", text) for text in texts]
    named = {pair[1]: pair[2] for pair in pairs if pair}
    if len(named) < len(pairs):
        raise ValueError(f"Each {flag} needs a name of its own, as in {example}, got {some(texts)}.")
    return named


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
