"""The arguments of a ShardDataset that decide its batches, and which of them do not go together."""

import warnings
from collections.abc import Sequence
from dataclasses import dataclass

from loaders.recipes.base import Recipe
from loaders.schedules.bucket_sizes import SizeOfShape
from wds_tools.dataset.where import Condition
from wds_tools.units import require_integer

_MOST_LANES = 1 << 16
_SPELLINGS_OF_TRUE = ("true", "yes", "on", "1")


def lanes_for(shuffle: bool | str, lanes: int) -> int | None:
    """The value of `Settings.lanes` for these arguments."""
    require_integer("lanes", lanes, 1)
    if lanes > _MOST_LANES:
        raise ValueError(f"lanes can be {_MOST_LANES:,} at most, got {lanes}")
    if isinstance(shuffle, str) and shuffle.lower() not in ("blocks", "", *_SPELLINGS_OF_TRUE):
        raise ValueError(f'shuffle must be True, False or "blocks", got {shuffle!r}')
    return int(lanes) if str(shuffle).lower() == "blocks" else None


@dataclass(frozen=True, kw_only=True)
class Settings:
    split: str
    recipe: Recipe
    batch_size: int | SizeOfShape
    shuffle: bool
    lanes: int | None  # None unless shuffle="blocks"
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
        if self.lanes and not self.suits_blocks:
            raise ValueError(
                'shuffle="blocks" cannot be used with bucket, max_tokens, pack or weights, which choose examples '
                "from anywhere. Use shuffle=True, with a cache_dir if the store is slow."
            )
        if self.pack:
            self._check_packing()
        if self.max_tokens and self.batch_size == 1:
            warnings.warn("batch_size caps the count under max_tokens, and is 1. Raise it.", stacklevel=4)

    @property
    def suits_blocks(self) -> bool:
        return not self.bucket and self.max_tokens is None and self.weights is None

    def _check_packing(self) -> None:
        if not self.max_tokens:
            raise ValueError("pack=True needs max_tokens, the budget that each batch is to fill.")
        if self.bucket:
            raise ValueError("pack=True puts different shapes in one batch, so it cannot be used with bucket=True.")
        if self.even:
            raise ValueError("pack=True cannot be used with even=True, as a packed batch has no full size.")
