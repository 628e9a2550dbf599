"""`shardify bench`: how fast this machine loads a dataset, and which stage holds it back."""

import time
from collections.abc import Iterable
from dataclasses import replace
from itertools import chain, repeat
from typing import Any

from loaders.dataset import ShardDataset
from loaders.device import check_device
from loaders.loader import Loader
from loaders.recipes import default_recipe
from loaders.recipes.base import Recipe
from loaders.stages import stage_seconds
from wds_tools.converting.summary import columns_text
from wds_tools.dataset import Dataset, open_dataset
from wds_tools.processes import usable_cores
from wds_tools.units import counted, show_size

_ADVICE = {
    "fetch": "Pass cache_dir on a fast local disk, or raise num_workers so that more reads are in flight.",
    "check": "Raise num_workers if cores are idle. verify=False removes this stage, and the protection with it.",
    "assemble": "Raise num_workers if cores are idle, or batch_size. Loader(device='cuda') pads and widens on the GPU.",
    "device": "Use Loader(device=...), which sends only stored bytes, or read fewer tensors.",
}


def _throughput(batches: Iterable[Any], seconds: float) -> tuple[float, float, float]:
    """Seconds to the first batch; then batches and bytes a second."""
    asked, started, count, size = time.perf_counter(), 0.0, 0, 0
    for batch in chain.from_iterable(repeat(batches)):
        if started:
            count, size = count + 1, size + sum(getattr(value, "nbytes", 0) for value in batch.values())
        started = started or time.perf_counter()
        if count and time.perf_counter() - started >= seconds:
            break
    elapsed = time.perf_counter() - started
    return started - asked, count / elapsed, size / elapsed


def _recipe_for(dataset: Dataset, split: str) -> Recipe:
    """The layout's own, with stand-ins for what only the user could supply."""
    recipe: Any = default_recipe(dataset.layout)
    if hasattr(recipe, "tokenizer"):
        recipe = replace(recipe, tokenizer=_byte_ids)
    if hasattr(recipe, "with_target"):
        recipe = replace(recipe, with_target="target" in dataset.table(split).tensors)
    return recipe


def _byte_ids(text: str) -> list[int]:
    return list(text.encode())


def bench(location: str, split: str | None, batch_size: int, workers: int, device: str | None, seconds: float) -> str:
    stored, target = open_dataset(location), check_device(device) if device else None
    split = split or stored.splits[0]
    recipe = _recipe_for(stored, split)
    bucket = batch_size > 1 and hasattr(recipe, "shapes")
    dataset = ShardDataset(location, recipe, split=split, batch_size=batch_size, bucket=bucket, rank=0, world_size=1)
    first, batches, size = _throughput(Loader(dataset, num_workers=workers, device=target), seconds)
    stages = stage_seconds(dataset, target, seconds)
    slowest, total = max(stages, key=stages.__getitem__), sum(stages.values())
    rows = [(stage, f"{1000 * spent:.2f} ms", f"{spent / total:.0%}") for stage, spent in stages.items()]
    return (
        f"{stored.store.url}, {split}: {type(recipe).__name__}, batch size {batch_size}, "
        f"{counted(workers, 'worker')}, {counted(usable_cores(), 'core')}, checksums on\n"
        f"{show_size(size)}/s, {batches:,.1f} batches/s; the first batch took {first:.2f} s.\n\n"
        f"One batch, a stage at a time on one thread:\n{columns_text(rows)}\n\n"
        f"The slowest stage is {slowest}. {_ADVICE[slowest]}\n"
        "Data that was read lately comes from memory, so a dataset larger than memory may load more slowly."
    )
