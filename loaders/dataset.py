"""ShardDataset: batches from one split of one dataset."""

import operator
import warnings
from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any

import numpy as np
import pyarrow as pa

from loaders.assembly import Assembly, Located, locate_together
from loaders.batches import Batches
from loaders.caches import DiskCache
from loaders.catalog import Catalog, Condition, Settings
from loaders.fields import Field
from loaders.order import PlainOrder
from loaders.position import Place
from loaders.prefetch import Limits, read_ahead
from loaders.ranks import Ranks
from loaders.reading import Reader
from loaders.recipes import default_recipe
from loaders.recipes.base import Recipe
from loaders.recipes.members import copy_bytes
from loaders.state import describe
from wds_tools.dataset import open_dataset
from wds_tools.errors import DataError
from wds_tools.format.tensors import parse_type
from wds_tools.storage import Location, StorageOptions
from wds_tools.table import Table
from wds_tools.units import parse_size, require_integer

_PLANNED_TOGETHER = 512  # examples


class ShardDataset(Batches):
    """Whole batches in a global shuffle. Give it to `Loader`, or to any loader with `batch_size=None`.

    docs/reference.md explains the arguments, and docs/training.md what is promised.
    """

    def __init__(
        self,
        location: Location,
        recipe: Recipe | None = None,
        *,
        split: str = "train",
        batch_size: int = 1,
        shuffle: bool = True,
        seed: int = 0,
        drop_last: bool = False,
        rank: int | None = None,
        world_size: int | None = None,
        bucket: bool = False,
        max_tokens: int | None = None,
        where: Sequence[Condition] | None = None,
        cache_dir: Location | None = None,
        cache_size: int | str | None = None,
        verify: bool = True,
        revision: int | None = None,
        storage_options: StorageOptions = None,
    ) -> None:
        super().__init__()
        require_integer("batch_size", batch_size, 1)
        require_integer("seed", seed, -(1 << 63))
        if max_tokens is not None:
            require_integer("max_tokens", max_tokens, 1)
            if batch_size == 1:
                warnings.warn("batch_size caps the count under max_tokens, and is 1. Raise it.", stacklevel=2)
        if recipe is not None and (isinstance(recipe, type) or not hasattr(recipe, "plan")):
            raise ValueError(f"recipe must be an object such as loaders.TensorRows(), got {recipe!r}")
        if cache_size is not None and cache_dir is None:
            raise ValueError("cache_size needs a cache_dir.")
        limit = None if cache_size is None else parse_size(cache_size)
        self._given_ranks = Ranks(rank, world_size)
        self._dataset = open_dataset(location, revision=revision, storage_options=storage_options, cache_dir=cache_dir)
        self._settings = Settings(
            split=split,
            recipe=default_recipe(self._dataset.layout) if recipe is None else recipe,
            batch_size=int(batch_size),
            shuffle=bool(shuffle),
            seed=int(seed),
            drop_last=bool(drop_last),
            bucket=bool(bucket),
            max_tokens=None if max_tokens is None else int(max_tokens),
            where=where,
        )
        disk = DiskCache.open(self._dataset.cache_dir, limit) if self._dataset.cache_dir else None
        self._reader = Reader(self._dataset, verify=verify, disk=disk)
        self._dataset.preload(split)
        self._catalogs = {0: Catalog(self._dataset, self._settings)}
        self._runs: dict[tuple[int, int], dict[str, Any]] = {}

    @property
    def num_examples(self) -> int:
        """Examples in an epoch, over all ranks."""
        return len(self._catalog(0).examples)

    def clips(self) -> Any:
        """An Arrow table of the split's clips: `clip`, `key`, `steps` and the metadata."""
        return self._catalog(0).index.table.clips()

    def examples(self) -> Any:
        """An Arrow table of the examples in the source's order: `key`, `clip`, `start`, `stop` and the metadata."""
        catalog = self._catalog(0)
        examples, clips = catalog.examples, self.clips().take(catalog.examples.clip)
        stops = catalog.index.table.steps(examples.clip) if examples.stop is None else examples.stop
        own = {"key": pa.array(catalog.keys(examples), pa.large_string()), "start": examples.starts(), "stop": stops}
        return pa.table(own | {name: clips[name] for name in clips.column_names if name not in own})

    def fetch(self, clip: str | int, **draws: Any) -> dict[str, Any]:
        """One example as a batch of one, by clip id or key. `draws` fix what is otherwise random, or recipe options."""
        return self._now(self._catalog(0).plan_one(str(clip), self._position.place.epoch, draws))

    def shared(self, table: str) -> "SharedTable":
        """A shared table: `len()`, and `[row]` as a dict of tensors and metadata."""
        return SharedTable(self, self._catalog(0).index.shared(table))

    def _now(self, plan: dict[str, Any]) -> dict[str, Any]:
        limits = Limits(threads=7 if self._reader.remote else 0, batches=1, tasks=1, size=1, caller_works=True)
        (batch,) = read_ahead([Located(plan, self._reader)], partial(Assembly, pool=self._pool.get()), limits)
        return batch

    def _catalog(self, revision: int) -> Catalog:
        if revision not in self._catalogs:
            self._catalogs[revision] = Catalog(self._dataset.at(revision), self._settings)
        return self._catalogs[revision]

    def _order(self, place: Place) -> PlainOrder:
        return self._catalog(place.revision).order(self._ranks()[1])

    def _steps_after(self, place: Place) -> int:
        return self._order(place).steps_after(place.consumed)

    def _advance(self, place: Place, steps: int) -> Place:
        return place._replace(consumed=self._order(place).advance(place.consumed, steps))

    def _plan(self, place: Place, step: int) -> Located:
        catalog, (rank, world_size) = self._catalog(place.revision), self._ranks()
        numbers, filler = catalog.order(world_size).batch(place.epoch, place.consumed, step, rank)
        return Located(catalog.plan(catalog.examples.take(numbers), place.epoch, filler=filler), self._reader)

    def _plans(self, place: Place, steps: range) -> Iterator[Located]:
        """For small examples, planning costs as much as reading, and little more for many batches than for one."""
        group = _PLANNED_TOGETHER // self._settings.batch_size
        # Not inherited: a subclass's plan may look at the batch as a whole.
        if not (group > 1 and self._reader.direct and vars(type(self._settings.recipe)).get("_plans_each_alone")):
            yield from super()._plans(place, steps)
            return
        for some in (steps[at : at + group] for at in range(0, len(steps), group)):
            yield from self._plan_together(place, some) or super()._plans(place, some)

    def _plan_together(self, place: Place, steps: range) -> list[Located] | None:
        catalog, (rank, world_size) = self._catalog(place.revision), self._ranks()
        batches = [catalog.order(world_size).batch(place.epoch, place.consumed, step, rank) for step in steps]
        numbers, fillers = zip(*batches, strict=True)
        if any(fillers):
            return None
        try:
            plan = catalog.plan(catalog.examples.take(np.concatenate(numbers)), place.epoch)
            return locate_together(plan, list(map(len, numbers)), self._reader)
        except (ValueError, DataError):  # it is raised again when the batch at fault has its turn
            return None

    def _run(self, revision: int) -> dict[str, Any]:
        settings, world_size = self._settings, self._ranks()[1]
        if (revision, world_size) not in self._runs:
            steps = "any"
            if settings.bucket or settings.max_tokens:
                size = f"global batch {settings.batch_size * world_size}"
                size += f", max_tokens {settings.max_tokens}, world_size {world_size}" * bool(settings.max_tokens)
                steps = f"bucket={settings.bucket}, drop_last={settings.drop_last}, {size}"
            self._runs[revision, world_size] = {
                "dataset": (self._dataset.manifest.at(revision) if revision else self._dataset).fingerprint,
                "split": settings.split,
                "recipe": describe(settings.recipe),
                "where": describe(settings.where or []),
                "seed": settings.seed,
                "shuffle": settings.shuffle,
                "steps": steps,
            }
        return self._runs[revision, world_size]

    def _revision(self) -> int:
        return self._dataset.revision

    def _ranks(self) -> tuple[int, int]:
        return self._given_ranks.resolve()

    def _is_remote(self) -> bool:
        return self._reader.remote

    def _is_shuffled(self) -> bool:
        return self._settings.shuffle


class SharedTable:
    def __init__(self, dataset: ShardDataset, table: Table) -> None:
        self._dataset, self._name = dataset, table.name

    @property
    def _table(self) -> Table:
        return self._dataset._dataset.table(self._name)

    def __len__(self) -> int:
        return len(self._table)

    def __iter__(self) -> Iterator[dict[str, Any]]:
        return map(self.__getitem__, range(len(self)))

    def __getitem__(self, row: int) -> dict[str, Any]:
        table, row = self._table, operator.index(row)
        if not -len(table) <= row < len(table):
            raise IndexError(f"{table.name} has {len(table):,} rows, so no row {row}.")
        rows, plan = np.array([row % len(table)]), {}
        for name in (name for name in table.tensors if table.has(name, rows)[0]):
            stored = table.stored(name)
            is_tensor = parse_type(stored.types.text(stored.code[table.first.item(rows[0])]))
            plan[name] = Field(table, rows, name, decode=None if is_tensor else copy_bytes)
        return table.meta(rows)[0] | {name: value[0] for name, value in self._dataset._now(plan).items()}
