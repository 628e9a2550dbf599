"""What a recipe and the loader hand each other."""

import warnings
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, TypeVar

import numpy as np

from loaders.planning.field import Field
from wds_tools.dataset.opened import Dataset
from wds_tools.dataset.table import Table
from wds_tools.dataset.where import Condition, select_clips
from wds_tools.format.files import SHARED
from wds_tools.format.manifest import ADOPTED
from wds_tools.names import renamed_apart
from wds_tools.units import counted

BATCH_KEYS = ("__key__", "clip", "__filler__")  # every batch has these

T = TypeVar("T")


class Index:
    """What a recipe may know: the split's table, and the shared ones."""

    def __init__(self, dataset: Dataset, split: str, where: Sequence[Condition] | None = None) -> None:
        self._dataset = dataset
        self._split = split
        self._remembered: list[tuple[object, Any]] = []
        self.selected = select_clips(self.table, where)  # the rows that `where` keeps

    def remembered(self, owner: object, make: Callable[[], T]) -> T:
        """What `make` gives, worked out once for this revision and this very `owner`, such as a part."""
        for each, value in self._remembered:
            if each is owner:
                return value
        value = make()
        self._remembered.append((owner, value))
        return value

    @property
    def table(self) -> Table:
        return self._dataset.table(self._split)

    @property
    def is_adopted(self) -> bool:
        return self._dataset.layout == ADOPTED

    @property
    def has_adopted_columns(self) -> bool:
        return self._dataset.manifest.adoption is not None

    def shared(self, name: str) -> Table:
        return self._dataset.table(SHARED + name)

    def require(
        self, recipe: object, layout: str, *, columns: Collection[str] = (), tensors: Collection[str] = ()
    ) -> None:
        """Refuse a dataset that lacks what the recipe of `layout` needs."""
        missing = set(columns).difference(self.table.info.columns)
        missing |= set(tensors).difference(self.table.tensors)
        if missing:
            raise ValueError(
                f"{type(recipe).__name__} is for the {layout} layout, but this dataset is {self._dataset.layout} "
                f"and has no {min(missing)}. Leave the recipe out to get the layout's own."
            )


@dataclass(frozen=True)
class Examples:
    """What an epoch consists of. Each array has a value for each example.

    Args:
        clip: Its row of the split's table.
        start: The first step of its span. Without a span, it is the whole clip.
        stop: The step after its last.
        repeat: Numbers the times that one example is listed, from 0, which gives each a key of its own. Without it they
            have one key, but still their own draws.
    """

    clip: np.ndarray
    start: np.ndarray | None = None
    stop: np.ndarray | None = None
    repeat: np.ndarray | None = None

    def __len__(self) -> int:
        return len(self.clip)

    def starts(self) -> np.ndarray:
        return np.zeros(len(self), np.int64) if self.start is None else self.start

    def stops(self, table: Table) -> np.ndarray:
        return table.steps(self.clip) if self.stop is None else self.stop

    def columns(self) -> list[np.ndarray]:
        """The arrays that tell one example from another."""
        return [column for column in (self.clip, self.start, self.stop) if column is not None]

    def take(self, numbers: np.ndarray) -> "Examples":
        def taken(column: np.ndarray | None) -> Any:
            return None if column is None else column[numbers].astype(np.int64)

        return Examples(taken(self.clip), taken(self.start), taken(self.stop), taken(self.repeat))


class RecipePlan(dict[str, Any]):
    """A recipe's plan, for one that has more to tell the loader than the batch's keys."""

    window: tuple[np.ndarray, np.ndarray] | None = None  # the examples' start and stop, for the keys of `fetch`
    is_by_example = True  # False takes back the recipe's `plans_by_example`, for these examples
    tokens: np.ndarray | None = None  # of each example in a pack, if a draw has made them fewer than they could be
    id_keys: Sequence[str] = ("clip",)  # the names for its clips' ids, if a trainer needs `clip` for a tensor

    @staticmethod
    def of(plan: Mapping[str, Any]) -> "RecipePlan":
        return plan if isinstance(plan, RecipePlan) else RecipePlan(plan)

    def with_values(self, values: Mapping[str, Any]) -> "RecipePlan":
        other = RecipePlan(values)
        vars(other).update(vars(self))
        return other


def added_keys(plan: Mapping[str, Any]) -> list[str]:
    """The names of the masks and lengths that the plan's fields ask for."""
    fields = [value for value in plan.values() if isinstance(value, Field)]
    return [key for field in fields for key in (field.mask, field.length, *field.masks) if key]


def with_stored_tensors(own: dict[str, Any], tensors: Mapping[str, Any]) -> RecipePlan:
    """A plan of a recipe's `own` keys, and of tensors that the user named. A name that is taken gains an underscore."""
    return RecipePlan(renamed_apart({*own, *added_keys(own), *added_keys(tensors), *BATCH_KEYS}, tensors) | own)


def with_batch_keys(plan: RecipePlan, keys: list[str], clips: list[str], filler: np.ndarray) -> dict[str, Any]:
    """A recipe's plan with the keys that every batch has."""
    ours = {"__key__": keys, **dict.fromkeys(plan.id_keys, clips), "__filler__": filler}
    return with_own_keys(plan, ours)


def with_own_keys(plan: dict[str, Any], ours: dict[str, Any]) -> dict[str, Any]:
    """A recipe's plan with keys of the loader's. Those of the recipe that clash gain an underscore."""
    names = [*plan, *added_keys(plan)]
    if any(name in ours for name in names):
        renamed = {name: free for free, name in renamed_apart(ours, {name: name for name in names}).items()}
        plan = {renamed[name]: with_added_keys(value, renamed) for name, value in plan.items()}
    return plan | ours


def with_added_keys(value: Any, renamed: Mapping[Any, str]) -> Any:
    if not isinstance(value, Field):
        return value
    masks = {renamed[key]: axis for key, axis in value.masks.items()}
    return replace(value, mask=renamed.get(value.mask), masks=masks, length=renamed.get(value.length))


class LeftOutWarning(UserWarning):
    """A recipe has no example for some clips."""


def leaving_out(table: Table, clips: np.ndarray, is_kept: np.ndarray, why: str) -> np.ndarray:
    """The clips that are kept, with a warning that counts the others."""
    if is_kept.all():
        return clips
    left_out = clips[~is_kept]
    message = f"Left out {counted(len(left_out), 'clip')} of {table.name}, such as {table.ids(left_out[:1])[0]}: {why}."
    warnings.warn(message, LeftOutWarning, stacklevel=2)
    return clips[is_kept]
