"""A recipe's parts, each with its host; and `add=` for the recipes of layouts."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from loaders.order.draws import Draws
from loaders.recipes.base import BATCH_KEYS, Examples, Index, RecipePlan
from loaders.recipes.parts.base import Host, Part, Window
from loaders.recipes.recipe import Recipe

_TAKEN_NAMES = (*BATCH_KEYS, "meta", "start", "mask", "cu_seqlens", "max_seqlen")


class Added(NamedTuple):
    part: Part
    host: Host

    @classmethod
    def of(cls, part: Part, host: Host) -> "Added":
        return cls(part.for_host(host), host)


def check_added(parts: Mapping[str, Part] | None) -> None:
    if not isinstance(parts or {}, Mapping):
        raise ValueError(f'add must look like {{"noise": loaders.parts.Seed()}}, got {parts!r:.200}')
    for name, part in (parts or {}).items():
        if not isinstance(part, Part):
            raise ValueError(f"add[{name!r}] must be a loaders.parts.Part, such as Seed(), got {part!r:.200}")
        if not isinstance(name, str) or name in _TAKEN_NAMES:
            raise ValueError(f"A part cannot be named {name!r}. Choose any text but: {', '.join(_TAKEN_NAMES)}.")


def usable_clips(added: list[Added], clips: np.ndarray) -> np.ndarray:
    for part, host in added:
        clips = part.usable_clips(host, clips) if len(clips) else clips
    return clips


class TakesParts(Recipe):
    """For a recipe that has the field `add`. A part's key takes the place of the recipe's own of that name."""

    add: Mapping[str, Part] | None

    def with_parts(self) -> Recipe:
        check_added(self.add)
        return _WithParts(self, self.add) if self.add else self


class _WithParts(Recipe):
    def __init__(self, recipe: Recipe, parts: Mapping[str, Part]) -> None:
        self._recipe = recipe
        self._parts = parts
        self.plans_by_example = recipe.plans_by_example and all(part.plans_by_example for part in parts.values())

    def __str__(self) -> str:
        return str(self._recipe)

    def _added(self, index: Index, *, is_packed: bool = False) -> list[Added]:
        hosts = (Host(name=name, index=index, is_packed=is_packed) for name in self._parts)
        return list(map(Added.of, self._parts.values(), hosts))

    def examples(self, index: Index, clips: np.ndarray) -> Examples:
        clips = usable_clips(self._added(index), clips)
        return self._recipe.examples(index, clips) if len(clips) else Examples(clips)

    def shapes(self, index: Index, examples: Examples) -> list[np.ndarray]:
        of_parts = [code for part, host in self._added(index) for code in part.shapes(host, examples.clip)]
        return [*self._recipe.shapes(index, examples), *of_parts]

    def plan(self, index: Index, examples: Examples, draw: Draws) -> dict[str, Any]:
        return self._joined(self._recipe.plan(index, examples, draw), self._added(index), examples, draw)

    def packed_plan(self, index: Index, examples: Examples, draw: Draws) -> dict[str, Any]:
        own = self._recipe.packed_plan(index, examples, draw)
        return self._joined(own, self._added(index, is_packed=True), examples, draw)

    def _joined(self, own: dict[str, Any], added: list[Added], examples: Examples, draw: Draws) -> RecipePlan:
        plan = RecipePlan.of(own)
        start, stop = plan.window or (examples.starts(), examples.stops(added[0].host.table))
        for part, host in added:
            values = RecipePlan.of(part.plan(host, Window(clips=examples.clip, start=start, stop=stop, draw=draw)))
            plan.update(values)
            plan.is_by_example &= values.is_by_example
        return plan

    def tokens(self, index: Index, examples: Examples) -> np.ndarray:
        return self._recipe.tokens(index, examples)

    def packed_tokens(self, index: Index, examples: Examples) -> np.ndarray:
        return self._recipe.packed_tokens(index, examples)

    def main_tensor(self, index: Index, clips: np.ndarray) -> str:
        return self._recipe.main_tensor(index, clips)

    def check_batch_size(self, batch_size: int) -> None:
        self._recipe.check_batch_size(batch_size)

    @property
    def has_batch_axis(self) -> bool:
        return self._recipe.has_batch_axis
