"""A file or folder on a store, with the part of `pathlib.Path` that layouts use."""

import posixpath
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path, PurePosixPath
from typing import Any

from wds_tools.storage import Files, StorageOptions, Store, open_store, scheme_of
from wds_tools.storage.base import redact
from wds_tools.storage.patterns import glob_matches


class _Listing:
    """Everything under one folder."""

    def __init__(self, store: Store) -> None:
        self._store = store
        self.sizes = store.list()
        self.children: dict[str, set[str]] = {}  # by folder
        for path in self.sizes:
            while path:
                path, _, name = path.rpartition("/")
                self.children.setdefault(path, set()).add(name)

    @cached_property
    def stamps(self) -> dict[str, str]:
        return self._store.stamps()


class Remote:
    """Answers from listings, so that a scan makes no request to learn whether a file exists."""

    def __init__(self, options: StorageOptions) -> None:
        self._options = options
        self.files = Files(options)
        self._listings: dict[str, _Listing] = {}

    def __reduce__(self) -> tuple[Any, ...]:
        return Remote, (self._options,)  # workers only open files

    def known(self, url: str) -> tuple[_Listing, str] | None:
        """A listing that covers `url`, and its path there."""
        for folder, listing in list(self._listings.items()):
            if f"{url}/".startswith(f"{folder}/"):
                return listing, url[len(folder) + 1 :]
        return None

    def listed(self, url: str) -> tuple[_Listing, str]:
        known = self.known(url)
        if known is None:
            listing = _Listing(open_store(url, self._options))
            if listing.sizes:  # or else it may be a file
                self._listings[url] = listing
            return listing, ""
        return known


@dataclass(frozen=True, order=True)
class RemotePath:
    url: str
    remote: Remote = field(compare=False, repr=False)

    def __str__(self) -> str:
        return redact(self.url)

    def __truediv__(self, other: str) -> "RemotePath | Path":
        if scheme_of(other):
            return RemotePath(other.rstrip("/"), self.remote)
        if other.startswith("/"):
            return Path(other)
        scheme, _, rest = self.url.partition("://")
        return RemotePath(f"{scheme}://{posixpath.normpath(f'{rest}/{other}')}", self.remote)

    @property
    def name(self) -> str:
        return self.url.rpartition("/")[2]

    @property
    def stem(self) -> str:
        return PurePosixPath(self.name).stem

    @property
    def suffix(self) -> str:
        return PurePosixPath(self.name).suffix

    @property
    def parent(self) -> "RemotePath":
        is_bucket = "/" not in self.url.partition("://")[2]
        return self if is_bucket else RemotePath(self.url.rpartition("/")[0], self.remote)

    def located(self) -> tuple[Store, str]:
        return self.remote.files.locate(self.url)

    def is_file(self) -> bool:
        if known := self.remote.known(self.url):
            listing, path = known
            return path in listing.sizes
        if self.parent == self:
            return False
        store, name = self.located()
        return store.exists(name)

    def is_dir(self) -> bool:
        listing, path = self.remote.listed(self.url)
        return path in listing.children

    def exists(self) -> bool:
        return self.is_file() or self.is_dir()

    def is_symlink(self) -> bool:
        return False

    def resolve(self) -> "RemotePath":
        return self

    def iterdir(self) -> Iterator["RemotePath"]:
        listing, path = self.remote.listed(self.url)
        return (RemotePath(f"{self.url}/{name}", self.remote) for name in sorted(listing.children.get(path, ())))

    def files_under(self) -> list[str]:
        listing, path = self.remote.listed(self.url)
        prefix = f"{path}/" if path else ""
        return sorted(name[len(prefix) :] for name in listing.sizes if name.startswith(prefix))

    def glob(self, pattern: str) -> Iterator["RemotePath"]:
        names = (name for name in self.files_under() if glob_matches(pattern.split("/"), name.split("/")))
        return (RemotePath(f"{self.url}/{name}", self.remote) for name in names)

    def size(self) -> int:
        known = self.remote.known(self.url)
        if known and known[1] in known[0].sizes:
            return known[0].sizes[known[1]]
        store, name = self.located()
        return store.size(name)

    def stamp(self) -> str:
        known = self.remote.known(self.url)
        store, name = self.located()
        return known and known[0].stamps.get(known[1]) or store.stamp(name)
