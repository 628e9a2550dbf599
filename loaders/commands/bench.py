"""`shardify bench`: how fast this machine loads a dataset, and which stage holds it back."""

import time
import warnings
from collections.abc import Iterable
from dataclasses import replace
from itertools import chain, repeat
from typing import Any, NamedTuple

import torch

from loaders.commands.stages import stage_seconds
from loaders.dataset import ShardDataset
from loaders.delivery.device import check_device
from loaders.loader import Loader
from loaders.planning.nesting import map_nested
from loaders.reading.kernel import KERNELS, NUMPY
from loaders.recipes import default_recipe
from loaders.recipes.audio_text import AudioText
from loaders.recipes.recipe import Recipe
from wds_tools.dataset.extents import small_samples_advice
from wds_tools.dataset.opened import Dataset, open_dataset
from wds_tools.processes import usable_cores
from wds_tools.units import counted, show_size
from wds_tools.writing.summary import columns_text

_ADVICE = {
    "plan": "Raise batch_size, as a larger batch costs less for each example, or num_workers if cores are idle.",
    "fetch": "Pass cache_dir on a fast local disk, or raise num_workers so that more reads are in flight.",
    "check": "Raise num_workers if cores are idle. verify=False removes this stage, and the protection with it.",
    "assemble": "Raise num_workers if cores are idle, or batch_size. Loader(device='cuda') pads and widens on the GPU.",
    "device": "Read fewer tensors, or store them in a narrower dtype.",
}
_NOT_COMPILED = "The C kernel is faster. To get it, install a C compiler and Python's headers, then this package again."


class _Throughput(NamedTuple):
    first_batch_seconds: float
    batches_a_second: float
    bytes_a_second: float


def _throughput(loader: Iterable[Any], seconds: float) -> _Throughput:
    asked = time.perf_counter()
    batches = chain.from_iterable(repeat(loader))
    next(batches)
    started = time.perf_counter()
    count = size = 0
    for batch in batches:
        count += 1
        tensors: list[torch.Tensor] = []
        map_nested(batch, torch.Tensor, tensors.append)
        size += sum(tensor.nbytes for tensor in {id(each): each for each in tensors}.values())
        if time.perf_counter() - started >= seconds:
            break
    elapsed = time.perf_counter() - started
    return _Throughput(started - asked, count / elapsed, size / elapsed)


def _recipe_for(dataset: Dataset, split: str) -> Recipe:
    """The layout's own, with stand-ins for what only the user could supply."""
    recipe: Any = default_recipe(dataset)
    if isinstance(recipe, AudioText):
        recipe = replace(recipe, tokenizer=_byte_ids)
    if hasattr(recipe, "with_target"):
        recipe = replace(recipe, with_target="target" in dataset.table(split).tensors)
    return recipe


def _byte_ids(text: str) -> list[int]:
    return list(text.encode())


def _stage_table(stages: dict[str, float]) -> str:
    total = sum(stages.values())
    return columns_text([(stage, f"{1000 * spent:.2f} ms", f"{spent / total:.0%}") for stage, spent in stages.items()])


def bench(location: str, split: str | None, batch_size: int, workers: int, device: str | None, seconds: float) -> str:
    stored = open_dataset(location)
    target = check_device(device) if device else None
    split = split or stored.splits[0]
    recipe = _recipe_for(stored, split)
    bucket = batch_size > 1 and hasattr(recipe, "shapes")
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", '.*shuffle="blocks"')  # the report ends with that advice
        dataset = ShardDataset(location, recipe, split=split, batch_size=batch_size, bucket=bucket, world_size=1)

    rate = _throughput(Loader(dataset, num_workers=workers, device=target), seconds)
    stages = stage_seconds(dataset, target, seconds)
    slowest = max(stages, key=stages.__getitem__)
    lines = [
        f"{stored.store.url}, {split}: {type(recipe).__name__}, batch size {batch_size}, "
        f"{counted(workers, 'worker')}, {counted(usable_cores(), 'core')}",
        f"Read with {dataset.schedule.reader.kernel}, checksums on.",
        f"{show_size(rate.bytes_a_second)}/s, {rate.batches_a_second:,.1f} batches/s; "
        f"the first batch took {rate.first_batch_seconds:.2f} s.",
        "",
        "One batch, a stage at a time on one thread:",
        _stage_table(stages),
        "",
        f"The slowest stage is {slowest}. {_ADVICE[slowest]}",
        "Data that was read lately comes from memory, so a dataset larger than memory may load more slowly.",
    ]
    if advice := small_samples_advice(stored.table(split)):
        lines.append(advice)
    if KERNELS[0] == NUMPY:
        lines.append(_NOT_COMPILED)
    return "\n".join(lines)
