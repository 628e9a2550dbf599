"""What history, a partner and a timed caption cost: in bytes, in speed, and in the time to a first batch."""

import time
from collections.abc import Iterator
from pathlib import Path
from statistics import median

import numpy as np

import loaders
import wds_tools
from benchmarks.figures import print_figures
from benchmarks.measure import read_through, touch

SPAN = 4
LENGTH = 8
STEP_SHAPE = (16, 32, 32)
HISTORY = [-8, -2, -1]
PARTNER = loaders.parts.Partner(loaders.Windows(4), same="speaker")


def _rate(loader: loaders.Loader) -> float:
    started, size = time.perf_counter(), 0
    while time.perf_counter() - started < 1:
        size += sum(map(touch, loader))
    return size / (time.perf_counter() - started)


def _spans_touched(batch: dict) -> int:
    touched = set()
    for place, clip in enumerate(batch["clip"]):
        start, other_start = int(batch["start"][place]), int(batch["prompt.start"][place])
        steps = [*range(start, start + LENGTH), *(start + offset for offset in HISTORY)]
        touched |= {(clip, step // SPAN) for step in steps if step >= 0}
        touched |= {(batch["prompt.clip"][place], step // SPAN) for step in range(other_start, other_start + 4)}
    return len(touched)


def reading(folder: Path) -> Iterator[str]:
    video = np.random.default_rng(0).random((32, *STEP_SHAPE), np.float32)
    with wds_tools.DatasetWriter(folder / "d", time_axis={"video": 0}, span=SPAN) as writer:
        for number in range(512):
            meta = {"speaker": number % 50, "captions": ["early", "late"], "from": [0, 16], "to": [16, 32]}
            writer.write(number, {"video": video}, meta)
    read_through(folder / "d")
    caption = loaders.parts.During("captions", starts="from", stops="to")
    add = {"history": loaders.parts.Steps("video", HISTORY), "prompt": PARTNER, "caption": caption}
    recipes = loaders.Windows(LENGTH), loaders.Windows(LENGTH, add=add)
    plain, with_parts = (loaders.Loader(loaders.ShardDataset(folder / "d", each, batch_size=8)) for each in recipes)

    touched_bytes = sum(map(_spans_touched, with_parts)) * video[:SPAN].nbytes
    yield f"it reads {with_parts.stats()['bytes_read'] / touched_bytes:.2f}x the bytes of the spans that it touches"
    share = median(_rate(with_parts) / _rate(plain) for _ in range(5))
    yield f"it delivers {share:.0%} of plain windows' bytes a second"


def _first_batch_seconds(dest: Path, recipe: loaders.Windows) -> float:
    started = time.perf_counter()
    next(iter(loaders.ShardDataset(dest, recipe, batch_size=8)))
    return time.perf_counter() - started


def starting(folder: Path) -> Iterator[str]:
    recipes = {
        "plain": loaders.Windows(4),
        "Partner(same=)": loaders.Windows(4, add={"b": PARTNER}),
        "Partner(id=)": loaders.Windows(4, add={"b": loaders.parts.Partner(loaders.Windows(4), id="loser")}),
        "cuts": loaders.Windows(4, cuts="cuts"),
    }
    tensors = {"video": np.zeros(16, np.uint8)}
    for count in (100_000, 1_000_000):
        dest = folder / str(count)
        with wds_tools.DatasetWriter(dest, time_axis={"video": 0}) as writer:
            for number in range(count):
                meta = {"speaker": f"s{number % 9973}", "loser": str((number * 7 + 1) % count), "cuts": [5, 9]}
                writer.write(number, tensors, meta)
        seconds = {name: median(_first_batch_seconds(dest, each) for _ in range(3)) for name, each in recipes.items()}
        plain = seconds.pop("plain")
        yield f"{count:,} clips: " + ", ".join(f"{name} adds {own - plain:.2f} s" for name, own in seconds.items())


if __name__ == "__main__":
    print_figures(__doc__, [reading, starting])
