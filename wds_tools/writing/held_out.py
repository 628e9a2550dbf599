"""Keeping appended clips with their groups. It is done at the commit, since a split may come while ranks write."""

from collections.abc import Collection, Mapping, Sequence
from functools import cache
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from wds_tools.dataset.draft import Draft
from wds_tools.dataset.groups import (
    SplitGroups,
    count_moved,
    group_labels,
    has_grouping,
    known_groups,
    label_of,
    labels_of_clips,
    moves_out_of_train,
    stored_column,
)
from wds_tools.dataset.opened import Dataset
from wds_tools.dataset.views import SplitView
from wds_tools.errors import DataError
from wds_tools.format.edits import BY_ID
from wds_tools.format.manifest import Manifest
from wds_tools.units import counted
from wds_tools.writing.transaction import Transaction


class Move(NamedTuple):
    """A stored clip, by the split that it was written to and its row there; and its new split, or None to drop it."""

    table: str
    row: int
    to: str | None


def _no_group(grouping: str) -> str:
    return (
        f"the dataset was split by {grouping}, and without a value of that, a held-out group could reach train. Give "
        f"the new clips their {grouping}: if their source lacks it, write them apart, add the column there, and bring "
        "them in with shardify repack --append. To end the grouping, revert that split or drop the column"
    )


class GroupRules:
    """Refuses, before a clip is written, what the commit could not put right."""

    def __init__(self, dataset: Dataset, followed: Collection[str] = ()) -> None:
        """`followed` are groupings by which the new clips' source was split. What it holds out leaves train."""
        self._dataset = dataset
        self._followed = followed
        self._columns: dict[str, str] = {}  # by grouping
        self._trained = cache(self._groups_in_train)
        for grouping in dataset.manifest.groupings:
            columns = SplitView(dataset, dataset.manifest.written_splits[0], is_placed=False).table().info.columns
            if grouping != BY_ID and (column := stored_column(columns, grouping)):
                self._columns[grouping] = column

    def _groups_in_train(self, grouping: str) -> set[bytes]:
        return set(known_groups(self._dataset, grouping, self._dataset.revision).in_train.to_pylist())

    def check(self, meta: Mapping[str, Any], split: str) -> None:
        """A clip for train must have a group, and one for another split must not be of a group that is in train."""
        for grouping, column in self._columns.items():
            value = meta.get(column)
            if split == "train" and value is None:
                raise DataError(f"it has no {column}, but {_no_group(column)}")
            if (
                split != "train"
                and grouping not in self._followed
                and label_of(value, grouping) in self._trained(grouping)
            ):
                raise DataError(
                    f"it is meant for {split}, but the dataset was split by {column}, and {value!r:.100} is in train. "
                    "Write it to train, or leave it out"
                )


def place_appended(transaction: Transaction, manifest: Manifest, followed: Sequence[Move]) -> Manifest:
    """The append's manifest, with edits that make the `followed` moves and keep held-out groups whole."""
    if not followed and not manifest.groupings:
        return manifest
    draft = Draft(Dataset(transaction.store, manifest).draft(manifest, {}, {}), manifest.revision)
    if followed:
        _follow(draft, followed)
    for grouping in manifest.groupings:
        _hold_out(draft, grouping)
        if grouping != BY_ID:  # ids mean nothing from one source to another
            _join_newly_held_out(draft, grouping, followed)
    transaction.reserve(draft.files)
    for path, data in draft.files.items():
        transaction.files.write(path, data)
    return draft.dataset.manifest


def _follow(draft: Draft, moves: Sequence[Move]) -> None:
    rows: dict[str, dict[str | None, Any]] = {}
    for table, row, target in moves:
        rows.setdefault(table, {}).setdefault(target, []).append(row)
    dropped = sum(move.to is None for move in moves)
    summary = f"Dropped {counted(dropped, 'clip')} and held out {len(moves) - dropped:,}, as their source has."
    draft.place(summary, rows)


def _hold_out(draft: Draft, grouping: str) -> None:
    labels = []
    are_new = []
    for split in draft.splits:
        written = draft.dataset.written_table(split.name)  # which has their own values, even of a dropped column
        labels.append(group_labels(written, grouping).take(split.rows))
        are_new.append(written.revisions()[split.rows] == draft.revision)
    label_of_clip = pa.concat_arrays(labels)
    is_new = np.concatenate(are_new)

    is_new_in_train = is_new & np.asarray(pc.equal(draft.splits_of_clips(), "train"))
    without_group = label_of_clip.filter(is_new_in_train).null_count
    if without_group and has_grouping(draft.splits[0].table, grouping):
        clips = counted(without_group, "new clip")
        raise DataError(f"{draft.dataset.store.url} cannot take {clips}: {_no_group(grouping)}.")

    targets = known_groups(draft.dataset, grouping, draft.revision - 1).splits_for(label_of_clip)
    moves = moves_out_of_train(draft, pc.if_else(is_new, targets, None))
    if moves:
        draft.place(f"Held out {counted(count_moved(moves), 'appended clip')}, going by {grouping}.", moves)


def _join_newly_held_out(draft: Draft, grouping: str, followed: Sequence[Move]) -> None:
    """A group of which this append holds a clip out leaves train altogether."""
    are_touched = []
    for split in draft.splits:
        is_new = draft.dataset.written_table(split.name).revisions()[split.rows] == draft.revision
        are_touched.append(is_new | np.isin(split.rows, [move.row for move in followed if move.table == split.name]))
    is_touched = np.concatenate(are_touched)
    labels = labels_of_clips(draft, grouping)
    splits = draft.splits_of_clips()
    has_left = is_touched & np.asarray(pc.not_equal(splits, "train"))

    groups = SplitGroups.of(labels.filter(has_left), splits.filter(has_left))
    if moves := moves_out_of_train(draft, groups.splits_for(labels)):
        draft.place(f"Held out {counted(count_moved(moves), 'more clip')}, going by {grouping}.", moves)
