"""The step `split`: holding clips out, by a list, by a condition, or by a seeded hash of their group."""

import numbers
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import xxhash

from wds_tools.dataset.draft import Draft
from wds_tools.dataset.groups import SplitGroups, group_values, has_grouping, labels_of_clips
from wds_tools.dataset.where import select_clips, show_where
from wds_tools.editing.columns import joining_column
from wds_tools.editing.listed import listed_rows
from wds_tools.editing.user_tables import UserTable
from wds_tools.errors import DataError
from wds_tools.format.edits import BY_CLIP_PATH, BY_ID, default_grouping
from wds_tools.format.files import check_table_name, family
from wds_tools.units import counted, require_integer

_STAYS = -1  # in train
_STILL_UNDER_TRAIN = "Other readers still see those clips under train, until you run shardify repack."


def split_listed(draft: Draft, lists: Mapping[str, UserTable], group_by: str | None) -> None:
    """A listed clip moves from any split."""
    chosen = {}
    notes = []
    for name, listed in lists.items():
        rows, own_notes = listed_rows(draft, listed, takes_paths=True)
        chosen[name] = _mask(draft, rows)
        notes += own_notes
    _move_with_groups(draft, chosen, group_by, "by id")
    draft.lines += notes


def split_where(draft: Draft, name: str, where: Sequence[Any], group_by: str | None) -> None:
    """Only clips of train move."""
    matches = _mask(draft, {split.name: select_clips(split.table, where) for split in draft.splits})
    is_train = np.asarray(pc.equal(draft.splits_of_clips(), "train"))
    _move_with_groups(draft, {name: matches & is_train}, group_by, f"where {show_where(where):.200}")


def _mask(draft: Draft, rows: Mapping[str, np.ndarray]) -> np.ndarray:
    """For each clip that is in a split, whether it is among these rows of the written splits."""
    return np.concatenate([np.isin(split.rows, rows[split.name]) for split in draft.splits])


def _move_with_groups(draft: Draft, chosen: Mapping[str, np.ndarray], group_by: str | None, how: str) -> None:
    """Each chosen clip takes its whole group along, so that no group is in two splits."""
    grouping = group_by or _usual_grouping(draft)
    groups = _groups_of_clips(draft, grouping)
    now = draft.splits_of_clips()
    is_taken = np.zeros(len(now), bool)
    rows: dict[str, dict[str | None, np.ndarray]] = {split.name: {} for split in draft.splits}
    parts = []
    for name, is_chosen in chosen.items():
        _check_name(name)
        belongs = is_chosen | np.asarray(pc.is_in(groups, groups.filter(is_chosen), skip_nulls=True))
        if (twice := is_taken & belongs).any():
            raise DataError(
                f"The {_shown(grouping)} {groups.filter(twice)[0].as_py()!r:.200} is listed for {name} and for another "
                "split. Take it off one list, or pass another --group-by."
            )
        is_taken |= belongs
        moves = belongs & np.asarray(pc.not_equal(now, name))
        for split, own in draft.by_written_split(moves):
            rows[split.name][name] = split.rows[own]
        if moves.any():
            parts.append(f"{counted(int(moves.sum()), 'clip')} to {name}")
        if further := int((moves & ~is_chosen).sum()):
            parts[-1] += f" ({further:,} for having the {_shown(grouping)} of a chosen one)"

    is_train = np.asarray(pc.equal(now, "train"))
    if is_train.any() and is_taken[is_train].all():
        raise ValueError(f"Moving clips {how} would leave train empty. Choose fewer, or another --group-by.")
    if not parts:
        draft.lines.append(f"There is no clip to move {how}.")
        return
    draft.place(f"Moved {' and '.join(parts)}, {how}.", rows, grouping)
    draft.lines.append(_STILL_UNDER_TRAIN)


def _shown(grouping: str) -> str:
    return "video in clip_path" if grouping == BY_CLIP_PATH else grouping


def split_train(draft: Draft, fractions: Mapping[str, float], group_by: str | None, seed: int) -> None:
    _check(fractions, seed)
    grouping = group_by or _usual_grouping(draft)
    is_grouped = bool(group_by) or grouping != BY_ID
    shown = "the video in clip_path" if grouping == BY_CLIP_PATH else grouping
    now = draft.splits_of_clips()
    is_train = np.asarray(pc.equal(now, "train"))
    values = _groups_of_clips(draft, grouping).filter(is_train)
    if values.null_count:
        raise DataError(
            f"{shown} is null in {counted(values.null_count, 'clip')} of train, so they belong to no group. "
            "Give them a value with shardify add --replace, or drop them."
        )
    groups = values.dictionary_encode()
    split_of_group = _choose_groups(groups.dictionary.to_pylist(), fractions, seed, "group" if is_grouped else "clip")
    split_of_clip = np.full(len(now), _STAYS)
    split_of_clip[is_train] = split_of_group[groups.indices]

    parts = []
    for number, name in enumerate(fractions):
        moved = counted(int(np.count_nonzero(split_of_clip == number)), "clip")
        if is_grouped:
            moved += f" in {counted(int(np.count_nonzero(split_of_group == number)), 'group')} of {shown}"
        parts.append(f"{moved} to {name}")
    rows: dict[str, dict[str | None, np.ndarray]] = {}
    for split, own in draft.by_written_split(split_of_clip):
        rows[split.name] = {name: split.rows[own == number] for number, name in enumerate(fractions)}
    draft.place(f"Moved {' and '.join(parts)}, from train, with seed {seed}.", rows, grouping)
    if is_grouped and (astride := _count_astride(draft, grouping)):
        draft.lines.append(
            f"Warning: {counted(astride, 'group')} had clips outside train already, and still has some in it."
        )
    draft.lines.append(_STILL_UNDER_TRAIN)


def _usual_grouping(draft: Draft) -> str:
    """That of the last split, so that a second one does not cut through its groups; or else the layout's."""
    manifest = draft.dataset.manifest
    earlier = [*manifest.group_by, *(edit.group_by for edit in manifest.overlay.splittings)]
    usable = [each for each in earlier if each != BY_ID and has_grouping(draft.splits[0].table, each)]
    return usable[-1] if usable else default_grouping(manifest.layout, draft.columns)


def _groups_of_clips(draft: Draft, grouping: str) -> Any:
    if grouping != BY_CLIP_PATH:
        return joining_column(draft, grouping)
    return pa.concat_arrays([group_values(split.table, grouping).take(split.rows) for split in draft.splits])


def _count_astride(draft: Draft, grouping: str) -> int:
    labels = labels_of_clips(draft, grouping)
    groups = SplitGroups.of(labels, draft.splits_of_clips())
    return len(labels.drop_null().unique()) - len(groups.held_out.unique()) - len(groups.in_train)


def _choose_groups(groups: list[object], fractions: Mapping[str, float], seed: int, noun: str) -> np.ndarray:
    """For each group, the place in `fractions` of the split that it moves to."""
    hashes = [xxhash.xxh3_64_intdigest(str(group).encode(), seed) for group in groups]
    in_turn = np.argsort(np.array(hashes, np.uint64), kind="stable")
    split_of_group = np.full(len(groups), _STAYS)
    taken = 0
    for number, (name, fraction) in enumerate(fractions.items()):
        count = round(fraction * len(groups))
        if not count or taken + count >= len(groups):
            result = "leave train empty" if count else "move nothing"
            raise ValueError(
                f"{name}={fraction} would {result}, as train has {counted(len(groups), noun)}. "
                "Choose another fraction, or another --group-by."
            )
        split_of_group[in_turn[taken : taken + count]] = number
        taken += count
    return split_of_group


def _check(fractions: Mapping[str, float], seed: int) -> None:
    require_integer("seed", seed, 0)
    for name, fraction in fractions.items():
        _check_name(name)
        if not isinstance(fraction, numbers.Real) or not 0 < float(fraction) < 1:
            raise ValueError(f"The fraction for {name} must be above 0 and below 1, such as 0.02, got {fraction!r}")


def _check_name(split: str) -> None:
    check_table_name(split)
    if split == "train" or family(split):
        raise ValueError(f"Clips are moved out of train, so {split} cannot take them. Name a split such as val.")
