"""The shards that a process keeps open. All its datasets share one allowance."""

import os
import resource
from collections import OrderedDict
from collections.abc import Callable
from contextlib import suppress

from wds_tools.processes import PerProcess

MAX_OPEN_FILES = 128


def allowance() -> int:
    """At most a quarter of what the process may have open, as the rest is the trainer's."""
    limit, _ = resource.getrlimit(resource.RLIMIT_NOFILE)
    if limit == resource.RLIM_INFINITY:
        return MAX_OPEN_FILES
    return min(limit // 4, MAX_OPEN_FILES)


class OpenFile:
    """It closes when its last holder lets go, so eviction never closes a file under a reading thread."""

    fd = -1

    def __init__(self, name: str) -> None:
        self.fd = os.open(name, os.O_RDONLY)

    def __del__(self, close: Callable[[int], None] = os.close) -> None:
        if self.fd >= 0:
            close(self.fd)


# By owner and shard, least recently used first. There is no lock, as each step on it is atomic, and a lock could be
# held when the process forks or when the garbage collector runs.
_open_files: PerProcess[OrderedDict[tuple[int, str], OpenFile]] = PerProcess(OrderedDict)


class OpenShards:
    """One dataset's part of this process's open files. They are closed when it is dropped.

    Datasets share no descriptors, or one that was opened after an overwrite would read the old files.
    """

    def __init__(self, name_of: Callable[[str], str]) -> None:
        self._name_of = name_of
        self._files = _open_files.get()
        self._most = allowance()

    def open(self, shard: str) -> OpenFile:
        key = (id(self), shard)
        file = self._files.pop(key, None)
        if file is None:
            self._most = allowance()
            self.close_all_but(self._most - 1)
            file = OpenFile(self._name_of(shard))
        self._files[key] = file
        if len(self._files) > self._most:  # another thread has taken the same room
            self.close_all_but(self._most)
        return file

    def forget(self, shard: str) -> None:
        """The next read opens the shard again, and so finds a file that has been put in its place."""
        self._files.pop((id(self), shard), None)

    def close_all_but(self, most: int) -> None:
        with suppress(KeyError):  # another thread has emptied it
            while len(self._files) > most:
                self._files.popitem(last=False)

    def __del__(self) -> None:
        for owner, shard in list(self._files):
            if owner == id(self):
                self.forget(shard)
