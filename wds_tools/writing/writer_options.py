"""A DatasetWriter's options: checked, and on an append taken from the dataset where they were left out."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from wds_tools.dataset.opened import Dataset
from wds_tools.format.files import SHARED, check_table_name
from wds_tools.format.manifest import CUSTOM, DEFAULT_SHARD_SIZE
from wds_tools.format.shrinking import Shrinking
from wds_tools.format.time_rules import TimeRule, parse_rule, parse_time_rules
from wds_tools.units import require_integer
from wds_tools.writing.writer_job import WriterJob, written_digest


@dataclass(frozen=True, kw_only=True)
class WriterOptions:
    time_axis: list[str]
    span: int | None
    shard_size: int | None
    shrinking: Shrinking
    references: Mapping[str, str]
    rank: int
    world_size: int
    resume: bool
    append: bool
    overwrite: bool
    label: str | None

    def __post_init__(self) -> None:
        require_integer("span", 1 if self.span is None else self.span, 1)
        require_integer("world_size", self.world_size, 1)
        require_integer("rank", self.rank, 0)
        if self.rank >= self.world_size:
            raise ValueError(f"rank must be below world_size, but is {self.rank} of {self.world_size}. Pass both.")
        if self.append and self.overwrite:
            raise ValueError("append=True keeps the dataset and overwrite=True replaces it. Pass one of them.")
        if self.label is not None and not isinstance(self.label, str):
            raise ValueError(f'job must be a name such as "week-12", got {self.label!r}')
        parse_time_rules(self.time_axis)
        for table in self.references.values():
            check_table_name(SHARED + str(table))

    def job(self, dataset: Dataset | None) -> WriterJob:
        """For a new dataset, or for going on with `dataset`."""
        options: dict[str, Any] = {"time_axis": self.time_axis, "shard_size": self.shard_size, "span": self.span}
        options |= self.shrinking.as_options()
        references = {column: SHARED + table for column, table in self.references.items()}
        if dataset:
            options = _inherited(dataset, options)
            references = _inherited_references(dataset, references)
        options["shard_size"] = options["shard_size"] or DEFAULT_SHARD_SIZE
        appends_to = written_digest(dataset.manifest) if dataset else None
        return WriterJob(
            options=options,
            references=references,
            world_size=int(self.world_size),
            appends_to=appends_to,
            label=self.label,
        )


def time_rules(job: WriterJob, dataset: Dataset | None) -> tuple[TimeRule, ...]:
    """The job's rules, with the time axes that the dataset's added and replaced tensors have."""
    rules = {rule.name: rule for rule in parse_time_rules(job.options["time_axis"])}
    if dataset is None or not dataset.manifest.overlay.tensors:
        return tuple(rules.values())
    table = dataset.table(dataset.splits[0])
    axes = table.time_axes(np.arange(len(table)))
    for name in dataset.manifest.overlay.tensors:
        if name in axes:
            rules[name] = parse_rule(axes[name].as_rule())
        else:
            rules.pop(name, None)
    main = next(iter(axes), None)
    return tuple(sorted(rules.values(), key=lambda rule: rule.name != main))


def _inherited(dataset: Dataset, given: dict[str, Any]) -> dict[str, Any]:
    stored = dataset.manifest.options
    if dataset.layout != CUSTOM and "time_axis" not in stored:
        raise ValueError(
            f"{dataset.store.url} has the layout {dataset.layout}, whose recipe needs what only its source gives. "
            "Add to it with shardify convert --append, or choose another destination."
        )
    if "time_axis" not in stored:  # a user's own source wrote it
        time = dataset.written_table(dataset.manifest.written_splits[0]).time(0)
        stored = stored | {"time_axis": given["time_axis"] or [axis.as_rule() for axis in time.values()]}
    for name, value in given.items():
        if value and value != stored.get(name):
            raise ValueError(
                f"{dataset.store.url} was written with {name}={stored.get(name)!r}, so it cannot go on with "
                f"{value!r}. Leave the option out, or choose another destination."
            )
    return {name: stored.get(name) for name in given} | Shrinking.recorded(stored).as_options()


def _inherited_references(dataset: Dataset, given: dict[str, str]) -> dict[str, str]:
    info = dataset.manifest.tables[dataset.manifest.written_splits[0]]
    dataset.manifest.check_references(given)
    for column, table in given.items():
        if column in info.columns and info.references.get(column) != table:
            raise ValueError(
                f"In {dataset.store.url}, {column} refers to {info.references.get(column, 'no table')}, not to "
                f"{table}. Leave references out."
            )
    return given | info.references
