"""Writing one task's shards. Runs in a worker, which may be on another machine."""

from contextlib import closing
from dataclasses import dataclass, replace

from wds_tools.converting.plan import Task
from wds_tools.converting.scan import read_clips, skippable
from wds_tools.errors import DataError, attempt
from wds_tools.format.clips import CheckedClip
from wds_tools.format.files import SHARED
from wds_tools.format.metadata import ColumnTypes
from wds_tools.format.shrinking import Shrinking
from wds_tools.sources.base import Entry, LeftOut, Source
from wds_tools.writing.claim import NewFiles
from wds_tools.writing.shard_run import ShardRun


@dataclass(frozen=True)
class TaskWriter:
    source: Source
    files: NewFiles
    shrinking: Shrinking
    skip_bad: bool
    flushes: bool  # whether it runs apart from the transaction, which would otherwise do that

    def __call__(self, task: Task) -> None:
        clips = read_clips(self.source, task.entries)
        types = ColumnTypes(task.types)
        skipped = []
        with closing(clips), ShardRun(self.files, task.columns, task.span) as run:
            for path, placed in task.shards.items():
                run.open(self.files.place(path))
                for stem, entry in placed:
                    clip = next(clips)
                    if isinstance(clip, LeftOut):
                        continue
                    if isinstance(clip, DataError):
                        skipped.append(self._skip(task, clip))
                    elif fault := attempt(entry.origin, _add, run, types, self.shrinking, stem, entry, clip):
                        skipped.append(self._skip(task, fault))
                    del clip  # before the next one is read
                run.close()
        grown = None if types.state() == task.types else types.state()
        replace(run.receipt(), skipped=skipped, types=grown).save(self.files, task.digest)
        if self.flushes:
            self.files.store.flush()

    def _skip(self, task: Task, fault: DataError) -> str:
        if task.table.startswith(SHARED):
            raise fault  # clips already refer to it by number
        if not self.skip_bad:
            raise skippable(fault)
        return str(fault)


def _add(run: ShardRun, types: ColumnTypes, shrinking: Shrinking, stem: str, entry: Entry, clip: CheckedClip) -> None:
    shrinking.apply(clip)
    meta = entry.meta
    if clip.meta:
        meta = meta | clip.meta
        types.add(clip.meta)
        run.widen(types.columns())
    run.add(stem, entry.id if clip.id is None else clip.id, meta, clip)
