"""What an order needs to know of each example: its bucket, its tokens and its weight. All come from the index."""

from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from loaders.examples.blocks import bytes_before_each
from loaders.examples.bucket_sizes import MainShapes
from loaders.order.codes import CHUNK, joint_codes, narrowed
from loaders.order.cursor import Batching
from loaders.order.weighted import MAX_TOTAL
from loaders.recipes.base import Examples, Index
from loaders.recipes.recipe import Recipe
from loaders.recipes.toolkit import NUMBER_TYPES
from wds_tools.units import some


class Buckets(NamedTuple):
    of_examples: np.ndarray
    batch_sizes: np.ndarray  # of each bucket


class OrderInputs:
    """Each is worked out when a batching first needs it."""

    def __init__(self, index: Index, examples: Examples, recipe: Recipe, weights_column: str | None) -> None:
        self._index = index
        self._recipe = recipe
        self._tokens: dict[bool, np.ndarray] = {}
        self.examples = examples
        self.count = len(examples)
        self.weights = self._read_weights(weights_column) if weights_column is not None and self.count else None

    @cached_property
    def _shape_codes(self) -> np.ndarray:
        return joint_codes(self.count, self._recipe.shapes(self._index, self.examples))

    @cached_property
    def main_shapes(self) -> MainShapes:
        return MainShapes(self._recipe, self._index, self.examples, self._shape_codes)

    def buckets(self, batching: Batching) -> Buckets:
        """Without `bucket`, all examples are in one."""
        if isinstance(batching.batch_size, tuple):
            return Buckets(*self.main_shapes.sized_buckets(batching.batch_size))
        codes = self._shape_codes if batching.bucket else np.zeros(self.count, np.int8)
        return Buckets(codes, np.full(int(codes.max()) + 1, batching.batch_size))

    def tokens(self, *, packed: bool) -> np.ndarray:
        if packed not in self._tokens:
            count = self._recipe.packed_tokens if packed else self._recipe.tokens
            self._tokens[packed] = narrowed(np.asarray(count(self._index, self.examples)).astype(np.int64, copy=False))
        return self._tokens[packed]

    def bytes_before_each(self, clips: np.ndarray) -> np.ndarray:
        return bytes_before_each(self._index.table, clips)

    def clip_of(self, example: Any) -> str:
        return self._index.table.ids(self.examples.clip[[example]])[0]

    def _read_weights(self, name: str) -> np.ndarray:
        table = self._index.table
        numeric = [column for column, kind in table.info.columns.items() if str(kind) in NUMBER_TYPES]
        if name not in numeric:
            raise ValueError(f"weights={name!r} is no column of numbers. Those are: {some(numeric, 40) or 'none'}.")
        weights = np.empty(self.count)
        for start in range(0, self.count, CHUNK):
            column = table.column(name, self.examples.clip[start : start + CHUNK])
            weights[start : start + CHUNK] = pc.fill_null(column.cast(pa.float64(), safe=False), np.nan)
        is_usable = (weights >= 0) & (weights < np.inf)
        if not is_usable.all():
            example = is_usable.argmin()
            (value,) = table.values(name, self.examples.clip[[example]])
            raise ValueError(
                f"weights={name!r} needs finite numbers from 0 up, but clip {self.clip_of(example)} has "
                f"{value}. Mend it with shardify add --replace, or leave such clips out with where."
            )
        if weights.sum() >= MAX_TOTAL:
            raise ValueError(
                f"weights={name!r} sums to {weights.sum():.3g}, and an epoch is limited to {MAX_TOTAL:,} examples. "
                "A weight is how often an example comes in an epoch, so scale them to about 1."
            )
        return weights
