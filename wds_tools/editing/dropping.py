"""The steps that take something out of view: clips, columns, tensors, or whole revisions. No byte is removed."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from wds_tools.dataset.draft import Draft
from wds_tools.dataset.where import select_clips, show_where
from wds_tools.editing.listed import listed_rows
from wds_tools.editing.user_tables import UserTable
from wds_tools.format.edits import HIDE, REVERT
from wds_tools.units import counted, some


def drop_where(draft: Draft, where: Sequence[Any]) -> None:
    chosen = {split.name: select_clips(split.table, where) for split in draft.splits}
    _drop(draft, chosen, f"where {show_where(where):.200}")


def drop_listed(draft: Draft, listed: UserTable) -> None:
    chosen, notes = listed_rows(draft, listed, takes_paths=False)
    _drop(draft, chosen, "by id")
    draft.lines += notes


def _drop(draft: Draft, chosen: dict[str, np.ndarray], how: str) -> None:
    rows = {split.name: np.intersect1d(split.rows, chosen[split.name], assume_unique=True) for split in draft.splits}
    count = sum(map(len, rows.values()))
    left = draft.clip_count - count
    if not left:
        raise ValueError(f"Dropping clips {how} would leave none. Check the condition: it names the clips that go.")
    if count:
        summary = f"Dropped {counted(count, 'clip')} {how}, which leaves {left:,}."
        draft.place(summary, {name: {None: dropped} for name, dropped in rows.items()})
    else:
        draft.lines.append(f"There is no clip to drop {how}.")


def hide(draft: Draft, columns: Sequence[str], tensors: Sequence[str]) -> None:
    for what, names, known in (("column", columns, list(draft.columns)), ("tensor", tensors, draft.tensors)):
        if unknown := [name for name in names if name not in known]:
            raise ValueError(f"The dataset has no {what} {some(unknown)}, only: {some(known, 40) or 'none'}.")
    if tensors and not set(draft.tensors) - set(tensors):
        raise ValueError(f"Dropping {some(tensors)} would leave no tensor.")
    names = [f"the column {name}" for name in columns]
    names += [f"the tensor {name}" for name in tensors]
    summary = f"Dropped {some(names)} from {counted(draft.clip_count, 'clip')}."
    draft.add(HIDE, summary, columns={name: draft.columns[name] for name in columns}, tensors=tuple(tensors))
    if tensors:
        check_main_tensors(draft)


def check_main_tensors(draft: Draft) -> None:
    """Spans and windows count the steps of a main tensor, so each clip with a time axis must keep one."""
    for split in draft.splits:
        table, rows = split.table, split.rows
        has_main = table.over_time(lambda time: any(axis.counts_steps for axis in time.values()), rows) > 0
        needs_main = (table.over_time(len, rows) > 0) | (table.steps(rows) > 1)
        lacking = rows[needs_main & ~has_main]
        if len(lacking):
            raise ValueError(
                f"Clip {table.ids(lacking[:1])[0]!r} would have no tensor left with one item for each of its steps. "
                "Add the new main tensor first, or keep the old one."
            )


def revert(draft: Draft, to: int) -> None:
    earlier = draft.base.at(to)
    if to == draft.base.revision and draft.is_empty:
        draft.lines.append(f"The dataset is at revision {to} already.")
        return
    before, after = draft.clip_count, Draft(earlier).clip_count
    draft.add(REVERT, f"Went back to revision {to}, from {counted(before, 'clip')} to {after:,}.", to=to)
