"""The schedule of one split of one dataset."""

from typing import Any

from loaders.delivery.jobs import make_job, run_here
from loaders.delivery.prefetch import limits_for, read_ahead
from loaders.order.base import Order, Selection
from loaders.planning.planner import plan_batch
from loaders.reading.file_reader import Reader
from loaders.schedules.base import Schedule
from loaders.schedules.catalog import Catalog, Settings
from loaders.schedules.ranks import GivenRanks, Rank
from loaders.schedules.released_spelling import spell_version_1
from loaders.schedules.spelling import spell, spell_where
from wds_tools.dataset.opened import Dataset


class SplitSchedule(Schedule):
    source_count = 1

    def __init__(self, dataset: Dataset, settings: Settings, ranks: GivenRanks, reader: Reader) -> None:
        super().__init__()
        self.dataset = dataset
        self.reader = reader
        self.is_shuffled = settings.shuffle
        self.is_remote = reader.remote
        self.revision = dataset.revision
        self._settings = settings
        self._ranks = ranks
        self._catalogs = {0: Catalog(dataset, settings)}
        self._spelled: dict[int, dict[str, str]] = {}

    def catalog(self, revision: int = 0) -> Catalog:
        if revision not in self._catalogs:
            self._catalogs[revision] = Catalog(self.dataset.at(revision), self._settings)
        return self._catalogs[revision]

    def rank(self) -> Rank:
        return self._ranks.resolve()

    def order(self, revision: int = 0) -> Order:
        return self.catalog(revision).order(self.rank().world_size)

    def recipe_plan(self, selection: Selection, revision: int) -> tuple[dict[str, Any], Reader]:
        return self.catalog(revision).plan(selection), self.reader

    def read_now(self, recipe_plan: dict[str, Any]) -> dict[str, Any]:
        """One batch, outside any order."""
        job = make_job(plan_batch(recipe_plan), self.reader, self.pool.get(), threads=1)
        if not self.is_remote:
            return dict(run_here(job))
        (batch,) = read_ahead([job], limits_for(remote=True, workers=0))
        return dict(batch)

    def description(self, revision: int, state_version: int) -> dict[str, Any]:
        return {
            "dataset": self.catalog(revision).fingerprint,
            "split": self._settings.split,
            **self._spelled_settings(state_version),
            "seed": self._settings.seed,
            "shuffle": self.is_shuffled,
            "steps": self._what_fixes_steps(),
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

    def _what_fixes_steps(self) -> str:
        """A plain order counts examples, so it goes on with steps of any size. A grouped one counts steps."""
        settings = self._settings
        if not settings.is_grouped:
            return "any"
        world_size = self.rank().world_size
        text = f"bucket={settings.bucket}, drop_last={settings.drop_last}"
        text += f", global batch {settings.batch_size * world_size}"
        if settings.max_tokens:
            text += f", max_tokens {settings.max_tokens}, world_size {world_size}"
        return text
