"""`shardify bench`: how fast this machine loads a dataset, and which stage holds it back."""

import time
from collections.abc import Callable, Iterable
from dataclasses import replace
from functools import partial
from itertools import chain, repeat
from typing import Any

import torch
import xxhash

from loaders.assembly import Assembly
from loaders.dataset import ShardDataset
from loaders.device import check_device, to_device
from loaders.loader import Loader
from loaders.position import Place
from loaders.reading import deliver, merge
from loaders.recipes import default_recipe
from loaders.recipes.base import Recipe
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


def _timed(action: Callable[[], Any]) -> tuple[float, Any]:
    started = time.perf_counter()
    result = action()
    return time.perf_counter() - started, result


def _stages(dataset: ShardDataset, device: torch.device | None, seconds: float) -> dict[str, float]:
    """Seconds that a batch spends in each stage when they run one after another, on one thread."""
    totals, count, deadline = dict.fromkeys(_ADVICE, 0.0), 0, time.perf_counter() + seconds
    reader, pool = dataset._reader, dataset._pool.get()
    reader.direct = False  # so that every read is listed
    while not count or time.perf_counter() < deadline:
        # Far from the epochs that were just read, so that these bytes are no more likely to be cached than any.
        epoch, step = divmod(1000 * len(dataset) + count, len(dataset))
        planning, assembly = _timed(lambda: Assembly(dataset._plan(Place(epoch), step), pool))  # noqa: B023
        totals["assemble"] += planning
        for run in merge(assembly.reads):
            store, path = reader.locate(run[0].shard)
            data = pool.take(run[-1].offset + run[-1].size - run[0].offset).data
            totals["fetch"] += _timed(partial(store.read_into, path, run[0].offset, data))[0]
            for read in run:
                view = data[read.offset - run[0].offset :][: read.size]
                totals["check"] += _timed(partial(xxhash.xxh3_64_intdigest, view))[0]
                delivering = _timed(partial(deliver, read, view))[0]
                # A whole tensor is normally read straight into place, with no copy.
                totals["assemble"] += delivering * bool(read.then or any(part for _, part in read.targets))
        finishing, batch = _timed(assembly.finish)
        totals["assemble"] += finishing
        if device:
            totals["device"] += _timed(partial(_send, batch, device))[0]
        count += 1
    return {stage: total / count for stage, total in totals.items() if device or stage != "device"}


def _send(batch: Any, device: torch.device) -> None:
    list(to_device([batch], device))
    if device.type == "cuda":
        torch.cuda.synchronize(device)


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
    stages = _stages(dataset, target, seconds)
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
