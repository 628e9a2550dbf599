"""The layouts that the command line knows, and telling them apart."""

import os
from collections.abc import Iterator, Mapping
from dataclasses import Field, fields
from pathlib import Path
from typing import Any

from wds_tools.errors import DataError, MissingFileError
from wds_tools.sources.arrow_rows import ArrowRows
from wds_tools.sources.audio_manifest import AudioManifest
from wds_tools.sources.base import Layout, Source
from wds_tools.sources.datasets import StoredDatasets
from wds_tools.sources.files import walk
from wds_tools.sources.latent_table import LatentTable
from wds_tools.sources.precedent import Precedent
from wds_tools.sources.safetensors_folder import SafetensorsFolder
from wds_tools.sources.stream_cache import StreamCache
from wds_tools.sources.teacher_latents import TeacherFolder
from wds_tools.sources.text import check_encoding
from wds_tools.storage import Files, Location, StorageOptions, open_store, scheme_of
from wds_tools.storage.inputs import StoredPath

_ALL: list[type[Layout]] = [StreamCache, LatentTable, AudioManifest, ArrowRows, TeacherFolder, SafetensorsFolder]
LAYOUTS = {each.layout: each for each in _ALL}


def options_of(layout: type[Layout]) -> dict[str, Field[Any]]:
    return {each.name: each for each in fields(layout) if each.metadata}


def flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def find_source(location: Location, storage_options: StorageOptions) -> str:
    store = open_store(location, storage_options)
    if not store.remote and not os.path.exists(store.url):
        raise MissingFileError(f"The source {store.url} does not exist. Check the path.")
    return os.fspath(location) if store.remote else store.url


def detect(path: str, options: Mapping[str, Any], storage_options: StorageOptions) -> tuple[str, str]:
    """The layout of the source at `path`, and the file that shows it."""
    found = {}
    for name, layout in LAYOUTS.items():
        if scheme_of(path) and not layout.reads_stores:
            continue
        files = {
            key: options[key] for key, each in options_of(layout).items() if key in options and "file" in each.metadata
        }
        if evidence := layout(path=path, storage_options=storage_options, **files).evidence():
            if layout.distinctive:
                return name, evidence
            found[name] = evidence
    shown = open_store(path, storage_options).url
    if len(found) > 1:
        either = " or ".join(f"{name} (it has {evidence})" for name, evidence in found.items())
        raise ValueError(f"{shown} could be {either}. Choose one with --layout.")
    if not found:
        sought = "".join(f"\n  {name}: {layout.looks_for}" for name, layout in LAYOUTS.items())
        where = " Only arrow-rows is read from a store; download any other source first." * bool(scheme_of(path))
        raise DataError(f"No layout was found in {shown}. Check the path, or pass --layout.{where} Looked for:{sought}")
    return found.popitem()


def make_source(
    path: str,
    name: str,
    options: Mapping[str, Any],
    storage_options: StorageOptions,
    precedent: Precedent | None = None,
) -> Layout:
    if name not in LAYOUTS:
        raise ValueError(f"There is no layout {name!r}. Choose from: {', '.join(LAYOUTS)}.")
    layout = LAYOUTS[name]
    known = options_of(layout)
    if unknown := options.keys() - known.keys():
        raise ValueError(f"{flag(min(unknown))} is not an option of {name}, which has: {', '.join(map(flag, known))}.")
    if scheme_of(path) and not layout.reads_stores:
        raise ValueError(f"A {name} source must be on a disk. Download it first.")
    check_encoding(options.get("encoding"))
    given = dict(options)
    for key in given.keys() & {key for key, each in known.items() if each.metadata.get("file")}:
        given[key] = os.path.abspath(os.path.expanduser(given[key]))
        if not os.path.exists(given[key]):
            raise MissingFileError(f"{flag(key)} names {given[key]}, which does not exist. Check the path.")
    return layout(path=path, storage_options=storage_options, precedent=precedent, **given)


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
        yield from ((folder, path) for path in walk(Path(folder.url)))
    elif folder.remote and scheme_of(source.path) not in ("http", "https"):
        yield from ((folder, path) for path in folder.list())


def describe(source: Source) -> tuple[dict[str, Any], dict[str, str]]:
    """A source's options as a manifest keeps them: the plain ones, and the files relative to the source."""
    if isinstance(source, StoredDatasets):
        return source.options(), {}
    if not isinstance(source, Layout):
        return {}, {}
    options, inputs = {}, {}
    for name, each in options_of(type(source)).items():
        value = getattr(source, name)
        if name == "encoding" and value is None:
            continue  # so that datasets which do not use it keep their bytes
        if not each.metadata.get("file"):
            options[name] = list(value) if isinstance(value, tuple) else value
        elif value:
            inputs[name] = os.path.relpath(value, source.path)
    return options, inputs


def recorded_options(path: str, name: str, options: Mapping[str, Any], inputs: Mapping[str, str]) -> dict[str, Any]:
    """The inverse of `describe`, less any file that is not beside this source."""
    files = {key: os.path.normpath(os.path.join(path, each)) for key, each in inputs.items()}
    found = {**options, **{key: each for key, each in files.items() if os.path.exists(each)}}
    return {key: value for key, value in found.items() if name in LAYOUTS and key in options_of(LAYOUTS[name])}
