"""The general recipe: windows along time, with padding, shared rows, a reference step and dropout as needed."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, replace
from functools import partial
from typing import Any

import numpy as np

from loaders.order.codes import by_chunks
from loaders.order.draws import Draws
from loaders.planning.dtypes import pad_bits, torch_dtype
from loaders.planning.field import Field
from loaders.recipes import parts
from loaders.recipes.base import Examples, Index, with_stored_tensors
from loaders.recipes.joins import Join
from loaders.recipes.masking import blanked, hides_a_tensor, with_drops, with_pads
from loaders.recipes.members import check_adopted_tensors, member_field
from loaders.recipes.recipe import Recipe
from wds_tools.dataset.table import Table
from wds_tools.names import beside
from wds_tools.units import require_fraction, require_integer, some


@dataclass(frozen=True)
class Windows(Recipe):
    """`length` steps of the main tensor, and the same stretch of time from the others. None takes whole clips.

    docs/batching.md explains the keywords.
    """

    plans_by_example = True

    length: int | None = None
    stride: int = 1
    random_start: bool = True
    pad_value: float = 0
    _: KW_ONLY
    tensors: Sequence[str] | None = None
    columns: Sequence[str] = ()
    step: int = 1
    pad: Mapping[str, int | None] | None = None
    join: Sequence[str] = ()
    reference: str | None = None
    dropout: Mapping[str, float] | None = None
    null: Mapping[str, int] | None = None
    patch: Sequence[int] | None = None
    count: Sequence[str] = ()

    def __post_init__(self) -> None:
        if self.length is not None:
            require_integer("length", self.length, 1)
        require_integer("stride", self.stride, 1)
        require_integer("step", self.step, 1)
        if self.reference not in (None, *parts.REFERENCES):
            raise ValueError(f"reference must be one of {', '.join(parts.REFERENCES)}, got {self.reference!r}")
        for option in ("tensors", "columns", "join", "count"):
            if (names := getattr(self, option)) is not None:
                object.__setattr__(self, option, (names,) if isinstance(names, str) else tuple(names))
        for option, example in (("pad", 512), ("dropout", 0.1), ("null", 0)):
            if not isinstance(getattr(self, option) or {}, Mapping):
                raise ValueError(f'{option} must look like {{"text": {example}}}, got {getattr(self, option)!r}')
        for name, length in (self.pad or {}).items():
            require_integer(f"pad[{name!r}]", 1 if length is None else length, 1)
        for name, rate in (self.dropout or {}).items():
            require_fraction(f"dropout[{name!r}]", rate)
        for name, row in (self.null or {}).items():
            require_integer(f"null[{name!r}]", row, 0)
        if self.patch is not None:
            object.__setattr__(self, "patch", parts.checked_patch(self.patch))

    @property
    def _covered(self) -> int | None:
        """How many of a clip's steps a window reaches over."""
        return None if self.length is None else (self.length - 1) * self.step + 1

    def _counts(self, steps: np.ndarray) -> np.ndarray:
        """How many starts each clip has. A clip that is too short has one, and is padded."""
        if self._covered is None:
            return np.ones_like(steps)
        return np.maximum(parts.window_counts(steps, self._covered, self.stride), 1)

    def _joins(self, index: Index) -> list[Join]:
        return [Join(index, column, (self.null or {}).get(column)) for column in self.join]

    def _chosen(self, names: Collection[str]) -> list[str]:
        return [name for name in names if self.tensors is None or name in self.tensors]

    def _own_tensors(self, index: Index) -> list[str]:
        members = index.table.members if index.is_adopted else ()
        return [name for name in self._chosen(index.table.tensors) if name not in members]

    def _members(self, index: Index) -> list[str]:
        """The members of adopted tars, such as `jpg`, are read only if they are named."""
        if not index.is_adopted:
            return []
        return [name for name in index.table.members if name in (self.tensors or ())]

    def _joined_tensors(self, join: Join) -> dict[str, str]:
        """A join of which nothing is named would be pointless, so it is read whole."""
        tensors = join.tensors()
        is_narrowed = self._chosen(tensors) or not join.columns().keys().isdisjoint(self.columns)
        return {name: tensors[name] for name in self._chosen(tensors)} if is_narrowed else tensors

    def examples(self, index: Index, clips: np.ndarray) -> Examples:
        """What can be refused is refused now, on every rank, and not hours into an epoch on one of them."""
        table = index.table
        if index.is_adopted:
            check_adopted_tensors(index, self._own_tensors(index), clips)
        self._check_names(index)
        for join in self._joins(index):
            join.check(clips)
        if self.patch:
            parts.check_patch_fits(table, self.main_tensor(index, clips), clips, self.patch)
        if self.length or self.reference or self.step > 1:
            timed_tensors = by_chunks(partial(table.over_time, len), clips)
            if not timed_tensors.all():
                clip = table.ids(clips[[timed_tensors.argmin()]])[0]
                raise ValueError(
                    f"Clip {clip} has no time axis to take a window from. Convert or index it with --time-axis."
                )
        if self._covered is None:
            return Examples(clips)
        if self.pad_value != 0:
            self._check_pad_value(table, clips[by_chunks(table.steps, clips) < np.int64(self._covered)])
        if self.random_start:
            return Examples(clips)
        return parts.every_window(clips, self._counts(table.steps(clips)), self._covered, self.stride)

    def _check_names(self, index: Index) -> None:
        table = index.table
        joins = self._joins(index)
        stored = [*table.tensors, *(name for join in joins for name in join.tensors())]
        read = [*self._own_tensors(index), *(name for join in joins for name in self._joined_tensors(join))]
        columns = [*table.info.columns, *(name for join in joins for name in join.columns())]
        for option, known in (
            ("tensors", stored),
            ("columns", columns),
            ("pad", read),
            ("count", [*read, *(["reference"] if self.reference else [])]),
            ("dropout", [*read, *self.join]),
            ("null", list(self.join)),
        ):
            if unknown := [name for name in getattr(self, option) or () if name not in known]:
                raise ValueError(
                    f"{option} names {unknown[0]!r}, but can only name: {some(known, 40) or 'nothing here'}."
                )

    def _check_pad_value(self, table: Table, short_clips: np.ndarray) -> None:
        """Their main tensor is sure to be padded."""
        if not len(short_clips):
            return
        main = next(iter(table.time_axes(short_clips)))
        types, _ = table.stored(main).types.distinct(table.holder(main).first[short_clips])
        for tensor_type in filter(None, types if self._chosen([main]) else ()):
            pad_bits(self.pad_value, torch_dtype(tensor_type.dtype), main)

    def main_tensor(self, index: Index, clips: np.ndarray) -> str:
        preferred = [name for name in self.tensors or () if name not in self._members(index)]
        return parts.main_tensor(index.table, clips, preferred)

    def shapes(self, index: Index, examples: Examples) -> list[np.ndarray]:
        table, clips = index.table, examples.clip
        pad = {key for name in self.pad or () for key in (name, f"{name}_mask")}
        timed = table.time_axes(clips)
        names = self._own_tensors(index)
        codes = []
        if self.reference and (main := self.main_tensor(index, clips)) not in names:
            codes += parts.shape_codes(table, main, clips, padded=True)
        for name in names:
            if name not in pad:
                codes += parts.shape_codes(table, name, clips, padded=name in timed)
            else:
                codes.append(parts.type_codes(table, name, clips, free_axes=_with_axis_0(timed, name)))
        for join in self._joins(index):
            may_be_null = bool((self.dropout or {}).get(join.column))
            for name, tensor in self._joined_tensors(join).items():
                codes.append(join.shape_codes(tensor, clips, is_padded=name in pad, may_be_null=may_be_null))
        return codes

    def tokens(self, index: Index, examples: Examples) -> np.ndarray:
        table, clips = index.table, examples.clip
        steps = self._taken_steps(table, clips) if self.length is None else np.full(len(clips), self.length)
        main = next(iter(table.time_axes(clips).values()), None)
        if main and main.axis == 0 and (padded_steps := (self.pad or {}).get(main.name)):
            steps = np.full(len(clips), padded_steps)
        return self._tokens_of(index, clips, steps) + self._further_tokens(index, examples, is_padded=True)

    def _taken_steps(self, table: Table, clips: np.ndarray) -> np.ndarray:
        return by_chunks(lambda rows: (-(-table.steps(rows) // self.step)).clip(0, self.length), clips)

    def _tokens_of(self, index: Index, clips: np.ndarray, steps: np.ndarray) -> np.ndarray:
        if self.patch:
            return parts.patch_tokens(index.table, self.main_tensor(index, clips), clips, self.patch, steps)
        return steps.astype(np.int64)

    def packed_tokens(self, index: Index, examples: Examples) -> np.ndarray:
        """A clip that is shorter than the window is not padded, so it has fewer."""
        table, clips = index.table, examples.clip
        main = self.main_tensor(index, clips)
        if (self.pad or {}).get(main):
            raise ValueError(f"pack=True counts the tokens of {main}, so pad cannot fix its length. Use length.")
        if not self.patch and not table.time_axes(clips):
            raise ValueError(f"{main} has no time axis, so pack=True needs patch to count its tokens, as in (1, 2, 2).")
        own = self._tokens_of(index, clips, self._taken_steps(table, clips))
        return own + self._further_tokens(index, examples, is_padded=False)

    def _further_tokens(self, index: Index, examples: Examples, *, is_padded: bool) -> Any:
        """Those that `count` names. Where a draw decides the length, the longest counts."""
        total: Any = 0
        for name in self.count:
            if name == "reference" and self.reference:
                total += self._tokens_of(index, examples.clip, np.ones(len(examples), np.int64))
                continue
            lengths = self._lengths(index, examples.clip, name)
            if limit := (self.pad or {}).get(name):
                lengths = np.full(len(lengths), limit) if is_padded else np.minimum(lengths, limit)
            total += lengths
        return total

    def _lengths(self, index: Index, clips: np.ndarray, name: str) -> np.ndarray:
        for join in self._joins(index):
            if name not in index.table.tensors and name in join.tensors():
                return join.longest(join.tensors()[name], clips)
        return parts.window_lengths(index.table, name, clips, self._covered)

    def packed_plan(self, index: Index, examples: Examples, draw: Draws) -> dict[str, Any]:
        """Nothing is padded, and what is dropped is zeros."""
        recipe = replace(self, pad_value=0) if self.pad_value != 0 else self
        return recipe.plan(index, examples, draw)

    def _window(self, table: Table, examples: Examples, draw: Draws) -> tuple[np.ndarray, np.ndarray]:
        steps = table.steps(examples.clip)
        covered = self._covered
        start = examples.starts()
        if self.random_start and covered:
            start = draw.below("start", self._counts(steps)) * self.stride
        last_start = np.maximum(steps - (covered or 1), 0)
        start = parts.chosen(draw, "start", start, last_start + 1)
        return start, start + covered if covered else steps

    def plan(self, index: Index, examples: Examples, draw: Draws) -> dict[str, Any]:
        table, clips = index.table, examples.clip
        start, stop = self._window(table, examples, draw)
        fields = {name: Field(table, clips, name) for name in self._own_tensors(index) if any(table.has(name, clips))}
        columns = {name: parts.column(table, name, clips) for name in self.columns if name in table.info.columns}
        own: dict[str, Any] = {"meta": table.meta(clips)}
        drops = {name: parts.dropped(draw, f"{name}_dropped", rate) for name, rate in (self.dropout or {}).items()}
        own |= {f"{name}_dropped": is_dropped for name, is_dropped in drops.items()}

        time_axes = table.time_axes(clips)
        for number, (name, time) in enumerate(time_axes.items()):
            if name in fields:
                fields[name] = self._timed(fields[name], time.axis, start, stop, is_main=not number)
        if time_axes:
            own["start"] = start
        if self.reference:
            steps = parts.reference_steps(self.reference, table.steps(clips), start, draw)
            own["reference"] = Field(table, clips, next(iter(time_axes)), start=steps, stop=steps + 1)
            own["reference_start"] = steps
        for join in self._joins(index):
            joined_fields, joined_columns = self._joined(join, clips, draw, drops)
            fields |= beside(fields, joined_fields)
            columns |= joined_columns

        fields = with_pads(fields, self.pad or {})
        tensors = with_drops(fields, drops)
        tensors |= {name: member_field(table, clips, name) for name in self._members(index)}
        plan = with_stored_tensors(own, tensors | beside(tensors, columns))
        plan.window = (start, stop) if time_axes else None
        plan.is_by_example = not hides_a_tensor(fields)
        return plan

    def _timed(self, field: Field, axis: int, start: np.ndarray, stop: np.ndarray, *, is_main: bool) -> Field:
        field.start = start
        field.stop = stop
        field.pad_value = self.pad_value
        if is_main:
            field.step = self.step
            field.pad_to = {axis: self.length}
            field.masks = {"mask": axis}
        else:
            field.pad_to = {axis: None}
            field.length = f"{field.tensor}_length"
        return field

    def _joined(
        self, join: Join, clips: np.ndarray, draw: Draws, drops: dict[str, np.ndarray]
    ) -> tuple[dict[str, Field], dict[str, Any]]:
        """The row's tensors and metadata. If it is to be dropped and has no null row, its tensors join `drops`."""
        table, rows = parts.joined_rows(join.index, join.column, clips, draw, join.null)
        is_dropped = drops.pop(join.column, np.zeros(len(rows), bool))
        if join.null is not None:
            rows = np.where(is_dropped, join.null, rows)
        tensors = self._joined_tensors(join)
        fields = {name: Field(table, rows, tensor) for name, tensor in tensors.items() if any(table.has(tensor, rows))}
        columns = {name: parts.column(table, column, rows) for name, column in join.columns().items()}
        if join.null is None and join.column in (self.dropout or {}):
            drops |= {name: is_dropped | drops.get(name, False) for name in fields}
            columns = {name: blanked(values, is_dropped) for name, values in columns.items()}
        return fields, columns


class WindowsAndMembers(Windows):
    """The recipe of tars that were adopted with `--columns`: whole tensors, metadata, and every other member."""

    def _members(self, index: Index) -> list[str]:
        return index.table.members


def _with_axis_0(timed: Mapping[str, Any], name: str) -> slice:
    """The first axis and any time axis."""
    axis = timed[name].axis if name in timed else 0
    return slice(0, axis + 1, max(axis, 1))
