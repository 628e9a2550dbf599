"""Partner: another clip beside each example, such as a prompt of the same speaker, or the loser of a pair."""

import warnings
from dataclasses import KW_ONLY, dataclass
from typing import Any

import numpy as np

from loaders.order.codes import joint_codes
from loaders.planning.field import Built, Field
from loaders.planning.nesting import map_nested
from loaders.recipes.base import Examples, LeftOutWarning, RecipePlan, added_keys, leaving_out, with_added_keys
from loaders.recipes.parts.base import Host, Part, Window
from loaders.recipes.parts.pools import Pool, pool_by_id, pool_by_value
from loaders.recipes.recipe import AnyRecipe, Recipe, completed
from loaders.recipes.windows import Windows


@dataclass(frozen=True)
class _Partners:
    pool: Pool
    examples: Examples  # of the recipe, for the clips of the pool, by rising clip


@dataclass(frozen=True)
class Partner(Part):
    """Another clip of the same split. It adds NAME.KEY for each key of that recipe's batch, and NAME.clip.

    For example, `Partner(Windows(75), same="speaker")` is a prompt of 75 steps.

    Args:
        recipe: What to read of the other clip. It has draws of its own.
        same: Draw, afresh each epoch, among the other clips that have the same value in this column and that `where`
            keeps. A clip without one is left out, and counted in a warning.
        id: In place of `same`, take the clip whose id is in this column, whatever `where` says.
    """

    recipe: AnyRecipe
    _: KW_ONLY
    same: str | None = None
    id: str | None = None

    def __post_init__(self) -> None:
        completed(self.recipe)  # refuses anything else
        if (self.same is None) == (self.id is None):
            raise ValueError('Partner needs one column: either same="speaker" or id="loser".')

    @property
    def plans_by_example(self) -> bool:  # type: ignore[override]
        return self._inner.plans_by_example

    @property
    def _inner(self) -> Recipe:
        return completed(self.recipe)

    def _partners(self, host: Host) -> _Partners:
        return host.index.remembered(self, lambda: self._find_partners(host))

    def _find_partners(self, host: Host) -> _Partners:
        index = host.index
        by_id = pool_by_id(host.table, self.id) if self.id else None
        candidates = by_id.partners_of(index.selected, host.table, str(self.id)) if by_id else index.selected
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", LeftOutWarning)  # those clips are only left out as partners
            examples = self._inner.examples(index, candidates) if len(candidates) else Examples(candidates)
        examples = examples.take(examples.clip.argsort(kind="stable"))
        is_usable = np.zeros(len(host.table), bool)
        is_usable[examples.clip] = True
        pool = by_id.among(is_usable) if by_id else pool_by_value(host.table, str(self.same), is_usable)
        return _Partners(pool, examples)

    def usable_clips(self, host: Host, clips: np.ndarray) -> np.ndarray:
        why = f"no other clip has its {self.same}" if self.same else f"its {self.id} gives no example"
        return leaving_out(host.table, clips, self._partners(host).pool.counts(clips) > 0, f"{why}, for {host.name}")

    def tensors(self, host: Host) -> list[str]:
        return []  # its own recipe pads them

    def shapes(self, host: Host, clips: np.ndarray) -> list[np.ndarray]:
        """A clip's bucket is fixed, so all the partners that it may draw need one shape."""
        partners = self._partners(host)
        codes = joint_codes(len(partners.examples), self._inner.shapes(host.index, partners.examples)).astype(np.int64)
        highest = partners.pool.most(clips, partners.examples.clip, codes)
        lowest = codes.max() - partners.pool.most(clips, partners.examples.clip, codes.max() - codes)
        if len(odd := clips[highest != lowest]):
            raise ValueError(
                f"Clip {host.table.ids(odd[:1])[0]} may draw {host.name} of different shapes, so it has no one bucket. "
                "Have the partner's recipe pad them, or leave them out with tensors=."
            )
        return [highest]

    def _tokens_of(self, host: Host, examples: Examples) -> np.ndarray:
        count = self._inner.packed_tokens if host.is_packed else self._inner.tokens
        return np.asarray(count(host.index, examples), np.int64)

    def most_tokens(self, host: Host, clips: np.ndarray, key: str) -> np.ndarray:
        partners = self._partners(host)
        if key == host.name:
            tokens = self._tokens_of(host, partners.examples)
        elif isinstance(self.recipe, Windows):
            own_key = key.removeprefix(f"{host.name}.")
            tokens = self.recipe.most_tokens(host.index, partners.examples.clip, own_key, is_packed=host.is_packed)
        else:
            raise ValueError(f"count names {key!r}, but with this partner's recipe can only name {host.name!r}.")
        return partners.pool.most(clips, partners.examples.clip, tokens)

    def tokens(self, host: Host, window: Window) -> np.ndarray:
        return self._tokens_of(host, self._drawn(host, window))

    def _drawn(self, host: Host, window: Window) -> Examples:
        partners = self._partners(host)
        counts = partners.pool.counts(window.clips)
        if not counts.all():
            clip = host.table.ids(window.clips[[counts.argmin()]])[0]
            raise ValueError(f"Clip {clip} has no partner for {host.name} among the clips of this dataset.")
        clips = partners.pool.at(window.clips, window.draw.below(f"{host.name}/clip", counts))
        first, end = (partners.examples.clip.searchsorted(clips, side) for side in ("left", "right"))
        return partners.examples.take(first + window.draw.below(f"{host.name}/example", end - first))

    def plan(self, host: Host, window: Window) -> dict[str, Any]:
        examples = self._drawn(host, window)
        make = self._inner.packed_plan if host.is_packed else self._inner.plan
        own = RecipePlan.of(make(host.index, examples, window.draw.within(host.name)))

        plan = RecipePlan({f"{host.name}.{key}": _with_prefix(value, host.name) for key, value in own.items()})
        plan[f"{host.name}.clip"] = host.table.ids(examples.clip)
        plan.is_by_example = own.is_by_example and host.table.are_alike(examples.clip)
        return plan


def _with_prefix(value: Any, name: str) -> Any:
    """For the masks and lengths that its Fields ask for."""

    def renamed(field: Field) -> Field:
        return with_added_keys(field, {key: f"{name}.{key}" for key in added_keys({"": field})})

    return map_nested(value, Field, renamed) if isinstance(value, Field | Built) else value
