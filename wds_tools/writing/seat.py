"""One rank's place in a job: taking it, and leaving it closed. `roster.py` reads the markers that this writes."""

import json
from collections.abc import Mapping
from dataclasses import replace

from wds_tools.errors import DataError
from wds_tools.format.files import CARD
from wds_tools.writing.claim import Claim, new_token
from wds_tools.writing.launch import Closing
from wds_tools.writing.roster import Roster
from wds_tools.writing.transaction import Transaction
from wds_tools.writing.writer_job import WriterJob, written_digest
from wds_tools.writing.writer_options import WriterOptions


def join_job(transaction: Transaction, job: WriterJob) -> None:
    """Take the claim, or share it with the job's other ranks."""
    if job.appends_to not in (None, written_digest(transaction.sound_base)):
        raise DataError(
            f"{transaction.store.url} is not the dataset that this job began on. Run shardify abandon on it, and "
            "then the job again."
        )
    transaction.begin(job.name, [CARD], replaces=not job.appends_to, keeps=job.owns)


class Seat:
    """Making one takes the rank's seat. `files` writes only while this process holds it."""

    def __init__(self, transaction: Transaction, job: WriterJob, options: WriterOptions) -> None:
        self._job = job
        self.rank = rank = int(options.rank)
        roster = Roster(transaction.store, job)
        if not options.resume and not options.overwrite:
            self._refuse_to_start_again(transaction.store.url, roster)

        join_job(transaction, job)
        token = new_token()
        transaction.files.write(job.seat(rank), Claim(token=token, job=job.describe()).encode())
        self.files = replace(transaction.files, tokens=transaction.files.tokens | {job.seat(rank): token})

        self._attempt = roster.attempt_of(rank)
        self._notes_closing = options.overwrite and job.label is None and job.world_size > 1
        self._enter_attempt(self._choose_attempt(roster, options))
        if roster.has_run(rank):
            self._reopen(keeps_clips=options.resume and roster.has_closed_clips(rank))
            transaction.interrupt_commit()

    def _refuse_to_start_again(self, url: str, roster: Roster) -> None:
        if self._job.world_size > 1 and roster.has_closed_clips(self.rank) and not roster.was_refused:
            raise ValueError(
                f"Rank {self.rank} has closed already in the unfinished {self._job.title} at {url}, and starting it "
                f"again would throw its clips away. Pass resume=True to keep them and add more. {roster.ways_out()}"
            )

    def _choose_attempt(self, roster: Roster, options: WriterOptions) -> int:
        """A later one than the newest, if the job may have been started afresh since other ranks closed."""
        goes_on = options.resume or self._job.label is not None or roster.was_refused
        if goes_on or self._job.world_size == 1:
            return roster.newest_attempt
        if roster.has_run(self.rank):
            return max(roster.newest_attempt, self._attempt + 1)
        # In other jobs, a rank that is run again after the commit fails on what it finds. An overwrite does not.
        if options.overwrite and roster.has_clips_of_another_launch():
            return roster.newest_attempt + 1
        return roster.newest_attempt

    def _enter_attempt(self, attempt: int) -> None:
        if attempt > self._attempt:
            self.files.write(self._job.attempt_marker(self.rank, attempt), b"")
            self._attempt = attempt

    def _reopen(self, *, keeps_clips: bool) -> None:
        if keeps_clips:
            self.files.write(self._job.reopened_marker(self.rank), b"")
        else:
            self.files.delete(self._job.reopened_marker(self.rank))
        self.files.delete(self._job.closed_marker(self.rank))

    def close(self, shard_counts: Mapping[str, int]) -> None:
        """Tell the other ranks that this one has finished, with so many shards in each table."""
        self._enter_attempt(Roster(self.files.store, self._job).newest_attempt)
        if self._notes_closing:
            self.files.write(self._job.closing_marker(self.rank, Closing.now()), b"")
        self.files.write(self._job.closed_marker(self.rank), json.dumps(shard_counts).encode())
