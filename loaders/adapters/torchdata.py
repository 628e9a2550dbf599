"""torchdata's StatefulDataLoader, which asks the dataset in each worker for that worker's state."""

from collections.abc import Mapping
from typing import Any

from loaders import compat
from loaders.adapters.stock import PassProgress, StockPasses
from loaders.epochs import Epochs
from loaders.mix_schedule import MixSchedule
from loaders.order.cursor import Cursor
from loaders.ranks import this_worker
from loaders.schedule import Schedule
from loaders.state.description import require_same
from loaders.state.encoding import make_state, read_state
from loaders.state.saved import NextWeights, Saved, count_in

ALL_WORKERS = "all"  # the `share` of a state that is not just one worker's
_WEIGHTS = "StatefulDataLoader cannot resume this Mix exactly after set_weights. Use loaders.Loader."


def state_of_worker(schedule: Schedule, epochs: Epochs, passes: StockPasses) -> dict[str, Any]:
    workers = this_worker().workers
    outlook = epochs.outlook
    if not workers and outlook.is_read_elsewhere:
        raise ValueError("Only the loader knows what was delivered. Use loaders.Loader and its state_dict().")
    reading = passes.reading or PassProgress(schedule.settled(outlook.standing.start))
    cursor, yielded = reading.start, reading.yielded
    if workers and (cursor.mixture or outlook.next_weights):
        raise ValueError(_WEIGHTS)
    if workers <= 1:  # its share is the whole, so the state can go to any loader
        cursor, yielded = schedule.settled(schedule.advance(cursor, yielded)), 0
    next_weights = NextWeights(outlook.next_weights) if outlook.next_weights else None
    return make_state(schedule, Saved(cursor, next_weights)) | {"yielded": yielded, "share": _share(schedule, cursor)}


def load_into_worker(state: Mapping[str, Any], schedule: Schedule, epochs: Epochs, passes: StockPasses) -> None:
    saved = read_state(state, schedule)
    is_whole = this_worker().workers <= 1
    cursor = schedule.settled(saved.cursor.unpinned() if is_whole else saved.cursor)
    require_same({"share": state.get("share", ALL_WORKERS)}, {"share": _share(schedule, cursor)})
    if not is_whole and not _has_the_same_steps(schedule, saved.cursor, cursor):
        raise ValueError(
            "A StatefulDataLoader with several workers resumes only with the same batches, and each worker knows only "
            "its own. Use the saved run's ranks, sizes and revisions; loaders.Loader resumes with any."
        )

    # torchdata loads a state only when the pass begins, so a `set_weights` may have come before or after it.
    unused_weights = epochs.outlook.next_weights
    if cursor.mixture or saved.next_weights or epochs.outlook.calls > epochs.outlook.epoch_calls:
        is_late = next(compat.calling_frames("torchdata"), None) is not None
        if this_worker().workers or (is_late and unused_weights):
            raise ValueError(_WEIGHTS)
        epochs.update(next_weights=saved.next_weights.weights if saved.next_weights else None)
    passes.reading = PassProgress(cursor, count_in(state, "yielded", 0))
    passes.is_loaded = True


def _has_the_same_steps(schedule: Schedule, saved: Cursor, settled: Cursor) -> bool:
    """A mix's dataset may have begun another epoch since the pass did, on what was the newest revision then."""
    for source, before, now in zip(schedule.sources(), saved.of_datasets(), settled.of_datasets(), strict=True):
        revision = source.revision if isinstance(schedule, MixSchedule) else now.revision
        if before.revision not in (0, revision) or len(before.earlier_legs) != len(now.earlier_legs):
            return False
        if before.batching and now.batching and not now.batching.goes_on_from(before.batching):
            return False
    return True


def _share(schedule: Schedule, cursor: Cursor) -> str:
    workers = this_worker().workers
    return ALL_WORKERS if workers <= 1 else f"1 of {workers} workers, {schedule.length(cursor)} steps an epoch"
