"""Recipe: every method that the loader may call, with its default. docs/extending.md has examples."""

from abc import ABC, abstractmethod
from typing import Any, Protocol

import numpy as np

from loaders.order.draws import Draws
from loaders.recipes import toolkit
from loaders.recipes.base import Examples, Index


class AnyRecipe(Protocol):
    """The least that a class needs. It may also have any of Recipe's other methods, without inheriting them."""

    def examples(self, index: Index, clips: np.ndarray) -> Examples: ...

    def plan(self, index: Index, examples: Examples, draw: Draws) -> dict[str, Any]: ...


class Recipe(ABC):
    # True if every Field, array and list of a plan has a row for each example, which depends on that example alone.
    # The loader then asks for the plan of many batches at once, which is several times quicker.
    """Says which examples there are, and describes a batch. docs/extending.md has an example.

    Only `examples` and `plan` are needed, and a class that has them need not inherit from this. A frozen dataclass is
    best: its fields identify it in a state, and `fetch` can override them. Set `plans_by_example = True` if each row of
    a plan depends on its own example alone; `plan` is then given many batches at once, which is quicker.

    The methods are given these:

    - `index.table` and `index.shared(name)` have `len()`, `tensors`, `ids(rows)`, `steps(rows)`, `lengths(tensor,
      rows)`, `values(column, rows)` and `meta(rows)`.
    - `clips` is an array of rows of `index.table`, and `examples` is an `Examples`.
    - `draw.uniform(name)` and `draw.below(name, counts)` give a value for each example. `draw.given(name)` is what
      `fetch` was passed, or None, and `draw.given_each(name)` is the same as a list with a value for each example.
    """

    plans_by_example = False

    def __init_subclass__(cls) -> None:
        """A class that changes its plan must say so again."""
        if vars(cls).keys() & {"plan", "packed_plan"} and "plans_by_example" not in vars(cls):
            cls.plans_by_example = False

    @abstractmethod
    def examples(self, index: Index, clips: np.ndarray) -> Examples:
        """The examples that these rows of the split give."""

    @abstractmethod
    def plan(self, index: Index, examples: Examples, draw: Draws) -> dict[str, Any]:
        """One batch: a Field for each stored tensor, and arrays or lists for the rest. Does no I/O."""

    def shapes(self, index: Index, examples: Examples) -> list[np.ndarray]:
        """For `bucket=True`: arrays that are all equal for two examples if those can share a batch."""
        raise ValueError(f"bucket=True needs a recipe with a shapes() method; {self} has none.")

    def tokens(self, index: Index, examples: Examples) -> np.ndarray:
        """For `max_tokens`: each example's count."""
        raise ValueError(f"max_tokens and pack need a recipe with a tokens() method; {self} has none.")

    def packed_tokens(self, index: Index, examples: Examples) -> np.ndarray:
        """For `pack=True`, if `tokens` counts padding."""
        return self.tokens(index, examples)

    def packed_plan(self, index: Index, examples: Examples, draw: Draws) -> dict[str, Any]:
        """For `pack=True`. Each of its Fields becomes a list without padding."""
        return self.plan(index, examples, draw)

    def main_tensor(self, index: Index, clips: np.ndarray) -> str:
        """The tensor whose shape a `batch_size` function is given."""
        return toolkit.main_tensor(index.table, clips)

    def check_batch_size(self, batch_size: int) -> None:
        """Raise a ValueError for a size that the recipe cannot make."""
        return

    def with_parts(self) -> "Recipe":
        """What the loader uses in its place, if parts were added to it."""
        return self

    @property
    def has_batch_axis(self) -> bool:
        """Whether its Built values have one, which `as_map()` then takes off."""
        return True


class _Completed(Recipe):
    """A plain class's methods, and the defaults for those that it lacks."""

    def __init__(self, plain: AnyRecipe) -> None:
        self._plain = plain
        for name in vars(Recipe).keys() & dir(plain):
            if not name.startswith("_") and name not in ("has_batch_axis", "with_parts", "plans_by_example"):
                setattr(self, name, getattr(plain, name))

    def __reduce__(self) -> tuple[Any, ...]:
        return _Completed, (self._plain,)

    def __str__(self) -> str:
        return str(self._plain)

    def examples(self, index: Index, clips: np.ndarray) -> Examples:
        return self._plain.examples(index, clips)

    def plan(self, index: Index, examples: Examples, draw: Draws) -> dict[str, Any]:
        return self._plain.plan(index, examples, draw)

    @property
    def has_batch_axis(self) -> bool:
        return getattr(self._plain, "has_batch_axis", True)


def completed(recipe: AnyRecipe) -> Recipe:
    if isinstance(recipe, type) or "plan" not in dir(recipe):
        raise ValueError(f"recipe must be an object such as loaders.TensorRows(), got {recipe!r}")
    return recipe.with_parts() if isinstance(recipe, Recipe) else _Completed(recipe)
