"""One measurement of processor time: `python benchmarks/probes.py NAME LOCATION` prints a number.

It uses public names alone, so that costs.py can run it on another checkout too.
"""

import os
import shutil
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

import numpy as np

import loaders
import wds_tools

SMALL_COUNT = 32_768
_LATENTS = np.random.default_rng(0).random((64, 4, 32, 32), np.float32)


def _seconds_of(work: Callable[[], object]) -> float:
    """Of this process and its children, in the program and in the system."""
    before = os.times()
    work()
    return sum(os.times()[:4]) - sum(before[:4])


def _epochs(loader: loaders.Loader, count: int) -> float:
    """For each epoch but the first, which makes buffers and connections."""

    def run(count: int) -> None:
        for _ in range(count):
            for _ in loader:
                pass

    run(1)
    return _seconds_of(lambda: run(count)) / count


def next_batch(location: str) -> float:
    """Milliseconds of the training thread for each batch, when its step leaves time to read the next."""
    recipe = loaders.Windows(8, join=["prompt"], pad={"prompt.text": 128}, dropout={"prompt": 0.1})
    loader = loaders.Loader(loaders.ShardDataset(location, recipe, batch_size=8))
    list(map(len, loader))
    batches = iter(loader)
    waited = 0.0
    for _ in range(len(loader)):
        asked = time.perf_counter()
        batch = next(batches)
        waited += time.perf_counter() - asked
        del batch
        time.sleep(0.004)
    return 1000 * waited / len(loader)


def small_epoch(location: str) -> float:
    return _epochs(loaders.Loader(loaders.ShardDataset(location, batch_size=256)), 5)


def large_epoch(location: str) -> float:
    return _epochs(loaders.Loader(loaders.ShardDataset(location, batch_size=2)), 2)


def _meta(number: int) -> dict[str, object]:
    return {"caption": f"picture {number}", "label": number % 1000}


def write_small(dest: Path | str, count: int = SMALL_COUNT) -> None:
    with wds_tools.DatasetWriter(dest) as writer:
        for number in range(count):
            writer.write(number, {"latent": _LATENTS[number % 64]}, _meta(number))


class _SmallSource:
    def scan(self) -> Iterator[wds_tools.Entry]:
        for number in range(SMALL_COUNT):
            yield wds_tools.Entry(id=str(number), size=_LATENTS[0].nbytes, meta=_meta(number))

    def read(self, entries: Sequence[wds_tools.Entry]) -> Iterator[wds_tools.Clip]:
        for entry in entries:
            yield wds_tools.Clip(tensors={"latent": _LATENTS[int(entry.id) % 64]})


def _writing(location: str, write: Callable[[str], object]) -> float:
    dest = f"{location}-written"
    write_small(f"{dest}-first", 1)  # so that every library has been imported
    wds_tools.repack(f"{dest}-first", dest, progress=False)
    shutil.rmtree(f"{dest}-first")
    shutil.rmtree(dest)
    seconds = _seconds_of(lambda: write(dest))
    shutil.rmtree(dest)
    return seconds


def writer(location: str) -> float:
    return _writing(location, write_small)


def convert(location: str) -> float:
    return _writing(location, lambda dest: wds_tools.convert(_SmallSource(), dest, workers=1, progress=False))


def repack(location: str) -> float:
    return _writing(location, lambda dest: wds_tools.repack(location, dest, workers=1, progress=False))


if __name__ == "__main__":
    print(globals()[sys.argv[1]](sys.argv[2]))
