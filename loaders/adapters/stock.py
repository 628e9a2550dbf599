"""Stock loaders, and iterating a dataset itself: the workers of a pass agree on its epoch, and note how it went."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Any

from torch.utils.data import get_worker_info

from loaders import compat
from loaders.adapters import accelerate
from loaders.epochs import Epochs, Outlook, Progress, Standing
from loaders.order.cursor import Cursor
from loaders.pipeline import read_pass, reported
from loaders.ranks import this_worker
from loaders.schedule import Schedule
from wds_tools.processes import PerProcess

_PASSES_KEPT = 4  # so many stock loaders may start on one dataset at the same time

Stages = Callable[[Cursor, Callable[[Cursor], Iterator[Any]]], Iterator[Any]]


@dataclass(frozen=True)
class _Record:
    """A pass, as its first worker found it."""

    name: tuple[int, int]  # its DataLoader's seed, and how many passes its workers have made
    workers: frozenset[int]  # those that have joined
    start: Cursor
    epoch_calls: int


@dataclass
class PassProgress:
    """How far this process has come in a pass."""

    start: Cursor  # settled
    yielded: int = 0


class StockPasses:
    def __init__(self, schedule: Schedule, epochs: Epochs) -> None:
        self._schedule = schedule
        self._epochs = epochs
        self._passes_made = PerProcess(list[None])
        self.reading: PassProgress | None = None
        self.is_loaded = False  # whether the next pass goes on with `reading`

    def __getstate__(self) -> dict[str, Any]:
        """A spawned worker cannot see who started it, so that is looked at on the way there."""
        if compat.is_starting_a_process() and accelerate.is_iterating() and self._schedule.rank().world_size > 1:
            accelerate.refuse_second_split()
        return vars(self)

    def set_epoch(self, epoch: int) -> None:
        if not (self.is_loaded and self.reading and self.reading.start.epoch == epoch):
            self.reading = None
            self.is_loaded = False

    def batches(self, through_stages: Stages, *, repeats: bool) -> Iterator[Any]:
        schedule = self._schedule
        if schedule.rank().world_size > 1:
            accelerate.refuse_second_split()
        for source in schedule.sources():
            source.agree_on_revision(is_for_a_pass=True)
        loaded = self.reading if self.is_loaded else None
        record = self._join(loaded.start if loaded else None)
        reading = self.reading = PassProgress(schedule.settled(record.start), loaded.yielded if loaded else 0)
        self.is_loaded = False
        number, workers = this_worker()

        def read(start: Cursor) -> Iterator[Any]:
            cursor = schedule.settled(start)
            steps = schedule.steps_left(cursor)
            done_before = reading.yielded if cursor == reading.start else 0
            step = number + done_before * max(workers, 1)
            if not steps:
                self._note(record, start.epoch, Progress.FINISHED)
            for item in read_pass(schedule, cursor, skip=done_before):
                if step == steps - 1:
                    self._note(record, start.epoch, Progress.FINISHED)
                elif step == (0 if workers else 1):  # here, a look at one batch can be told from a pass
                    # A stage that repeats gives its passes a length, so none of them is a look.
                    self._note(record, start.epoch, Progress.FINISHED if repeats else Progress.BEGUN)
                step += max(workers, 1)
                reading.yielded += 1
                yield reported(schedule, item)
                del item  # or its memory would stay lent while the next one is read

        return through_stages(reading.start, read)

    def _join(self, loaded: Cursor | None) -> _Record:
        """The first worker to come decides where the pass starts."""
        shared = self._epochs.shared
        worker = get_worker_info()
        passes_made = self._passes_made.get()
        name = (worker.seed - worker.id if worker else 0, len(passes_made))
        passes_made.append(None)
        when_started = shared.last_seen

        with shared.locked():
            outlook = shared.get()
            records: list[_Record] = list(outlook.stock_passes)
            for place, record in enumerate(records):
                if worker and record.name == name and worker.id not in record.workers:
                    records[place] = replace(record, workers=record.workers | {worker.id})
                    shared.set(replace(outlook, stock_passes=tuple(records)))
                    return record

            # A new worker goes by what stood when it was started, however long it took to boot.
            is_overtaken = worker and len(passes_made) == 1 and when_started.calls != outlook.calls
            begun = self._begun(when_started if is_overtaken else outlook, loaded)
            record = _Record(name, frozenset([worker.id if worker else 0]), begun.standing.start, begun.epoch_calls)
            kept = [each for each in records if each.name != name][1 - _PASSES_KEPT :]
            records = [*kept, record] if worker else records
            shared.set(replace(outlook if is_overtaken else begun, stock_passes=tuple(records)))
            return record

    def _begun(self, outlook: Outlook, loaded: Cursor | None) -> Outlook:
        """An unshuffled dataset stays in its epoch, so that an evaluation has the same draws each time."""
        standing = outlook.standing
        if loaded:
            standing = Standing(loaded)
        elif self._schedule.is_shuffled:
            standing = standing.following(is_shuffled=True)
        start = standing.start if loaded else standing.start.at_epoch(standing.start.epoch)
        start = self._schedule.reweighted(start, outlook.next_weights, start)
        standing = replace(standing, start=start, progress=Progress.UNUSED)
        return replace(outlook, standing=standing, next_weights=None, is_read_elsewhere=this_worker().workers > 0)

    def _note(self, record: _Record, epoch: int, progress: Progress) -> None:
        if not self._schedule.is_shuffled:
            return
        with self._epochs.shared.locked():
            outlook = self._epochs.outlook
            standing = outlook.standing
            is_news = (epoch, progress.value) > (standing.start.epoch, standing.progress.value)
            if is_news and outlook.epoch_calls == record.epoch_calls:
                standing = replace(standing, start=standing.start.at_epoch(epoch), progress=progress)
                self._epochs.update(standing=standing)
