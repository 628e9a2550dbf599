"""The general recipe: a window of each clip's tensors, and the parts that are added to it."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np

from loaders.order.codes import by_chunks
from loaders.order.draws import Draws
from loaders.planning.field import AtLeast, Field
from loaders.recipes import toolkit
from loaders.recipes.base import Examples, Index, RecipePlan, leaving_out, with_stored_tensors
from loaders.recipes.masking import hides_a_tensor, with_drops, with_pads
from loaders.recipes.members import check_adopted_tensors, member_field
from loaders.recipes.parts.adding import usable_clips
from loaders.recipes.parts.base import Window
from loaders.recipes.recipe import Recipe
from loaders.recipes.window_options import WindowOptions
from loaders.recipes.window_parts import WindowParts
from loaders.recipes.window_starts import Starts
from wds_tools.dataset.table import Table
from wds_tools.names import renamed_apart


@dataclass(frozen=True)
class Windows(WindowOptions, Recipe):
    """Aligned windows of each clip's tensors, as in `Windows(length=8, pad={"text": 512}, dropout={"text": 0.1})`.

    A batch has the main tensor with `mask`, other timed tensors over the same stretch of time with NAME_length, untimed
    tensors whole, each window's `start`, and `meta`. `fetch` takes the draws `start`, `reference_start`, NAME_dropped,
    and a joined column's name for its row.

    Args:
        length: In steps; None takes whole clips. Of several, each clip takes the longest that fits it. A clip that is
            too short is padded.
        stride: A window starts at a multiple of this.
        random_start: Draw a start afresh each epoch. If false, every window is an example of its own.
        pad_value: What timed tensors are padded with.
        tensors: Read only these.
        columns: Metadata to give as keys of the batch: numbers as tensors, and anything else as lists. A column of
            numbers that has nulls is float64, with NaN.
        step: Take every so many steps of the main tensor. The window then covers `(length - 1) * step + 1` steps, and
            other timed tensors give all of that.
        pad: For each tensor, the length to pad or cut its first axis to, or None for the batch's longest. It adds the
            bool NAME_mask. If the dataset stores such a mask, that one is padded and used.
        join: Columns whose shared rows are added, with their tensors and metadata as COLUMN.NAME. From a list of rows,
            one is drawn. The other keywords take these names too. If `tensors` and `columns` name none of them, all are
            read.
        reference: Add `reference`, one step of the main tensor with its time axis kept, and `reference_start`. The step
            is the "first", a "random" one, or one at or "before" the window's start.
        dropout: For each tensor, joined column or part, the rate at which it is zeros with a false mask. It adds the
            bool NAME_dropped.
        null: For each joined column, the row to use in place of zeros, and for clips that refer to none.
        patch: The size of a token along the last axes of the main tensor, for `max_tokens` and `pack`; each axis is
            rounded up. Without a time axis, the main tensor is the first in `tensors`, or else the one with the most
            axes.
        count: Further tensors or parts whose lengths count as tokens. Where a draw decides a length, the budget allows
            for the longest, and `cu_seqlens` has the drawn one.
        aligned: Timed tensors that get exactly one entry for each step of the main tensor, following its `step` and its
            padding. With k > 1 items a step, the time axis becomes [steps, k], and a causal first step repeats its
            item.
        every: A clip comes once an epoch for each so many of its steps, rounded up, with its own draws and key.
        cuts: A column that lists the steps at which a new shot begins. No window crosses one. A clip with no room for a
            window is left out, and counted in a warning.
        add: Parts from `loaders.parts`, by the name that they are to have in the batch.
    """

    @property
    def plans_by_example(self) -> bool:  # type: ignore[override]
        return all(part.plans_by_example for part in (self.add or {}).values())

    def _own_tensors(self, index: Index) -> list[str]:
        """A part takes the place of a tensor with its name."""
        unread = [*(index.table.members if index.is_adopted else ()), *(self.add or ())]
        chosen = [name for name in index.table.tensors if self.tensors is None or name in self.tensors]
        return [name for name in chosen if name not in unread]

    def _members(self, index: Index) -> list[str]:
        """The members of adopted tars, such as `jpg`, are read only if they are named."""
        if not index.is_adopted:
            return []
        return [name for name in index.table.members if name in (self.tensors or ())]

    def main_tensor(self, index: Index, clips: np.ndarray) -> str:
        preferred = [name for name in self.tensors or () if name not in self._members(index)]
        return toolkit.main_tensor(index.table, clips, preferred)

    def _of_windows(self, table: Table, clips: np.ndarray, name: str) -> np.ndarray:
        """One of the arrays of Starts, in few bytes."""
        rule = self._rule
        assert rule
        return by_chunks(lambda rows: getattr(Starts(rule, table, rows), name), clips)

    def _length_of_each(self, table: Table, clips: np.ndarray) -> np.ndarray:
        if self._rule is None:
            return by_chunks(lambda rows: -(-table.steps(rows) // self.step), clips)
        if len(self._rule.lengths) == 1:
            return np.broadcast_to(self._rule.lengths, len(clips))
        return self._of_windows(table, clips, "length")

    def _unpadded_lengths(self, table: Table, clips: np.ndarray) -> np.ndarray:
        def shorter(rows: np.ndarray, lengths: np.ndarray) -> np.ndarray:
            return np.minimum(-(-table.steps(rows) // self.step), lengths)

        return by_chunks(shorter, clips, self._length_of_each(table, clips))

    def examples(self, index: Index, clips: np.ndarray) -> Examples:
        """What can be refused is refused now, on every rank, and not hours into an epoch on one of them."""
        table = index.table
        parts = WindowParts(self, index)
        parts.check_names(self._own_tensors(index))
        self._check_tensors(index, clips)
        if self.cuts is not None:
            has_room = self._of_windows(table, clips, "counts") > 0
            clips = leaving_out(table, clips, has_room, f"no window fits between the {self.cuts}")
        clips = usable_clips(parts.all, clips)

        if self.every is not None and len(clips):
            return toolkit.repeated(clips, -(-table.steps(clips) // self.every))
        if self.random_start or self._rule is None or not len(clips):
            return Examples(clips)
        starts = Starts(self._rule, table, clips)
        start = starts.every()
        return Examples(clips.repeat(starts.counts), start, start + starts.covered.repeat(starts.counts))

    def _check_tensors(self, index: Index, clips: np.ndarray) -> None:
        table = index.table
        if index.is_adopted:
            check_adopted_tensors(index, self._own_tensors(index), clips)
        if self.patch:
            toolkit.check_patch_fits(table, self.main_tensor(index, clips), clips, self.patch)
        if self._rule or self.reference or self.step > 1 or self.every:
            timed_tensors = by_chunks(partial(table.over_time, len), clips)
            if not timed_tensors.all():
                clip = table.ids(clips[[timed_tensors.argmin()]])[0]
                raise ValueError(
                    f"Clip {clip} has no time axis to take a window from. Convert or index it with --time-axis."
                )
        for name in self.aligned:
            toolkit.items_a_step(table, name, clips)
        if self._rule and self.pad_value != 0:
            short_clips = clips[by_chunks(table.steps, clips) < self._rule.covered_by(self._rule.lengths[0])]
            for name in {self.main_tensor(index, clips), *self.aligned} & set(self._own_tensors(index)):
                toolkit.check_pad_value(table, name, short_clips, self.pad_value)

    def shapes(self, index: Index, examples: Examples) -> list[np.ndarray]:
        table, clips = index.table, examples.clip
        parts = WindowParts(self, index)
        timed = table.time_axes(clips)
        codes = parts.shapes(parts.references, clips)
        for name in self._own_tensors(index):
            if name in parts.padded:
                codes.append(toolkit.type_codes(table, name, clips, free_axes=_with_axis_0(timed, name)))
            else:
                codes += toolkit.shape_codes(table, name, clips, padded=name in timed)
        codes += [toolkit.items_a_step(table, name, clips) for name in self.aligned]
        if self._rule and len(self._rule.lengths) > 1:
            codes.append(self._length_of_each(table, clips))
        return codes + parts.shapes([*parts.joins, *parts.added], clips)

    def _main_tokens(self, index: Index, clips: np.ndarray, steps: np.ndarray) -> np.ndarray:
        if self.patch:
            return toolkit.patch_tokens(index.table, self.main_tensor(index, clips), clips, self.patch, steps)
        return steps.astype(np.int64)

    def tokens(self, index: Index, examples: Examples) -> np.ndarray:
        table, clips = index.table, examples.clip
        steps = self._length_of_each(table, clips)
        main = next(iter(table.time_axes(clips).values()), None)
        if main and main.axis == 0 and (padded_steps := (self.pad or {}).get(main.name)):
            steps = np.full(len(clips), padded_steps)
        further = (self.most_tokens(index, clips, key, is_packed=False) for key in self.count)
        return sum(further, self._main_tokens(index, clips, steps))

    def packed_tokens(self, index: Index, examples: Examples) -> np.ndarray:
        """A clip that is shorter than the window is not padded, so it has fewer."""
        table, clips = index.table, examples.clip
        main = self.main_tensor(index, clips)
        if (self.pad or {}).get(main):
            raise ValueError(f"pack=True counts the tokens of {main}, so pad cannot fix its length. Use length.")
        if not self.patch and not table.time_axes(clips):
            raise ValueError(f"{main} has no time axis, so pack=True needs patch to count its tokens, as in (1, 2, 2).")
        further = (self.most_tokens(index, clips, key, is_packed=True) for key in self.count)
        return sum(further, self._main_tokens(index, clips, self._unpadded_lengths(table, clips)))

    def most_tokens(self, index: Index, clips: np.ndarray, key: str, *, is_packed: bool) -> np.ndarray:
        """Of one tensor or part of the batch. Where a draw decides the length, it is the longest."""
        table = index.table
        if key not in self._own_tensors(index):
            part, host = WindowParts(self, index, is_packed=is_packed).owner_of(key)
            lengths = part.most_tokens(host, clips, key)
        elif key in self.aligned or key == next(iter(table.time_axes(clips)), None):
            lengths = self._unpadded_lengths(table, clips) if is_packed else self._length_of_each(table, clips)
        else:
            covered = int(self._rule.covered_by(self._rule.lengths[-1])) if self._rule else None
            lengths = toolkit.window_lengths(table, key, clips, covered)
        if limit := (self.pad or {}).get(key):
            return np.minimum(lengths, np.int64(limit)) if is_packed else np.full(len(clips), limit)
        return np.asarray(lengths, np.int64)

    def _window(self, table: Table, examples: Examples, draw: Draws) -> Window:
        clips = examples.clip
        steps = table.steps(clips)
        if self._rule is None:
            return Window(
                clips=clips, start=toolkit.chosen(draw, "start", examples.starts(), steps), stop=steps, draw=draw
            )

        starts = Starts(self._rule, table, clips)
        start = examples.starts()
        if self.random_start and starts.counts.all():
            start = starts.at(draw.below("start", starts.counts))
        start = toolkit.chosen(draw, "start", start, np.maximum(steps - starts.covered, 0) + 1)
        if self.cuts is not None and len(odd := clips[starts.crosses_a_cut(start)]):  # as `fetch` may ask
            raise ValueError(f"That window of clip {table.ids(odd[:1])[0]} does not fit between its {self.cuts}.")
        return Window(clips=clips, start=start, stop=start + starts.covered, draw=draw)

    def _fields(self, index: Index, window: Window) -> dict[str, Field]:
        table, clips = index.table, window.clips
        fields = {name: Field(table, clips, name) for name in self._own_tensors(index) if any(table.has(name, clips))}
        size = None
        if self._rule:
            size = AtLeast(self._rule.lengths[0]) if len(self._rule.lengths) > 1 else self._rule.lengths[0]
        for number, (name, time) in enumerate(table.time_axes(clips).items()):
            if name not in fields:
                continue
            field = replace(fields[name], start=window.start, stop=window.stop, pad_value=self.pad_value)
            if not number:
                fields[name] = replace(field, step=self.step, pad_to={time.axis: size}, masks={"mask": time.axis})
            elif name in self.aligned:
                fields[name] = replace(field, step=self.step, pad_to={time.axis: size}, aligned=True)
            else:
                fields[name] = replace(field, pad_to={time.axis: None}, length=f"{name}_length")
        return fields

    def plan(self, index: Index, examples: Examples, draw: Draws) -> dict[str, Any]:
        return self._plan(WindowParts(self, index), index, examples, draw)

    def packed_plan(self, index: Index, examples: Examples, draw: Draws) -> dict[str, Any]:
        """Nothing is padded, and what is dropped is zeros."""
        if type(self).plan is not Windows.plan:  # a subclass has a plan of its own
            return replace(self, pad_value=0).plan(index, examples, draw)
        return self._plan(WindowParts(self, index, is_packed=True), index, examples, draw)

    def _plan(self, parts: WindowParts, index: Index, examples: Examples, draw: Draws) -> RecipePlan:
        table, clips = index.table, examples.clip
        window = self._window(table, examples, draw)
        drops = {name: toolkit.dropped(draw, f"{name}_dropped", rate) for name, rate in (self.dropout or {}).items()}
        own: dict[str, Any] = {"meta": table.meta(clips), **{f"{name}_dropped": drops[name] for name in drops}}
        has_time = bool(table.time_axes(clips))
        if has_time:
            own["start"] = window.start

        stored: dict[str, Any] = self._fields(index, window)
        joined = parts.plan(parts.joins, window, drops)
        stored = with_pads(stored | renamed_apart(stored, joined), self.pad or {})
        added = parts.plan([*parts.references, *parts.added], window, drops)
        padded_added = with_pads(added, self.pad or {})
        tokens = None
        if parts.is_packed and self.count:
            further = (parts.tokens(key, stored | padded_added, window) for key in self.count)
            tokens = sum(further, self._main_tokens(index, clips, self._unpadded_lengths(table, clips)))

        tensors = with_drops(stored, drops, is_packed=parts.is_packed)
        tensors |= {name: member_field(table, clips, name) for name in self._members(index)}
        tensors |= renamed_apart(tensors, parts.plan(parts.columns, window, {}))
        plan = with_stored_tensors(own | with_drops(padded_added, drops, is_packed=parts.is_packed), tensors)
        plan.window = (window.start, window.stop) if has_time else None
        plan.tokens = tokens
        plan.is_by_example = added.is_by_example and not hides_a_tensor(stored | padded_added)
        return plan


class WindowsAndMembers(Windows):
    """The recipe of tars that were adopted with `--columns`: whole tensors, metadata, and every other member."""

    def _members(self, index: Index) -> list[str]:
        return index.table.members


def _with_axis_0(timed: Mapping[str, Any], name: str) -> slice:
    """The first axis and any time axis."""
    axis = timed[name].axis if name in timed else 0
    return slice(0, axis + 1, max(axis, 1))
