"""The parts behind the keywords `join`, `reference` and `columns` of Windows."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from loaders.planning.field import Field
from loaders.recipes import toolkit
from loaders.recipes.parts.base import Host, Part, Window
from loaders.recipes.parts.shared_rows import ReferredRows
from wds_tools.errors import DataError


@dataclass(frozen=True)
class Join(Part):
    """The shared row that a column refers to. From a list of rows, one is drawn."""

    plans_by_example = True

    column: str
    null: int | None = None

    @property
    def drops_by_itself(self) -> bool:  # type: ignore[override]
        return self.null is not None

    def _rows(self, host: Host) -> ReferredRows:
        return ReferredRows(host, self.column, self.null)

    def usable_clips(self, host: Host, clips: np.ndarray) -> np.ndarray:
        table = self._rows(host).table
        if self.null is not None and (self.null >= len(table) or table.is_gap([self.null])[0]):
            raise ValueError(f"null names row {self.null} for {self.column}, which {table.name} does not have.")
        _, owners = self._rows(host).of_clips(clips)
        has_row = np.bincount(owners, minlength=len(clips)) > 0
        if self.null is None and not has_row.all():
            clip = host.table.ids(clips[~has_row][:1])[0]
            raise DataError(f"Clip {clip} has no {self.column}. Name a row to use instead with null=, or use where.")
        return clips

    def tensors(self, host: Host) -> list[str]:
        return list(self._rows(host).tensors())

    def columns(self, host: Host) -> list[str]:
        return list(self._rows(host).columns())

    def shapes(self, host: Host, clips: np.ndarray) -> list[np.ndarray]:
        return self._rows(host).shapes(clips, any_may_get_null=host.may_drop)

    def most_tokens(self, host: Host, clips: np.ndarray, key: str) -> np.ndarray:
        return self._rows(host).longest(key, clips)

    def plan(self, host: Host, window: Window) -> dict[str, Any]:
        _, rows = toolkit.joined_rows(host.index, self.column, window.clips, window.draw, self.null)
        if self.null is not None and window.is_dropped is not None:
            rows = np.where(window.is_dropped, self.null, rows)
        return self._rows(host).plan(rows)


@dataclass(frozen=True)
class Reference(Part):
    """One step of the main tensor."""

    plans_by_example = True

    kind: str

    def shapes(self, host: Host, clips: np.ndarray) -> list[np.ndarray]:
        main = toolkit.main_tensor(host.table, clips)
        is_in_the_batch = host.tensors is None or main in host.tensors
        return [] if is_in_the_batch else toolkit.shape_codes(host.table, main, clips, padded=True)

    def most_tokens(self, host: Host, clips: np.ndarray, key: str) -> np.ndarray:
        return toolkit.step_tokens(host.table, clips, host.patch, np.ones(len(clips), np.int64))

    def plan(self, host: Host, window: Window) -> dict[str, Any]:
        table, clips = host.table, window.clips
        steps = toolkit.reference_steps(self.kind, table.steps(clips), window.start, window.draw)
        field = Field(table, clips, toolkit.main_tensor(table, clips), start=steps, stop=steps + 1)
        return {host.name: field, f"{host.name}_start": steps}


@dataclass(frozen=True)
class Column(Part):
    """The metadata column that it is named after."""

    plans_by_example = True

    def tensors(self, host: Host) -> list[str]:
        return []

    def plan(self, host: Host, window: Window) -> dict[str, Any]:
        return {host.name: toolkit.column(host.table, host.name, window.clips)}
