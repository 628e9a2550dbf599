"""The torch DataLoader inside a Loader: telling its workers where a pass starts, and when it is abandoned."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
from torch.utils.data import DataLoader, IterableDataset

from loaders import compat
from loaders.batches import Batches
from loaders.delivery.buffers import BufferPool
from loaders.order.base import Cursor
from loaders.order.hashing import key_of
from loaders.schedules.damage import Damage, Mended
from loaders.schedules.ranks import this_worker
from loaders.schedules.shared_numbers import SharedCursor, SharedNumbers
from loaders.schedules.state import STATE_VERSION
from wds_tools.processes import PerProcess


class Dropped:
    """Stands in for a batch that a stage threw away, so that workers stay in step and the count stays right."""


def _collate(function: Callable[[Any], Any] | None, item: Any) -> Any:
    if function is None or isinstance(item, Dropped):
        return item
    if isinstance(item, Mended):
        return Mended(_collate(function, item.batch), item.damages)
    return function(item)


class _Passes(IterableDataset[Any]):
    """What the DataLoader iterates, in this process or in each worker: the dataset from the cursor that was posted."""

    def __init__(self, dataset: Batches, parcel_pool: PerProcess[BufferPool] | None) -> None:
        self.start = SharedCursor(dataset.shared_epoch.weight_count)
        self.abandoned = SharedNumbers(1)  # the number of the last pass that was left early
        self._dataset = dataset
        self._parcel_pool = parcel_pool

    def __iter__(self) -> Iterator[Any]:
        if not this_worker().workers:
            _, cursor = self.start.current()
            return self._items(cursor, None)
        number, cursor = self.start.at_pass_start()
        return self._items(cursor, lambda: self.abandoned.current() != [number])

    def _items(self, start: Cursor, is_wanted: Callable[[], bool] | None) -> Iterator[Any]:
        is_counted = not compat.uncounted_stage(self._dataset)
        parcel_pool = self._parcel_pool.get() if self._parcel_pool else None
        taken = 0  # by the stages, since they last gave an item
        damages: list[Damage] = []  # of those batches. They go round the stages, to be counted in the order of delivery

        def count(batch: Any) -> Any:
            nonlocal taken
            taken += 1
            if isinstance(batch, Mended):
                damages.extend(batch.damages)
                return batch.batch
            return batch

        def read(cursor: Cursor) -> Iterator[Any]:
            return map(count, self._dataset.schedule.batches(cursor, parcel_pool=parcel_pool, is_wanted=is_wanted))

        for item in self._dataset.through_stages(start, read):
            if is_counted:
                yield from (Dropped() for _ in range(taken - 1))
            taken = 0
            if damages:
                item = Mended(item, tuple(damages))
                damages.clear()
            yield item
            del item  # or its memory would stay lent while the next one is read
        if damages:  # a stage has thrown their batches away
            yield Mended(Dropped(), tuple(damages))


class Feed:
    """Gives one item, or a Dropped, for each step of a pass. With a `parcel_pool`, the items are parcels."""

    def __init__(self, dataset: Batches, parcel_pool: PerProcess[BufferPool] | None, options: dict[str, Any]) -> None:
        self._schedule = dataset.schedule
        self._passes = _Passes(dataset, parcel_pool)
        self._pass_count = 0
        options = {"persistent_workers": bool(options.get("num_workers"))} | options
        options["collate_fn"] = partial(_collate, options.get("collate_fn"))
        # DataLoader would draw its workers' seeds from the global generator, and so shift the user's own draws.
        self._own_generator = None
        if options.get("generator") is None:
            options["generator"] = self._own_generator = torch.Generator()
        self.data_loader = DataLoader(self._passes, batch_size=None, **options)

    def _seed(self) -> int | str:
        """For a mix, it also has the seeds of its datasets."""
        seed: int | str = self._schedule.description(0, STATE_VERSION)["seed"]
        return seed

    def items(self, start: Cursor) -> Iterator[Any]:
        self._pass_count += 1
        number = self._pass_count
        self._passes.start.post(number, start)
        self._passes.abandoned.post(*self._passes.abandoned.current())  # makes it this process's own, after a fork
        if self._own_generator:
            place = (start.epoch, start.consumed, start.revision)
            seed = key_of("workers", self._seed(), *place, self._schedule.rank().rank)
            self._own_generator.manual_seed(seed)
        if compat.has_dead_worker(self.data_loader):
            compat.stop_workers(self.data_loader)

        items = iter(self.data_loader)
        try:
            for item in map(self._schedule.reported, items):
                yield item
                del item
                if number != self._pass_count and self.data_loader.persistent_workers:
                    raise ValueError("Another pass over this Loader has begun and taken its workers. Use two Loaders.")
        except (Exception, KeyboardInterrupt):
            self._passes.abandoned.reply(number)
            if number == self._pass_count:
                compat.stop_workers(self.data_loader)
            raise
        except GeneratorExit:
            self._passes.abandoned.reply(number)  # or stopping the workers would wait for their reads
            raise
