"""Running a plan on shards that lie on a disk: the kernel reads them itself, in one call."""

from dataclasses import dataclass, replace
from functools import partial
from typing import Protocol

import numpy as np

from loaders.planning.copy_plan import SHARD, SIZE, CopyPlan
from loaders.reading.disk_cache import DiskCache
from loaders.reading.kernel import Kernel
from loaders.reading.open_files import OpenShards, allowance
from loaders.reading.store_reader import Outputs, StoreReader
from wds_tools.dataset.opened import Dataset
from wds_tools.processes import PerProcess

MAX_THREADS = 8  # each holds its call's files open, so they divide the allowance between them
_LEAST_PART_BYTES = 1 << 20  # less is not worth waking a thread for


def _by_shards(plan: CopyPlan, most: int) -> list[CopyPlan]:
    """Parts that need at most `most` files each."""
    reads = plan.reads[plan.reads[:, SHARD].argsort(kind="stable")]
    firsts = range(0, len(plan.shards), most)
    groups = np.split(reads, np.searchsorted(reads[:, SHARD], firsts[1:]))
    reads[:, SHARD] %= most
    return [
        replace(plan.only(group), shards=plan.shards[first : first + most])
        for first, group in zip(firsts, groups, strict=True)
    ]


def _by_bytes(plan: CopyPlan, threads: int) -> list[CopyPlan]:
    """Parts that read about equally much."""
    sizes = plan.reads[:, SIZE]
    ends = sizes.cumsum()
    count = max(min(threads, ends[-1] // _LEAST_PART_BYTES), 1)
    cuts = np.searchsorted(ends - sizes // 2, ends[-1] * np.arange(1, count) // count)
    return [plan.only(reads) for reads in np.split(plan.reads, cuts) if len(reads)]


@dataclass(frozen=True, kw_only=True)
class FileReader:
    """Safe to share between threads, to fork and to pickle."""

    shards: PerProcess[OpenShards]
    verify: bool
    second_try: StoreReader  # opens each file afresh, and names what is wrong with it
    kernel: Kernel = Kernel()

    remote = False
    held_bytes = 0

    def split(self, plan: CopyPlan, threads: int) -> list[CopyPlan]:
        """Parts of the plan that can run side by side. For one thread and a few shards, that is the whole plan."""
        files_a_call = max(allowance() // MAX_THREADS, 1)
        if len(plan.shards) > files_a_call:
            parts = _by_shards(plan, files_a_call)
        elif threads > 1 and len(plan.reads):
            parts = _by_bytes(plan, threads)
        else:
            return [plan]
        if len(plan.fills):
            parts.append(plan.only_fills())
        return parts

    def run(self, plan: CopyPlan, outputs: Outputs) -> None:
        shards = self.shards.get()
        while True:
            try:
                files = [shards.open(path) for path in plan.shards]
            except OSError:
                shards.close_all_but(0)  # the trainer may have left no descriptor for the second try
                self.second_try.run(plan, outputs)
                return
            outcome = self.kernel.run(plan, [file.fd for file in files], outputs, self.verify)
            if not outcome.fault:
                return
            failed = plan.reads[outcome.row : outcome.row + 1]
            shards.forget(plan.shards[failed[0, SHARD]])
            self.second_try.run(plan.only(failed), outputs)
            plan = plan.only(plan.reads[outcome.row + 1 :])


class Reader(Protocol):
    @property
    def held_bytes(self) -> int:
        """The memory that reading a batch takes, besides the batch."""

    def split(self, plan: CopyPlan, threads: int) -> list[CopyPlan]: ...

    def run(self, plan: CopyPlan, outputs: Outputs) -> None: ...


DatasetReader = FileReader | StoreReader


def make_reader(dataset: Dataset, *, verify: bool, disk: DiskCache | None) -> DatasetReader:
    through_store = StoreReader(dataset=dataset, remote=dataset.has_remote_shards(), verify=verify, disk=disk)
    if through_store.remote or disk:
        return through_store
    shards = PerProcess(partial(OpenShards, dataset.shard_name))
    return FileReader(shards=shards, verify=verify, second_try=through_store)
