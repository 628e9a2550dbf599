"""Loader: a WebLoader that knows its length, its epoch and its position."""

import itertools
import time
from collections import deque
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import asdict
from typing import Any

import webdataset as wds

from loaders import compat
from loaders.adapters.accelerate import Skippable, telling_the_end
from loaders.adapters.lightning import Sampler
from loaders.adapters.torchdata import ALL_WORKERS
from loaders.batches import Batches, require_counted
from loaders.delivery.device import Destination, Device, OnDevice
from loaders.order.cursor import Cursor
from loaders.position import Position
from loaders.state.encoding import make_state, read_state
from loaders.state.saved import Saved
from loaders.stats import Delivered
from loaders.workers import Dropped, Feed
from wds_tools.units import require_integer

_BATCHING_OPTIONS = ("batch_size", "shuffle", "drop_last", "sampler", "batch_sampler")


class Loader(Skippable, wds.WebLoader):
    """A `webdataset.WebLoader` that has a length, epochs and a state. Each pass over it is the next epoch.

        loader = Loader(ShardDataset("latents", batch_size=4), device="cuda")
        loader.load_state_dict(checkpoint["loader"])
        for batch in loader:
            checkpoint["loader"] = loader.state_dict()

    Each Loader has its own position. A new one starts in the epoch that `set_epoch` or the dataset's last Loader left,
    or in the next if that one was finished.

    Args:
        dataset: A ShardDataset or a Mix.
        device: Where the batches' tensors go. For CUDA, each batch crosses the bus as one transfer.
        options: Those of torch's DataLoader, such as `num_workers`, but none for batching. Workers persist by default.
    """

    def __init__(self, dataset: Batches, *, device: Device | None = None, **options: Any) -> None:
        if not isinstance(dataset, Batches):
            raise ValueError(f"Loader takes a ShardDataset or a Mix, got a {type(dataset).__name__}.")
        for name in _BATCHING_OPTIONS:
            if options.pop(name, None):
                raise ValueError(f"Loader takes no {name}: the dataset makes whole batches. Configure it there.")
        if not options.get("in_order", True):
            raise ValueError("Loader needs in_order=True, or ranks and restarts would see different orders.")
        self._dataset = dataset
        self._schedule = dataset.schedule
        self._position = Position(dataset.schedule, dataset.epochs)
        self._destination = None if device is None else Destination(device)
        self.sampler = Sampler(self._schedule, self._position)

        # A stage or a collate function must see finished batches, which are then copied into a parcel.
        is_staged = len(dataset.pipeline) > 1 or options.get("collate_fn") is not None
        parcel_pool = None
        if self._destination and self._destination.takes_parcels and not is_staged:
            parcel_pool = self._destination.pool
        self._reads_parcels = parcel_pool is not None
        self._delivered = Delivered()
        self._feed = Feed(dataset, parcel_pool, options)
        wds.DataPipeline.__init__(self, self._feed.data_loader)

    def __len__(self) -> int:
        """Of the whole epoch that the next pass belongs to."""
        if compat.has_own_epochs(self):
            return int(self.nsamples)
        if stage := self.uncounted_stage():
            raise TypeError(f"The length is unknown after the stage {stage}.")
        if self._position.trainer_epoch:  # Lightning asks once, and takes that for every epoch
            return self._schedule.epoch_steps()
        return self._schedule.length(self._schedule.settled(self._position.next_start()))

    def uncounted_stage(self) -> str | None:
        """The stage, if any, after which the batches do not tell the position."""
        return compat.uncounted_stage(self._dataset) or compat.uncounted_stage(self, may_go_on=True)

    def with_epoch(self, nsamples: int = -1, nbatches: int = -1) -> "Loader":
        """Give each pass a fixed number of batches. A pass goes on where the last one stopped.

        Args:
            nsamples: That number, under webdataset's name for it.
            nbatches: The same. The larger of the two counts.
        """
        super().with_epoch(nsamples, nbatches)
        self.sampler = Sampler(self._schedule, self._position, has_own_epochs=True)
        return self

    def __bool__(self) -> bool:
        return True

    def set_epoch(self, epoch: int) -> None:
        """Choose the epoch of the next pass. A loaded position in that same epoch is kept.

        Args:
            epoch: Counted from 0.
        """
        require_integer("epoch", epoch, 0)
        self._position.set_epoch(int(epoch))

    def decode(self, *handlers: Any, **options: Any) -> Any:
        """webdataset's stage, for adopted members that arrive as bytes, such as images. It runs in the training
        process.

        Args:
            handlers: Image specifications such as "rgb", "pil" and "torchrgb8", or your own. Nothing is unpickled.
            options: webdataset's `only` and `handler`.
        """
        return self._dataset.decoding(self, *handlers, **options)

    def seek(self, batches: int) -> None:
        """Go on as if some batches had been delivered, without reading them.

        Args:
            batches: How many, counted on this rank from the start of epoch 0.
        """
        require_integer("batches", batches, 0)
        schedule = self._schedule
        epoch, steps = divmod(int(batches), schedule.epoch_steps())
        now = self._position.saved()
        cursor = schedule.advance(schedule.settled(now.cursor.at_epoch(epoch)), steps)
        self._position.load(Saved(cursor.unpinned(), now.next_weights))

    def state_dict(self) -> dict[str, Any]:
        """The position after the last batch delivered. It is JSON-safe, and the same on every rank."""
        require_counted(self.uncounted_stage())
        return make_state(self._schedule, self._position.saved())

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Make the next pass go on from a state, on any ranks and workers, and with batches of any size.

        Another dataset, split, recipe, `where`, `weights` or seed is refused. The recipe and `where` are compared by
        value, so a list equals an array with the same items. A recipe's functions are not compared, and neither are
        fields whose names begin with `_`. A state of version 1 is compared by the printed text of these settings.

        Args:
            state: What `state_dict` returned. One from an epoch's last step gives an empty pass first.
        """
        require_counted(self.uncounted_stage())
        cursor, next_weights, trainer_epoch = read_state(state, self._schedule)
        if state.get("share", ALL_WORKERS) != ALL_WORKERS:
            raise ValueError("This is one worker's state, from a StatefulDataLoader. Load it into one of those.")
        self._position.load(Saved(cursor.unpinned(), next_weights, trainer_epoch))

    def stats(self) -> dict[str, float]:
        """Plain numbers since the loader was made, with those of its workers.

        `batches` and `examples` count what was delivered, without fillers. `wait_seconds` is the time that the training
        thread spent getting batches. `bytes_read` counts stored tensors, with those that were read ahead. `requests`
        are those to a store, and `retries` those of them that were made again. `cache_hits` counts the tensors and
        blocks that came from a cache.
        """
        return asdict(self._delivered) | self._feed.counts.totals()

    def iterator1(self) -> Iterator[Any]:
        """One epoch, for webdataset's own methods."""
        return self._pass(None)

    def __iter__(self) -> Iterator[Any]:
        return self.iterate_onto(None)

    def iterate_onto(self, destination: Destination | None) -> Iterator[Any]:
        """What the last stage gives. With a `destination` it is moved, and only what is handed over counts."""
        if self.repetitions == 1:
            return telling_the_end(self._pass(destination), lambda count: self._position.has_finished)
        limit = self.nsamples if self.nsamples > 0 else None
        return telling_the_end(itertools.islice(self._repeated(destination), limit), lambda count: count == limit)

    def _repeated(self, destination: Destination | None) -> Iterator[Any]:
        empty_passes = 0  # in a row. A state from an epoch's last step gives one; more mean that a stage drops all.
        for _ in range(self.repetitions):
            empty_passes += 1
            for batch in self._pass(destination, goes_on=compat.has_own_epochs(self)):
                empty_passes = 0
                yield batch
                del batch
            if empty_passes > 1:
                return

    def _batches(self, start: Cursor, examples: deque[int]) -> Iterator[Any]:
        """One batch, or a Dropped, for each step, on this Loader's device."""
        items = self._feed.items(start, examples)
        if self._destination is None:
            return items
        if self._reads_parcels:
            return self._destination.deliver_parcels(items)
        return self._destination.deliver(items)

    def _pass(self, last_destination: Destination | None, *, goes_on: bool = False) -> Iterator[Any]:
        """It begins at the first batch that is asked for, as Lightning sets the epoch after making the iterator."""
        asked_at = time.perf_counter()
        for each in self._schedule.sources():
            each.agree_on_revision(is_for_a_pass=True)
        this_pass = self._position.begin_pass(goes_on=goes_on)
        taken = 0  # steps that this Loader's own stages have taken
        examples: deque[int] = deque()  # of each step that has been read, until it is delivered
        steps_counted = 0

        def source() -> Iterator[Any]:
            nonlocal taken
            for batch in self._batches(this_pass.start, examples):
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
                self._position.delivered(this_pass, done)
                for _ in range(done - steps_counted):
                    self._delivered.examples += examples.popleft()
                steps_counted = done
                self._delivered.batches += 1
                self._delivered.wait_seconds += time.perf_counter() - asked_at
                yield item
                del item
                asked_at = time.perf_counter()
        finally:
            self._position.leave_pass(this_pass)
        self._position.end_pass(this_pass)


def _through(stages: list[Any], source: Any) -> Iterator[Any]:
    """Without stages there is no pipeline, whose own loop would keep each batch until the next one has come."""
    return iter(wds.DataPipeline(source, *stages)) if stages else iter(source())


class _LoaderOnDevice(Skippable, OnDevice):
    """Frameworks find the Loader's epoch and state through it."""

    def __init__(self, loader: Loader, destination: Destination) -> None:
        super().__init__(loader, destination)
        self.dataset = loader.dataset
        self.sampler = loader.sampler
        self.set_epoch = loader.set_epoch
        self.seek = loader.seek
        if not loader.uncounted_stage():  # Lightning would call them if they were there
            self.state_dict = loader.state_dict
            self.load_state_dict = loader.load_state_dict

    def __iter__(self) -> Iterator[Any]:
        """The Loader moves them itself, or the batches that are copied ahead would count as delivered."""
        return iter(self._batches.iterate_onto(self._destination))


def to_device(batches: Iterable[Any], device: Device) -> Iterable[Any]:
    """The same batches with every tensor moved. On CUDA, three batches are read ahead and copied meanwhile.

    Nothing is read ahead of another library's loader that has a `state_dict`, which would count those batches.

    Args:
        batches: Any iterable, such as a stock loader.
        device: Such as "cuda".
    """
    if isinstance(batches, Loader):
        return _LoaderOnDevice(batches, Destination(device))
    return OnDevice(batches, Destination(device))
