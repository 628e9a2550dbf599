"""Which data-parallel rank and which DataLoader worker this process is. It never calls a collective."""

import os
from dataclasses import dataclass
from typing import Any, NamedTuple

from torch.utils.data import get_worker_info

from loaders import compat
from loaders.adapters import accelerate, process_group
from wds_tools.units import require_integer

# The variables in which a launcher that sets no RANK gives a task's number and the number of tasks.
_OTHER_LAUNCHERS = (
    ("SLURM_PROCID", "SLURM_STEP_NUM_TASKS"),
    ("SLURM_PROCID", "SLURM_NTASKS"),
    ("OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE"),
    ("PMI_RANK", "PMI_SIZE"),
)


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


def _refuse_unnumbered_tasks() -> None:
    """They may be the ranks of one job, or so many jobs of their own."""
    counts = {task: int(os.environ[size]) for task, size in reversed(_OTHER_LAUNCHERS) if os.environ.get(size)}
    for task, count in counts.items():
        if count > 1 and task in os.environ:
            raise ValueError(
                f"This is one of {count} tasks, by {task}, but there is no process group and no RANK, so each would "
                "read everything. Start the process group first, or pass rank and world_size. If this task is a job "
                "of its own, pass world_size=1."
            )


def _of_job() -> tuple[int | None, int]:
    """The data-parallel rank and world size of the process group, or else those of the launcher's environment."""
    if process_group.has_begun():
        rank, world_size = process_group.rank_and_size()
        alike = accelerate.ranks_with_one_batch()
        return rank // alike, world_size // alike
    if not os.environ.get("WORLD_SIZE"):
        _refuse_unnumbered_tasks()
    given_rank = os.environ.get("RANK")
    return int(given_rank) if given_rank else None, int(os.environ.get("WORLD_SIZE") or 1)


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
        if compat.is_starting_a_process() and process_group.has_begun():
            return GivenRanks, tuple(self.resolve())
        return GivenRanks, (self.rank, self.world_size)

    @classmethod
    def of(cls, rank: int | None, world_size: int | None, group: Any) -> "GivenRanks":
        if group is None:
            return cls(rank, world_size)
        if rank is not None or world_size is not None:
            raise ValueError("group stands in place of rank and world_size. Pass either it or those.")
        return cls(*process_group.rank_and_size(group))

    def resolve_world_size(self) -> int:
        """Some launchers tell it before the rank is known."""
        return int(self._completed()[1])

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
