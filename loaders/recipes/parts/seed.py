"""Seed: a number for each example's own noise."""

from dataclasses import dataclass
from typing import Any

from loaders.recipes.parts.base import Host, Part, Window


@dataclass(frozen=True)
class Seed(Part):
    """An int64 for each example, fixed by the seed, the epoch and the example.

    Draw noise from `torch.Generator().manual_seed(int(seed))`, and a sequence-parallel group and a resumed run agree
    on it.
    """

    plans_by_example = True

    def tensors(self, host: Host) -> list[str]:
        return []

    def plan(self, host: Host, window: Window) -> dict[str, Any]:
        return {host.name: window.draw.below(f"{host.name}/seed", 1 << 53)}
