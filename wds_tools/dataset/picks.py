"""An index made of chosen clips from several others. Edits are read this way, so the loader sees an ordinary table."""

from collections.abc import Iterator, Sequence
from itertools import compress
from typing import Any

import numpy as np
import pyarrow as pa

from wds_tools.dataset.table import Table
from wds_tools.format.index import TENSOR_COLUMNS, is_repetitive

NOTHING = -1  # in place of a table: a row without a clip, which has one sample and no tensor
_BLANKS = {"key": "", "clip": "", "stop": 1, "time": "[]"}
_CODED = pa.dictionary(pa.int32(), pa.string())


class Picks:
    """Row i is row `rows[i]` of `tables[sources[i]]`. Its shards are those of the tables, one after another."""

    def __init__(self, tables: Sequence[Table], sources: np.ndarray, rows: np.ndarray) -> None:
        self._tables = tables
        self._names = [set(table.index.column_names) for table in tables]
        self._has_blanks = bool((sources == NOTHING).any())
        starts = np.cumsum([0, *(len(table.start) for table in tables)])
        firsts = np.full(len(rows), starts[-1])  # the blank sample follows all others
        self.counts = np.ones(len(rows), np.int64)
        for number, table in enumerate(tables):
            chosen = sources == number
            own_rows = rows[chosen]
            firsts[chosen] = starts[number] + table.first[own_rows]
            self.counts[chosen] = table.first[own_rows + 1] - table.first[own_rows]
        samples_before = np.cumsum(self.counts) - self.counts
        self._samples = pa.array(np.arange(self.counts.sum()) + (firsts - samples_before).repeat(self.counts))

    def columns(
        self, tensors: Sequence[str], others: Sequence[str], *, keep_empty: bool = False
    ) -> Iterator[tuple[str, Any]]:
        """One at a time, so that a large index is never held twice. Tensors that no chosen clip has are left out."""
        for name in others:
            yield name, self._column(name)
        for tensor in tensors:
            types = self._column(f"type:{tensor}")
            if keep_empty or any(types.unique().to_pylist()):
                yield f"type:{tensor}", types
                for part in list(TENSOR_COLUMNS)[1:]:
                    yield f"{part}:{tensor}", self._column(f"{part}:{tensor}")

    def _column(self, name: str) -> Any:
        has_column = [name in names for names in self._names]
        present = [table.array(name) for table in compress(self._tables, has_column)]
        kind = present[0].type if present else _CODED
        pieces = []
        shards_before = 0
        for table, has_it in zip(self._tables, has_column, strict=True):
            if name == "shard":
                pieces.append(pa.array(table.shard + np.int32(shards_before)))
            elif has_it:
                pieces.append(table.array(name))
            else:
                pieces.append(_blank(name, kind, len(table.start)))
            shards_before += len(table.info.shards)
        if self._has_blanks:
            pieces.append(_blank(name, kind, 1))
        joined = pieces[0] if len(pieces) == 1 else pa.chunked_array(pieces).unify_dictionaries().combine_chunks()
        return joined.take(self._samples)


def _blank(name: str, kind: Any, count: int) -> Any:
    if name.startswith("meta:"):
        return pa.nulls(count, kind)
    if is_repetitive(name):
        return pa.DictionaryArray.from_arrays(np.zeros(count, np.int32), [_BLANKS.get(name, "")])
    return pa.repeat(pa.scalar(_BLANKS.get(name, 0), kind), count)
