"""`edit`: a block of steps that becomes one revision, or none."""

import json
import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import partial
from typing import Any

import xxhash

from wds_tools.dataset.draft import Draft
from wds_tools.dataset.opened import Dataset, open_dataset
from wds_tools.editing.columns import add_columns
from wds_tools.editing.dropping import drop_listed, drop_where, hide, revert
from wds_tools.editing.splitting import split_listed, split_train, split_where
from wds_tools.editing.storing import store_draft
from wds_tools.editing.tensors import add_tensors
from wds_tools.editing.user_tables import load_clip_ids, load_table
from wds_tools.storage import Location, StorageOptions, open_store
from wds_tools.writing.claim import Claim
from wds_tools.writing.summary import Summary
from wds_tools.writing.transaction import Transaction

Step = Callable[[Draft], None]


def edit(
    location: Location, *, dry_run: bool = False, progress: bool = True, storage_options: StorageOptions = None
) -> "Change":
    """Change a dataset without touching a tar. The steps of the block become one revision, or none if it raises.

    For example, `with wds_tools.edit("latents") as change: change.drop(where=[("score", "<", 0.3)])`.

    Args:
        location: The dataset's folder or URL.
        dry_run: Only say in `summary` what would change.
        progress: Show a bar while tensors are copied, if stderr is a terminal.
        storage_options: Settings for the store, as docs/storage.md lists them.
    """
    return Change(location, dry_run=dry_run, progress=progress, storage_options=storage_options)


class Change:
    """Later steps see the earlier ones. A step that raises leaves no trace. Afterwards `summary` says what was done."""

    summary: Summary

    def __init__(self, location: Location, *, dry_run: bool, progress: bool, storage_options: StorageOptions) -> None:
        self._location = location
        self._options = storage_options
        self._is_dry_run = dry_run
        self._progress = progress
        self._draft: Draft | None = None
        self._job = ""  # a word for each step so far
        self._finished_job = ""
        self._waiting: list[Step] = []

    def __enter__(self) -> "Change":
        store = open_store(self._location, self._options)
        if not self._is_dry_run and Claim.read(store).decision:
            with Transaction(store, is_edit=True) as transaction:  # which finishes a killed writer's commit
                self._finished_job = transaction.finished_job or ""
        self._draft = Draft(open_dataset(self._location, storage_options=self._options))
        return self

    def add_columns(
        self, data: Any, *, on: str = "clip", replace: bool = False, update: bool = False, encoding: str | None = None
    ) -> None:
        """Add metadata to the clips, as in `add_columns("scores.csv", on="video=clip")`.

        Args:
            data: A CSV, JSON Lines or Parquet file, an Arrow table, or a dict of lists.
            on: The column that both have, or "THEIRS=OURS". A path also matches without its folders and extension.
            replace: Replace columns of the same name. A clip without a row then has null.
            update: Change columns of the same name only in the clips that have a row.
            encoding: That of a text file which is not Unicode, such as "cp1251".
        """
        if replace and update:
            raise ValueError("--replace empties the clips that have no row, and --update keeps them. Pass one of them.")
        theirs, _, ours = on.partition("=")
        table = load_table(data, theirs, encoding, self._options)
        step = partial(add_columns, table=table, on=ours or theirs, replace=replace, update=update)
        self._take(step, "update" if update else "columns", table.digest(), on)

    def add_tensors(self, dataset: Location, *, replace: bool = False) -> None:
        """Copy in another dataset's tensors, and the shared tables that its columns refer to, with those columns.

        Args:
            dataset: The folder or URL of a dataset that has the same clip ids.
            replace: Replace tensors of the same name in every clip.
        """
        source = open_dataset(dataset, storage_options=self._options)
        self._take(lambda draft: add_tensors(draft, source, replace), "tensors", source.fingerprint)

    def drop(
        self,
        *,
        where: Sequence[Any] | None = None,
        clips: Any = None,
        columns: Sequence[str] | None = None,
        tensors: Sequence[str] | None = None,
        encoding: str | None = None,
    ) -> None:
        """Take clips, and then columns and tensors, out of view. Their bytes stay until a `repack`.

        Args:
            where: Drop the clips that meet all of these conditions, such as `[("score", "<", 0.3)]`.
            clips: Drop these: a list of ids or keys, or a file that has one on each line or in a column `clip`.
            columns: The names of metadata columns to drop.
            tensors: The names of tensors to drop.
            encoding: That of a text file which is not Unicode, such as "cp1251".
        """
        if not where and clips is None and not columns and not tensors:
            raise ValueError("Say what to drop: --where, --clips, --columns or --tensors.")
        listed = None if clips is None else load_clip_ids(clips, encoding, self._options)
        column_names = _names(columns)
        tensor_names = _names(tensors)

        def step(draft: Draft) -> None:
            if where:
                drop_where(draft, where)
            if listed:
                drop_listed(draft, listed)
            if column_names or tensor_names:
                hide(draft, column_names, tensor_names)

        self._take(step, "drop", where, listed and listed.digest(), column_names, tensor_names)

    def split(
        self,
        fractions: Mapping[str, Any] | str,
        *,
        where: Sequence[Any] | None = None,
        group_by: str | None = None,
        seed: int = 0,
        encoding: str | None = None,
    ) -> None:
        """Hold clips out, as in `split({"val": 0.02, "test": ["a", "b"]})` or `split("val", where=...)`.

        Args:
            fractions: For each split, its fraction of train, or its clips as `drop` takes them. With `where`, a name.
            where: Move the train clips that meet all of these conditions.
            group_by: A column. Clips with one value of it stay together, also those that are appended later. By
                default it is that of the last split, or the source video where the layout knows it.
            seed: Chooses the groups for a fraction.
            encoding: That of a text file which is not Unicode, such as "cp1251".
        """
        if isinstance(fractions, str) and where:
            step = partial(split_where, name=fractions, where=where, group_by=group_by)
            self._take(step, "split", fractions, where, group_by)
            return
        if not isinstance(fractions, Mapping) or not fractions or where:
            raise ValueError('Say which splits to make, as in {"val": 0.02}, {"val": ids}, or "val" with where=.')
        listed = {name: clips for name, clips in fractions.items() if isinstance(clips, Iterable | os.PathLike)}
        lists = {name: load_clip_ids(clips, encoding, self._options) for name, clips in listed.items()}
        shares = {name: share for name, share in fractions.items() if name not in lists}

        def both(draft: Draft) -> None:
            if lists:
                split_listed(draft, lists, group_by)
            if shares:
                split_train(draft, shares, group_by, seed)

        digests = {name: clips.digest() for name, clips in lists.items()}
        self._take(both, "split", shares | digests, group_by, seed)

    def revert(self, revision: int) -> None:
        """Make the dataset equal to an earlier revision. Steps before this one are undone too.

        Args:
            revision: Its number, as `shardify log` lists it.
        """
        self._take(lambda draft: revert(draft, revision), "revert", revision)

    def _take(self, step: Step, *description: Any) -> None:
        """A run that was killed after its commit may be repeated, so steps wait while they look like its steps."""
        text = json.dumps(description, default=_as_json)
        job = self._job + xxhash.xxh3_64_hexdigest(text.encode()) + " "
        if self._finished_job.startswith(job):
            self._waiting.append(step)
        else:
            self._apply(step)
        self._job = job

    def _apply(self, *steps: Step) -> Draft:
        if self._draft is None:
            raise ValueError("An edit works only inside its block: with wds_tools.edit(dataset) as change: ...")
        draft = self._draft.fork()
        for step in (*self._waiting, *steps):
            step(draft)
        self._draft = draft
        self._waiting = []
        return draft

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        try:
            if error is None:
                self.summary = self._finish()
        finally:
            self._draft = None

    def _finish(self) -> Summary:
        if self._draft and self._job and self._job == self._finished_job:
            with Transaction(self._draft.base.store, is_edit=True) as transaction:
                transaction.finish()
            return _summary(self._draft.base, "An earlier run had made this edit", [])
        draft = self._apply()
        if draft.is_empty:
            return _summary(draft.base, "Nothing changed", draft.lines)
        if self._is_dry_run:
            return _summary(draft.base, "Dry run: nothing was written", draft.lines)
        store_draft(draft, self._job, progress=self._progress)
        return _summary(draft.dataset, "Edited", draft.lines)


def _summary(dataset: Dataset, outcome: str, lines: list[str]) -> Summary:
    return Summary(text=f"{outcome}. {dataset.store.url} is at revision {dataset.revision}.", notes=lines)


def _names(names: Sequence[str] | None) -> list[str]:
    return [names] if isinstance(names, str) else list(dict.fromkeys(names or ()))


def _as_json(value: Any) -> Any:
    if hasattr(value, "tolist"):
        return value.tolist()
    return sorted(map(repr, value)) if isinstance(value, set | frozenset) else repr(value)
