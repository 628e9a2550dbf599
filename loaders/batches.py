"""What ShardDataset and Mix have in common: webdataset's stages, and being iterated by a loader that is not ours."""

import itertools
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import webdataset as wds

from loaders import compat
from loaders.adapters import torchdata
from loaders.adapters.stock import StockPasses
from loaders.decoding_stage import BatchDecoder
from loaders.epochs import Epochs
from loaders.order.cursor import Cursor
from loaders.schedule import Schedule
from wds_tools.units import require_integer


def require_counted(stage: str | None) -> None:
    """Refuse a stage after which the number of batches that came out does not tell the position."""
    if stage:
        raise ValueError(
            f"There is no exact position after the stage {stage}. Use only map, map_dict, map_tuple, to_tuple and "
            "rename; the dataset's own shuffle, where and batch_size do the rest."
        )


class Batches(wds.DataPipeline, wds.compat.FluidInterface):
    """The copies that webdataset's stages make of it share its schedule and its epoch."""

    def __init__(self, schedule: Schedule) -> None:
        super().__init__()
        self.pipeline = [None]  # stands for the source, which depends on who iterates
        self.schedule = schedule
        self.epochs = Epochs(schedule.first_cursor(Counter()))
        self._stock_passes = StockPasses(schedule, self.epochs)

    def __len__(self) -> int:
        """Batches in an epoch, the same on every rank."""
        if stage := compat.uncounted_stage(self):
            raise TypeError(f"The length is unknown after the stage {stage}.")
        return self.schedule.epoch_steps()

    def __bool__(self) -> bool:
        return True

    def decode(self, *handlers: Any, **options: Any) -> Any:
        """webdataset's stage, for adopted members that arrive as bytes, such as images. It runs in the workers.

        Args:
            handlers: Image specifications such as "rgb", "pil" and "torchrgb8", or your own. Nothing is unpickled.
            options: webdataset's `only` and `handler`.
        """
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
        if not any(source.catalog().index.is_adopted for source in self.schedule.sources()):
            raise ValueError(
                "decode() is not needed here: tensors and metadata arrive decoded. For anything more, use "
                ".map(function), which is called with each batch."
            )
        return pipeline.map(BatchDecoder(handlers, only), handler=handler)

    def set_epoch(self, epoch: int) -> None:
        """Choose the epoch of the next pass, for every loader of this dataset. It reaches running workers too.

        Args:
            epoch: Counted from 0.
        """
        require_integer("epoch", epoch, 0)
        self.epochs.choose(int(epoch))
        self._stock_passes.set_epoch(int(epoch))

    @property
    def has_stages(self) -> bool:
        return len(self.pipeline) > 1 or self.repetitions != 1

    def through_stages(self, start: Cursor, read: Callable[[Cursor], Iterator[Any]]) -> Iterator[Any]:
        """`read(start)` with this dataset's stages applied. If they repeat it, each round is the next epoch."""
        if not self.has_stages:
            return read(start)
        later_epochs = map(start.at_epoch, itertools.count(start.epoch + 1))
        cursors = itertools.chain([start], later_epochs)
        pipeline = wds.DataPipeline(lambda: read(next(cursors)), *self.pipeline[1:])
        pipeline.repetitions = self.repetitions
        pipeline.nsamples = self.nsamples
        return iter(pipeline)

    def __iter__(self) -> Iterator[Any]:
        return self._stock_passes.batches(self.through_stages, repeats=self.repetitions != 1)

    def state_dict(self) -> dict[str, Any]:
        """This process's share of the position, for torchdata's StatefulDataLoader. `Loader` has its own."""
        require_counted(compat.uncounted_stage(self))
        return torchdata.state_of_worker(self.schedule, self.epochs, self._stock_passes)

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """For torchdata's StatefulDataLoader: make the next pass go on from a state.

        Args:
            state: What `state_dict` returned.
        """
        torchdata.load_into_worker(state, self.schedule, self.epochs, self._stock_passes)
