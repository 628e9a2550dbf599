"""A `batch_size` function: finding each example's shape from the index, and asking the user's function about it."""

import pickle
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from loaders.order.codes import CHUNK, by_chunks, joint_codes
from loaders.order.draws import Draws
from loaders.planning.field import Field
from loaders.planning.nesting import flattened
from loaders.planning.stacking import Shape, example_shapes
from loaders.recipes.base import Examples, Index
from loaders.recipes.recipe import Recipe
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


class MainShapes:
    """The shape that the main tensor of each example has in a batch."""

    def __init__(self, recipe: Recipe, index: Index, examples: Examples, buckets: np.ndarray) -> None:
        table, clips = index.table, examples.clip
        main = recipe.main_tensor(index, clips)
        type_codes = table.stored(main).original_types.codes
        stored_types = by_chunks(lambda rows: type_codes[table.table_storing(main).first[rows]], clips)
        deciding = [buckets, stored_types, by_chunks(table.steps, clips), *examples.columns()[1:]]
        self._kinds = joint_codes(len(examples), deciding)
        models = _one_of_each(self._kinds)
        self._bucket_of_kind = buckets[models]

        shape_of_kind: dict[int, Shape] = {}
        for bucket in np.unique(self._bucket_of_kind):
            kinds = np.flatnonzero(self._bucket_of_kind == bucket)
            shapes = _main_shapes(recipe, index, examples.take(models[kinds]), main)
            shape_of_kind |= zip(kinds.tolist(), shapes, strict=True)
        self.distinct = sorted(set(shape_of_kind.values()))
        numbers = {shape: number for number, shape in enumerate(self.distinct)}
        self._shape_of_kind = np.array([numbers[shape_of_kind[kind]] for kind in range(len(models))])

    def sized_buckets(self, sizes: Sequence[int]) -> tuple[np.ndarray, np.ndarray]:
        """Each example's bucket, and each bucket's batch size, given a size for each of the `distinct` shapes.

        A bucket whose examples get several sizes is split.
        """
        size_of_kind = np.array(sizes, np.int64)[self._shape_of_kind]
        buckets = joint_codes(len(size_of_kind), [size_of_kind, self._bucket_of_kind])
        return buckets[self._kinds], size_of_kind[_one_of_each(buckets)]
