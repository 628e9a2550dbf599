"""The layouts that the command line knows, and making a source of one."""

import os
from collections.abc import Iterator, Mapping
from typing import Any

from wds_tools.errors import MissingFileError
from wds_tools.format.manifest import Manifest
from wds_tools.sources.any_files import AnyFiles
from wds_tools.sources.arrow_rows import ArrowRows
from wds_tools.sources.audio_manifest import AudioManifest
from wds_tools.sources.base import Layout, Source, options_of
from wds_tools.sources.datasets import StoredDatasets
from wds_tools.sources.detection import detect
from wds_tools.sources.exported import Exported
from wds_tools.sources.files import SourceFiles, relative_name, walk
from wds_tools.sources.latent_table import LatentTable
from wds_tools.sources.musubi import MusubiCache
from wds_tools.sources.precedent import Precedent
from wds_tools.sources.safetensors_folder import SafetensorsFolder
from wds_tools.sources.sd_scripts import SdScriptsCache
from wds_tools.sources.stream_cache import StreamCache
from wds_tools.sources.teacher_latents import TeacherFolder
from wds_tools.sources.text import check_encoding
from wds_tools.sources.user_dataset import UserDataset
from wds_tools.storage import Files, Location, StorageOptions, open_store, scheme_of
from wds_tools.storage.inputs import StoredPath

# In the order in which they are tried.
_ALL: list[type[Layout]] = [Exported, StreamCache, LatentTable, AudioManifest, MusubiCache, SdScriptsCache, AnyFiles]
_ALL += [ArrowRows, TeacherFolder, SafetensorsFolder]
LAYOUTS = {each.layout: each for each in _ALL}


def flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def find_source(location: Location, storage_options: StorageOptions) -> str:
    store = open_store(location, storage_options)
    if not store.remote and not os.path.exists(store.url):
        raise MissingFileError(f"The source {store.url} does not exist. Check the path.")
    return os.fspath(location) if store.remote else store.url


def make_source(
    path: str,
    name: str | None,
    options: Mapping[str, Any],
    storage_options: StorageOptions,
    precedent: Precedent | None = None,
) -> tuple[Layout, list[str]]:
    """The source, and a note on how its layout was told if `name` is None."""
    files = SourceFiles(path, storage_options)
    notes = []
    settings: dict[str, Any] = {"path": path, "storage_options": storage_options}
    if name is None:
        name, evidence = detect(_ALL, files, settings, options)
        notes.append(f"The layout is {name}, going by {evidence}.")
    if name not in LAYOUTS:
        raise ValueError(f"There is no layout {name!r}. Choose from: {', '.join(LAYOUTS)}.")
    layout = LAYOUTS[name]
    known = options_of(layout)
    if unknown := options.keys() - known.keys():
        raise ValueError(f"{flag(min(unknown))} is not an option of {name}, which has: {', '.join(map(flag, known))}.")
    if scheme_of(path) in ("http", "https") and layout.needs_listing:
        raise ValueError(f"A {name} source must be on a disk or on a store that can be listed. Download it first.")
    check_encoding(options.get("encoding"))
    given = dict(options)
    file_options = [key for key in given if known[key].metadata.get("file")]
    for key in file_options:
        file = files.at(given[key])
        if not file.exists():
            raise MissingFileError(f"{flag(key)} names {file}, which does not exist. Check the path.")
        if not scheme_of(given[key]):
            given[key] = str(file)
    source = layout(precedent=precedent, listing=files, **settings, **given)
    source.prepare()
    return source, notes


def input_files(source: Source) -> Iterator[StoredPath]:
    """Every file that a layout may read: the source, all that is under it, and the files that its options name."""
    if isinstance(source, StoredDatasets):
        yield from source.files()
    if not isinstance(source, Layout):
        return
    files = Files(source.storage_options)
    yield files.locate(source.path)
    for name, option in options_of(type(source)).items():
        if option.metadata.get("file") and getattr(source, name):
            yield files.locate(getattr(source, name))
    folder = open_store(source.path, source.storage_options)
    if not folder.remote and os.path.isdir(folder.url):
        yield from ((folder, path) for path in walk(source.root))
    elif folder.remote and scheme_of(source.path) not in ("http", "https"):
        yield from ((folder, path) for path in folder.list())


def describe(source: Source) -> tuple[dict[str, Any], dict[str, str]]:
    """A source's options as a manifest keeps them: the plain ones, and the files relative to the source."""
    if isinstance(source, StoredDatasets):
        return source.options(), source.datasets[0].manifest.inputs  # which an append of their source needs
    if isinstance(source, UserDataset):
        return source.options(), {}
    if not isinstance(source, Layout):
        return {}, {}
    options = {}
    inputs = {}
    for name, each in options_of(type(source)).items():
        value = getattr(source, name)
        if each.metadata.get("if_given") and not value:
            continue
        if not each.metadata.get("file"):
            options[name] = list(value) if isinstance(value, tuple) else value
        elif value:
            inputs[name] = relative_name(source.files.at(value), source.root)
    return options, inputs


def recorded_options(path: str, name: str, manifest: Manifest, storage_options: StorageOptions) -> dict[str, Any]:
    """The inverse of `describe`, less any file that is not beside this source."""
    files = SourceFiles(path, storage_options)
    found = dict(manifest.options)
    for key, relative in manifest.inputs.items():
        if scheme_of(path) or scheme_of(relative):
            file = files.at(relative) if scheme_of(relative) else files.root / relative
        else:
            file = files.at(os.path.join(path, relative))
        if file.exists():
            found[key] = str(file)
    return {key: value for key, value in found.items() if name in LAYOUTS and key in options_of(LAYOUTS[name])}
