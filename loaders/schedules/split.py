"""The schedule of one split of one dataset."""

from collections.abc import Iterable, Iterator
from dataclasses import replace
from typing import Any

import numpy as np

from loaders import compat
from loaders.delivery.jobs import make_job, run_here
from loaders.delivery.prefetch import limits_for, read_ahead
from loaders.order.base import Order, Selection
from loaders.order.blocks import BlockOrder
from loaders.planning.planner import plan_batch
from loaders.reading.file_reader import DatasetReader, Reader
from loaders.reading.store_reader import StoreReader
from loaders.schedules.base import Schedule
from loaders.schedules.blocks import BlockFetching
from loaders.schedules.catalog import Catalog
from loaders.schedules.damage import Damage, Tally, find_damage
from loaders.schedules.ranks import GivenRanks, Rank, this_worker
from loaders.schedules.released_spelling import spell_version_1
from loaders.schedules.settings import Settings
from loaders.schedules.spelling import spell, spell_where
from wds_tools.dataset.opened import Dataset
from wds_tools.errors import DataError


class SplitSchedule(Schedule):
    def __init__(self, dataset: Dataset, settings: Settings, ranks: GivenRanks, reader: DatasetReader) -> None:
        super().__init__()
        self.dataset = dataset
        self.reader = reader
        self.is_shuffled = settings.shuffle
        self.is_remote = reader.remote
        self.revision = dataset.revision
        self._settings = settings
        self._ranks = ranks
        self._catalogs = {0: Catalog(dataset, settings)}
        self.has_members = self.catalog().index.is_adopted
        self._tally = Tally(settings.skip_bad)
        self._spelled: dict[int, dict[str, str]] = {}
        self._block_fetching = None
        if settings.lanes and isinstance(reader, StoreReader) and compat.has_memory_files():
            self._block_fetching = BlockFetching(reader)

    def catalog(self, revision: int = 0) -> Catalog:
        if revision not in self._catalogs:
            self._catalogs[revision] = Catalog(self.dataset.at(revision), self._settings)
        return self._catalogs[revision]

    def rank(self) -> Rank:
        return self._ranks.resolve()

    def order(self, revision: int = 0) -> Order:
        return self.catalog(revision).order(self.rank().world_size)

    def recipe_plan(self, selection: Selection, revision: int) -> tuple[dict[str, Any], Reader]:
        return self.catalog(revision).plan(selection), self._reader_for(selection, revision)

    def _reader_for(self, selection: Selection, revision: int) -> Reader:
        if self._block_fetching is None:
            return self.reader
        catalog = self.catalog(revision)
        rank = self.rank()
        order = catalog.order(rank.world_size)
        assert isinstance(order, BlockOrder)
        runs = order.runs_around(selection.numbers)
        table = catalog.index.table
        batch_size = len(selection.numbers)
        return self._block_fetching.reader(
            table, catalog.examples.clip, runs, epoch=selection.epoch, rank=rank.rank, batch_size=batch_size
        )

    def read_now(self, recipe_plan: dict[str, Any]) -> dict[str, Any]:
        """One batch, outside any order."""
        job = make_job(plan_batch(recipe_plan), self.reader, self.pool.get(), threads=1)
        if not self.is_remote:
            return dict(run_here(job))
        (batch,) = read_ahead([job], limits_for(remote=True, workers=0))
        return dict(batch)

    def read_each(self, recipe_plans: Iterable[dict[str, Any]]) -> Iterator[dict[str, Any]]:
        """Several batches, outside any order, read side by side."""
        limits = limits_for(remote=self.is_remote, workers=this_worker().workers)
        jobs = (make_job(plan_batch(plan), self.reader, self.pool.get(), threads=1) for plan in recipe_plans)
        return read_ahead(jobs, replace(limits, opening=()))

    def skips_damage(self, source: int) -> bool:
        return self._settings.skip_bad > 0

    def without_damage(self, selection: Selection, revision: int) -> tuple[Selection, tuple[Damage, ...]]:
        catalog = self.catalog(revision)

        def read(part: Selection) -> None:
            self.read_now(catalog.plan(part))

        def is_good(number: int) -> bool:
            alone = Selection(numbers=np.array([number]), filler=np.ones(1, bool), epoch=selection.epoch)
            return not find_damage(alone, read)

        reasons = find_damage(selection, read)
        if not reasons or catalog.stand_ins is None:
            return selection, ()
        keys = catalog.keys_of(selection)
        damages = tuple(
            Damage(selection.source, selection.epoch, int(selection.numbers[place]), keys[place], reason)
            for place, reason in reasons.items()
        )
        is_damaged = np.isin(np.arange(len(keys)), list(reasons))
        mended = catalog.stand_ins.mended(selection, is_damaged, is_good)
        if mended is None:
            raise DataError(f"{damages[0].key} is damaged, and so is each example tried instead. {damages[0].reason}")
        return mended, damages

    def report(self, damage: Damage) -> None:
        self._tally.report(damage, self.rank().rank)

    def description(self, revision: int, state_version: int) -> dict[str, Any]:
        return {
            "dataset": self.catalog(revision).fingerprint,
            "split": self._settings.split,
            **self._spelled_settings(state_version),
            "seed": self._settings.seed,
            "shuffle": self.is_shuffled,
            "steps": self.catalog(revision).ordering.what_fixes_steps(self.rank().world_size),
        }

    def _spelled_settings(self, state_version: int) -> dict[str, str]:
        """They are spelled once, as they may be long."""
        if state_version not in self._spelled:
            recipe = self._settings.recipe
            where = self._settings.where or []
            if state_version == 1:
                self._spelled[1] = {"recipe": spell_version_1(recipe), "where": spell_version_1(where)}
            else:
                self._spelled[state_version] = {"recipe": spell(recipe), "where": spell_where(where)}
        return self._spelled[state_version]
