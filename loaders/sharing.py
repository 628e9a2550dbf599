"""SharedValue: how a process and its DataLoader workers tell each other where a pass starts."""

import fcntl
import os
import pickle
import tempfile
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from multiprocessing.context import get_spawning_popen
from multiprocessing.reduction import DupFd
from typing import Any, Generic, TypeVar
from weakref import WeakSet

from loaders import compat
from loaders.ranks import this_worker
from wds_tools.processes import PerProcess

T = TypeVar("T")

_alive: "WeakSet[SharedValue[Any]]" = WeakSet()


def nameless_file() -> int:
    if compat.has_memory_files():
        return compat.memory_file("wds-tools-value")
    with tempfile.TemporaryFile() as file:
        return os.dup(file.fileno())


class SharedValue(Generic[T]):
    """A small value that is replaced and never changed. Any process but a worker gets a copy of its own.

    So ranks that were forked from one launcher do not write on each other's, and neither does a deep copy.
    """

    def __init__(self, value: T, inherited_file: Any = None) -> None:
        self.last_seen = value  # by this process; in a new worker, by its parent when it started the worker
        self._owner = None if inherited_file else os.getpid()
        self._fd = inherited_file.detach() if inherited_file else nameless_file()
        self._thread_lock = PerProcess(threading.RLock)
        self._holders = PerProcess(list[None])  # an item for each `locked` that is open
        self._last_bytes = b""
        if not inherited_file:
            self.set(value)
        _alive.add(self)

    def __reduce__(self) -> tuple[Any, ...]:
        value = self.get()
        return SharedValue, (value, DupFd(self._fd) if get_spawning_popen() else None)

    def __del__(self, close: Callable[[int], None] = os.close) -> None:
        if hasattr(self, "_fd"):
            close(self._fd)

    @contextmanager
    def locked(self) -> Iterator[None]:
        """No other thread or process gets or sets the value meanwhile."""
        with self._thread_lock.get():
            if self._owner != os.getpid() and not this_worker().workers:
                self._become_owner()
            holders = self._holders.get()
            fcntl.lockf(self._fd, fcntl.LOCK_EX)
            holders.append(None)
            try:
                yield
            finally:
                holders.pop()
                if not holders:
                    fcntl.lockf(self._fd, fcntl.LOCK_UN)

    def _become_owner(self) -> None:
        self._owner = os.getpid()
        os.close(self._fd)
        self._fd = nameless_file()
        self.set(self.last_seen)

    def get(self) -> T:
        with self.locked():
            data = os.pread(self._fd, os.fstat(self._fd).st_size, 0)
            if data != self._last_bytes:
                self.last_seen = pickle.loads(data)  # only this class writes to the file, which has no name
                self._last_bytes = data
            return self.last_seen

    def set(self, value: T) -> None:
        with self.locked():
            os.pwrite(self._fd, pickle.dumps(value), 0)  # what is left of a longer value is not read
            self.last_seen = value
            self._last_bytes = b""


def _before_fork() -> None:
    """The child may be a worker, which must share with this process and not with the one that forked it."""
    if not this_worker().workers:
        for value in list(_alive):
            value.get()


os.register_at_fork(before=_before_fork)
