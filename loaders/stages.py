"""Where a batch's time goes: the loader's own path on one thread, with clocks around its reads and hashes."""

import copy
import time
from collections import Counter
from collections.abc import Callable, Iterator
from itertools import count
from types import SimpleNamespace
from typing import Any

import torch
import xxhash

from loaders.assembly import Assembly
from loaders.dataset import ShardDataset
from loaders.device import to_device
from loaders.position import Place
from wds_tools.storage.base import Range, Store


class _Clocks:
    def __init__(self) -> None:
        self.seconds: Any = Counter()

    def timed(self, stage: str, function: Callable[..., Any]) -> Callable[..., Any]:
        def call(*arguments: Any) -> Any:
            started = time.perf_counter()
            try:
                return function(*arguments)
            finally:
                self.seconds[stage] += time.perf_counter() - started

        return call

    def digest(self) -> Any:
        real = xxhash.xxh3_64()
        return SimpleNamespace(update=self.timed("check", real.update), intdigest=real.intdigest, reset=real.reset)

    def store(self, real: Store) -> Any:
        def open_range(*arguments: Any) -> Range:
            stretch = real.open_range(*arguments)
            stretch.fill = self.timed("fetch", stretch.fill)  # type: ignore[method-assign]
            return stretch

        return SimpleNamespace(
            name=real.name,
            open_range=self.timed("fetch", open_range),
            quick_reader=lambda path: self.timed("fetch", real.quick_reader(path)),
        )


def _send(batch: Any, device: torch.device) -> None:
    list(to_device([batch], device))
    if device.type == "cuda":
        torch.cuda.synchronize(device)


def stage_seconds(dataset: ShardDataset, device: torch.device | None, seconds: float) -> dict[str, float]:
    """For each batch. Assembling is all that is left: planning, cutting, padding, widening and decoding."""
    clocks, locate, watched = _Clocks(), dataset._reader.locate, copy.copy(dataset)
    reader = watched._reader = copy.copy(dataset._reader)
    reader.new_digest, reader.locate = clocks.digest, lambda path: (clocks.store(locate(path)[0]), locate(path)[1])

    def batches() -> Iterator[dict[str, Any]]:
        # Far from the epochs that were just read, so that these bytes are no more likely to be cached than any.
        for epoch in count(1000):
            for plan in watched._plans(Place(epoch), range(len(dataset))):
                assembly = Assembly(plan, dataset._pool.get())
                for task in assembly.tasks(1):
                    task()
                yield assembly.finish()

    take, done, deadline = clocks.timed("all", batches().__next__), 0, time.perf_counter() + seconds
    while not done or time.perf_counter() < deadline:
        batch, done = take(), done + 1
        if device:
            clocks.timed("device", _send)(batch, device)
    spent = clocks.seconds
    spent["assemble"] = spent["all"] - spent["fetch"] - spent["check"]
    return {stage: spent[stage] / done for stage in ("fetch", "check", "assemble", *["device"] * bool(device))}
