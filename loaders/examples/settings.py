"""The arguments of a ShardDataset that decide its batches, and which of them do not go together."""

import warnings
from collections.abc import Sequence
from dataclasses import dataclass

from loaders.examples.bucket_sizes import SizeOfShape
from loaders.recipes.recipe import AnyRecipe
from wds_tools.dataset.where import Condition
from wds_tools.units import require_integer

_MOST_LANES = 1 << 16
_USUAL_LANES = 64


@dataclass(frozen=True, kw_only=True)
class Settings:
    split: str
    recipe: AnyRecipe
    batch_size: int | SizeOfShape
    shuffle: bool
    in_blocks: bool
    lanes: int | None  # None leaves it to the world size
    seed: int
    drop_last: bool
    even: bool
    bucket: bool
    max_tokens: int | None
    pack: bool
    weights: str | None
    skip_bad: int
    where: Sequence[Condition] | None
    follows_job: bool  # whether its revision is whichever the job's ranks agree on
    takes_up_edits: bool  # in mid-epoch

    def __post_init__(self) -> None:
        if self.weights is not None and not isinstance(self.weights, str):
            raise ValueError(
                f"weights must name a metadata column, got a {type(self.weights).__name__}. "
                "Store them with: shardify add DATASET --columns FILE"
            )
        if isinstance(self.batch_size, SizeOfShape) and not self.bucket:
            raise ValueError("A batch_size function gives each bucket its size, so it needs bucket=True.")
        if self.lanes is not None:
            require_integer("lanes", self.lanes, 1)
            if self.lanes > _MOST_LANES:
                raise ValueError(f"lanes can be {_MOST_LANES:,} at most, got {self.lanes}")
        if self.in_blocks and not self.suits_blocks:
            raise ValueError(
                'shuffle="blocks" cannot be used with max_tokens, pack or weights, which choose examples from '
                "anywhere. Use shuffle=True, with a cache_dir if the store is slow."
            )
        if self.pack:
            self._check_packing()
        if self.max_tokens and self.batch_size == 1:
            warnings.warn("batch_size caps the count under max_tokens, and is 1. Raise it.", stacklevel=4)

    @property
    def suits_blocks(self) -> bool:
        return self.max_tokens is None and self.weights is None

    def lanes_for(self, world_size: int) -> int | None:
        if not self.in_blocks:
            return None
        lanes = int(self.lanes or _USUAL_LANES)
        enough = lanes + -lanes % world_size
        if self.lanes and enough != lanes:
            raise ValueError(
                f'shuffle="blocks" gives each rank whole lanes, but lanes={lanes} cannot be divided between '
                f"{world_size} ranks. Pass lanes={enough}, or leave it out."
            )
        return enough

    def _check_packing(self) -> None:
        if not self.max_tokens:
            raise ValueError("pack=True needs max_tokens, the budget that each batch is to fill.")
        if self.bucket:
            raise ValueError("pack=True puts different shapes in one batch, so it cannot be used with bucket=True.")
        if self.even:
            raise ValueError("pack=True cannot be used with even=True, as a packed batch has no full size.")
