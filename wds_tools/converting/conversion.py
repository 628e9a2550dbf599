"""One conversion: scan, plan, write, commit."""

import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property

from wds_tools.converting.append import OF_THE_FILES, check_same_options, keep_new
from wds_tools.converting.former_clips import encode_former_clips, left_behind, read_former_clips
from wds_tools.converting.matching import StoredClips
from wds_tools.converting.on_ray import map_ray
from wds_tools.converting.plan import ShardPlan, Task, default_workers, make_plan
from wds_tools.converting.scan import Scan, scan_source, skip_bad_shared_rows
from wds_tools.converting.tasks import TaskWriter
from wds_tools.dataset.opened import Dataset
from wds_tools.errors import DataError
from wds_tools.format import shrinking
from wds_tools.format.files import CARD, SHARED, StoredFile, former_clips_path, index_path
from wds_tools.format.manifest import CUSTOM, DEFAULT_SHARD_SIZE, Manifest
from wds_tools.format.shrinking import Shrinking
from wds_tools.processes import map_processes, map_threads, progress_bar
from wds_tools.sources import describe, input_files
from wds_tools.sources.base import Source
from wds_tools.sources.datasets import StoredDatasets
from wds_tools.sources.exported import Exported
from wds_tools.sources.user_dataset import UserDataset
from wds_tools.units import counted, require_integer, show_size, some
from wds_tools.writing.claim import NewFiles
from wds_tools.writing.held_out import Move
from wds_tools.writing.journal import Journal
from wds_tools.writing.ownership import PLAN
from wds_tools.writing.receipts import load_receipt, receipt_path
from wds_tools.writing.summary import Summary, columns_text, summarize
from wds_tools.writing.transaction import Transaction

_TASKS_A_WORKER = 8


@dataclass(frozen=True, kw_only=True)
class ConversionSettings:
    shard_size: int | None
    span: int | None
    shrinking: Shrinking
    workers: int | None
    skip_bad: bool
    append: bool
    overwrite: bool
    ray: str | None
    part: str | None
    progress: bool

    def __post_init__(self) -> None:
        if self.append and self.overwrite:
            raise ValueError("--append keeps the dataset and --overwrite replaces it. Pass one of them.")
        for name, value in (("--span", self.span), ("--workers", self.workers)):
            require_integer(name, 1 if value is None else value, 1)
        self.share()

    def share(self) -> slice:
        """Which of the plan's tasks are this process's."""
        match = re.fullmatch(r"(\d{1,9})/([1-9]\d{0,8})", "0/1" if self.part is None else str(self.part))
        if not match or int(match[1]) > int(match[2]):
            raise ValueError(f"--part must be I/N, with I from 0 to N-1 or from 1 to N, got {self.part!r}")
        part, parts = map(int, match.groups())
        return slice(part % parts, None, parts)  # part N is part 0


class Conversion:
    """`existing` is the dataset to append to. The source is scanned when the plan is first needed."""

    def __init__(
        self, source: Source, notes: list[str], settings: ConversionSettings, existing: Dataset | None
    ) -> None:
        self._source = source
        self._notes = notes
        self._settings = settings
        self._existing = existing
        self._moves: list[Move] = []  # known once the plan is
        if isinstance(source, StoredDatasets):
            source.appends_to = existing
        self._manifest = _next_manifest(source, existing, settings)

    @cached_property
    def _scan(self) -> Scan:
        scan = scan_source(self._source, skip_bad=self._settings.skip_bad, progress=self._settings.progress)
        if self._settings.skip_bad:
            skip_bad_shared_rows(scan, self._source)
        return scan

    @cached_property
    def _plan(self) -> ShardPlan:
        scan = self._scan
        settings = self._settings
        existing = self._existing
        if all(entry.table.startswith(SHARED) for entry in scan.entries):
            raise DataError(" ".join(["The source has no usable clip.", *scan.notes, *scan.skipped[:3]]))
        stored = StoredClips.of(existing) if existing else StoredClips()
        if existing:
            self._moves = keep_new(
                scan,
                self._source,
                existing,
                stored,
                skip_bad=settings.skip_bad,
                workers=settings.workers,
                progress=settings.progress,
            )
        self._notes += scan.notes + _split_notes(scan, settings.append)
        return make_plan(self._with_former_clips(), scan.entries, stored)

    @cached_property
    def _former_clips(self) -> tuple[StoredFile, bytes] | None:
        """The file of those that a repack must remember, unless its destination does already."""
        if not isinstance(self._source, StoredDatasets):
            return None
        former = left_behind(self._source)
        if self._existing:
            former -= read_former_clips(self._existing)
        if not former:
            return None
        data = encode_former_clips(former)
        revision = self._manifest.revision
        return StoredFile.holding(data, path=former_clips_path(revision), rows=former.total(), revision=revision), data

    def _with_former_clips(self) -> Manifest:
        if not self._former_clips:
            return self._manifest
        return replace(self._manifest, former_clips=(*self._manifest.former_clips, self._former_clips[0]))

    def _journal(self, transaction: Transaction) -> Journal:
        return Journal(
            manifest=self._plan.manifest,
            tasks={task.digest: task.table for task in self._plan.tasks},
            parts=self._settings.share().step,
            skipped=self._scan.skipped,
            replaces=self._settings.overwrite and transaction.has_dataset,
            moves=self._moves,
        )

    def dry_run(self) -> Summary:
        text = f"Dry run: nothing was written.\n{_plan_text(self._plan)}"
        return Summary(text=text, notes=self._notes, skipped=self._scan.skipped)

    def was_committed(self, transaction: Transaction) -> bool:
        """Whether the dataset there is this very conversion, which was killed while it tidied up."""
        job = transaction.finished_job
        earlier = Journal.load(transaction.store)
        if earlier and earlier.was_committed(transaction.sound_base):
            job = earlier.job
        return job is not None and job == self._journal(transaction).job

    def tidy_up(self, transaction: Transaction) -> Summary:
        self._journal(transaction).begin(transaction, [])
        transaction.abandon()
        assert transaction.base
        return summarize(transaction.store, transaction.base, notes=[*self._notes, "It was committed already."])

    def run(self, transaction: Transaction) -> Summary:
        store = transaction.store
        plan = self._plan
        part = self._settings.part
        if self._existing and not self._changes_anything(self._existing):
            transaction.finish()
            notes = [*self._notes, "Nothing is new."]
            return summarize(store, self._existing.manifest, notes=notes, skipped=self._scan.skipped)

        journal = self._begin(transaction)
        share = plan.tasks[self._settings.share()]
        todo = self._unfinished(transaction.files, share)
        if len(todo) < len(share):
            done = len(share) - len(todo)
            self._notes.append(f"Went on from an earlier run: {done:,} of {len(share):,} tasks were done.")
        self._write(transaction.files, todo)
        if part:
            written = f"Part {part} is written: {counted(sum(len(task.shards) for task in share), 'shard')}."
            text = f"{written} When all parts are, run: shardify commit {store.url}"
            return Summary(text=text, notes=self._notes, skipped=self._scan.skipped)
        manifest, skipped = journal.commit(transaction)
        self._notes += [edit.summary for edit in manifest.edits if edit.revision == manifest.revision]
        was_cast = {name for info in manifest.tables.values() for name in info.cast_errors}
        if unknown := sorted(self._settings.shrinking.cast.keys() - was_cast):
            self._notes.append(f"Warning: --cast names {some(unknown)}, which no clip has. Check the spelling.")
        return summarize(store, manifest, notes=self._notes, skipped=skipped)

    def _changes_anything(self, existing: Dataset) -> bool:
        learns_a_grouping = not set(self._manifest.groupings) <= set(existing.manifest.groupings)
        return bool(self._plan.tasks or self._moves or learns_a_grouping)

    def _begin(self, transaction: Transaction) -> Journal:
        journal = self._journal(transaction)
        earlier = Journal.load(transaction.store)
        if earlier and earlier.manifest.revision == journal.manifest.revision and earlier.tasks != journal.tasks:
            if self._settings.part and not self._settings.overwrite:
                raise ValueError(
                    f"The source or the options have changed since other parts were written to "
                    f"{transaction.store.url}. Give every part the same ones; or, once no part is running, run one "
                    "without --part to finish on the new plan."
                )
            self._notes.append(
                "The source or the options changed since an unfinished run, so the shards they affect were redone."
            )
        paths = [CARD, *(path for task in self._plan.tasks for path in task.shards)]
        paths += {index_path(task.table, journal.manifest.revision) for task in self._plan.tasks}
        paths += [self._former_clips[0].path] if self._former_clips else []
        transaction.check_inputs(input_files(self._source), paths)
        journal.begin(transaction, paths)
        if self._former_clips:
            file, data = self._former_clips
            transaction.files.write(transaction.files.place(file.path), data)
        transaction.files.write(PLAN, journal.encode())
        return journal

    def _unfinished(self, files: NewFiles, tasks: Sequence[Task]) -> list[Task]:
        sizes = files.store.list_through_links()

        def is_done(task: Task) -> bool:
            receipt = load_receipt(files.store, task.digest, sizes)
            return receipt is not None and (self._settings.skip_bad or not receipt.skipped)

        todo = [task for task, done in zip(tasks, map_threads(is_done, tasks), strict=True) if not done]
        receipts = {receipt_path(task.digest) for task in todo}
        files.store.discard_unfinished(receipts | {files.place(path) for task in todo for path in task.shards})
        for path in receipts & sizes.keys():  # it must not vouch for a shard that is about to change
            files.delete(path)
        return todo

    def _shrinking(self) -> Shrinking:
        """A repack without the flags keeps what is stored."""
        source = self._source
        is_kept = isinstance(source, StoredDatasets) and source.gives_stored_tensors
        if is_kept and not self._settings.shrinking and not self._existing:
            return Shrinking()
        return Shrinking.recorded(self._manifest.options)

    def _write(self, files: NewFiles, tasks: Sequence[Task]) -> None:
        settings = self._settings
        writer = TaskWriter(self._source, files, self._shrinking(), settings.skip_bad, flushes=bool(settings.ray))
        workers = settings.workers or default_workers(self._scan.entries)
        if settings.ray:
            finished = map_ray(writer, tasks, settings.ray, workers)
        else:
            if isinstance(self._source, UserDataset):
                # A few shards would leave workers idle. Then all of them read for one shard, which is written here.
                workers = self._source.workers if len(tasks) >= _TASKS_A_WORKER * self._source.workers else 1
            if not files.store.takes_writes_from_workers:
                workers = 1
            results = map_processes(writer, tasks, workers, fork=getattr(self._source, "fork_safe", True))
            finished = (task for task, _ in results)
        with progress_bar("write", sum(task.size for task in tasks), settings.progress) as bar:
            for task in finished:
                bar.update(task.size)


def _next_manifest(source: Source, existing: Dataset | None, settings: ConversionSettings) -> Manifest:
    options, inputs = describe(source)
    layout = getattr(source, "layout", CUSTOM)
    before = existing.manifest.options if existing else options
    options = options | {
        "shard_size": settings.shard_size or before.get("shard_size", DEFAULT_SHARD_SIZE),
        "span": settings.span or before.get("span"),
    }
    options = {name: value for name, value in options.items() if name not in shrinking.OPTIONS}
    recorded = Shrinking.recorded(before)
    given = settings.shrinking
    options |= Shrinking(given.shrink or recorded.shrink, recorded.cast | given.cast).as_options()
    group_by = source.groupings if isinstance(source, StoredDatasets | Exported) else []
    if not existing:
        return Manifest(layout=layout, options=options, inputs=inputs, group_by=tuple(group_by))
    check_same_options(existing.manifest, layout, options)
    inputs = existing.manifest.inputs | inputs
    kept = before | {name: options[name] for name in OF_THE_FILES if name in options}
    groupings = tuple(dict.fromkeys([*existing.manifest.group_by, *group_by]))
    return replace(existing.manifest, options=kept, inputs=inputs, group_by=groupings, revision=existing.revision + 1)


def _split_notes(scan: Scan, is_append: bool) -> list[str]:
    held_out: dict[str, list[str]] = {}
    for entry in scan.entries:
        if entry.table != "train" and not entry.table.startswith(SHARED):
            held_out.setdefault(entry.table, []).append(entry.id)
    notes = [f"Held out as {split}: {some(ids, 64)}." for split, ids in held_out.items()]
    if scan.entries and not is_append and not any(entry.table == "train" for entry in scan.entries):
        notes.append("Warning: no clip was left for train. Hold fewer out, or pass split= when loading.")
    return notes


def _plan_text(plan: ShardPlan) -> str:
    clips: Counter[str] = Counter()
    shards: Counter[str] = Counter()
    sizes: Counter[str] = Counter()
    for task in plan.tasks:
        clips[task.table] += len(task.entries)
        shards[task.table] += len(task.shards)
        sizes[task.table] += task.size
    rows = [(name, clips[name], shards[name], show_size(sizes[name])) for name in clips]
    return columns_text([("table", "clips", "shards", "size"), *rows])
