"""Moving stored tensors into a batch's memory, checked on the way."""

import mmap
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import nullcontext
from typing import Any

import numpy as np
import xxhash
from torch.utils.data import get_worker_info

from loaders.caches import DiskCache, KeptRows, MemoryCache
from wds_tools.dataset import Dataset
from wds_tools.errors import DataError
from wds_tools.format.manifest import SHARED
from wds_tools.format.tensors import TensorType
from wds_tools.processes import PerProcess
from wds_tools.storage.base import Range
from wds_tools.table import StoredTensors, Table

_PIECE = 1 << 20  # hashed while it is still in the processor's cache
_LONG_PIECE = 4 << 20  # beside a trainer, where each call ends with a wait for the GIL
_LEAST_RUN = 8 << 10  # shorter runs are quicker to copy into place than to read into place
_SCRATCH_BYTES = 4 << 20
_MAX_REQUEST_BYTES = 32 << 20
_MAX_WASTE = 0.04
_MEMORY_CACHE_BYTES = 256 << 20
_LOCAL_MEMORY_CACHE_BYTES = 32 << 20


class Read:
    """One stored tensor, and the places it goes to: a part of the batch, and which part of the tensor, or None."""

    __slots__ = ("checksum", "kind", "name", "offset", "sample", "shard", "size", "table", "targets", "then")

    def __init__(self, table: Table, name: str, stored: StoredTensors, sample: int, kind: TensorType | None) -> None:
        self.table, self.name, self.sample, self.kind = table, name, sample, kind
        self.shard = table.info.shards[table.shard.item(sample)].path
        self.offset, self.size, self.checksum = stored.offset[sample], stored.size[sample], stored.checksum[sample]
        self.targets: list[tuple[np.ndarray, Any]] = []
        self.then: Callable[[memoryview], None] | None = None  # takes encoded bytes, which it must not keep


def merge(reads: Sequence[Read]) -> list[list[Read]]:
    """Neighbours in a shard as one request, while the bytes between them stay a small share."""
    runs: list[list[Read]] = []
    useful = 0
    for read in sorted(reads, key=lambda each: (each.shard, each.offset)):
        if runs and (last := runs[-1][-1]).shard == read.shard and read.offset >= last.offset + last.size:
            extent, useful = read.offset + read.size - runs[-1][0].offset, useful + read.size
            if extent <= min(useful * (1 + _MAX_WASTE), _MAX_REQUEST_BYTES):
                runs[-1].append(read)
                continue
        runs.append([read])
        useful = read.size
    return runs


def _runs(array: np.ndarray) -> list[memoryview] | None:
    """The array's memory in C order, if it lies in long enough runs."""
    if array.flags.c_contiguous:
        return [array.data.cast("B")]
    if array.nbytes < _LEAST_RUN * len(array) or array.ndim == 1:
        return None
    views: list[memoryview] = []
    for part in array:
        if (inner := _runs(part)) is None:
            return None
        views += inner
    return views


def _pieces(views: Sequence[memoryview], piece: int) -> Iterator[list[memoryview]]:
    group, size = [], 0
    for view in views:
        for begin in range(0, len(view), piece):
            group.append(view[begin : begin + piece])
            size += len(group[-1])
            if 2 * size >= piece:
                yield group
                group, size = [], 0
    if group:
        yield group


class _ProcessState:
    def __init__(self) -> None:
        self.memory = {True: MemoryCache(_MEMORY_CACHE_BYTES), False: MemoryCache(_LOCAL_MEMORY_CACHE_BYTES)}
        self.kept: dict[tuple[str, int, str, int], KeptRows | None] = {}
        self.turns = [threading.Lock() for _ in range(251)]
        self.thread = threading.local()


class Reader:
    new_digest: Callable[[], Any] = xxhash.xxh3_64  # before xxhash 4, only its `update` lets go of the GIL

    def __init__(self, dataset: Dataset, *, verify: bool, disk: DiskCache | None) -> None:
        self.locate, self.verify, self._disk = dataset.locate, verify, disk
        shards = (table.shards[0].path for table in dataset.manifest.tables.values() if table.shards)
        self.remote = any(dataset.locate(path)[0].remote for path in shards)
        self.direct = not self.remote and disk is None
        self._state = PerProcess(_ProcessState)

    def run(self, reads: Sequence[Read]) -> None:
        """Carry out `reads`. For a remote store they should be one of `merge`'s runs."""
        if not self.remote:
            for read in reads:
                if not self._from_cache(read):
                    self._fetch([read])
            return
        # Batches in flight often want the same shared row. One fetches it, and the others then find it cached.
        shared, turns = reads[0].table.name.startswith(SHARED), self._state.get().turns
        with turns[reads[0].checksum % len(turns)] if shared else nullcontext():
            for run in merge([read for read in reads if not self._from_cache(read)]):
                self._fetch(run)

    def memory_for(self, table: Table, size: int) -> MemoryCache | None:
        # The page cache already keeps large local rows, and is as quick to copy from.
        worthwhile = size <= (_MEMORY_CACHE_BYTES // 2 if self.remote else 256 << 10)
        return self._state.get().memory[self.remote] if worthwhile and table.name.startswith(SHARED) else None

    def kept_rows(self, table: Table, tensor: str, size: int) -> KeptRows | None:
        """Room for those of a shared table's tensors that have `size`, while the allowance lasts."""
        kept, key = self._state.get().kept, (table.name, len(table.start), tensor, size)  # revisions differ in length
        if key not in kept:
            room = _LOCAL_MEMORY_CACHE_BYTES - sum(each.rows.size for each in list(kept.values()) if each)
            fits = table.name.startswith(SHARED) and len(table.start) * size <= room
            kept[key] = KeptRows(len(table.start), size) if fits else None
        return kept[key]

    def quick_reader(self, shard: str) -> Callable[[int, memoryview], bool]:
        store, path = self.locate(shard)
        return store.quick_reader(path)

    def scratch(self, size: int) -> memoryview:
        """Good until this thread asks again."""
        if size > _SCRATCH_BYTES:
            return np.empty(size, np.uint8).data
        thread = self._state.get().thread
        if not hasattr(thread, "scratch"):
            thread.scratch = memoryview(mmap.mmap(-1, _SCRATCH_BYTES, flags=mmap.MAP_PRIVATE))
        return thread.scratch[:size]

    def _from_cache(self, read: Read) -> bool:
        memory, key = self.memory_for(read.table, read.size), (read.checksum, read.size)
        if memory and (data := memory.get(key)) is not None:
            _deliver(read, data)
            return True
        if self._disk is None:
            return False
        views, scratch = self._room_for(read)
        if not self._disk.fill(key, views) or self._checksum(views) != read.checksum:
            return False
        if memory:
            memory.put(key, views)
        if scratch is not None:
            _deliver(read, scratch)
        return True

    def _room_for(self, read: Read) -> tuple[list[memoryview], memoryview | None]:
        """Where to read to: straight into the batch if possible, or else scratch memory, which is returned too."""
        if len(read.targets) == 1 and read.targets[0][1] is None and (views := _runs(read.targets[0][0])):
            return views, None
        scratch = self.scratch(read.size)
        return [scratch], scratch

    def _fetch(self, run: Sequence[Read]) -> None:
        read = run[0]
        store, path = self.locate(read.shard)
        try:
            position = read.offset
            with store.open_range(path, position, run[-1].offset + run[-1].size - position) as stretch:
                for read in run:
                    if read.offset > position:
                        stretch.fill([memoryview(bytearray(read.offset - position))])
                    position = read.offset + read.size
                    views, scratch = self._room_for(read)
                    if not self._fill(stretch, views, read):
                        with store.open_range(path, read.offset, read.size) as again:  # it may have been the wire
                            if not self._fill(again, views, read):
                                raise DataError(
                                    f"{store.name(path)} is damaged: a checksum failed twice. "
                                    "Run shardify validate, and restore the shard."
                                )
                    if memory := self.memory_for(read.table, read.size):
                        memory.put((read.checksum, read.size), views)
                    if self._disk:
                        self._disk.put((read.checksum, read.size), views)
                    if scratch is not None:
                        _deliver(read, scratch)
        except DataError as error:
            key = read.table.array("key")[read.sample]
            raise type(error)(f"Reading {read.name} of key {key} in {read.shard}: {error}") from None

    def _fill(self, stretch: Range, views: Sequence[memoryview], read: Read) -> bool:
        piece = _PIECE if self.remote or get_worker_info() else _LONG_PIECE
        if not self.verify or read.size <= piece:
            stretch.fill(views)
            return not self.verify or self._checksum(views) == read.checksum
        digest = self.new_digest()
        for group in _pieces(views, piece):
            stretch.fill(group)
            for view in group:
                digest.update(view)
        return digest.intdigest() == read.checksum

    def _checksum(self, views: Sequence[memoryview]) -> int:
        digest = self.new_digest()
        for view in views:
            digest.update(view)
        return int(digest.intdigest())


def _deliver(read: Read, data: memoryview) -> None:
    if read.then:
        read.then(data)
    elif read.kind:
        whole: np.ndarray = np.ndarray(read.kind.shape, read.kind.dtype.bits, data)
        for target, part in read.targets:
            target[...] = whole if part is None else whole[part]
