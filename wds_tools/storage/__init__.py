"""Folders of files, on a disk or behind a URL."""

import glob
import os
import re
from collections.abc import Mapping
from typing import Any
from urllib.parse import unquote, urlsplit

from wds_tools.errors import MissingFileError
from wds_tools.storage.base import Store, redact
from wds_tools.storage.local import LocalStore
from wds_tools.storage.patterns import expand_braces, glob_matches

Location = str | os.PathLike[str]
StorageOptions = Mapping[str, Any] | None


def scheme_of(location: Location) -> str:
    match = re.match(r"([a-zA-Z][a-zA-Z0-9+.-]+)://", os.fspath(location))
    return match[1].lower() if match else ""


def open_store(location: Location, options: StorageOptions = None) -> Store:
    """The folder at `location`. Nothing is contacted yet."""
    url = os.fspath(location)
    scheme = scheme_of(location)
    if not url:
        raise ValueError("The location is empty. Give a path or a URL.")
    if scheme in ("", "file"):
        return LocalStore(unquote(urlsplit(url).path) if scheme else url)
    if scheme in ("http", "https"):
        from wds_tools.storage.http import HttpStore

        return HttpStore(url, dict(options or {}))
    if scheme == "s3":
        from wds_tools.storage.s3 import S3Store

        return S3Store(url, dict(options or {}))
    if scheme == "hf":
        from wds_tools.storage.hub import HubStore

        return HubStore(url, dict(options or {}))
    from wds_tools.storage.other import FsspecStore

    return FsspecStore(url, dict(options or {}))


def split_file(location: Location) -> tuple[str, str]:
    """A file's folder and name. A signed URL's query stays with the folder."""
    url = os.fspath(location)
    if scheme_of(url) in ("http", "https"):
        path, mark, query = url.partition("?")
        folder, _, name = path.rpartition("/")
        return folder + mark + query, unquote(name)
    folder, name = os.path.split(url)
    return folder or ".", name


class Files:
    """Finds files by full location, with one store for each folder."""

    def __init__(self, options: StorageOptions = None) -> None:
        self._options = options
        self._stores: dict[str, Store] = {}

    def locate(self, location: Location) -> tuple[Store, str]:
        folder, name = split_file(location)
        if folder not in self._stores:
            self._stores[folder] = open_store(folder, self._options)
        return self._stores[folder], name


def expand(pattern: Location, options: StorageOptions = None) -> list[str]:
    """The locations that a path, glob or brace pattern names."""
    text = os.fspath(pattern)
    if os.path.isfile(text):
        return [text]
    found = [each for name in expand_braces(text) for each in _glob(name, options)]
    if not found:
        raise MissingFileError(f"No file matches {redact(text)}. Check the pattern.")
    return found


def _glob(pattern: str, options: StorageOptions) -> list[str]:
    magic = re.search(r"[*?[]", pattern)
    if not magic or scheme_of(pattern) in ("http", "https") or os.path.isfile(pattern):
        return [pattern]
    if not scheme_of(pattern):
        return sorted(set(filter(_is_no_folder, glob.glob(os.path.expanduser(pattern), recursive=True))))
    folder = pattern[: magic.start()].rpartition("/")[0]
    parts = pattern[len(folder) + 1 :].split("/")
    paths = open_store(folder, options).list()
    return sorted(f"{folder}/{path}" for path in paths if glob_matches(parts, path.split("/")))


def _is_no_folder(path: str) -> bool:
    return not os.path.isdir(path)  # a broken link stays, so that it is reported
