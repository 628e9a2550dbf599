"""`convert`: scan, plan, write, commit."""

import os
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import replace
from pathlib import Path
from typing import Any

from wds_tools.converting.append import check_same_options, keep_new
from wds_tools.converting.commit import commit_journal
from wds_tools.converting.destination import Destination, check_destination
from wds_tools.converting.matching import stored_clips
from wds_tools.converting.on_ray import map_ray
from wds_tools.converting.plan import Plan, Task, default_workers, make_plan
from wds_tools.converting.receipts import Journal, load_receipt, receipt_path
from wds_tools.converting.scan import Scan, scan_source
from wds_tools.converting.summary import Summary, columns_text, summarize
from wds_tools.converting.tasks import TaskWriter
from wds_tools.dataset import Dataset, open_dataset
from wds_tools.errors import DataError
from wds_tools.format.manifest import CARD, SHARED, Manifest, index_path
from wds_tools.processes import map_processes, map_threads, progress_bar, usable_cores
from wds_tools.sources import describe, detect, find_source, input_files, make_source, recorded_options
from wds_tools.sources.base import Layout, Source
from wds_tools.sources.precedent import Precedent
from wds_tools.storage import Location, StorageOptions, Store, open_store
from wds_tools.storage.local import store_error
from wds_tools.units import counted, parse_size, require_integer, show_size, some

DEFAULT_SHARD_SIZE = 512_000_000
CUSTOM = "custom"


@contextmanager
def io_errors() -> Iterator[None]:
    """A source's failed read is the store's fault, and is told as one."""
    try:
        yield
    except OSError as error:
        raise store_error(str(error.filename or "The source"), error) from error


def open_source(
    source: Location | Source,
    layout: str | None,
    options: dict[str, Any],
    storage_options: StorageOptions,
    dataset: Dataset | None = None,
) -> tuple[Source, list[str]]:
    """The source, and a note on how its layout was told. An existing `dataset` supplies what was not given."""
    if not isinstance(source, str | os.PathLike):
        if options or layout:
            raise ValueError(f"A source object takes no layout or options, but got {layout or min(options)}.")
        return source, []
    path, notes = find_source(source, storage_options), []
    existing = dataset.manifest if dataset else None
    layout = layout or (existing.layout if existing and existing.layout != CUSTOM else None)
    if layout is None:
        layout, evidence = detect(path, options, storage_options)
        notes.append(f"The layout is {layout}, going by {evidence}.")
    if existing:
        options = recorded_options(path, layout, existing.options, existing.inputs) | options
    precedent = Precedent.of(dataset) if dataset else None
    return make_source(path, layout, options, storage_options, precedent), notes


def convert(
    source: Location | Source,
    dest: Location,
    *,
    layout: str | None = None,
    shard_size: int | str | None = None,
    span: int | None = None,
    workers: int | None = None,
    skip_bad: bool = False,
    append: bool = False,
    overwrite: bool = False,
    dry_run: bool = False,
    ray: str | None = None,
    part: str | None = None,
    progress: bool = True,
    storage_options: StorageOptions = None,
    **layout_options: Any,
) -> Summary:
    """Do what `shardify convert` does. `source` is a location, or an object that follows `Source`.

    After a crash, the same call goes on from the shards that were finished.
    """
    if append and overwrite:
        raise ValueError("--append keeps the dataset and --overwrite replaces it. Pass one of them.")
    for name, value in (("--span", span), ("--workers", workers)):
        require_integer(name, 1 if value is None else value, 1)
    mine, parts = _parse_part(part)
    limit = None if shard_size is None else parse_size(shard_size)
    store = open_store(dest, storage_options)

    with io_errors():
        existing = open_dataset(dest, storage_options=storage_options) if append else None
        given = {name: value for name, value in layout_options.items() if value is not None}
        reader, notes = open_source(source, layout, given, storage_options, existing)
        _check_apart(reader, store)
        if isinstance(reader, Layout):
            reader.scan_workers = min(workers or 32, usable_cores())
        manifest = _next_manifest(reader, existing, limit, span)
        with nullcontext() if dry_run else store.lock(shared=bool(part)):
            if not existing:
                check_destination(store, overwrite=overwrite, appendable=True)
            scan = scan_source(reader, skip_bad=skip_bad, progress=progress)
            plan = _plan(scan, reader, manifest, existing, skip_bad=skip_bad, workers=workers, progress=progress)
            notes += scan.notes + _split_notes(scan, append)
            if dry_run:
                return Summary(
                    text=f"Dry run: nothing was written.\n{_plan_text(plan)}", notes=notes, skipped=scan.skipped
                )
            if existing and not plan.tasks:
                return summarize(store, existing.manifest, notes=[*notes, "Nothing is new."], skipped=scan.skipped)

            may_replan = overwrite or not part
            journal = _begin(reader, store, plan, scan, parts, append=append, may_replan=may_replan, notes=notes)
            share = plan.tasks[mine::parts]
            todo = _unfinished(store, share, skip_bad)
            if len(todo) < len(share):
                notes.append(
                    f"Went on from an earlier run: {len(share) - len(todo):,} of {len(share):,} tasks were done."
                )
            _write(TaskWriter(reader, store, skip_bad), todo, workers or default_workers(scan.entries), ray, progress)
            if part:
                done = f"Part {part} is written: {counted(sum(len(task.shards) for task in share), 'shard')}."
                return Summary(
                    text=f"{done} When all parts are, run: shardify commit {store.url}",
                    notes=notes,
                    skipped=scan.skipped,
                )
            manifest, skipped = commit_journal(store, journal)
    return summarize(store, manifest, notes=notes, skipped=scan.skipped + skipped)


def _parse_part(part: str | None) -> tuple[int, int]:
    match = re.fullmatch(r"(\d{1,9})/([1-9]\d{0,8})", "0/1" if part is None else str(part))
    if not match or int(match[1]) > int(match[2]):
        raise ValueError(f"--part must be I/N, with I from 0 to N-1 or from 1 to N, got {part!r}")
    return int(match[1]) % int(match[2]), int(match[2])


def _check_apart(source: Source, store: Store) -> None:
    if isinstance(source, Layout):
        theirs, ours = (
            Path(each.url if each.remote else os.path.realpath(each.url))
            for each in (open_store(source.path, source.storage_options), store)
        )
        if ours.is_relative_to(theirs):
            raise ValueError(f"{store.url} is inside the source, which is never written to. Choose another DEST.")


def _next_manifest(source: Source, existing: Dataset | None, shard_size: int | None, span: int | None) -> Manifest:
    options, inputs = describe(source) if isinstance(source, Layout) else ({}, {})
    layout = getattr(source, "layout", CUSTOM)
    before = existing.manifest.options if existing else {}
    options |= {
        "shard_size": shard_size or before.get("shard_size", DEFAULT_SHARD_SIZE),
        "span": span or before.get("span"),
    }
    if not existing:
        return Manifest(layout=layout, options=options, inputs=inputs)
    check_same_options(existing.manifest, layout, options)
    inputs = existing.manifest.inputs | inputs
    kept = before | {name: options[name] for name in options.keys() & {"encoding"}}
    return replace(existing.manifest, options=kept, inputs=inputs, revision=existing.revision + 1)


def _plan(scan: Scan, source: Source, manifest: Manifest, existing: Dataset | None, **settings: Any) -> Plan:
    if all(entry.table.startswith(SHARED) for entry in scan.entries):
        raise DataError(" ".join(["The source has no usable clip.", *scan.notes, *scan.skipped[:3]]))
    stored = stored_clips(existing) if existing else {}
    if existing:
        keep_new(scan, source, existing, stored, **settings)
    return make_plan(manifest, scan.entries, stored)


def _split_notes(scan: Scan, is_append: bool) -> list[str]:
    held_out = [entry.id for entry in scan.entries if entry.table == "val"]
    notes = [f"Held out as val: {some(held_out, 64)}."] if held_out else []
    if scan.entries and not is_append and not any(entry.table == "train" for entry in scan.entries):
        notes.append("Warning: no clip was left for train. Hold fewer out, or pass split= when loading.")
    return notes


def _plan_text(plan: Plan) -> str:
    clips, shards, sizes = Counter(), Counter(), Counter()  # type: ignore[var-annotated]
    for task in plan.tasks:
        clips[task.table] += len(task.entries)
        shards[task.table] += len(task.shards)
        sizes[task.table] += task.size
    rows = [(name, clips[name], shards[name], show_size(sizes[name])) for name in clips]
    return columns_text([("table", "clips", "shards", "size"), *rows])


def _begin(
    source: Source,
    store: Store,
    plan: Plan,
    scan: Scan,
    parts: int,
    *,
    append: bool,
    may_replan: bool,
    notes: list[str],
) -> Journal:
    paths = [path for task in plan.tasks for path in task.shards]
    paths += [CARD, *{index_path(task.table, plan.manifest.revision) for task in plan.tasks}]
    tasks = {task.digest: task.table for task in plan.tasks}
    destination = Destination(store)
    earlier = destination.earlier
    if earlier and earlier.manifest.revision == plan.manifest.revision and earlier.tasks != tasks:
        if not may_replan:
            raise ValueError(
                f"The source or the options have changed since other parts were written to {store.url}. Give every "
                "part the same ones; or, once no part is running, run one without --part to finish on the new plan."
            )
        notes.append(
            "The source or the options changed since an unfinished run, so the shards they affect were redone."
        )
    journal = Journal(manifest=plan.manifest, tasks=tasks, owned=paths, parts=parts, skipped=scan.skipped)
    return destination.begin(journal, inputs=input_files(source), keep_dataset=append)


def _unfinished(store: Store, tasks: Sequence[Task], skip_bad: bool) -> list[Task]:
    sizes = store.list()

    def is_done(task: Task) -> bool:
        receipt = load_receipt(store, task.digest, sizes)
        return receipt is not None and (skip_bad or not receipt.skipped)

    todo = [task for task, done in zip(tasks, map_threads(is_done, tasks), strict=True) if not done]
    store.discard_unfinished({path for task in todo for path in (*task.shards, receipt_path(task.digest))})
    return todo


def _write(writer: TaskWriter, tasks: Sequence[Task], workers: int, ray: str | None, progress: bool) -> None:
    if ray:
        finished = map_ray(writer, tasks, ray, workers)
    else:
        fork, workers = getattr(writer.source, "fork_safe", True), 1 if writer.store.one_process_only else workers
        finished = (task for task, _ in map_processes(writer, tasks, workers, fork=fork))
    with progress_bar("write", sum(task.size for task in tasks), progress) as bar:
        for task in finished:
            bar.update(task.size)
