"""What ShardDataset and Mix have in common: being iterated, staged and resumed."""

import itertools
import warnings
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any

import webdataset as wds
from torch.utils.data import get_worker_info

from loaders.assembly import Assembly, Located
from loaders.buffers import Pool
from loaders.handover import handover_pool
from loaders.position import Place, Position
from loaders.prefetch import limits_for, read_ahead
from loaders.ranks import refuse_second_sharding
from loaders.state import check_same_run, make_state, place_in, require_counted, uncounted_stage
from wds_tools.processes import PerProcess
from wds_tools.units import require_integer


def worker_share() -> tuple[int, int]:
    """This DataLoader worker's number, and how many there are: (0, 0) in the training process."""
    worker = get_worker_info()
    return (worker.id, worker.num_workers) if worker else (0, 0)


@dataclass
class _StockPass:
    """How far this process has come under a loader that is not ours."""

    place: Place | None = None
    yielded: int = 0
    resume: bool = False


class Batches(wds.DataPipeline, wds.compat.FluidInterface):
    """A subclass says what each step is. Copies made by webdataset's stages share the objects set here."""

    def __init__(self) -> None:
        super().__init__()
        self.pipeline = [None]  # stands for the source, which depends on who iterates
        self._position, self._stock, self._pool = Position(), _StockPass(), PerProcess(Pool)

    def _steps_after(self, place: Place) -> int:
        raise NotImplementedError

    def _advance(self, place: Place, steps: int) -> Place:
        raise NotImplementedError

    def _plan(self, place: Place, step: int) -> Located:
        raise NotImplementedError

    def _plans(self, place: Place, steps: range) -> Iterator[Located]:
        return map(partial(self._plan, place), steps)

    def _run(self, revision: int) -> dict[str, Any]:
        """What must be equal for a position to mean the same. `revision` is 0 for the one that was opened."""
        raise NotImplementedError

    def _revision(self) -> int:
        raise NotImplementedError

    def _ranks(self) -> tuple[int, int]:
        raise NotImplementedError

    def _is_remote(self) -> bool:
        raise NotImplementedError

    def _is_shuffled(self) -> bool:
        raise NotImplementedError

    def __len__(self) -> int:
        """Batches in an epoch, the same on every rank."""
        if stage := uncounted_stage(self):
            raise TypeError(f"The length is unknown after the stage {stage}.")
        return self._steps_after(Place())

    def __bool__(self) -> bool:
        return True

    def set_epoch(self, epoch: int) -> None:
        """Choose the epoch of the next pass. It reaches workers that are already running."""
        require_integer("epoch", epoch, 0)
        self._position.set_epoch(int(epoch))
        if self._stock.place is None or self._stock.place.epoch != epoch or not self._stock.resume:
            self._stock.place, self._stock.yielded, self._stock.resume = None, 0, False

    def _read(self, place: Place, skip: int = 0, *, unfinished: bool = False) -> Iterator[dict[str, Any]]:
        """This worker's batches from `place` on, less the first `skip` of them."""
        worker, workers = worker_share()
        pool = handover_pool() or self._pool.get()
        steps = range(worker, self._steps_after(place), workers or 1)[skip:]
        plans, limits = self._plans(place, steps), limits_for(remote=self._is_remote(), workers=workers)
        return read_ahead(plans, partial(Assembly, pool=pool, unfinished=unfinished), limits)

    def _staged(self, place: Place, read: Callable[[Place], Iterator[Any]]) -> Iterator[Any]:
        """`read` through the stages. If they repeat it, each round is the next epoch."""
        places = itertools.chain([place], map(Place, itertools.count(place.epoch + 1)))
        pipeline = wds.DataPipeline(lambda: read(next(places)), *self.pipeline[1:])
        pipeline.repetitions, pipeline.nsamples = self.repetitions, self.nsamples
        return iter(pipeline) if len(self.pipeline) > 1 or self.repetitions != 1 else read(place)

    def __iter__(self) -> Iterator[Any]:
        refuse_second_sharding(self._ranks()[1])
        worker, workers = worker_share()
        stock, position = self._stock, self._position
        epoch = position.epoch_in_worker() if workers else position.place.epoch
        if not stock.resume or stock.place is None:
            stock.place, stock.yielded = Place(epoch), 0
            if not worker and position.last_pass.current()[0] == epoch + 1 and self._is_shuffled():
                warnings.warn(
                    f"Epoch {epoch} is being repeated, in the same order and with the same draws. "
                    "Call dataset.set_epoch(epoch) before each pass, or use loaders.Loader.",
                    stacklevel=2,
                )
        stock.resume = False

        def read(place: Place) -> Iterator[Any]:
            if not worker:
                position.last_pass.note(epoch + 1, workers)
            for batch in self._read(place, stock.yielded if place == stock.place else 0):
                stock.yielded += 1
                yield batch
                del batch

        return self._staged(stock.place, read)

    def _state_at(self, place: Place) -> dict[str, Any]:
        return make_state(self._run(place.revision), place._replace(revision=place.revision or self._revision()))

    def _place_of(self, state: Mapping[str, Any]) -> Place:
        place = place_in(state)
        # A revision that this dataset lacks is compared with the opened one, so that the message shows both.
        place = place._replace(revision=place.revision if place.revision < self._revision() else 0)
        check_same_run(state, self._run(place.revision))
        return place

    def state_dict(self) -> dict[str, Any]:
        """This process's share of the position, for torchdata's StatefulDataLoader. `Loader` has its own."""
        require_counted(self)
        _, workers = worker_share()
        if not workers and (self._position.last_pass.current()[1] or self._position.place.consumed):
            raise ValueError("Only the loader knows what was delivered. Use loaders.Loader and its state_dict().")
        place, yielded = self._stock.place or Place(self._position.place.epoch), self._stock.yielded
        if workers <= 1:
            place, yielded = self._advance(place, yielded), 0
        return self._state_at(place) | {"yielded": yielded, "share": self._share(workers)}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Make the next pass go on from what `state_dict` returned."""
        place, share = self._place_of(state), self._share(worker_share()[1])
        check_same_run({"share": "all"} | dict(state), {"share": share})
        require_integer("the state's yielded", state.get("yielded", 0), 0)
        self._stock.place, self._stock.yielded, self._stock.resume = place, state.get("yielded", 0), True

    def _share(self, workers: int) -> str:
        return "all" if workers <= 1 else f"1 of {workers} workers, {self._steps_after(Place())} steps an epoch"
