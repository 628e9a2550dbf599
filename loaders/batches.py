"""What ShardDataset and Mix have in common: webdataset's stages, and being iterated by a loader that is not ours."""

import itertools
import warnings
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import webdataset as wds

from loaders import compat
from loaders.decoding_stage import BatchDecoder
from loaders.order.base import Cursor
from loaders.schedules.base import Schedule
from loaders.schedules.position import NextWeights
from loaders.schedules.ranks import this_worker
from loaders.schedules.shared_epoch import SharedEpoch
from loaders.schedules.state import count_in, cursor_in, make_state, next_weights_in, require_counted, require_same
from wds_tools.units import require_integer

ALL_WORKERS = "all"  # the `share` of a state that is not just one worker's
_WEIGHTS_UNDER_TORCHDATA = "StatefulDataLoader cannot resume this Mix exactly after set_weights. Use loaders.Loader."


@dataclass
class _WorkerProgress:
    """How far this process has come under a stock loader. Only torchdata's StatefulDataLoader asks."""

    start: Cursor | None = None
    yielded: int = 0
    was_loaded: bool = False

    def restart(self, start: Cursor | None) -> None:
        self.start = start
        self.yielded = 0
        self.was_loaded = False


class Batches(wds.DataPipeline, wds.compat.FluidInterface):
    """The copies that webdataset's stages make of it share its schedule and its epoch."""

    def __init__(self, schedule: Schedule) -> None:
        super().__init__()
        self.pipeline = [None]  # stands for the source, which depends on who iterates
        self.schedule = schedule
        self.shared_epoch = SharedEpoch(schedule.turns)
        self._progress = _WorkerProgress()

    def __len__(self) -> int:
        """Batches in an epoch, the same on every rank."""
        if stage := compat.uncounted_stage(self):
            raise TypeError(f"The length is unknown after the stage {stage}.")
        return self.schedule.steps(Cursor())

    def __bool__(self) -> bool:
        return True

    def decode(self, *handlers: Any, **options: Any) -> Any:
        """webdataset's stage, for the members of adopted tars that arrive as bytes, such as images."""
        return self.decoding(self, *handlers, **options)

    def decoding(
        self,
        pipeline: Any,
        *handlers: Any,
        only: Any = None,
        partial: bool = True,
        handler: Any = wds.reraise_exception,
    ) -> Any:
        """`pipeline`, which gives this dataset's batches, with a stage that decodes them. It is always `partial`."""
        if not any(source.has_members for source in self.schedule.sources()):
            raise ValueError(
                "decode() is not needed here: tensors and metadata arrive decoded. For anything more, use "
                ".map(function), which is called with each batch."
            )
        return pipeline.map(BatchDecoder(handlers, only), handler=handler)

    def set_epoch(self, epoch: int) -> None:
        """Choose the epoch of the next pass, for every loader of this dataset. It reaches running workers too."""
        require_integer("epoch", epoch, 0)
        self.shared_epoch.announce(int(epoch))
        progress = self._progress
        keeps_loaded_position = progress.was_loaded and progress.start and progress.start.epoch == epoch
        if not keeps_loaded_position:
            progress.restart(None)

    def through_stages(self, start: Cursor, read: Callable[[Cursor], Iterator[Any]]) -> Iterator[Any]:
        """`read(start)` with this dataset's stages applied. If they repeat it, each round is the next epoch."""
        if len(self.pipeline) == 1 and self.repetitions == 1:
            return read(start)
        later_epochs = map(start.at_epoch, itertools.count(start.epoch + 1))
        cursors = itertools.chain([start], later_epochs)
        pipeline = wds.DataPipeline(lambda: read(next(cursors)), *self.pipeline[1:])
        pipeline.repetitions = self.repetitions
        pipeline.nsamples = self.nsamples
        return iter(pipeline)

    def __iter__(self) -> Iterator[Any]:
        self._refuse_second_sharding()
        worker = this_worker()
        shared, progress = self.shared_epoch, self._progress
        loaded = progress.start if progress.was_loaded else None
        if worker.workers:
            weight_changes, start = shared.start_in_worker()
            epoch = start.epoch
            if loaded and start.mixture:
                raise ValueError(_WEIGHTS_UNDER_TORCHDATA)
            start = loaded or start
        else:
            weight_changes, epoch = shared.weight_changes, shared.epoch
            start = shared.start_here(loaded)
        if not loaded:
            progress.restart(start)
            if worker.number == 0:
                self._warn_if_repeated(epoch)
        progress.start = start
        progress.was_loaded = False

        def read(cursor: Cursor) -> Iterator[Any]:
            if worker.number == 0:
                shared.note_stock_pass(epoch, worker.workers, weight_changes)
            done_before = progress.yielded if cursor == start else 0
            for batch in map(self.schedule.reported, self.schedule.batches(cursor, skip=done_before)):
                progress.yielded += 1
                yield batch
                del batch  # or its memory would stay lent while the next one is read

        return self.through_stages(start, read)

    def _refuse_second_sharding(self) -> None:
        """Accelerate deals a prepared DataLoader's batches out again, so each rank would keep 1/N of its share."""
        if self.schedule.rank().world_size > 1 and compat.is_under_accelerate_loader():
            raise ValueError(
                "This dataset is already split between ranks, and accelerator.prepare() would split it again. "
                "Use loaders.Loader or wds.WebLoader, which prepare() leaves alone."
            )

    def _warn_if_repeated(self, epoch: int) -> None:
        if self.schedule.is_shuffled and self.shared_epoch.has_had_stock_pass(epoch):
            warnings.warn(
                f"Epoch {epoch} is being repeated, in the same order and with the same draws. "
                "Call dataset.set_epoch(epoch) before each pass, or use loaders.Loader.",
                stacklevel=3,
            )

    def state_dict(self) -> dict[str, Any]:
        """This process's share of the position, for torchdata's StatefulDataLoader. `Loader` has its own."""
        require_counted(self)
        workers = this_worker().workers
        if not workers and self.shared_epoch.is_read_elsewhere():
            raise ValueError("Only the loader knows what was delivered. Use loaders.Loader and its state_dict().")
        mixture, next_weights = self.shared_epoch.weighting()
        cursor = self._progress.start or Cursor(self.shared_epoch.epoch, mixture=mixture)
        if workers and (cursor.mixture or next_weights):
            raise ValueError(_WEIGHTS_UNDER_TORCHDATA)
        yielded = self._progress.yielded
        if workers <= 1:  # its share is the whole, so the state can go to any loader
            cursor = self.schedule.advance(cursor, yielded)
            yielded = 0
        waiting = NextWeights(next_weights) if next_weights else None
        return make_state(self.schedule, cursor, waiting) | {"yielded": yielded, "share": self._share()}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Make the next pass go on from what `state_dict` returned."""
        cursor = cursor_in(state, self.schedule)
        require_same({"share": state.get("share", ALL_WORKERS)}, {"share": self._share()})
        yielded = count_in(state, "yielded", 0)
        self._load_weights(cursor, next_weights_in(state, self.schedule), compat.is_told_by_torchdata())
        self._progress.restart(cursor)
        self._progress.yielded = yielded
        self._progress.was_loaded = True

    def _load_weights(self, cursor: Cursor, waiting: NextWeights | None, is_late: bool) -> None:
        """torchdata loads a state only when the pass begins, so a `set_weights` may have come before or after it."""
        _, unused_weights = self.shared_epoch.weighting()
        if not (cursor.mixture or waiting or unused_weights or self.shared_epoch.weight_changes):
            return
        if this_worker().workers or (is_late and unused_weights):
            raise ValueError(_WEIGHTS_UNDER_TORCHDATA)
        self.shared_epoch.keep_weighting(cursor.mixture, waiting.weights if waiting else None)

    def _share(self) -> str:
        workers = this_worker().workers
        if workers <= 1:
            return ALL_WORKERS
        return f"1 of {workers} workers, {self.schedule.steps(Cursor())} steps an epoch"
