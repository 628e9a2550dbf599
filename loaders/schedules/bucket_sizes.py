"""A `batch_size` function: finding each example's shape from the index, and asking the user's function about it."""

import pickle
from collections.abc import Callable
from typing import Any

import numpy as np

from loaders.order.codes import CHUNK, by_chunks, joint_codes
from loaders.order.draws import Draws
from loaders.planning.field import Field
from loaders.planning.nesting import flattened
from loaders.planning.stacking import Shape, example_shapes
from loaders.recipes.base import Examples, Index, Recipe
from loaders.recipes.parts import main_tensor
from wds_tools.units import require_integer


class SizeOfShape:
    """It remembers the function's answers, so that spawned workers can do without a lambda, which does not pickle."""

    def __init__(self, function: Callable[[Shape], int]) -> None:
        self._function: Callable[[Shape], int] | None = function
        self._answers: dict[Shape, int] = {}

    def __getstate__(self) -> dict[str, Any]:
        try:
            pickle.dumps(self._function)
        except (pickle.PicklingError, AttributeError, TypeError):
            return self.__dict__ | {"_function": None}
        return self.__dict__

    def __call__(self, shape: Shape) -> int:
        if shape not in self._answers:
            if self._function is None:
                raise ValueError("This process needs the batch_size function. Define it at the top of a module.")
            size = self._function(shape)
            require_integer(f"batch_size({shape})", size, 1)
            self._answers[shape] = int(size)
        return self._answers[shape]


def _one_of_each(codes: np.ndarray) -> np.ndarray:
    """A row for each code."""
    rows = np.empty(int(codes.max()) + 1, np.int64)
    for start in range(0, len(codes), CHUNK):
        chunk = codes[start : start + CHUNK]
        rows[chunk] = start + np.arange(len(chunk))
    return rows


def _main_shapes(recipe: Recipe, index: Index, examples: Examples, main: str) -> list[Shape]:
    """The recipe is asked for a batch of them, so that its windows and its padding count."""
    plan = recipe.plan(index, examples, Draws(0, 0, examples.clip, examples.starts(), {}))
    fields = [value for value in flattened(plan).values() if isinstance(value, Field) and not value.decode]
    if not fields:
        raise ValueError(f"A batch_size function needs a tensor's shape, but {recipe} reads none. Use max_tokens.")
    return example_shapes(next((field for field in fields if field.tensor == main), fields[0]))


def sized_buckets(
    size_of: SizeOfShape, recipe: Recipe, index: Index, examples: Examples, buckets: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Each example's bucket, and each bucket's batch size. A bucket whose examples get several sizes is split."""
    table, clips = index.table, examples.clip
    main = recipe.main_tensor(index, clips) if hasattr(recipe, "main_tensor") else main_tensor(table, clips)
    stored_types = by_chunks(lambda rows: table.stored(main).types.codes[table.holder(main).first[rows]], clips)
    deciding = [buckets, stored_types, by_chunks(table.steps, clips), *examples.columns()[1:]]
    kinds = joint_codes(len(examples), deciding)

    models = _one_of_each(kinds)
    model_buckets = buckets[models]
    sizes = np.empty(len(models), np.int64)
    for bucket in np.unique(model_buckets):
        chosen = np.flatnonzero(model_buckets == bucket)
        sizes[chosen] = list(map(size_of, _main_shapes(recipe, index, examples.take(models[chosen]), main)))

    new_buckets = joint_codes(len(models), [sizes, model_buckets])
    return new_buckets[kinds], sizes[_one_of_each(new_buckets)]
