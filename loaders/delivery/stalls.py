"""The warning about a batch that does not come. It has a thread, as the waiting one may be stuck in a read itself."""

import threading
import time
import warnings

from loaders.delivery.jobs import BatchRead
from wds_tools.units import some

STALL_SECONDS = 60.0


class StallWatch:
    """Its owner sets `awaited` while it waits for a batch: to that batch's reading, and to when the wait began."""

    def __init__(self) -> None:
        self.awaited: tuple[BatchRead | None, float] | None = None

    def watch_until(self, stopped: threading.Event) -> None:
        reported = None
        while not stopped.wait(STALL_SECONDS / 20):
            awaited = self.awaited
            if awaited and awaited is not reported and time.monotonic() - awaited[1] >= STALL_SECONDS:
                reported = awaited
                _warn(awaited[0])


def _warn(reading: BatchRead | None) -> None:
    shards = reading.awaited_shards() if reading else []
    doing = f"being read from {some(shards)}" if shards else "being decoded"
    warnings.warn(
        f"A batch has been awaited for {STALL_SECONDS:.0f} s, and is still {doing}. Check the store or the disk.",
        stacklevel=1,
    )
