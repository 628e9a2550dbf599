"""During: the caption, or any other label, of this part of a long clip."""

from dataclasses import KW_ONLY, dataclass
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from loaders.recipes import toolkit
from loaders.recipes.parts.base import Host, Part, Window
from loaders.recipes.parts.shared_rows import ReferredRows
from wds_tools.errors import DataError

_MEND = "Mend it with shardify add --replace, or leave the clip out with where."


@dataclass(frozen=True)
class During(Part):
    """Of a list of timed entries, the one that overlaps the window most, and of equals the first.

    It adds NAME, which is None where no entry overlaps. If the entries are rows of a shared table, it adds that row
    as `join` does, with zeros where there is none, and bool NAME_found.

    Args:
        column: The column of lists that has the entries, such as captions.
        starts: The column of lists that has the step of the main tensor at which each begins.
        stops: The same for the step before which each ends.
    """

    plans_by_example = True

    column: str
    _: KW_ONLY
    starts: str
    stops: str

    def _rows(self, host: Host) -> ReferredRows | None:
        """Where there is no row, the blank one has the shape of the clip's first, or else of the table's."""
        return ReferredRows(host, self.column) if self.column in host.table.info.references else None

    def usable_clips(self, host: Host, clips: np.ndarray) -> np.ndarray:
        table = host.table
        counts = toolkit.list_lengths(table, self.column, clips)
        for name in (self.starts, self.stops):
            own_counts = toolkit.list_lengths(table, name, clips)
            if len(odd := np.flatnonzero(own_counts != counts)):
                raise DataError(
                    f"Clip {table.ids(clips[odd[:1]])[0]} has {counts[odd[0]]} {self.column} but {own_counts[odd[0]]} "
                    f"{name}, and needs as many of each. {_MEND}"
                )
        if counts.any():
            self._check_steps(host, clips)
        return clips

    def _check_steps(self, host: Host, clips: np.ndarray) -> None:
        lists = [host.table.column(name, clips) for name in (self.starts, self.stops)]
        for name, values in zip((self.starts, self.stops), lists, strict=True):
            if not (pa.types.is_integer(values.type.value_type) or pa.types.is_floating(values.type.value_type)):
                raise ValueError(f"{name} must hold lists of steps, but holds lists of {values.type.value_type}.")
        starts, stops = (np.asarray(pc.list_flatten(values).cast(pa.float64(), safe=False)) for values in lists)
        if len(odd := np.flatnonzero(~(starts <= stops))):
            owner = pc.list_parent_indices(lists[0])[odd[0]].as_py()
            raise DataError(
                f"Clip {host.table.ids(clips[[owner]])[0]} has an entry of {self.column} from step {starts[odd[0]]:g} "
                f"to {stops[odd[0]]:g}. {_MEND}"
            )

    def tensors(self, host: Host) -> list[str]:
        return list(rows.tensors()) if (rows := self._rows(host)) else []

    def columns(self, host: Host) -> list[str]:
        return list(rows.columns()) if (rows := self._rows(host)) else []

    def _rows_or_blank(self, host: Host) -> ReferredRows | None:
        rows = self._rows(host)
        return ReferredRows(host, self.column, _first_row(rows)) if rows else None

    def shapes(self, host: Host, clips: np.ndarray) -> list[np.ndarray]:
        return rows.shapes(clips, any_may_get_null=False) if (rows := self._rows_or_blank(host)) else []

    def most_tokens(self, host: Host, clips: np.ndarray, key: str) -> np.ndarray:
        rows = self._rows_or_blank(host)
        return rows.longest(key, clips) if rows else super().most_tokens(host, clips, key)

    def plan(self, host: Host, window: Window) -> dict[str, Any]:
        table, clips = host.table, window.clips
        entries, starts, stops = (table.values(name, clips) for name in (self.column, self.starts, self.stops))
        window_stops = np.minimum(window.stop, table.steps(clips)).tolist()
        places = map(_most_overlapping, starts, stops, window.start.tolist(), window_stops)
        found = [None if place is None else own[place] for own, place in zip(entries, places, strict=True)]
        rows = self._rows(host)
        if rows is None:
            return {host.name: found}

        is_found = np.array([row is not None for row in found])
        first_row = _first_row(rows)
        candidates = ([row, *(own or ()), first_row] for row, own in zip(found, entries, strict=True))
        numbers = np.array([next(row for row in each if row is not None) for each in candidates])
        return rows.plan(numbers, ~is_found) | {f"{host.name}_found": is_found}


def _first_row(rows: ReferredRows) -> int:
    """A table that several ranks wrote may have no row 0."""
    return next(row for row in range(len(rows.table)) if not rows.table.is_gap([row])[0])


def _most_overlapping(starts: list[float] | None, stops: list[float] | None, start: int, stop: int) -> int | None:
    best = None
    most = 0.0
    for place, (own_start, own_stop) in enumerate(zip(starts or (), stops or (), strict=True)):
        overlap = min(stop, own_stop) - max(start, own_start)
        if overlap > most:
            best, most = place, overlap
    return best
