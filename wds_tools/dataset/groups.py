"""The groups that a split has held out, such as films. Clips that join one later are held out too."""

from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from wds_tools.dataset.draft import Draft
from wds_tools.dataset.opened import Dataset
from wds_tools.dataset.table import CLIP_COLUMNS, Table
from wds_tools.format.edits import BY_CLIP_PATH
from wds_tools.format.metadata import Columns, ColumnTypes, arrow_type, conform
from wds_tools.names import renamed_apart

_VIDEO_IN_CLIP_PATH = r"^(?:.*/)?[^/]*?__([^/]*?)(?:__[^/]*)?$"  # the second of the name's parts


def stored_column(columns: Columns, grouping: str) -> str | None:
    """The metadata column among `columns` that gives a clip its group."""
    if grouping == BY_CLIP_PATH:
        return "clip_path" if "clip_path" in columns else None
    return renamed_apart(CLIP_COLUMNS, {name: name for name in columns}).get(grouping)


def has_grouping(table: Table, grouping: str) -> bool:
    return grouping in CLIP_COLUMNS or stored_column(table.info.columns, grouping) is not None


def kept_groupings(dataset: Dataset) -> list[str]:
    """Those that a copy of its clips must remember, as clips say nothing of the splits that placed them."""
    table = dataset.table(dataset.splits[0])
    return [grouping for grouping in dataset.manifest.groupings if has_grouping(table, grouping)]


def group_values(table: Table, grouping: str) -> Any:
    """Each clip's group, in the type of its column. All are null if the table lacks that column."""
    if not has_grouping(table, grouping):
        return pa.nulls(len(table))
    return _derived(table.clip_column("clip_path" if grouping == BY_CLIP_PATH else grouping), grouping)


def _derived(values: Any, grouping: str) -> Any:
    if grouping != BY_CLIP_PATH:
        return values
    return pc.replace_substring_regex(values.cast(pa.large_string()), _VIDEO_IN_CLIP_PATH, r"\1")


def _as_labels(values: Any) -> Any:
    """Bytes that are equal for 7, 7.0 and "7", since a column's type may differ between an edit and the tars."""
    if pa.types.is_nested(values.type):
        return pa.nulls(len(values), pa.large_binary())
    if values.type != pa.large_binary():
        values = pc.utf8_trim(values.cast(pa.large_string()), '"')  # a column of mixed types quotes its text
    return values.cast(pa.large_binary())


def group_labels(table: Table, grouping: str) -> Any:
    return _as_labels(group_values(table, grouping))


def label_of(value: Any, grouping: str) -> bytes | None:
    """`group_labels` for one value of the grouping's column."""
    types = ColumnTypes()
    types.add({"it": value})
    columns = types.columns()
    values = pa.array([conform({"it": value}, columns)["it"]], arrow_type(columns["it"]))
    return _as_labels(_derived(values, grouping))[0].as_py()


def labels_of_clips(draft: Draft, grouping: str) -> Any:
    """One for each clip that is in a split, written split after written split."""
    return pa.concat_arrays([group_labels(split.table, grouping).take(split.rows) for split in draft.splits])


class SplitGroups(NamedTuple):
    """Arrays of the labels of groups that are wholly held out, of the split of each, and of those wholly in train."""

    held_out: Any
    splits: Any
    in_train: Any

    @classmethod
    def of(cls, labels: Any, splits: Any) -> "SplitGroups":
        """Of clips with these labels, in these splits. A group that has clips on both sides is neither."""
        is_train = pc.equal(splits, "train")
        trained = labels.filter(is_train).drop_null().unique()
        others = labels.filter(pc.invert(is_train))
        is_held_out = pc.and_(labels.is_valid(), pc.invert(pc.is_in(labels, trained)))
        in_train = trained.filter(pc.invert(pc.is_in(trained, others)))
        return cls(labels.filter(is_held_out), splits.filter(is_held_out), in_train)

    def splits_for(self, labels: Any) -> Any:
        """For each label the split that holds its group out, or null."""
        return self.splits.take(pc.index_in(labels, value_set=self.held_out))


def _groups_among(dataset: Dataset, grouping: str, written_until: int) -> SplitGroups:
    """Going by the clips of revisions up to `written_until`."""
    draft = Draft(dataset)
    is_early = np.concatenate([split.table.revisions()[split.rows] <= written_until for split in draft.splits])
    return SplitGroups.of(labels_of_clips(draft, grouping).filter(is_early), draft.splits_of_clips().filter(is_early))


def known_groups(dataset: Dataset, grouping: str, written_until: int) -> SplitGroups:
    """Where the groups are now, and where a split once put those whose clips have lost their value or been dropped."""
    groups = _groups_among(dataset, grouping, written_until)
    manifest = dataset.manifest
    for edit in manifest.overlay.splittings:
        if edit.group_by == grouping:
            edits_then = manifest.edits[: manifest.edits.index(edit) + 1]
            then = _groups_among(dataset.draft(replace(manifest, edits=edits_then), {}, {}), grouping, edit.revision)
            still_counts = pc.invert(pc.is_in(then.held_out, groups.in_train))
            held_out = pa.concat_arrays([groups.held_out, then.held_out.filter(still_counts)])
            splits = pa.concat_arrays([groups.splits, then.splits.filter(still_counts)])
            groups = SplitGroups(held_out, splits, groups.in_train)
    return groups


def moves_out_of_train(draft: Draft, targets: Any) -> dict[str, dict[str | None, np.ndarray]]:
    """What `Draft.place` takes. `targets` has a split or null for each clip that is in a split."""
    is_train = pc.equal(draft.splits_of_clips(), "train")
    moves: dict[str, dict[str | None, np.ndarray]] = {}
    for target in targets.filter(is_train).drop_null().unique().to_pylist():
        is_moved = np.asarray(pc.and_(is_train, pc.equal(targets, target).fill_null(False)))
        for split, own in draft.by_written_split(is_moved):
            moves.setdefault(split.name, {})[target] = split.rows[own]
    return moves


def count_moved(moves: dict[str, dict[str | None, np.ndarray]]) -> int:
    return sum(len(rows) for by_target in moves.values() for rows in by_target.values())
