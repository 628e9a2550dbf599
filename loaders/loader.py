"""Loader: a WebLoader that knows its length, its epoch and its position."""

import copy
from collections.abc import Iterable, Iterator, Mapping
from functools import partial
from typing import Any

import torch
import webdataset as wds
from torch.utils.data import IterableDataset

from loaders import compat
from loaders.batches import ALL_WORKERS, Batches
from loaders.delivery.device import Destination, Device, OnDevice
from loaders.feed import Dropped, Feed
from loaders.order.base import Cursor
from loaders.schedules.position import Position, TrainerEpoch
from loaders.schedules.state import count_in, cursor_in, make_state, next_weights_in, require_counted
from wds_tools.units import require_integer

_BATCHING_OPTIONS = ("batch_size", "shuffle", "drop_last", "sampler", "batch_sampler")


class _Sampler:
    """Frameworks tell a loader its epoch through `loader.sampler.set_epoch`."""

    def __init__(self, position: Position) -> None:
        self._position = position

    def set_epoch(self, epoch: int) -> None:
        require_integer("epoch", epoch, 0)
        if compat.is_told_by_lightning():
            self._position.follow_trainer(int(epoch))
        else:
            self._position.set_epoch(int(epoch))


class _AsDataset(IterableDataset[Any]):
    """A whole Loader, for a framework that wraps a loader's dataset in a DataLoader of its own."""

    def __init__(self, loader: Any) -> None:
        self._loader = loader

    def __iter__(self) -> Iterator[Any]:
        return iter(self._loader)

    def __len__(self) -> int:
        return len(self._loader)


def _unchanged(batch: Any) -> Any:
    return batch


class _Skippable:
    """What Accelerate's `skip_first_batches` asks of a loader, to build a DataLoader that passes its batches on."""

    batch_size = None
    drop_last = False
    prefetch_factor = None
    collate_fn = staticmethod(_unchanged)
    generator = torch.Generator()  # or that DataLoader would draw from the global one
    sampler: _Sampler
    _dataset: Batches

    @property
    def dataset(self) -> Any:
        # Accelerate would iterate the bare dataset, without the loader's workers, stages, device and position.
        if compat.is_asked_by_skip_first_batches():
            # Hugging Face's Trainer goes on to tell its epoch only to what Accelerate returns, which has no set_epoch.
            if (epoch := compat.epoch_of_transformers_trainer()) is not None:
                self.sampler.set_epoch(epoch)
            return _AsDataset(self)
        return self._dataset

    @dataset.setter
    def dataset(self, dataset: Batches) -> None:
        self._dataset = dataset


class Loader(_Skippable, wds.WebLoader):
    """Iterates a ShardDataset or a Mix, an epoch a pass. Takes DataLoader's options; workers persist by default."""

    def __init__(self, dataset: Batches, *, device: Device | None = None, **options: Any) -> None:
        if not isinstance(dataset, Batches):
            raise ValueError(f"Loader takes a ShardDataset or a Mix, got a {type(dataset).__name__}.")
        for name in _BATCHING_OPTIONS:
            if options.pop(name, None):
                raise ValueError(f"Loader takes no {name}: the dataset makes whole batches. Configure it there.")
        if not options.get("in_order", True):
            raise ValueError("Loader needs in_order=True, or ranks and restarts would see different orders.")
        self._dataset = dataset
        self._position = Position(dataset.shared_epoch)
        self._destination = None if device is None else Destination(device)
        self.sampler = _Sampler(self._position)

        # A stage or a collate function must see finished batches, which are then packed afterwards.
        is_staged = len(dataset.pipeline) > 1 or options.get("collate_fn") is not None
        parcel_pool = None
        if self._destination and self._destination.takes_parcels and not is_staged:
            parcel_pool = self._destination.pool
        self._reads_parcels = parcel_pool is not None
        self._feed = Feed(dataset, parcel_pool, options)
        wds.DataPipeline.__init__(self, self._feed.data_loader)

    def __len__(self) -> int:
        if stage := compat.uncounted_stage(self):
            raise TypeError(f"The length is unknown after the stage {stage}.")
        return len(self._dataset)

    def __bool__(self) -> bool:
        return True

    def set_epoch(self, epoch: int) -> None:
        """Choose the epoch of the next pass. A loaded position in that same epoch is kept."""
        require_integer("epoch", epoch, 0)
        self._position.set_epoch(int(epoch))

    def decode(self, *handlers: Any, **options: Any) -> Any:
        """As the dataset's, but in the training process."""
        return self._dataset.decoding(self, *handlers, **options)

    def seek(self, batches: int) -> None:
        """Go on as if `batches` had been delivered since the start of epoch 0."""
        require_integer("batches", batches, 0)
        schedule = self._dataset.schedule
        epoch, steps = divmod(int(batches), schedule.steps(Cursor()))
        start = self._position.cursor.at_epoch(epoch)
        self._position.load(schedule.advance(start, steps), self._position.next_weights)

    def state_dict(self) -> dict[str, Any]:
        """The position after the last batch delivered. It is JSON-safe, and the same on every rank."""
        require_counted(self._dataset, self)
        state = make_state(self._dataset.schedule, self._position.cursor, self._position.next_weights)
        if trainer_epoch := self._position.trainer_epoch:
            state |= {"trainer_epoch": trainer_epoch.number, "epoch_at_trainer_epoch": trainer_epoch.own}
        return state

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Make the next pass go on from `state`, on any number of ranks and workers."""
        require_counted(self._dataset, self)
        cursor = cursor_in(state, self._dataset.schedule)
        if state.get("share", ALL_WORKERS) != ALL_WORKERS:
            raise ValueError("This is one worker's state, from a StatefulDataLoader. Load it into one of those.")
        if not cursor.consumed:  # an epoch that has not begun need not stay on the revision of the one before
            cursor = cursor.at_epoch(cursor.epoch)
        trainer_epoch = None
        if "trainer_epoch" in state:
            trainer_epoch = TrainerEpoch(count_in(state, "trainer_epoch"), count_in(state, "epoch_at_trainer_epoch"))
        self._position.load(cursor, next_weights_in(state, self._dataset.schedule), trainer_epoch)

    def iterator1(self) -> Iterator[Any]:
        """One pass. webdataset calls it again for each repetition."""
        return self._pass(None)

    def __iter__(self) -> Iterator[Any]:
        if self.repetitions == 1:
            return self._pass(None)
        return iter(super().__iter__())

    def iterate_onto(self, destination: Destination) -> Iterator[Any]:
        """For `to_device`: what the last stage gives, moved, with only those items counted that are handed over."""
        moved = copy.copy(self)
        moved.iterator1 = partial(self._pass, destination)  # type: ignore[method-assign]
        return iter(wds.WebLoader.__iter__(moved))

    def _batches(self, start: Cursor) -> Iterator[Any]:
        """One batch, or a Dropped, for each step, on this Loader's device."""
        items = self._feed.items(start)
        if self._destination is None:
            return items
        if self._reads_parcels:
            return self._destination.deliver_parcels(items)
        return self._destination.deliver(items)

    def _pass(self, last_destination: Destination | None) -> Iterator[Any]:
        """It begins at the first batch that is asked for, as Lightning sets the epoch after making the iterator."""
        schedule = self._dataset.schedule
        start, ticket = self._position.begin_pass()
        order = schedule.order(start.revision)
        steps = order.steps(start)
        taken = 0  # steps that this Loader's own stages have taken

        def source() -> Iterator[Any]:
            nonlocal taken
            for batch in self._batches(start):
                taken += 1
                if not isinstance(batch, Dropped):
                    yield batch
                del batch  # or its memory would stay lent while the next one is read

        def with_steps_taken(item: Any) -> tuple[Any, int]:
            return item, taken

        items: Iterator[tuple[Any, int]] = map(with_steps_taken, _through(self.pipeline[1:], source))
        if last_destination:
            items = last_destination.deliver(items)
        try:
            for item, done in items:
                self._position.delivered(ticket, order.advance(start, done), is_last=done >= steps)
                yield item
                del item
        finally:
            self._position.leave_pass(ticket)
        self._position.end_pass(ticket)


def _through(stages: list[Any], source: Any) -> Iterator[Any]:
    """Without stages there is no pipeline, whose own loop would keep each batch until the next one has come."""
    return iter(wds.DataPipeline(source, *stages)) if stages else iter(source())


class _LoaderOnDevice(_Skippable, OnDevice):
    """Frameworks find the Loader's epoch and state through it."""

    def __init__(self, loader: Loader, destination: Destination) -> None:
        super().__init__(loader, destination)
        self.dataset = loader.dataset
        self.sampler = loader.sampler
        self.set_epoch = loader.set_epoch
        self.seek = loader.seek
        is_counted = not compat.uncounted_stage(loader) and not compat.uncounted_stage(loader.dataset)
        if is_counted:  # Lightning would call them if they were there
            self.state_dict = loader.state_dict
            self.load_state_dict = loader.load_state_dict

    def __iter__(self) -> Iterator[Any]:
        """The Loader moves them itself, or the batches that are copied ahead would count as delivered."""
        return iter(self._batches.iterate_onto(self._destination))


def to_device(batches: Iterable[Any], device: Device) -> Iterable[Any]:
    """`batches` with every tensor on `device`. On CUDA the next batches are copied while this one is in use."""
    if isinstance(batches, Loader):
        return _LoaderOnDevice(batches, Destination(device))
    return OnDevice(batches, Destination(device))
