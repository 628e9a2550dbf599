"""Which data-parallel rank and which DataLoader worker this process is. It never calls a collective."""

import os
from dataclasses import dataclass
from multiprocessing.context import get_spawning_popen
from typing import Any, NamedTuple

import torch.distributed
from torch.utils.data import get_worker_info

from wds_tools.units import require_integer


class Rank(NamedTuple):
    rank: int
    world_size: int


class Worker(NamedTuple):
    """Both are 0 in the training process."""

    number: int
    workers: int


def this_worker() -> Worker:
    info = get_worker_info()
    return Worker(info.id, info.num_workers) if info else Worker(0, 0)


def _in_group() -> bool:
    return torch.distributed.is_available() and torch.distributed.is_initialized()


def _of_job() -> tuple[int | None, int]:
    """The rank and world size of the process group, or else of the launcher's environment."""
    if _in_group():
        return torch.distributed.get_rank(), torch.distributed.get_world_size()
    rank = os.environ.get("RANK")
    world_size = int(os.environ.get("WORLD_SIZE") or 1)
    return int(rank) if rank else None, world_size


@dataclass(frozen=True)
class GivenRanks:
    """What the user gave. The rest is looked up on use, as a process group often starts after the dataset is made."""

    rank: int | None
    world_size: int | None

    def __post_init__(self) -> None:
        if self.rank is not None:
            require_integer("rank", self.rank, 0)
        if self.world_size is not None:
            require_integer("world_size", self.world_size, 1)
        if self.rank is not None and self.world_size is not None:
            self.resolve()

    def __reduce__(self) -> tuple[Any, ...]:
        # A spawned worker is in no process group, so it is told what its parent's says.
        if get_spawning_popen() is not None and _in_group():
            return GivenRanks, tuple(self.resolve())
        return GivenRanks, (self.rank, self.world_size)

    def resolve(self) -> Rank:
        rank, world_size = self._completed()
        if rank is None:
            raise ValueError(
                f"WORLD_SIZE is {world_size} but RANK is not set. Start the process group first, or pass rank."
            )
        if rank >= world_size:
            raise ValueError(f"rank must be below world_size, got rank={rank} and world_size={world_size}.")
        return Rank(int(rank), int(world_size))

    def _completed(self) -> tuple[int | None, int]:
        if self.rank is not None and self.world_size is not None:
            return self.rank, self.world_size
        if self.world_size == 1:  # a process may read everything by itself, in a job of any size
            return 0, 1
        job_rank, job_size = _of_job()
        other_rank = self.rank is not None and job_size > 1 and self.rank != job_rank
        other_size = self.world_size is not None and self.world_size != job_size
        if other_rank or other_size:
            raise ValueError(
                f"Pass both rank and world_size, or neither: got rank={self.rank}, world_size={self.world_size} "
                f"in a job of {job_size}."
            )
        if self.rank is not None:
            return self.rank, job_size
        return job_rank if job_size > 1 else 0, job_size
