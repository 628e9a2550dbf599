"""Running a plan through a Store: bytes are fetched or found in a cache, and the kernel checks and copies them."""

import math
from collections.abc import Sequence
from contextlib import nullcontext
from dataclasses import dataclass, field

import numpy as np

from loaders.planning import copy_plan as column
from loaders.planning.copy_plan import CopyPlan
from loaders.reading.disk_cache import DiskCache
from loaders.reading.kernel import Kernel
from loaders.reading.memory_cache import Key, MemoryCache
from loaders.reading.numpy_kernel import Shard
from loaders.reading.outcome import Outcome
from loaders.reading.requests import extent, merge_neighbours, portions
from wds_tools.counting import count
from wds_tools.dataset.opened import Dataset
from wds_tools.errors import DataError, MissingFileError, StoreError
from wds_tools.format.files import SHARED
from wds_tools.processes import PerProcess
from wds_tools.storage.base import Store

Outputs = Sequence[np.ndarray]


def _key(read: np.ndarray) -> Key:
    return int(read[column.CHECKSUM]) % (1 << 64), int(read[column.SIZE])


def _landing(plan: CopyPlan, reads: np.ndarray, outputs: Outputs) -> np.ndarray | None:
    """The part of the batch that `reads` can be received into, if they are one tensor that goes there as it is."""
    if len(reads) > 1 or reads[0, column.COPY_COUNT] != 1:
        return None
    copy = plan.copies[reads[0, column.FIRST_COPY]].tolist()
    size = int(reads[0, column.SIZE])
    is_whole = math.prod(copy[column.EXTENTS]) * copy[column.WIDTH] == size
    # The outermost strides may differ where there is only one step to take.
    axes = zip(copy[column.EXTENTS], copy[column.SOURCE_STRIDES], copy[column.TARGET_STRIDES], strict=True)
    is_laid_out_alike = all(source == target for count, source, target in axes if count > 1)
    if not is_whole or not is_laid_out_alike or copy[column.CONVERSION] != column.AS_STORED:
        return None
    return outputs[copy[column.OUTPUT]][copy[column.TARGET] :][:size]


def _without_copies(reads: np.ndarray) -> np.ndarray:
    checks = reads.copy()
    checks[:, column.COPY_COUNT] = 0
    return checks


@dataclass(frozen=True, kw_only=True)
class StoreReader:
    """Safe to share between threads, to fork and to pickle."""

    dataset: Dataset
    remote: bool
    verify: bool
    disk: DiskCache | None = None
    kernel: Kernel = Kernel()
    memory: PerProcess[MemoryCache] = field(default_factory=lambda: PerProcess(MemoryCache))

    held_bytes = 0

    def split(self, plan: CopyPlan, threads: int) -> list[CopyPlan]:
        """Parts of the plan that can run side by side. Here each is one request, however many threads there are."""
        parts = [plan.only(request) for request in merge_neighbours(plan.reads)]
        if len(plan.fills):
            parts.append(plan.only_fills())
        return parts

    def run(self, plan: CopyPlan, outputs: Outputs) -> None:
        if len(plan.fills):
            self.kernel.run(plan.only_fills(), (), outputs, self.verify)
        if not len(plan.reads):
            return
        memory = self._memory_for(plan, plan.reads[0])
        with memory.turn(_key(plan.reads[0])) if memory else nullcontext():
            missing = plan.reads
            if memory or self.disk:
                missing = missing[[not self._from_cache(plan, read, outputs) for read in missing]]
                count("cache_hits", len(plan.reads) - len(missing))
            for request in merge_neighbours(missing):
                self._fetch(plan, request, outputs)

    def _memory_for(self, plan: CopyPlan, read: np.ndarray) -> MemoryCache | None:
        """Only shared rows are wanted again soon, and the page cache already keeps those from a disk."""
        table = plan.fields[read[column.FIELD]].table
        return self.memory.get() if self.remote and table.name.startswith(SHARED) else None

    def _run_on(
        self, plan: CopyPlan, reads: np.ndarray, held: Shard, start: int, outputs: Outputs, *, verify: bool
    ) -> Outcome:
        """Run `reads` on `held`, which has their shard's bytes from `start` on."""
        moved = reads.copy()
        moved[:, column.SHARD] = 0
        moved[:, column.OFFSET] -= start
        return self.kernel.run(plan.only(moved), [held], outputs, verify)

    def _from_cache(self, plan: CopyPlan, read: np.ndarray, outputs: Outputs) -> bool:
        """Whether a cache had the tensor, which is then in place."""
        memory = self._memory_for(plan, read)
        data = memory.get(_key(read)) if memory else None
        if data is not None:
            return not self._run_on(plan, read[None], data, read[column.OFFSET], outputs, verify=False).fault
        file = self.disk.get(_key(read)) if self.disk else None
        if file is None:
            return False
        return not self._run_on(plan, read[None], file.fd, read[column.OFFSET], outputs, verify=True).fault

    def _fetch(self, plan: CopyPlan, request: np.ndarray, outputs: Outputs) -> None:
        """Make one request, and deliver its tensors as they arrive."""
        store, path = self.dataset.locate(plan.shards[request[0, column.SHARD]])
        whole = extent(request)
        position = whole.start
        at_hand = request
        try:
            with store.open_range(path, whole.start, len(whole)) as response:
                for portion in portions(request):
                    at_hand = portion
                    wanted = extent(portion)
                    landing = _landing(plan, portion, outputs)
                    data = np.empty(len(wanted), np.uint8) if landing is None else landing
                    gap = np.empty(wanted.start - position, np.uint8)
                    response.fill([gap.data, data.data])
                    position = wanted.stop
                    left_to_do = portion if landing is None else _without_copies(portion)
                    for damaged in self._deliver(plan, left_to_do, data, outputs):
                        at_hand = portion[damaged : damaged + 1]
                        self._fetch_again(plan, at_hand[0], store, path, outputs)
        except DataError as error:
            if not isinstance(error, StoreError) or isinstance(error, MissingFileError):
                self.dataset.refuse_if_replaced()
            raise type(error)(f"Reading {plan.describe(at_hand[0])}: {error}") from None

    def _fetch_again(self, plan: CopyPlan, read: np.ndarray, store: Store, path: str, outputs: Outputs) -> None:
        """A wrong checksum may have been the wire's fault."""
        data = np.empty(read[column.SIZE], np.uint8)
        store.read_into(path, int(read[column.OFFSET]), data.data)
        if self._deliver(plan, read[None], data, outputs):
            raise DataError(
                f"{store.name(path)} is damaged: a checksum failed twice. Run shardify validate, and restore the shard."
            )

    def _deliver(self, plan: CopyPlan, reads: np.ndarray, data: np.ndarray, outputs: Outputs) -> list[int]:
        """Check, copy and cache `reads`, whose bytes are `data`. Returns the rows whose checksums are wrong."""
        start = extent(reads).start
        damaged = []
        first = 0
        while first < len(reads):
            outcome = self._run_on(plan, reads[first:], data, start, outputs, verify=self.verify)
            end = first + outcome.row if outcome.fault else len(reads)
            self._keep(plan, reads[first:end], data, start)
            if outcome.fault:
                damaged.append(end)
            first = end + 1
        return damaged

    def _keep(self, plan: CopyPlan, reads: np.ndarray, data: np.ndarray, start: int) -> None:
        if not len(reads):
            return
        caches = [cache for cache in (self._memory_for(plan, reads[0]), self.disk) if cache]
        for cache in caches:
            for read in reads:
                offset = read[column.OFFSET] - start
                cache.put(_key(read), data[offset : offset + read[column.SIZE]])
