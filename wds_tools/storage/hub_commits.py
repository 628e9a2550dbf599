"""Writing to a repository on the Hugging Face Hub, which allows about 128 commits an hour.

Changes are gathered, and go out together. A commit is atomic and takes all that were gathered, so a kill loses only the
latest ones, as it would on any other store.
"""

import os
import tempfile
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

from wds_tools.errors import StoreError
from wds_tools.storage.base import Guard, Sink
from wds_tools.storage.retry import PASSING_STATUSES, Patience, Retries, seconds_asked

_GATHER_SECONDS = 120
_GATHER_BYTES = 4 << 30  # that wait in the temporary folder
_GATHER_FILES = 100  # the Hub advises against more in one commit


class _Change(NamedTuple):
    """A path's new content is a local file, or a copy of another path. With neither, it is deleted."""

    local_file: str | None = None
    copy_of: str | None = None


class Commits:
    """Paths are those within the repository. Safe to share between threads."""

    def __init__(self, api: Any, repository: dict[str, str], name: str, patience: Patience) -> None:
        self._api = api
        self._repository = repository
        self._name = name
        self._patience = patience
        self._folder: tempfile.TemporaryDirectory[str] | None = None  # made by the first write
        self._lock = threading.RLock()
        self._changes: dict[str, _Change] = {}
        self._since = 0.0
        self._bytes = 0

    @contextmanager
    def create(self, path: str, guard: Guard | None) -> Iterator[Sink]:
        with self._lock:
            self._folder = self._folder or tempfile.TemporaryDirectory(prefix="wds-tools-")
        descriptor, local_file = tempfile.mkstemp(dir=self._folder.name)
        try:
            with open(descriptor, "wb") as file:
                yield file
            if guard:
                guard()
        except BaseException:
            os.unlink(local_file)
            raise
        self._gather({path: _Change(local_file=local_file)}, os.path.getsize(local_file))

    def move(self, path: str, to: str) -> None:
        self.flush_if_changed(path)
        self._gather({to: _Change(copy_of=path), path: _Change()})

    def delete(self, path: str) -> None:
        self._gather({path: _Change()})

    def _gather(self, changes: dict[str, _Change], size: int = 0) -> None:
        with self._lock:
            if not self._changes:
                self._since = time.monotonic()
            self._changes |= changes
            self._bytes += size
            is_due = time.monotonic() - self._since > _GATHER_SECONDS
            if is_due or self._bytes > _GATHER_BYTES or len(self._changes) >= _GATHER_FILES:
                self.flush()

    def flush_if_changed(self, path: str) -> None:
        if path in self._changes:
            self.flush()

    def flush(self) -> None:
        with self._lock:
            retries = Retries(self._name, self._patience)
            while self._changes:
                try:
                    self._commit()
                except Exception as error:  # the library passes on those of its HTTP client
                    response = getattr(error, "response", None)
                    if response is not None and response.status_code in PASSING_STATUSES:
                        asked_seconds = seconds_asked(response.headers)
                        retries.pause(f"the Hub answers {response.status_code}", asked_seconds=asked_seconds)
                        continue
                    problem = type(error).__name__ if response is None else f"status {response.status_code}"
                    raise StoreError(
                        f"{self._name}: a commit failed ({problem}). Check the token's rights, and run this again."
                    ) from error
                self._forget_changes()

    def _commit(self) -> None:
        from huggingface_hub import CommitOperationAdd, CommitOperationCopy, CommitOperationDelete

        operations: list[Any] = []
        deleted = []
        for path, change in self._changes.items():
            if change.local_file:
                operations.append(CommitOperationAdd(path, change.local_file))
            elif change.copy_of:
                operations.append(CommitOperationCopy(change.copy_of, path))
            else:
                deleted.append(path)
        if deleted:  # the Hub refuses the whole commit if one of these is not there
            present = self._api.get_paths_info(paths=deleted, **self._repository)
            operations += [CommitOperationDelete(each.path) for each in present]
        if operations:
            self._api.create_commit(operations=operations, commit_message="Write with wds-tools", **self._repository)

    def _forget_changes(self) -> None:
        for change in self._changes.values():
            if change.local_file:
                os.unlink(change.local_file)
        self._changes = {}
        self._bytes = 0
