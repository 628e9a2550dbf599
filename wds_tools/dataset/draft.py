"""A revision in the making. Each step sees the dataset as the steps before it left it, and nothing is stored yet."""

from collections.abc import Mapping, Sequence
from copy import copy
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from wds_tools.dataset.edit_files import encode_edit_file
from wds_tools.dataset.opened import Dataset
from wds_tools.dataset.table import Table
from wds_tools.dataset.views import SplitView, is_undone, splits_now
from wds_tools.format.edits import PLACE, Edit
from wds_tools.format.files import StoredFile, edit_path
from wds_tools.format.metadata import Columns
from wds_tools.storage import Store


class WrittenSplit:
    """The clips that were written to one split, with their edits, wherever they are now."""

    def __init__(self, dataset: Dataset, name: str) -> None:
        self.name = name
        self.table = SplitView(dataset, name, is_placed=False).table()
        self.now = splits_now(dataset, name).dictionary_decode()  # null for a dropped clip
        self.rows = np.flatnonzero(np.asarray(self.now.is_valid()))  # those that are in some split

    def column(self, name: str) -> Any:
        """One of `clips()`, for `rows`."""
        return self.table.clip_column(name).take(self.rows)


@dataclass(frozen=True, kw_only=True)
class ShardCopy:
    store: Store
    file: StoredFile
    path: str  # in the edited dataset


class Draft:
    def __init__(self, base: Dataset, revision: int | None = None) -> None:
        """Its steps make the revision after `base`, or join the one that is given."""
        self.base = self.dataset = base
        self.revision = revision or base.revision + 1
        self.files: dict[str, bytes] = {}
        self.copies: list[ShardCopy] = []
        self.lines: list[str] = []  # for the summary

    def fork(self) -> "Draft":
        """A copy, so that a step which fails halfway can be thrown away."""
        other = copy(self)
        other.files = dict(self.files)
        other.copies = list(self.copies)
        other.lines = list(self.lines)
        return other

    @property
    def is_empty(self) -> bool:
        return self.dataset is self.base

    @cached_property
    def splits(self) -> list[WrittenSplit]:
        return [WrittenSplit(self.dataset, name) for name in self.dataset.manifest.written_splits]

    @property
    def clip_count(self) -> int:
        return sum(len(split.rows) for split in self.splits)

    @property
    def columns(self) -> Columns:
        return self.splits[0].table.info.columns

    @property
    def tensors(self) -> list[str]:
        return list(dict.fromkeys(name for split in self.splits for name in split.table.tensors))

    def splits_of_clips(self) -> Any:
        """The split of each clip that is in one, written split after written split."""
        return pa.concat_arrays([split.now.take(split.rows) for split in self.splits])

    def values_of(self, column: str) -> Any:
        """A metadata column, in the order of `splits_of_clips`."""
        return pa.concat_arrays([split.table.column(column, split.rows) for split in self.splits])

    def by_written_split(self, values: np.ndarray) -> list[tuple[WrittenSplit, np.ndarray]]:
        """Cut up `values`, which has one for each clip that is in a split, written split after written split."""
        ends = np.cumsum([len(split.rows) for split in self.splits])
        return list(zip(self.splits, np.split(values, ends[:-1]), strict=True))

    def add(
        self,
        kind: str,
        summary: str,
        *,
        rows: Mapping[str, np.ndarray] | None = None,
        values: Mapping[str, Any] | None = None,
        added: Sequence[Table] = (),
        **fields: Any,
    ) -> None:
        """Take one step. `values` are the columns of its file, for `rows` of each written split."""
        manifest = self.dataset.manifest
        files = {}
        file = None
        if rows is not None and values is not None:
            path = edit_path(len(manifest.edits) + 1)
            files[path] = encode_edit_file(rows, values)
            count = sum(map(len, rows.values()))
            file = StoredFile.holding(files[path], path=path, rows=count, revision=self.revision)
        edit = Edit(revision=self.revision, kind=kind, summary=summary, file=file, **fields)
        new_tables = {table.name: table for table in added}
        tables = manifest.tables | {name: table.info for name, table in new_tables.items()}
        manifest = replace(manifest, revision=self.revision, edits=(*manifest.edits, edit), tables=tables)
        self.dataset = self.dataset.draft(manifest, files, new_tables)
        self.files |= files
        self.lines.append(summary)
        vars(self).pop("splits", None)  # that cached property is out of date

    def place(self, summary: str, rows: Mapping[str, Mapping[str | None, np.ndarray]], group_by: str = "") -> None:
        """Move clips: by written split, and then by their new split, or None to drop them."""
        listed = {}
        targets = []
        counts: dict[str, dict[str, int]] = {}
        for split in self.splits:
            now = split.now
            for target, moved in rows.get(split.name, {}).items():
                is_moved = np.zeros(len(now), bool)
                is_moved[moved] = True
                now = pc.if_else(is_moved, pa.scalar(target, pa.string()), now)
            for each in now.drop_null().value_counts().to_pylist():
                counts.setdefault(each["values"], {})[split.name] = each["counts"]
            is_at_home = np.asarray(pc.equal(now, split.name).fill_null(False))
            is_gone = is_undone(self.dataset, self.dataset.written_table(split.name))
            listed[split.name] = np.flatnonzero(~is_at_home & ~is_gone)
            targets.append(now.take(listed[split.name]))
        values = {"split": pa.concat_arrays(targets).dictionary_encode()}
        self.add(PLACE, summary, rows=listed, values=values, splits=counts, group_by=group_by)
