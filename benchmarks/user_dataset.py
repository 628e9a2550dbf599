"""Converting a torch Dataset whose reading is the slower part, against a DataLoader that only reads it."""

import time
from collections.abc import Iterator
from pathlib import Path
from statistics import median

import torch

import wds_tools
from benchmarks.figures import print_figures
from benchmarks.shrinking import peak_megabytes

WORKERS = 2
ROUNDS = 3


class Decoding(torch.utils.data.Dataset[dict[str, object]]):
    """Each item keeps a core busy for a while."""

    def __init__(self, count: int, seconds: float, size: int) -> None:
        self._count = count
        self._seconds = seconds
        self._size = size

    def __len__(self) -> int:
        return self._count

    def __getitem__(self, number: int) -> dict[str, object]:
        done = time.thread_time() + self._seconds
        while time.thread_time() < done:
            pass
        return {"name": f"c{number}", "video": torch.full((self._size // 4,), float(number))}


def rate(folder: Path) -> Iterator[str]:
    for count, seconds, size in ((3000, 0.002, 16 << 10), (400, 0.02, 1 << 20)):
        dataset = Decoding(count, seconds, size)
        shares = []
        for _ in range(ROUNDS):
            started = time.perf_counter()
            for _ in torch.utils.data.DataLoader(dataset, batch_size=8, num_workers=WORKERS):
                pass
            read = time.perf_counter()
            wds_tools.convert(dataset, folder / "d", id="name", workers=WORKERS, overwrite=True, progress=False)
            shares.append((read - started) / (time.perf_counter() - read))
        yield f"{size >> 10} KiB in {seconds * 1e3:.0f} ms an item: {median(shares):.0%} of the DataLoader's rate"


def memory(folder: Path) -> Iterator[str]:
    job = "from benchmarks.user_dataset import *; "
    job += "wds_tools.convert(Decoding({}, 0, 256 << 10), dest, workers=2, shard_size='8MB')"
    small, large = (peak_megabytes(job.format(count), folder, folder / "d") for count in (1_000, 10_000))
    yield f"it peaks at {small:.0f} MB, and at {large:.0f} MB for ten times the items"


if __name__ == "__main__":
    print_figures(__doc__, [rate, memory])
