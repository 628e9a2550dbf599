"""The arguments of a ShardDataset that decide its batches, and which of them do not go together."""

import warnings
from collections.abc import Sequence
from dataclasses import dataclass

from loaders.recipes.base import Recipe
from loaders.schedules.bucket_sizes import SizeOfShape
from wds_tools.dataset.where import Condition


@dataclass(frozen=True, kw_only=True)
class Settings:
    split: str
    recipe: Recipe
    batch_size: int | SizeOfShape
    shuffle: bool
    seed: int
    drop_last: bool
    even: bool
    bucket: bool
    max_tokens: int | None
    pack: bool
    weights: str | None
    skip_bad: int
    where: Sequence[Condition] | None

    def __post_init__(self) -> None:
        if self.weights is not None and not isinstance(self.weights, str):
            raise ValueError(
                f"weights must name a metadata column, got a {type(self.weights).__name__}. "
                "Store them with: shardify add DATASET --columns FILE"
            )
        if isinstance(self.batch_size, SizeOfShape) and not self.bucket:
            raise ValueError("A batch_size function gives each bucket its size, so it needs bucket=True.")
        if self.weights is not None and self.max_tokens:
            raise ValueError(
                "weights cannot be used with max_tokens or pack, as epochs would differ in length. "
                "Use bucket=True with a batch_size function, or a Mix."
            )
        if self.pack:
            self._check_packing()
        if self.max_tokens and self.batch_size == 1:
            warnings.warn("batch_size caps the count under max_tokens, and is 1. Raise it.", stacklevel=4)

    def _check_packing(self) -> None:
        if not self.max_tokens:
            raise ValueError("pack=True needs max_tokens, the budget that each batch is to fill.")
        if self.bucket:
            raise ValueError("pack=True puts different shapes in one batch, so it cannot be used with bucket=True.")
        if self.even:
            raise ValueError("pack=True cannot be used with even=True, as a packed batch has no full size.")
