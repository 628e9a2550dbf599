"""torch.distributed: the ranks of a group, and one revision for all of them. No collective is called."""

import os
from collections import Counter
from typing import Any, Protocol
from weakref import WeakSet

import torch.distributed
import xxhash
from torch.distributed.device_mesh import DeviceMesh
from torch.utils.data import get_worker_info

from loaders import compat


def has_begun() -> bool:
    return torch.distributed.is_available() and torch.distributed.is_initialized()


def rank_and_size(group: Any = None) -> tuple[int, int]:
    """Of a ProcessGroup or of a one-dimensional DeviceMesh. The default is the whole job."""
    if isinstance(group, DeviceMesh):
        if group.ndim != 1:
            raise ValueError(f'group needs a mesh of one dimension, as in mesh["dp"], but this one has {group.ndim}.')
        return group.get_local_rank(), group.size()
    if group is not None and not isinstance(group, torch.distributed.ProcessGroup):
        raise ValueError(f"group must be a ProcessGroup that has this rank, or a DeviceMesh, got {group!r:.200}")
    return torch.distributed.get_rank(group), torch.distributed.get_world_size(group)


class _Reader(Protocol):
    def agree_on_revision(self, *, is_for_a_pass: bool) -> None: ...


_readers: "WeakSet[_Reader]" = WeakSet()
_rounds_done: Counter[str] = Counter()  # by name


class RevisionAgreement:
    """The first rank to ask writes its revision to the group's store, and the others read that one.

    A job may open a dataset again later, to take up edits. That is a new round, once a pass has used the last one. A
    dataset that only one rank makes, to look at it, therefore leaves the ranks in step.
    """

    def __init__(self, name: str) -> None:
        self._name = xxhash.xxh3_64_hexdigest(name.encode(errors="surrogatepass"))
        self._round: int | None = None  # None until it has agreed

    def agreed(self, revision: int, *, is_for_a_pass: bool) -> int:
        if self._round is None:
            if not has_begun() or get_worker_info():  # a worker must not talk on its parent's connection
                return revision
            self._round = _rounds_done[self._name]
            attempt = os.environ.get("TORCHELASTIC_RESTART_COUNT", "0")  # the store may outlive the ranks
            key = f"wds-tools/{attempt}/{self._name}/{self._round}"
            revision = int(compat.store_of_default_group().compare_set(key, "", str(revision)))
        if is_for_a_pass:
            _rounds_done[self._name] = max(_rounds_done[self._name], self._round + 1)
        return revision


def agree_before_forks(reader: _Reader) -> None:
    """A stock loader asks nothing of a dataset before it forks its workers."""
    _readers.add(reader)


def _before_fork() -> None:
    for reader in list(_readers) if has_begun() else ():
        reader.agree_on_revision(is_for_a_pass=True)


os.register_at_fork(before=_before_fork)
