"""The parts of one Windows recipe on one dataset: those behind its keywords, and those in `add`."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from loaders.planning.field import Field
from loaders.planning.nesting import flattened
from loaders.recipes import toolkit
from loaders.recipes.base import Index, RecipePlan
from loaders.recipes.masking import without_examples
from loaders.recipes.parts.adding import Added
from loaders.recipes.parts.base import Host, Part, Window
from loaders.recipes.parts.keywords import Column, Join, Reference
from loaders.recipes.window_options import WindowOptions
from wds_tools.units import some


class WindowParts:
    def __init__(self, options: WindowOptions, index: Index, *, is_packed: bool = False) -> None:
        self._options = options
        self._index = index
        self.is_packed = is_packed
        self.padded = {key for name in options.pad or () for key in (name, f"{name}_mask")}

        own_columns = [name for name in options.columns if name in index.table.info.columns]
        self.columns = [self._added(name, Column()) for name in own_columns]
        self.joins = [self._added(name, Join(name, (options.null or {}).get(name))) for name in options.join]
        self.references = [self._added("reference", Reference(options.reference))] if options.reference else []
        self.added = [self._added(name, part) for name, part in (options.add or {}).items()]
        self.all = [*self.joins, *self.references, *self.added]

    def _added(self, name: str, part: Part) -> Added:
        options = self._options
        host = Host(
            name=name,
            index=self._index,
            pad_value=options.pad_value,
            patch=options.patch,
            padded=self.padded,
            tensors=options.tensors,
            columns=options.columns,
            may_drop=bool((options.dropout or {}).get(name)),
            is_packed=self.is_packed,
        )
        return Added.of(part, host)

    def check_names(self, own_tensors: list[str]) -> None:
        """Refuse a misspelt name in any keyword."""
        table = self._index.table
        whole = [key for part, host in self.all for key in part.tensors(replace(host, tensors=None))]
        read = [*own_tensors, *(key for part, host in self.all for key in part.tensors(host))]
        names = [host.name for _, host in self.all]
        of_added = [
            key for key in self._options.count if any(key.startswith(f"{host.name}.") for _, host in self.added)
        ]
        known_by_option = {
            "tensors": [*table.tensors, *whole],
            "columns": [*table.info.columns, *(key for part, host in self.all for key in part.columns(host))],
            "pad": read,
            "count": [*read, *(host.name for _, host in (*self.references, *self.added)), *of_added],
            "dropout": [*read, *names],
            "null": list(self._options.join),
            "aligned": own_tensors,
        }
        for option, known in known_by_option.items():
            if unknown := [name for name in getattr(self._options, option) or () if name not in known]:
                choices = some(list(dict.fromkeys(known)), 40) or "nothing here"
                raise ValueError(f"{option} names {unknown[0]!r}, but can only name: {choices}.")

    def owner_of(self, key: str) -> Added:
        for added in self.all:
            name = added.host.name
            if key == name or key.startswith(f"{name}.") or key in added.part.tensors(added.host):
                return added
        raise ValueError(f"count names {key!r}, which is no tensor or part of that recipe's batch.")

    def shapes(self, parts: list[Added], clips: np.ndarray) -> list[np.ndarray]:
        return [codes for part, host in parts for codes in part.shapes(host, clips)]

    def plan(self, parts: list[Added], window: Window, drops: dict[str, np.ndarray]) -> RecipePlan:
        """Where `drops` names a part, that name gives way there to those of the part's Fields."""
        plan = RecipePlan()
        for part, host in parts:
            is_dropped = drops.pop(host.name, None)
            values = RecipePlan.of(part.plan(host, replace(window, is_dropped=is_dropped)))
            plan.is_by_example &= values.is_by_example
            if is_dropped is None or part.drops_by_itself:
                plan.update(values)
                continue
            plan.update(without_examples(values, is_dropped))
            for key, value in values.items():
                if isinstance(value, Field):
                    drops[key] = is_dropped | drops.get(key, False)
        return plan

    def tokens(self, key: str, values: Mapping[str, Any], window: Window) -> np.ndarray:
        """Those that each example has got of one key in `count`. `values` are the batch's."""
        for part, host in (*self.references, *self.added):
            if key == host.name:
                return np.clip(part.tokens(host, window), 0, (self._options.pad or {}).get(key))
        fields = flattened({key: values.get(key)}).values()
        field = next((each for each in fields if isinstance(each, Field)), None)
        return toolkit.field_lengths(field) if field else np.zeros(len(window.clips), np.int64)
