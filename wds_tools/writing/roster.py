"""Where the ranks of an unfinished job stand, going by one listing of its folder.

What a rank has closed counts as stored, although it is not committed yet. So nothing throws it away unasked.

A job without a name looks like its own next attempt. `seat.py` decides when a new attempt may have begun, and ranks
that closed in an earlier one then do not count until they have run again.

A job without a name looks like its own next attempt, which may have another encoder. So it is not committed if a rank
started afresh after another had closed, and neither is an overwrite without `resume` whose ranks were not launched
together. A rank that repeats a finished, nameless append alone stays closed, so the next append commits without waiting
for it. Its new clips then wait for one more run of the others, and warnings say so.
"""

import re
from collections.abc import Callable, Iterable

from wds_tools.storage import Store
from wds_tools.units import some
from wds_tools.writing.claim import WORK
from wds_tools.writing.launch import Closing
from wds_tools.writing.writer_job import WriterJob

_ATTEMPT = re.compile(r".*/(\d+)\.(\d+)\.attempt")
_CLOSING = re.compile(r".*/(\d+)\.(\d+)\.(\w+)\.closing")
_EMPTY_MARKER_BYTES = len("{}")  # of a rank that closed without a shard


def name_ranks(ranks: Iterable[int]) -> str:
    return some([f"rank {rank}" for rank in ranks], 20)


class Roster:
    def __init__(self, store: Store, job: WriterJob) -> None:
        self._url = store.url
        self._job = job
        self._sizes = store.list(job.folder)
        self._attempts: dict[int, int] = {}
        for match in filter(None, map(_ATTEMPT.fullmatch, self._sizes)):
            rank, attempt = map(int, match.groups())
            self._attempts[rank] = max(attempt, self.attempt_of(rank))

    def has_run(self, rank: int) -> bool:
        return self._job.seat(rank) in self._sizes

    def has_closed_clips(self, rank: int) -> bool:
        """Whether a `close` has vouched for clips of this rank, even if it has opened again since."""
        has_shards = self._sizes.get(self._job.closed_marker(rank), 0) > _EMPTY_MARKER_BYTES
        return has_shards or self._job.reopened_marker(rank) in self._sizes

    @property
    def was_refused(self) -> bool:
        return self._job.refusal_marker in self._sizes

    def attempt_of(self, rank: int) -> int:
        return self._attempts.get(rank, 0)

    @property
    def newest_attempt(self) -> int:
        return max(self._attempts.values(), default=0)

    def open_ranks(self) -> list[int]:
        return [rank for rank in range(self._job.world_size) if self._job.closed_marker(rank) not in self._sizes]

    def earlier_ranks(self) -> list[int]:
        """Those with clips from before the job was last started afresh."""
        newest = self.newest_attempt
        return [rank for rank in self.ranks_with_clips() if self.attempt_of(rank) < newest]

    def has_clips_of_another_launch(self) -> bool:
        """Whether a rank of the newest attempt closed with clips, and was not launched together with this process."""
        peers = set()
        for match in filter(None, map(_CLOSING.fullmatch, self._sizes)):
            if Closing(int(match[2]), match[3]).is_of_this_launch():
                peers.add(int(match[1]))
        return bool(set(self.ranks_with_clips()) - set(self.earlier_ranks()) - peers)

    def ranks_with_clips(self) -> list[int]:
        return list(filter(self.has_closed_clips, range(self._job.world_size)))

    def ways_out(self) -> str:
        """What to do about a job that is in the way."""
        finish = f"run shardify commit {self._url}"
        if due := self.open_ranks():
            finish = f"let {name_ranks(due)} close"
        return f"To finish that job, {finish}. To throw it away, run shardify abandon {self._url}"


def spare_closed_ranks(store: Store, is_kept: Callable[[str], bool] = lambda path: False) -> None:
    """Refuse a write that would discard what a rank has closed. `is_kept` says which work files the write keeps."""
    job = WriterJob.unfinished(store, [path for path in store.list(WORK) if not is_kept(path)])
    if job is None or job.world_size == 1:  # the `close` of a lone rank does not return before its commit
        return
    roster = Roster(store, job)
    if closed := roster.ranks_with_clips():
        raise ValueError(
            f"{store.url} holds the unfinished {job.title}, and this write would throw away the clips that "
            f"{name_ranks(closed)} closed. {roster.ways_out()}"
        )
