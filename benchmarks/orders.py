"""What the orders cost: starting on millions of samples, packing beside Grain's, and packed beside padded batches."""

import importlib.util
import json
import os
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch

import loaders
import wds_tools
from benchmarks.children import memory_of
from benchmarks.figures import print_figures
from benchmarks.scale import many_clips
from loaders.order.cursor import Cursor
from loaders.order.packed import make_packs
from loaders.order.sampling import Everything
from loaders.state.encoding import make_state
from loaders.state.saved import Saved

_WINDOW = loaders.Windows(4)
_WHOLE = loaders.Windows(patch=(1, 2, 2))
ORDERS: dict[str, dict[str, Any]] = {
    "plain": {"recipe": _WINDOW, "batch_size": 1},
    "blocks": {"recipe": _WINDOW, "batch_size": 1, "shuffle": "blocks"},
    "buckets": {"recipe": _WINDOW, "bucket": True},
    "a size for each bucket": {"recipe": _WINDOW, "bucket": True, "batch_size": lambda shape: 256 // shape[-1]},
    "token budget": {"recipe": _WHOLE, "bucket": True, "max_tokens": 8192},
    "packed": {"recipe": _WHOLE, "pack": True, "max_tokens": 8192, "batch_size": 256},
    "weights": {"recipe": _WINDOW, "weights": "weight", "batch_size": 1},
    "weights in buckets": {"recipe": _WINDOW, "weights": "weight", "bucket": True, "skip_bad": 10},
    "mix": {"recipe": _WINDOW, "bucket": True},
}


def _write_videos(dest: Path, count: int) -> None:
    """50 shapes, 60 lengths and any weights."""
    random = np.random.default_rng(0)
    with wds_tools.DatasetWriter(dest, time_axis={"video": 1}) as writer:
        for number in range(count):
            video = torch.zeros(1, int(random.integers(4, 64)), 2 + number % 5 * 2, 2 + number // 5 % 10 * 2).byte()
            writer.write(number, {"video": video}, {"caption": "", "weight": 2 * random.random()})


def _dataset(location: str, order: str, world_size: int = 8) -> Any:
    options = {"batch_size": 32, "rank": 3, "world_size": world_size} | ORDERS[order]
    if order != "mix":
        return loaders.ShardDataset(location, **options)
    halves = [loaders.ShardDataset(location, where=[("weight", side, 1)], **options) for side in ("<", ">=")]
    mix = loaders.Mix(halves, [1, 1], steps=100_000)
    mix.set_weights([1, 3])
    return mix


def start_once(location: str, order: str, state: int | dict[str, Any]) -> None:
    """In a process of its own: print the seconds to the first batch, and the peak private MB above the imports.

    It starts from a state, or from a step.
    """
    before = peak = memory_of(os.getpid(), "Anonymous")
    is_done = threading.Event()

    def watch() -> None:
        nonlocal peak
        while not is_done.wait(0.01):
            peak = max(peak, memory_of(os.getpid(), "Anonymous"))

    threading.Thread(target=watch, daemon=True).start()
    started = time.perf_counter()
    loader = loaders.Loader(_dataset(location, order))
    if isinstance(state, int):
        loader.seek(state)
        state = loader.state_dict()
    loader.load_state_dict(state)
    next(iter(loader))
    seconds = time.perf_counter() - started
    peak = max(peak, memory_of(os.getpid(), "Anonymous"))
    is_done.set()
    print(json.dumps([seconds, (peak - before) / 1e6]))


def _start(root: Path, millions: int, order: str, state: int | dict[str, Any]) -> list[float]:
    call = f"from benchmarks.orders import start_once; start_once({f'{root}/{millions}/all'!r}, {order!r}, {state!r})"
    environment = os.environ | {"XDG_CACHE_HOME": str(root)}
    return list(json.loads(subprocess.check_output([sys.executable, "-c", call], env=environment)))


def starting(root: Path) -> Iterator[str]:
    start = partial(_start, root)
    for millions in (1, 10):
        many_clips(root / str(millions), 1000 * millions, write=_write_videos)
        start(millions, "plain", 0)  # caches the index
    os.sync()
    for order in ORDERS:
        # The worse of a first batch and of a resume far into the run.
        small, large = (np.max([start(each, order, step) for step in (0, 1_234_567)], axis=0) for each in (1, 10))
        growth = large / small
        yield (
            f"{order}: 1 million {small[0]:.2f} s, {small[1]:.0f} MB; 10 million {large[0]:.2f} s, {large[1]:.0f} MB; "
            f"growth {growth[0]:.1f}x, {growth[1]:.1f}x"
        )


def _state_after(location: str, order: str, world_sizes: Sequence[int]) -> dict[str, Any]:
    """Of a run that has had a leg on each of these, and is now in the middle of its epoch."""
    cursor = Cursor()
    for world_size in world_sizes:
        schedule = _dataset(location, order, world_size).schedule
        cursor = schedule.advance(schedule.settled(cursor), schedule.epoch_steps() // (2 * len(world_sizes)))
    return make_state(schedule, Saved(cursor))


def legs(root: Path) -> Iterator[str]:
    """A resume on 10 million samples in the fifth leg of an epoch, beside one in its only leg."""
    many_clips(root / "10", 10_000, write=_write_videos)
    _start(root, 10, "plain", 0)  # caches the index
    os.environ["XDG_CACHE_HOME"] = str(root)
    for order in ("buckets", "token budget", "weights in buckets"):
        states = [_state_after(f"{root}/10/all", order, sizes) for sizes in ([8], [4, 5, 6, 7, 8])]
        one, five = np.median([[_start(root, 10, order, state) for state in states] for _ in range(3)], axis=0)
        yield (
            f"{order}: one leg {one[0]:.2f} s, {one[1]:.0f} MB; five legs {five[0]:.2f} s, {five[1]:.0f} MB; "
            f"{five[0] / one[0]:.1f}x, {five[1] / one[1]:.1f}x; its state has {len(json.dumps(states[1])):,} bytes"
        )


_BUDGET = 32_768
_LENGTHS: dict[str, Callable[[np.random.Generator, int], np.ndarray]] = {
    "uniform, up to a quarter of the budget": lambda random, count: random.integers(64, _BUDGET // 4, count),
    "a long tail": lambda random, count: random.lognormal(7.5, 1, count).clip(1, _BUDGET).astype(np.int64),
    "images and videos": lambda random, count: random.choice([1024, 1560, 4096, 7800, 14_040, 20_280], count),
    "a quarter to a half of the budget": lambda random, count: random.integers(_BUDGET // 4, _BUDGET // 2, count),
}


def _our_packs(lengths: np.ndarray) -> int:
    _, packs = make_packs(Everything(len(lengths)), lengths, _BUDGET, 1024)
    return sum(len(packs.places(np.array([pack]), 0)) > 0 for pack in range(packs.count))


def _grains_packs(lengths: np.ndarray, packer: str, bins: int) -> int:
    """Its packers copy what they pack, so each token is a single byte here."""
    grain = importlib.import_module("grain")
    tokens = np.zeros(_BUDGET, np.int8)
    source = grain.MapDataset.source([{"x": tokens[:length]} for length in lengths.tolist()])
    examples = source.to_iter_dataset(grain.ReadOptions(num_threads=0, prefetch_buffer_size=0))
    packs = getattr(grain.experimental, packer)(examples, length_struct={"x": _BUDGET}, num_packing_bins=bins)
    return sum(1 for _ in packs)


def packing(root: Path) -> Iterator[str]:
    packers: dict[str, Callable[[np.ndarray], int]] = {"ours": _our_packs}
    if importlib.util.find_spec("grain"):
        packers["Grain first fit, 128 bins"] = lambda each: _grains_packs(each, "FirstFitPackIterDataset", 128)
        packers["Grain best fit, 1024 bins"] = lambda each: _grains_packs(each, "BestFitPackIterDataset", 1024)
    for name, draw in _LENGTHS.items():
        lengths = draw(np.random.default_rng(0), 100_000)
        for packer, pack in packers.items():
            pack(lengths[:100])  # imports
            started = time.perf_counter()
            fill = lengths.sum() / (pack(lengths) * _BUDGET)
            yield f"{name}: {packer}: {fill:.1%} full, {time.perf_counter() - started:.1f} s"


def _tokens_a_second(loader: loaders.Loader, tokens: dict[str, int]) -> float:
    started, count = time.perf_counter(), 0
    for batch in loader:
        count += sum(tokens[clip] for clip in batch["clip"])
    return count / (time.perf_counter() - started)


def loading(root: Path) -> Iterator[str]:
    """The same clips and the same budget, packed and padded. Only real tokens count."""
    random = np.random.default_rng(0)
    workloads = {
        "video of 0.2 to 4 MB": (400, 21, (60, 104), 131_072),
        "speech of 1 to 48 kB": (20_000, 375, (2, 2), 8192),
    }
    for name, (count, most_steps, frame, budget) in workloads.items():
        tokens = {}
        with wds_tools.DatasetWriter(root / name, time_axis={"latent": 1}, span=most_steps) as writer:
            for number in range(count):
                steps = int(random.integers(1 + most_steps // 40, most_steps + 1))
                writer.write(number, {"latent": torch.ones(16, steps, *frame, dtype=torch.bfloat16)})
                tokens[str(number)] = steps * frame[0] * frame[1] // 4
        budgeted: dict[str, Any] = {"batch_size": 1024, "max_tokens": budget}
        ways = [budgeted | {"pack": True}, {"batch_size": budget // max(tokens.values())}, budgeted]
        for workers in (0, 2):
            datasets = [loaders.ShardDataset(root / name, _WHOLE, **options) for options in ways]
            three = [loaders.Loader(dataset, num_workers=workers) for dataset in datasets]
            rounds = [[_tokens_a_second(loader, tokens) for loader in three] for _ in range(9)]
            packed, padded, by_length = np.median(rounds, axis=0)
            yield (
                f"{name}, {workers} workers: packed {packed / 1e6:.1f} million tokens a second, which is "
                f"{packed / padded:.2f}x shuffled and padded, and {packed / by_length:.2f}x grouped by length"
            )


if __name__ == "__main__":
    print_figures(__doc__, [starting, legs, packing, loading])
