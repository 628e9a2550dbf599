"""The schedule of one split of one dataset."""

from collections import Counter
from collections.abc import Callable
from dataclasses import replace
from functools import cached_property

from loaders import compat
from loaders.adapters.process_group import RevisionAgreement, agree_before_forks
from loaders.examples.blocks import BlockFetching
from loaders.examples.catalog import Catalog
from loaders.examples.damage import Tally
from loaders.examples.legs import is_next_leg, order_of_last_leg, order_of_next_leg
from loaders.examples.ordering import order_name
from loaders.examples.settings import Settings
from loaders.order.base import Order
from loaders.order.cursor import Cursor, Leg
from loaders.ranks import GivenRanks, Rank
from loaders.reading.file_reader import DatasetReader, Reader
from loaders.reading.store_reader import StoreReader
from loaders.schedule import Schedule, Step
from loaders.state.canonical import canonical_text, canonical_where
from wds_tools.dataset.opened import Dataset


class SplitSchedule(Schedule):
    def __init__(self, dataset: Dataset, settings: Settings, ranks: GivenRanks, reader: DatasetReader) -> None:
        super().__init__()
        self.settings = settings
        self.ranks = ranks
        self.reader = reader
        self.is_shuffled = settings.shuffle
        self.is_remote = reader.remote
        self.tally = Tally(settings.skip_bad)
        self._newest = dataset
        self._revision = dataset.revision
        self._catalogs = {dataset.revision: Catalog(dataset, settings)}
        self._fingerprints: dict[int, str] = {}
        self._last_leg: tuple[Cursor, Order] | None = None
        self._catalogs[dataset.revision].check_settings()
        self._agreement = None
        if settings.follows_job and ranks.world_size != 1:
            self._agreement = RevisionAgreement(repr([dataset.store.url, settings.split, settings.seed]))
            agree_before_forks(self)

        self._block_fetching = None
        if settings.in_blocks and isinstance(reader, StoreReader) and compat.has_memory_files():
            self._block_fetching = BlockFetching(reader)

    def __getstate__(self) -> dict[str, object]:
        self.agree_on_revision(is_for_a_pass=compat.is_starting_a_process())
        return self.__dict__

    def __setstate__(self, state: dict[str, object]) -> None:
        self.__dict__ = state
        agree_before_forks(self)

    @property
    def revision(self) -> int:
        """The one that new epochs read. It is the one that was opened, unless the job's ranks agree on another."""
        self.agree_on_revision(is_for_a_pass=False)
        return self._revision

    def agree_on_revision(self, *, is_for_a_pass: bool) -> None:
        if self._agreement:
            self._revision = self._agreement.agreed(self._revision, is_for_a_pass=is_for_a_pass)

    def dataset(self, revision: int | None = None) -> Dataset:
        revision = revision or self.revision
        if revision > self._newest.revision:
            self._newest = self._newest.reopened()
        return self._newest if revision == self._newest.revision else self._newest.at(revision)

    def fingerprint(self, revision: int) -> str:
        revision = revision or self.revision
        if revision not in self._fingerprints:
            self._fingerprints[revision] = self.dataset(revision).fingerprint
        return self._fingerprints[revision]

    def catalog(self, revision: int | None = None) -> Catalog:
        revision = revision or self.revision
        if revision not in self._catalogs:
            self._catalogs[revision] = Catalog(self.dataset(revision), self.settings)
        return self._catalogs[revision]

    @cached_property
    def as_texts(self) -> dict[str, str]:
        """The recipe and `where`. They are spelled once, as they may be long."""
        return {"recipe": canonical_text(self.settings.recipe), "where": canonical_where(self.settings.where or [])}

    def sources(self) -> list["SplitSchedule"]:
        return [self]

    def first_cursor(self, met: Counter[str]) -> Cursor:
        if not self.is_in_a_mix:
            return Cursor()
        settings = self.settings
        batching = self._catalogs[min(self._catalogs)].batching(1)
        order = order_name(batching, is_weighted=settings.weights is not None)
        name = repr([self._newest.fingerprint, settings.split, self.as_texts, settings.seed, settings.shuffle, order])
        met[name] += 1
        return Cursor(variant=met[name] - 1)

    def settled(self, cursor: Cursor, world_size: int | None = None) -> Cursor:
        world_size = world_size or self.world_size()
        revision = self.revision if self.settings.takes_up_edits else cursor.revision or self.revision
        catalog = self.catalog(revision)
        wanted = catalog.batching(world_size)
        if not cursor.has_begun or cursor.batching is None:
            if not catalog.order(wanted, cursor.variant).steps.left(0):
                raise catalog.no_batches(wanted)
            return replace(cursor, revision=revision, batching=wanted)

        going_on = replace(wanted, rounds_weights=cursor.batching.rounds_weights)
        if revision == cursor.revision and going_on.goes_on_from(cursor.batching):
            return replace(cursor, batching=going_on)
        if not cursor.consumed:  # a leg that has delivered nothing leaves no trace
            return replace(cursor, revision=revision, batching=wanted)
        return self._after_leg(cursor, replace(cursor, consumed=0, revision=revision, batching=wanted))

    def _after_leg(self, cursor: Cursor, start: Cursor) -> Cursor:
        assert cursor.batching
        steps = self._order(cursor).steps
        left = steps.left(cursor.consumed)
        if not left:  # the epoch is over
            return cursor
        leg = Leg(
            revision=cursor.revision, batching=cursor.batching, consumed=cursor.consumed, steps=steps.left(0) - left
        )
        return replace(start, earlier_legs=(*cursor.earlier_legs, leg))

    def _order(self, cursor: Cursor) -> Order:
        assert cursor.batching
        if not cursor.earlier_legs:
            return self.catalog(cursor.revision).order(cursor.batching, cursor.variant)
        start = replace(cursor, consumed=0)
        last_leg = self._last_leg
        if last_leg is None or last_leg[0] != start:
            self.catalog(cursor.revision)  # which is kept, unlike those of earlier legs
            if last_leg and is_next_leg(start, last_leg[0]):
                order = order_of_next_leg(start, self.catalog(cursor.revision), last_leg[1])
            else:
                order = order_of_last_leg(start, self._passing_catalog)
            last_leg = self._last_leg = start, order
        return last_leg[1]

    def _passing_catalog(self, revision: int) -> Catalog:
        return self._catalogs.get(revision) or Catalog(self.dataset(revision), self.settings)

    def steps_left(self, cursor: Cursor) -> int:
        return self._order(cursor).steps.left(cursor.consumed)

    def length(self, cursor: Cursor) -> int:
        return sum(leg.steps for leg in cursor.earlier_legs) + self._order(cursor).steps.left(0)

    def advance(self, cursor: Cursor, steps: int) -> Cursor:
        return replace(cursor, consumed=self._order(cursor).steps.advance(cursor.consumed, steps))

    def epoch_steps(self, world_size: int | None = None) -> int:
        return self.length(self.settled(Cursor(), world_size))

    def moved(self, cursor: Cursor, steps: int, world_size: int) -> Cursor:
        left = self.steps_left(cursor)
        if 0 <= steps < left:
            return self.advance(cursor, steps)
        usual = self.epoch_steps(world_size)
        if steps >= 0:
            count = (cursor.epoch + 1) * usual + steps - left
        else:
            count = max(cursor.epoch * usual + self.length(cursor) - left + steps, 0)
        epoch, within = divmod(count, usual)
        return self.advance(self.settled(cursor.at_epoch(epoch), world_size), within)

    def steps_after(self, cursor: Cursor, rank: Rank) -> Callable[[int], Step]:
        catalog = self.catalog(cursor.revision)
        order = self._order(cursor)
        epoch = cursor.epoch

        def step_at(number: int) -> Step:
            share = order.steps.share(epoch, order.steps.advance(cursor.consumed, number), rank.rank)
            reader: Reader = self.reader
            if self._block_fetching:
                clips = catalog.examples.clip
                reader = self._block_fetching.reader(catalog.index.table, clips, order, epoch, share, rank.rank)
            return Step(self, catalog, order.select(epoch, share), reader)

        return step_at
