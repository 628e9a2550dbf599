"""A split with its added columns and tensors, and without the hidden ones."""

from collections.abc import Callable, Mapping
from functools import cached_property
from typing import Any

import numpy as np
import pyarrow as pa

from wds_tools.dataset.table import Coded, Table, parse_times
from wds_tools.format.manifest import TableInfo
from wds_tools.format.timing import TimeAxis, time_to_text


class EditedTable(Table):
    """`added_columns` load their values, one for each sample, when they are first needed.

    An added tensor has spans and shards of its own, so it lies in a table of its own, with the same rows.
    """

    def __init__(
        self,
        name: str,
        info: TableInfo,
        index: Any,
        added_columns: Mapping[str, Callable[[], Any]],
        tensor_tables: Mapping[str, Table],
    ) -> None:
        super().__init__(name, info, index)
        self._added_columns = {f"meta:{column}": load for column, load in added_columns.items()}
        self._tensor_tables = tensor_tables
        self.tensors = list(dict.fromkeys([*self.tensors, *tensor_tables]))

    def array(self, column: str) -> Any:
        if column.startswith("meta:") and column not in self._arrays and column in self._added_columns:
            self._arrays[column] = self._added_columns[column]()
        return super().array(column)

    def table_storing(self, tensor: str) -> Table:
        return self._tensor_tables.get(tensor, self)

    @cached_property
    def times(self) -> Coded:
        """Each sample's time axes, for exactly the tensors that its clip has now."""
        written = Coded(self.array("time"), parse_times)
        own = [name for name in self.tensors if name not in self._tensor_tables]
        axes = [{name: axis for name, axis in time.items() if name in own} for time in written.values()]
        mains = [next(iter(time), "") for time in written.values()]
        codes = written.codes
        for tensor, tensor_table in self._tensor_tables.items():
            theirs = [time.get(tensor) for time in tensor_table.times.values()]
            if not any(theirs):
                continue
            their_codes = tensor_table.times.codes[tensor_table.first[:-1]].repeat(np.diff(self.first))
            pairs, codes = np.unique(codes.astype(np.int64) * len(theirs) + their_codes, return_inverse=True)
            combined = [divmod(pair, len(theirs)) for pair in pairs.tolist()]
            axes = [_with(axes[ours], theirs[other]) for ours, other in combined]
            mains = [mains[ours] for ours, _ in combined]
        texts = [time_to_text(_main_first(time, main)) for time, main in zip(axes, mains, strict=True)]
        return Coded(pa.DictionaryArray.from_arrays(codes.astype(np.int32, copy=False), texts), parse_times)


def _with(time: dict[str, TimeAxis], added: TimeAxis | None) -> dict[str, TimeAxis]:
    return time | {added.name: added} if added else time


def _main_first(time: dict[str, TimeAxis], main: str) -> list[TimeAxis]:
    """If the main tensor is gone, another that has one item a step takes its place."""
    leaders = [axis for axis in time.values() if axis.counts_steps]
    leaders.sort(key=lambda axis: axis.name != main)
    return list(dict.fromkeys([*leaders[:1], *time.values()]))
