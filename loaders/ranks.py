"""Which data-parallel rank this process is. Never calls a collective."""

import os
import sys
from dataclasses import dataclass
from multiprocessing.context import get_spawning_popen
from types import FrameType
from typing import Any

import torch.distributed

from wds_tools.units import require_integer


@dataclass(frozen=True)
class Ranks:
    """What the user gave. The rest is looked up on use, as a process group often starts after the dataset is made."""

    rank: int | None
    world_size: int | None

    def __post_init__(self) -> None:
        require_integer("rank", self.rank or 0, 0)
        require_integer("world_size", 1 if self.world_size is None else self.world_size, 1)
        if self.rank is not None and self.world_size is not None:
            self.resolve()

    def __reduce__(self) -> tuple[Any, ...]:
        # A spawned worker is in no process group, so it is told what its parent's says.
        told = get_spawning_popen() is not None and _in_group()
        return Ranks, self.resolve() if told else (self.rank, self.world_size)

    def resolve(self) -> tuple[int, int]:
        rank, world_size = self.rank, self.world_size
        if rank is None or world_size is None:
            found_rank, found_size = _surroundings()
            if (rank is not None and found_size > 1 and rank != found_rank) or world_size not in (None, found_size):
                if world_size != 1:
                    raise ValueError(
                        f"Pass both rank and world_size, or neither: got rank={rank}, world_size={world_size} "
                        f"in a job of {found_size}."
                    )
                found_rank = 0
            world_size = found_size if world_size is None else world_size
            rank = (found_rank if world_size > 1 else 0) if rank is None else rank
        if rank is None:
            raise ValueError(
                f"WORLD_SIZE is {world_size} but RANK is not set. Start the process group first, or pass rank."
            )
        if rank >= world_size:
            raise ValueError(f"rank must be below world_size, got rank={rank} and world_size={world_size}.")
        return int(rank), int(world_size)


def _in_group() -> bool:
    return torch.distributed.is_available() and torch.distributed.is_initialized()


def _surroundings() -> tuple[int | None, int]:
    if _in_group():
        return torch.distributed.get_rank(), torch.distributed.get_world_size()
    rank = os.environ.get("RANK")
    return int(rank) if rank else None, int(os.environ.get("WORLD_SIZE") or 1)


def refuse_second_sharding(world_size: int) -> None:
    """Accelerate deals a prepared DataLoader's batches out again, so each rank would silently keep 1/N of its share."""
    frame: FrameType | None = sys._getframe()
    while frame and world_size > 1:
        if frame.f_globals.get("__name__") == "accelerate.data_loader":
            raise ValueError(
                "This dataset is already split between ranks, and accelerator.prepare() would split it again. "
                "Use loaders.Loader or wds.WebLoader, which prepare() leaves alone."
            )
        frame = frame.f_back
