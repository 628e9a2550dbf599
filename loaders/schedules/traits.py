"""What an order needs to know of each example: its bucket, its tokens and its weight. All come from the index."""

from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from loaders.order.codes import CHUNK, joint_codes, narrowed
from loaders.order.weighted import MAX_TOTAL
from loaders.recipes.base import Examples, Index
from loaders.recipes.packing import packed_tokens
from loaders.recipes.parts import NUMBER_TYPES
from loaders.schedules.blocks import bytes_before_each
from loaders.schedules.bucket_sizes import SizeOfShape, sized_buckets
from loaders.schedules.settings import Settings
from wds_tools.units import some


class Traits:
    """An array that the settings do not need is None."""

    def __init__(self, index: Index, examples: Examples, settings: Settings) -> None:
        self._index = index
        self._examples = examples
        self._settings = settings
        self.count = len(examples)
        self.buckets: np.ndarray | None = None
        self.batch_sizes = np.empty(0, np.int64)  # of each bucket, or of all batches if there are no buckets
        self.tokens: np.ndarray | None = None
        self.weights: np.ndarray | None = None
        if not self.count:
            return
        if settings.bucket:
            self.buckets = joint_codes(self.count, self._ask_recipe("shapes", "bucket=True"))
        if isinstance(settings.batch_size, SizeOfShape):
            self._size_buckets(settings.batch_size)
        else:
            bucket_count = 1 if self.buckets is None else int(self.buckets.max()) + 1
            self.batch_sizes = np.full(bucket_count, settings.batch_size)
        if settings.max_tokens:
            self.tokens = narrowed(np.asarray(self._count_tokens()).astype(np.int64, copy=False))
        if settings.weights is not None:
            self.weights = self._read_weights(settings.weights)

    def bytes_before_each(self) -> np.ndarray:
        return bytes_before_each(self._index.table, self._examples.clip)

    def clip_of(self, example: Any) -> str:
        return self._index.table.ids(self._examples.clip[[example]])[0]

    def _ask_recipe(self, method: str, option: str) -> Any:
        recipe = self._settings.recipe
        if not hasattr(recipe, method):
            raise ValueError(f"{option} needs a recipe with a {method}() method; {recipe} has none.")
        return getattr(recipe, method)(self._index, self._examples)

    def bucket_of_each(self) -> np.ndarray:
        return np.zeros(self.count, np.int8) if self.buckets is None else self.buckets

    def _size_buckets(self, size_of: SizeOfShape) -> None:
        recipe = self._settings.recipe
        self.buckets, self.batch_sizes = sized_buckets(
            size_of, recipe, self._index, self._examples, self.bucket_of_each()
        )

    def _count_tokens(self) -> Any:
        if self._settings.pack:
            return packed_tokens(self._settings.recipe, self._index, self._examples)
        return self._ask_recipe("tokens", "max_tokens")

    def _read_weights(self, name: str) -> np.ndarray:
        table = self._index.table
        numeric = [column for column, kind in table.info.columns.items() if str(kind) in NUMBER_TYPES]
        if name not in numeric:
            raise ValueError(f"weights={name!r} is no column of numbers. Those are: {some(numeric, 40) or 'none'}.")
        weights = np.empty(self.count)
        for start in range(0, self.count, CHUNK):
            column = table.column(name, self._examples.clip[start : start + CHUNK])
            weights[start : start + CHUNK] = pc.fill_null(column.cast(pa.float64(), safe=False), np.nan)
        is_usable = (weights >= 0) & (weights < np.inf)
        if not is_usable.all():
            example = is_usable.argmin()
            (value,) = table.values(name, self._examples.clip[[example]])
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
