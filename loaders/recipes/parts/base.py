"""Part: what adds a few keys to a batch. docs/extending.md has an example."""

from abc import ABC, abstractmethod
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from loaders.order.draws import Draws
from loaders.recipes.base import Index
from wds_tools.dataset.table import Table


@dataclass(frozen=True, kw_only=True)
class Host:
    """What a part knows of the recipe that it was added to. `table` is the split's.

    Args:
        name: The part's name in `add`.
        index: What the recipe is given.
        pad_value: The recipe's.
        patch: The recipe's.
        padded: The keys that the recipe pads.
        tensors: The keys that the recipe reads, or None for all.
        columns: The metadata that the recipe gives as keys.
        may_drop: Whether the recipe's `dropout` names this part.
        is_packed: Whether the batches are packs.
    """

    name: str  # of the part there
    index: Index
    pad_value: float = 0
    patch: Sequence[int] | None = None
    padded: Collection[str] = ()  # the keys that the recipe pads
    tensors: Sequence[str] | None = None  # the only keys that it reads, if it names any of the part's
    columns: Collection[str] = ()
    may_drop: bool = False  # whether `dropout` names the part
    is_packed: bool = False

    @property
    def table(self) -> Table:
        return self.index.table


@dataclass(frozen=True, kw_only=True)
class Window:
    """The examples of one batch. The arrays have a value for each.

    Args:
        clips: Its row of the split's table.
        start: The first step of its window.
        stop: The step after its last.
        draw: What the recipe draws with.
        is_dropped: Whether `dropout` has dropped this part, or None if it never does.
    """

    clips: np.ndarray  # rows of the split's table
    start: np.ndarray  # in steps of the main tensor
    stop: np.ndarray  # which may lie beyond the end of a short clip
    draw: Draws
    is_dropped: np.ndarray | None = None  # if `dropout` names the part


class Part(ABC):
    """Only `plan` is needed. A frozen dataclass is best, as its fields then identify it in a state."""

    plans_by_example = False  # as for a Recipe
    drops_by_itself = False  # whether `plan` heeds `is_dropped`. Otherwise its values are emptied for it

    def __init_subclass__(cls) -> None:
        if "plan" in vars(cls) and "plans_by_example" not in vars(cls):
            cls.plans_by_example = False

    @abstractmethod
    def plan(self, host: Host, window: Window) -> dict[str, Any]:
        """Its keys of one batch, which begin with `host.name`: Fields, and arrays or lists. Does no I/O."""

    def for_host(self, host: Host) -> "Part":
        """What stands in for it, if that depends on the dataset."""
        return self

    def usable_clips(self, host: Host, clips: np.ndarray) -> np.ndarray:
        """Those that it can serve. It is called when the dataset is made, so this is where to refuse bad input."""
        return clips

    def tensors(self, host: Host) -> list[str]:
        """Its keys that are Fields, for the recipe's `pad` and `dropout` to name."""
        return [host.name]

    def columns(self, host: Host) -> list[str]:
        """Its keys that the recipe's `columns` may name."""
        return []

    def shapes(self, host: Host, clips: np.ndarray) -> list[np.ndarray]:
        """For `bucket=True`: arrays that are all equal for two clips if its values for them stack."""
        return []

    def most_tokens(self, host: Host, clips: np.ndarray, key: str) -> np.ndarray:
        """For the recipe's `count`, which names the part or one of its keys: the most that each clip may get."""
        raise ValueError(f"count names {key!r}, but {type(self).__name__} has no most_tokens() method.")

    def tokens(self, host: Host, window: Window) -> np.ndarray:
        """Those that each example has got, if `count` names the part itself."""
        return self.most_tokens(host, window.clips, host.name)
