"""How a Loader gets a pass's items: by itself, or from a torch DataLoader whose workers are told where to start."""

import sys
from collections import deque
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
from torch.utils.data import DataLoader, IterableDataset

from loaders import compat
from loaders.batches import Batches
from loaders.delivery.buffers import BufferPool
from loaders.examples.damage import Damage
from loaders.order.cursor import Cursor
from loaders.order.hashing import key_of
from loaders.pipeline import CountedBatch, read_pass, reported
from loaders.ranks import this_worker
from loaders.sharing import SharedValue
from loaders.state.description import describe
from loaders.stats import ReadCounts
from wds_tools.processes import PerProcess


class Dropped:
    """Stands in for a batch that a stage threw away, so that workers stay in step and the count stays right."""


def _collate(function: Callable[[Any], Any] | None, item: CountedBatch) -> CountedBatch:
    if function is None or isinstance(item.batch, Dropped):
        return item
    return CountedBatch(function(item.batch), item.examples, item.damages)


class _Passes(IterableDataset[Any]):
    """What the DataLoader iterates, in this process or in each worker: the dataset from the cursor that was posted."""

    def __init__(self, dataset: Batches, parcel_pool: PerProcess[BufferPool] | None, counts: ReadCounts) -> None:
        self.start: SharedValue[tuple[int, Cursor]] = SharedValue((0, Cursor()))  # and the pass's number
        self.abandoned = SharedValue(0)  # the number of the last pass that was left early
        self._has_had_a_pass = False
        self._dataset = dataset
        self._parcel_pool = parcel_pool
        self._counts = counts

    def __iter__(self) -> Iterator[CountedBatch]:
        # A new worker goes by what stood when it was started, however long it took to boot.
        number, cursor = self.start.get() if self._has_had_a_pass else self.start.last_seen
        if not this_worker().workers:
            return self._items(cursor, None)
        self._has_had_a_pass = True
        return self._items(cursor, lambda: self.abandoned.get() != number)

    def _items(self, start: Cursor, is_wanted: Callable[[], bool] | None) -> Iterator[CountedBatch]:
        schedule = self._dataset.schedule
        parcel_pool = self._parcel_pool.get() if self._parcel_pool else None
        counting = self._counts.of_this_process()

        def read(cursor: Cursor) -> Iterator[CountedBatch]:
            settled = cursor if cursor is start else schedule.settled(cursor)
            return read_pass(schedule, settled, parcel_pool=parcel_pool, is_wanted=is_wanted, counting=counting)

        return _staged(self._dataset, start, read) if self._dataset.has_stages else read(start)


def _staged(
    dataset: Batches, start: Cursor, read: Callable[[Cursor], Iterator[CountedBatch]]
) -> Iterator[CountedBatch]:
    """What is noted of each batch goes round the stages, to be counted in the order of delivery."""
    is_counted = not compat.uncounted_stage(dataset)
    examples: list[int] = []  # of each batch that the stages have taken since they last gave an item
    damages: list[Damage] = []

    def bare(item: CountedBatch) -> Any:
        examples.append(item.examples)
        damages.extend(item.damages)
        return item.batch

    for item in dataset.through_stages(start, lambda cursor: map(bare, read(cursor))):
        if is_counted:
            yield from (CountedBatch(Dropped(), count) for count in examples[:-1])
            del examples[:-1]
        item = CountedBatch(item, sum(examples), tuple(damages))
        examples.clear()
        damages.clear()
        yield item
        del item  # or its memory would stay lent while the next one is read
    if damages:  # a stage has thrown their batches away
        yield CountedBatch(Dropped(), 0, tuple(damages))


class Feed:
    """Gives one item, or a Dropped, for each step of a pass. With a `parcel_pool`, the items are parcels."""

    def __init__(self, dataset: Batches, parcel_pool: PerProcess[BufferPool] | None, options: dict[str, Any]) -> None:
        self._schedule = dataset.schedule
        self.counts = ReadCounts(options.get("num_workers") or 0)
        self._passes = _Passes(dataset, parcel_pool, self.counts)
        self._pass_count = 0
        self._needs_data_loader = any(options.values())
        self._workers_know: object = None
        options = {"persistent_workers": bool(options.get("num_workers"))} | options
        options["collate_fn"] = partial(_collate, options.get("collate_fn"))
        # DataLoader would draw its workers' seeds from the global generator, and so shift the user's own draws.
        self._own_generator = None
        if options.get("generator") is None:
            options["generator"] = self._own_generator = torch.Generator()
        self.data_loader = DataLoader(self._passes, batch_size=None, **options)

    def _prepare_workers(self, start: Cursor) -> None:
        rank = self._schedule.rank()
        if self._own_generator:
            seed = describe(self._schedule, start)["seed"]  # for a mix, it also has the seeds of its datasets
            is_on_older_revision = 0 < start.revision < self._schedule.sources()[0].revision
            place = (start.epoch, start.consumed, start.revision if is_on_older_revision else 0)
            self._own_generator.manual_seed(key_of("workers", seed, *place, rank.rank))
        # Workers that were started before the process group know neither of these.
        known = rank, [source.revision for source in self._schedule.sources()]
        if known != self._workers_know or compat.has_dead_worker(self.data_loader):
            compat.stop_workers(self.data_loader)
        self._workers_know = known

    def items(self, start: Cursor, examples: deque[int]) -> Iterator[Any]:
        """`examples` gains the count of each step, before its item is given."""

        def bare(item: CountedBatch) -> Any:
            examples.append(item.examples)
            return reported(self._schedule, item)

        is_exiting = sys.is_finalizing
        self.counts.make_own()
        self._pass_count += 1
        number = self._pass_count
        self._passes.start.set((number, start))
        if self._needs_data_loader:
            self._prepare_workers(start)
        items = iter(self.data_loader if self._needs_data_loader else self._passes)
        try:
            for item in map(bare, items):
                yield item
                del item
                if number != self._pass_count and self.data_loader.persistent_workers:
                    raise ValueError("Another pass over this Loader has begun and taken its workers. Use two Loaders.")
        except (Exception, KeyboardInterrupt):
            self._passes.abandoned.set(number)
            if number == self._pass_count:
                compat.stop_workers(self.data_loader)
            raise
        except GeneratorExit:
            if not is_exiting():  # when the workers are gone already, and so are the modules that this needs
                self._passes.abandoned.set(number)  # or stopping the workers would wait for their reads
            raise
