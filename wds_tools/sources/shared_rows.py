"""Which shared rows a repack keeps, and how the clips' references to them change.

Equal rows of several datasets become one, and rows that only dropped clips or dropped columns used are left out. Row 0
stays if its text is empty, since trainers know a null prompt by its place. A table that no column is declared to refer
to keeps its numbers, and datasets that differ in it are refused.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from wds_tools.dataset.clips import Content, clips_of, stored_content
from wds_tools.dataset.opened import Dataset
from wds_tools.dataset.references import abandoned_rows
from wds_tools.dataset.table import Table
from wds_tools.errors import DataError
from wds_tools.format.files import SHARED
from wds_tools.format.manifest import CUSTOM
from wds_tools.names import free_name
from wds_tools.sources.base import Entry


class Chosen(NamedTuple):
    """Some rows of one table of one of the datasets."""

    dataset: int
    table: Table
    rows: np.ndarray


class SharedRows:
    """`kept` has the rows to write, each with its new id. The converter numbers them in that order."""

    def __init__(self, datasets: Sequence[Dataset], clips: Sequence[Chosen], appends_to: Dataset | None) -> None:
        self._datasets = datasets
        self._appends_to = appends_to
        self._clips = clips
        self.kept: list[tuple[Chosen, list[str]]] = []
        self._new_ids: dict[tuple[int, str], dict[int, str]] = {}  # by dataset and table, then by the old number
        names = {name for dataset in datasets for name in dataset.table_names if name.startswith(SHARED)}
        for name in sorted(names):
            tables = {number: each.table(name) for number, each in enumerate(datasets) if each.has_table(name)}
            if all(self._is_declared(number, name) for number in tables):
                self._renumber(name, tables)
            else:
                self._keep_numbers(name, tables)

    def _is_declared(self, dataset: int, name: str) -> bool:
        """Even by a column that was dropped since, whose rows then go with it."""
        manifest = self._datasets[dataset].manifest
        return name in manifest.brought_tables or any(
            name in info.references.values() for info in manifest.tables.values()
        )

    def _renumber(self, name: str, tables: dict[int, Table]) -> None:
        """Rows that only dropped clips used go. Equal rows of several datasets or ranks become one."""
        ids_by_content: dict[tuple[Content, str], str] = {}
        stored = self._stored_numbers(name)
        taken = {each for ids in stored.values() for each in ids}
        for number, table in tables.items():
            merges = len(tables) > 1 or bool(table.info.numbered_by_id)
            contents = _contents(table) if merges or stored else []
            new_ids = self._new_ids[number, name] = {}
            rows = []
            ids = []
            needed = self._needed_rows(number, table)
            for row, old_id in zip(needed.tolist(), table.ids(needed), strict=True):
                own_id = "" if old_id == str(row) else old_id  # DatasetWriter names a row by its number
                if merges and (contents[row], own_id) in ids_by_content:
                    new_ids[row] = ids_by_content[contents[row], own_id]
                    continue
                if not own_id and stored and stored.get(contents[row]):
                    new_ids[row] = stored[contents[row]].pop(0)
                elif not merges and self._datasets[number].layout != CUSTOM:
                    new_ids[row] = free_name(old_id, taken)  # by which an append finds the row in the grown source
                else:
                    new_ids[row] = free_name(own_id or str(len(taken)), taken)
                taken.add(new_ids[row])
                rows.append(row)
                ids.append(new_ids[row])
                if merges:
                    ids_by_content[contents[row], own_id] = new_ids[row]
            self.kept.append((Chosen(number, table, np.array(rows, np.int64)), ids))

    def _stored_numbers(self, name: str) -> dict[Content, list[str]]:
        """The ids that an earlier repack gave to rows without a name. They hold, whatever was dropped since."""
        if not self._appends_to or not self._appends_to.has_table(name):
            return {}
        table = self._appends_to.table(name)
        stored: dict[Content, list[str]] = {}
        for row, (row_id, content) in enumerate(zip(table.ids(np.arange(len(table))), _contents(table), strict=True)):
            if row_id == str(row):
                stored.setdefault(content, []).append(row_id)
        return stored

    def _needed_rows(self, number: int, table: Table) -> np.ndarray:
        """A trainer may know a row by its place, as with a null prompt, so rows that no clip ever used stay."""
        kept = [(part.table, part.rows) for part in self._clips if part.dataset == number]
        is_needed = np.ones(len(table), bool)
        is_needed[abandoned_rows(self._datasets[number], table, kept)] = False
        is_needed[0] |= _is_null_prompt(table)
        return np.flatnonzero(is_needed & ~table.is_gap(np.arange(len(table))))

    def _keep_numbers(self, name: str, tables: dict[int, Table]) -> None:
        """Nothing says which columns hold its numbers, so none may change. A gap becomes an empty row."""
        longest = max(tables, key=lambda number: len(tables[number]))
        table = tables[longest]
        contents = _contents(table) if len(tables) > 1 else []
        rows = np.arange(len(table))
        ids = [each or str(row) for row, each in enumerate(table.ids(rows))]
        for number, other in tables.items():
            if number != longest and _contents(other) != contents[: len(other)]:
                raise DataError(
                    f"{self._datasets[number].store.url} and {self._datasets[longest].store.url} have different rows "
                    f"in {name}, and no column is declared to refer to it, so its rows cannot be renumbered. "
                    "Write them with references=, or repack them apart and load them with loaders.Mix."
                )
            self._new_ids[number, name] = dict(enumerate(ids))
        self.kept.append((Chosen(longest, table, rows), ids))

    def linked(self, part: Chosen, entry: Entry) -> Entry:
        """The entry, with the new ids of shared rows in place of their old numbers."""

        def new_id(table: str, value: Any) -> Any:
            if isinstance(value, list):
                return [new_id(table, each) for each in value]
            if value is not None and value not in self._new_ids.get((part.dataset, table), ()):
                raise DataError(f"{entry.origin}: it refers to row {value} of {table}, which does not exist.")
            return None if value is None else self._new_ids[part.dataset, table][value]

        entry.links = part.table.info.references
        for column, table in entry.links.items():
            entry.meta[column] = new_id(table, entry.meta[column])
        return entry


def _is_null_prompt(table: Table) -> bool:
    """Whether row 0 has text, and all of that is empty. It says nothing of the clips that used it."""
    (meta,) = table.meta([0])
    return {value for value in meta.values() if isinstance(value, str)} == {""}


def _contents(table: Table) -> list[Content]:
    return [stored_content(samples, table.info.columns) for samples in clips_of(table.samples(0, len(table.index)))]
