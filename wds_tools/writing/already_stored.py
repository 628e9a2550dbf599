"""What a DatasetWriter need not write: the clips and shared rows of the dataset, and of its rank's earlier runs."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import numpy as np

from wds_tools.dataset.clips import Content, clips_of, content_of, stored_content
from wds_tools.dataset.opened import Dataset
from wds_tools.dataset.table import Table
from wds_tools.dataset.views import is_undone, shared_row_numbers
from wds_tools.format.clips import CheckedClip
from wds_tools.format.files import ADDED, family
from wds_tools.format.index import samples_from_arrow
from wds_tools.format.keys import stem_of
from wds_tools.writing.receipts import Receipt


def rows_in(dataset: Dataset | None, table: str) -> int:
    """New shared rows are numbered from here, by the ranks and by the commit alike."""
    return len(dataset.table(table)) if dataset and dataset.has_table(table) else 0


class AlreadyStored:
    def __init__(self, dataset: Dataset | None, receipts: Mapping[str, list[Receipt]]) -> None:
        self._dataset = dataset
        self._receipts = {table: list(own) for table, own in receipts.items()}
        self._places: dict[str, list[tuple[Table, int] | None]] = defaultdict(list)  # None for one in a receipt
        if dataset:
            for table in map(dataset.written_table, dataset.manifest.written_splits):
                rows = np.flatnonzero(~is_undone(dataset, table))
                for clip, row in zip(table.ids(rows), rows.tolist(), strict=True):
                    self._places[clip].append((table, row))
        in_splits = [receipt for name, own in receipts.items() if not family(name) for receipt in own]
        for receipt in in_splits:
            is_first = np.asarray(receipt.rows["start"]) == 0
            for clip in receipt.rows["clip"].filter(is_first).to_pylist():
                self._places[clip].append(None)

    def _tables(self) -> Iterator[Table]:
        if self._dataset:
            names = (name for name in self._dataset.manifest.tables if not name.startswith(ADDED))
            yield from map(self._dataset.written_table, names)

    def stems(self) -> Iterable[str]:
        for table in self._tables():
            yield from map(stem_of, table.keys(np.arange(len(table))))
        for own in self._receipts.values():
            yield from (stem_of(key) for receipt in own for key in receipt.rows["key"].to_pylist())

    def count(self, clip_id: str) -> int:
        return len(self._places.get(clip_id, ()))

    def holds(self, clip_id: str, clip: CheckedClip, meta: Mapping[str, Any]) -> bool:
        """Whether the dataset has this very clip."""
        for table, row in filter(None, self._places.get(clip_id, ())):
            samples = list(table.samples(table.first[row], table.first[row + 1]))
            if stored_content(samples, table.info.columns) == content_of(clip, meta, samples[0].stop):
                return True
        return False

    def rows_in_dataset(self, table: str) -> int:
        return rows_in(self._dataset, table)

    def shared_numbers(self, table: str, *, rank: int, world_size: int) -> dict[Content, int]:
        """The number of each stored row. Of equal rows, the first that this rank would have shared counts."""
        found: list[tuple[int, Content]] = []
        if self._dataset and self._dataset.has_table(table):
            written = self._dataset.written_table(table)
            rows = clips_of(written.samples(0, len(written.index)))
            contents = (stored_content(samples, written.info.columns) for samples in rows)
            found += zip(shared_row_numbers(written).tolist(), contents, strict=True)
        for receipt in self._receipts.get(table, ()):
            for sample in samples_from_arrow(receipt.rows):
                found.append((int(sample.clip), stored_content([sample], receipt.columns or {})))
        found.sort(key=lambda each: (each[0] % world_size != rank, each[0]), reverse=True)
        return {content: number for number, content in found}
