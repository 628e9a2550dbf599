"""Loader: a WebLoader that knows its length, its epoch and its position."""

import copy
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
import webdataset as wds
from torch.utils.data import IterableDataset

from loaders.batches import Batches, worker_share
from loaders.device import Device, check_device, finishes_batches, on_device
from loaders.hashing import key_of
from loaders.position import Board, Place
from loaders.state import require_counted, uncounted_stage
from wds_tools.units import require_integer


class _Dropped:
    """Stands in for a batch that a stage threw away, so that workers stay in step and the count stays right."""


class _Collate:
    def __init__(self, function: Callable[[Any], Any] | None) -> None:
        self._function = function

    def __call__(self, item: Any) -> Any:
        return item if self._function is None or isinstance(item, _Dropped) else self._function(item)


class _Feed(IterableDataset[Any]):
    """What the DataLoader iterates: the dataset, from the place that the Loader has posted."""

    def __init__(self, dataset: Batches, *, unfinished: bool) -> None:
        self.dataset, self.start, self._unfinished = dataset, Board(len(Place._fields)), unfinished

    def __iter__(self) -> Iterator[Any]:
        place = Place(*(self.start.at_pass_start() if worker_share()[1] else self.start.current()))
        return self._items(place)

    def _items(self, start: Place) -> Iterator[Any]:
        counted, owed = not uncounted_stage(self.dataset), 0

        def count(batch: Any) -> Any:
            nonlocal owed
            owed += counted
            return batch

        for item in self.dataset._staged(
            start, lambda place: map(count, self.dataset._read(place, unfinished=self._unfinished))
        ):
            yield from (_Dropped() for _ in range(owed - 1))
            owed = 0
            yield item
            del item


class Loader(wds.WebLoader):
    """Iterates a ShardDataset or a Mix, an epoch a pass. Takes DataLoader's options; workers persist by default."""

    def __init__(self, dataset: Batches, *, device: Device | None = None, **options: Any) -> None:
        if not isinstance(dataset, Batches):
            raise ValueError(f"Loader takes a ShardDataset or a Mix, got a {type(dataset).__name__}.")
        for name in ("batch_size", "shuffle", "drop_last", "sampler", "batch_sampler"):
            if options.pop(name, None):
                raise ValueError(f"Loader takes no {name}: the dataset makes whole batches. Configure it there.")
        if not options.get("in_order", True):
            raise ValueError("Loader needs in_order=True, or ranks and restarts would see different orders.")
        self.dataset, self._device = dataset, None if device is None else check_device(device)
        collate = options.pop("collate_fn", None)
        staged = len(dataset.pipeline) > 1 or collate is not None
        self._feed = _Feed(dataset, unfinished=bool(self._device and finishes_batches(self._device)) and not staged)
        # DataLoader would draw its workers' seeds from the global generator, and so shift the user's own draws.
        self._seeds = None if options.get("generator") else torch.Generator()
        options |= {"generator": self._seeds} if self._seeds else {}
        options.setdefault("persistent_workers", bool(options.get("num_workers")))
        super().__init__(self._feed, batch_size=None, collate_fn=_Collate(collate), **options)
        self._running = [0]

    def __len__(self) -> int:
        if stage := uncounted_stage(self):
            raise TypeError(f"The length is unknown after the stage {stage}.")
        return len(self.dataset)

    def __bool__(self) -> bool:
        return True

    def set_epoch(self, epoch: int) -> None:
        """Choose the epoch of the next pass. A loaded position in that same epoch is kept."""
        self.dataset.set_epoch(epoch)

    def seek(self, batches: int) -> None:
        """Go on as if `batches` had been delivered since the start of epoch 0."""
        require_integer("batches", batches, 0)
        epoch, steps = divmod(int(batches), self.dataset._steps_after(Place()))
        self.dataset._position.go_to(self.dataset._advance(Place(epoch), steps), resume=True)

    def state_dict(self) -> dict[str, Any]:
        """The position after the last batch delivered. It is JSON-safe, and the same on every rank."""
        require_counted(self.dataset, self)
        return self.dataset._state_at(self.dataset._position.place)

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Make the next pass go on from `state`, on any number of ranks and workers."""
        require_counted(self.dataset, self)
        place = self.dataset._place_of(state)
        if state.get("share", "all") != "all":
            raise ValueError("This is one worker's state, from a StatefulDataLoader. Load it into one of those.")
        # An epoch that has not begun need not stay on the revision of the one before.
        self.dataset._position.go_to(place if place.consumed else Place(place.epoch), resume=True)

    def iterator1(self) -> Iterator[Any]:
        return self._pass(None)

    def __iter__(self) -> Iterator[Any]:
        return self._pass(None) if self.repetitions == 1 else iter(super().__iter__())

    def _iterate_onto(self, device: torch.device) -> Iterator[Any]:
        moved = copy.copy(self)
        moved.iterator1 = lambda: self._pass(device)  # type: ignore[method-assign]
        return iter(wds.WebLoader.__iter__(moved))

    def _pass(self, last_device: torch.device | None) -> Iterator[Any]:
        dataset, position = self.dataset, self.dataset._position
        start = position.begin_pass()
        this, steps, pulled = position.passes, dataset._steps_after(start), 0

        def source() -> Iterator[Any]:
            nonlocal pulled
            batches = self._batches(start)
            for batch in on_device(batches, self._device) if self._device else batches:
                pulled += 1
                if not isinstance(batch, _Dropped):
                    yield batch
                del batch

        items = map(lambda item: (item, pulled), wds.DataPipeline(source, *self.pipeline[1:]))  # noqa: C417
        for item, count in on_device(items, last_device) if last_device else items:
            if position.passes == this:  # or set_epoch or a loaded state has spoken since
                position.place, position.finished = dataset._advance(start, count), count >= steps
            yield item
            del item
        if position.passes == this:
            position.go_to(Place(start.epoch + 1), resume=False)

    def _batches(self, start: Place) -> Iterator[Any]:
        loader, running = self.pipeline[0], self._running
        this = running[0] = running[0] + 1
        self._feed.start.post(*start)
        if self._seeds:
            self._seeds.manual_seed(key_of("workers", self.dataset._run(0)["seed"], *start, self.dataset._ranks()[0]))
        if not all(worker.is_alive() for worker in getattr(loader._iterator, "_workers", ())):
            _stop_workers(loader)
        try:
            for batch in loader:
                yield batch
                del batch
                if running[0] != this and loader.persistent_workers:
                    raise ValueError("Another pass over this Loader has begun and taken its workers. Use two Loaders.")
        except (Exception, KeyboardInterrupt):
            if running[0] == this:
                _stop_workers(loader)
            raise


def _stop_workers(loader: Any) -> None:
    """The next pass starts new ones. Left to the garbage collector, stopping takes five seconds a worker."""
    iterator, loader._iterator = loader._iterator, None
    if hasattr(iterator, "_shutdown_workers"):
        iterator._shutdown_workers()
