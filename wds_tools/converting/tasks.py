"""Writing one task's shards. Runs in a worker, which may be on another machine."""

from dataclasses import dataclass

from wds_tools.converting.plan import Task
from wds_tools.converting.receipts import Receipt
from wds_tools.converting.scan import read_clips, skippable
from wds_tools.errors import DataError
from wds_tools.format.index import samples_to_arrow
from wds_tools.format.manifest import SHARED
from wds_tools.format.shard_writer import ShardWriter
from wds_tools.sources.base import Source, attempt
from wds_tools.storage import Store


@dataclass(frozen=True)
class TaskWriter:
    source: Source
    store: Store
    skip_bad: bool

    def __call__(self, task: Task) -> None:
        clips = read_clips(self.source, task.entries)
        shards, samples, skipped = [], [], []
        for number, (path, placed) in enumerate(task.shards.items()):
            with self.store.create(path) as sink:
                writer = ShardWriter(sink, task.columns)
                for stem, entry in placed:
                    clip = next(clips)
                    if isinstance(clip, DataError):
                        skipped.append(self._skip(task, clip))
                    elif fault := attempt(entry.origin, writer.add, stem, entry.id, entry.meta, clip, task.span):
                        skipped.append(self._skip(task, fault))
                    del clip  # before the next one is read
                shards.append(writer.finish(path))
            for sample in writer.samples:
                sample.shard = number
            samples += writer.samples
        Receipt(shards=shards, rows=samples_to_arrow(samples, task.columns), skipped=skipped).save(
            self.store, task.digest
        )

    def _skip(self, task: Task, fault: DataError) -> str:
        if task.table.startswith(SHARED):
            raise fault  # clips already refer to it by number
        if not self.skip_bad:
            raise skippable(fault)
        return str(fault)
