"""The step `add_columns`: new metadata, joined to the clips by their id or by another column."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from wds_tools.dataset.cells import repeated_values
from wds_tools.dataset.draft import Draft
from wds_tools.dataset.groups import SplitGroups, count_moved, labels_of_clips, moves_out_of_train, stored_column
from wds_tools.dataset.table import CLIP_COLUMNS
from wds_tools.editing.path_keys import rows_by_path
from wds_tools.editing.user_tables import UserTable, comparable_keys
from wds_tools.errors import DataError
from wds_tools.format.edits import ADD_COLUMNS
from wds_tools.format.metadata import MAX_COLUMNS, Columns, Type, arrow_type, as_type, common_type
from wds_tools.units import counted, some

_LAYOUTS_WITH_STEMS = ("musubi", "sd-scripts")


def add_columns(draft: Draft, table: UserTable, on: str, *, replace: bool, update: bool) -> None:
    """`on` is the dataset's column, which the table's keys are matched with."""
    _check_names(draft, table, replace or update)
    positions = _rows_for_clips(draft, table, on)
    is_matched = np.asarray(positions.is_valid())
    updated = [name for name in table.columns if update and name in draft.columns]
    columns = {name: (values.take(positions), kind) for name, (values, kind) in table.columns.items()}
    for name in updated:
        columns[name] = _updated(draft, table, name, positions)
    is_listed = np.ones_like(is_matched) if updated else is_matched
    rows = {split.name: split.rows[mask] for split, mask in draft.by_written_split(is_listed)}
    kinds = {name: kind for name, (_, kind) in columns.items()}
    values = {f"meta:{name}": column.filter(is_listed) for name, (column, _) in columns.items()}
    summary = _summary(table, kinds, positions, is_update=bool(updated))

    regrouped = [each for each in draft.dataset.manifest.groupings if stored_column(kinds, each)]
    held_out = {grouping: _splits_of_whole_groups(draft, grouping) for grouping in regrouped}
    draft.add(ADD_COLUMNS, summary, rows=rows, values=values, columns=kinds)
    for grouping, splits in held_out.items():
        _keep_groups_whole(draft, grouping, splits)
    draft.lines += [*table.notes, *_stray_text_warnings(table)]


def _rows_for_clips(draft: Draft, table: UserTable, on: str) -> Any:
    """For each clip, its row of the table, or null."""
    stored = joining_column(draft, on, f"To match a column of {table.name} with one of these, pass --on THEIRS=OURS.")
    keys = comparable_keys(table, stored.type)
    _refuse_repeats(table, on, keys)
    if stored.type != pa.large_string():
        positions = pc.index_in(stored, value_set=keys, skip_nulls=True)
    elif on == "stem" and draft.dataset.layout in _LAYOUTS_WITH_STEMS:
        positions = rows_by_path(_with_folders(draft, stored), keys, table.name, are_paths=True)
    else:
        positions = rows_by_path(stored, keys, table.name)
    if positions.null_count == len(positions):
        raise DataError(
            f"No row of {table.name} matches a clip. It has keys such as {table.keys[:3].to_pylist()!r:.200}, and the "
            f"dataset's {on} has {stored[:1000].unique()[:3].to_pylist()!r:.200}. Check the values, and --on."
        )
    return positions


def _with_folders(draft: Draft, stems: Any) -> Any:
    """Stems are unique only within a folder."""
    folders = pc.replace_substring_regex(joining_column(draft, "clip"), "[^/]+$", "")
    return pc.binary_join_element_wise(folders, stems, pa.scalar("", pa.large_string()))


def _updated(draft: Draft, table: UserTable, name: str, positions: Any) -> tuple[Any, Type]:
    """Each clip's value and their type: the table's for a clip that has a row, and otherwise the one that it has."""
    old_kind = draft.columns[name]
    new, new_kind = table.columns[name]
    if old_kind == "text" and name in table.cells:  # a CSV cannot say that its 007 is text
        new, new_kind = table.cells[name], "text"
    if new.null_count == len(new):
        new, new_kind = pa.nulls(len(new), arrow_type(old_kind)), old_kind
    kind = common_type(old_kind, new_kind)
    if kind == "json" and old_kind != "json":
        raise DataError(
            f"{table.name}: {name} is {new_kind} there, but {old_kind} in the dataset. Mend or empty the cells that "
            "are not, or pass --replace to replace the whole column."
        )
    old = draft.values_of(name)
    both = pa.concat_arrays([as_type(new, new_kind, kind), as_type(old, old_kind, kind)])
    own_places = pa.array(len(new) + np.arange(len(old)))
    return both.take(pc.coalesce(positions.cast(pa.int64()), own_places)), kind


def _summary(table: UserTable, kinds: Columns, positions: Any, *, is_update: bool) -> str:
    names = some([f"{name} ({kind})" if isinstance(kind, str) else name for name, kind in kinds.items()])
    matched = positions.drop_null()
    clips = counted(len(matched), "clip")
    summary = f"Updated {names} in {clips}." if is_update else f"Added {names} to {clips}."
    if positions.null_count and not is_update:
        summary += f" Left null in {counted(positions.null_count, 'clip')} without a row."
    if without_clip := len(table.keys) - np.count_nonzero(np.bincount(matched)):
        summary += f" Left out {counted(int(without_clip), 'row')} without a clip."
    return summary


def _splits_of_whole_groups(draft: Draft, grouping: str) -> Any:
    """For each clip, its split if it is held out with all of its group, and otherwise null."""
    labels = labels_of_clips(draft, grouping)
    splits = draft.splits_of_clips()
    is_train = pc.equal(splits, "train")
    is_trained_on = pc.is_in(labels, labels.filter(is_train), skip_nulls=True)
    return pc.if_else(pc.or_(is_train, is_trained_on), None, splits)


def _keep_groups_whole(draft: Draft, grouping: str, splits: Any) -> None:
    """New values may put train clips into a group with clips that were held out, whose `splits` these are."""
    labels = labels_of_clips(draft, grouping)
    was_held_out = splits.is_valid()
    groups = SplitGroups.of(labels.filter(was_held_out), splits.filter(was_held_out))
    if moves := moves_out_of_train(draft, groups.splits_for(labels)):
        draft.place(f"Held out {counted(count_moved(moves), 'clip')} whose new {grouping} is held out.", moves)


def _stray_text_warnings(table: UserTable) -> Iterator[str]:
    """One cell such as n/a makes a whole column of scores text."""
    for name, (values, kind) in table.columns.items():
        if kind in ("text", "json"):
            is_number = pc.match_substring_regex(values, r"^-?(0|[1-9]\d*)([.,]\d+)?([eE][+-]?\d+)?$")
            others = pc.indices_nonzero(pc.invert(is_number).fill_null(False))
            if 0 < 2 * len(others) <= len(values) - values.null_count:
                row = others[0].as_py()
                cell = f"{table.origin(row)} has {values[row].as_py()!r:.60}"
                yield (
                    f"Warning: {name} was added as {kind}, because {cell}. "
                    "If it should be numbers, mend or empty such cells, and add it again with --replace."
                )


def joining_column(draft: Draft, name: str, advice: str = "") -> Any:
    """One value for each clip that is in a split, written split after written split."""
    known = [*CLIP_COLUMNS, *draft.splits[0].table.metadata_names().values()]
    if name not in known:
        raise ValueError(f"The dataset has no column {name!r}, only: {some(known, 40)}. {advice}".rstrip())
    values = pa.concat_arrays([split.column(name) for split in draft.splits])
    if pa.types.is_nested(values.type) or values.type == pa.null():
        raise ValueError(f"{name} is a column of {draft.columns.get(name)}. Choose one that has a number or a text.")
    return values


def _check_names(draft: Draft, table: UserTable, replace: bool) -> None:
    if not len(table.keys):
        raise DataError(f"{table.name} has no rows. Export it again.")
    if not table.columns:
        raise DataError(f"{table.name} has no column to add, only the one that names the clips.")
    existing = [name for name in table.columns if name in draft.columns]
    if references := [name for name in existing if name in draft.splits[0].table.info.references]:
        raise ValueError(f"{some(references)} holds the numbers of shared rows, and cannot be replaced. Rename it.")
    if existing and not replace:
        raise ValueError(
            f"The dataset already has the column {some(existing)}. Rename it; or pass --update (update=True) to "
            "change the clips that have a row, or --replace (replace=True) to replace all of its values."
        )
    if len(draft.columns.keys() | table.columns.keys()) > MAX_COLUMNS:
        raise DataError(f"A dataset can have {MAX_COLUMNS:,} metadata columns. Add fewer, or drop some first.")


def _refuse_repeats(table: UserTable, on: str, keys: Any) -> None:
    repeated = repeated_values(keys)
    if len(repeated):
        rows = pc.indices_nonzero(pc.equal(keys, repeated[0]).fill_null(False))[:2].to_pylist()
        raise DataError(
            f"{table.name}, {' and '.join(map(table.origin, rows))}: {on} {repeated[0].as_py()!r:.200} is repeated "
            f"({counted(len(repeated), 'value')} in all). Keep one row for each."
        )
