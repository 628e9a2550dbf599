"""One measurement, in a process of its own: `python -m benchmarks.measure JOB_AS_JSON`."""

import importlib
import json
import os
import shutil
import sys
import time
import warnings
from collections.abc import Iterable, Iterator
from itertools import chain, islice, repeat
from pathlib import Path
from statistics import median
from typing import Any

import numpy as np
import torch
import urllib3

from benchmarks.readers import READERS, Case
from benchmarks.workloads import WORKLOADS

PASSES, PASS_SECONDS = 5, 1.0
_IMPORTS = {"mosaic": "streaming", "litdata": "litdata", "litdata-windows": "litdata", "energon": "megatron.energon"}


def touch(batch: dict[str, Any]) -> int:
    """Read a byte of every page, and count the bytes."""
    size = 0
    for value in batch.values():
        if getattr(value, "nbytes", 0) >= 4096:
            data = value if isinstance(value, np.ndarray) else value.reshape(-1).view(torch.uint8).numpy()
            data[::4096].max()
            size += value.nbytes
    return size


def processes(pid: int) -> Iterator[int]:
    yield pid
    for path in Path(f"/proc/{pid}/task").glob("*/children"):
        for child in path.read_text().split() if path.exists() else ():
            yield from processes(int(child))


def memory_of(pid: int, *kinds: str) -> int:
    try:
        lines = Path(f"/proc/{pid}/smaps_rollup").read_text().splitlines()
    except OSError:
        return 0
    return sum(1024 * int(line.split()[1]) for line in lines if line.partition(":")[0] in kinds)


def memory_in_use() -> int:
    """Private and shared memory of all our processes. Mapped files are page cache, so they do not count."""
    return sum(memory_of(pid, "Pss_Anon", "Pss_Shmem") for pid in processes(os.getpid()))


def size_of(folder: Path) -> int:
    return sum(path.stat().st_size for path in folder.rglob("*") if path.is_file())


def evict(folder: Path) -> None:
    for path in filter(Path.is_file, folder.rglob("*")):
        with open(path, "rb") as file:
            os.fsync(file.fileno())
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def one_epoch(loader: Iterable[Any], started: float) -> dict[str, float]:
    size, first = 0, 0.0
    for batch in loader:
        size += touch(batch)
        first = first or time.perf_counter() - started
    return {"rate": size / (time.perf_counter() - started) / 1e6, "first": first}


def warm(loader: Iterable[Any]) -> dict[str, Any]:
    """Whole epochs, at least a second of them for each figure, after one that warms up and is watched for memory."""
    peak = 0
    for number, batch in enumerate(loader):
        touch(batch)
        peak = max(peak, memory_in_use()) if number % 8 == 7 else peak
    del batch
    rates = []
    for _ in range(PASSES):
        started, size = time.perf_counter(), 0
        while time.perf_counter() - started < PASS_SECONDS:
            size += sum(map(touch, loader))
        rates.append(size / (time.perf_counter() - started) / 1e6)
        if len(rates) >= 3 and time.perf_counter() - started > 2 * PASS_SECONDS:
            break
    return {"rate": rates, "memory": [peak / 1e6]}


def training(loader: Iterable[Any]) -> dict[str, Any]:
    """The share of time lost to loading, beside a step of many small operations on one core."""
    torch.set_num_threads(1)
    model = torch.nn.Sequential(*(layer for _ in range(150) for layer in (torch.nn.Linear(64, 64), torch.nn.Tanh())))
    optimizer, inputs, batches = (
        torch.optim.AdamW(model.parameters()),
        torch.randn(32, 64),
        chain.from_iterable(repeat(loader)),
    )

    def seconds(source: Iterable[Any]) -> float:
        started = time.perf_counter()
        for _ in islice(source, 40):
            model(inputs).square().mean().backward()
            optimizer.step()
            optimizer.zero_grad()
        return time.perf_counter() - started

    seconds(batches)
    pairs = []
    for _ in range(3):
        time.sleep(0.2)  # reading ahead settles
        pairs.append((seconds(repeat(None)), seconds(batches)))
    return {"lost": [100 * (1 - idle / busy) for idle, busy in pairs], "step": [25 * median(idle for idle, _ in pairs)]}


def drop_connections_at_fork() -> None:
    """Mosaic's and Energon's workers inherit the parent's open connection, and then read each other's responses."""
    initialise = urllib3.PoolManager.__init__

    def tracked(pools: urllib3.PoolManager, *arguments: Any, **options: Any) -> None:
        initialise(pools, *arguments, **options)
        os.register_at_fork(after_in_child=pools.clear)

    urllib3.PoolManager.__init__ = tracked


def run(job: dict[str, Any]) -> dict[str, Any]:
    root, reader = Path(job["root"]), READERS[job["reader"]]
    workload, folder = WORKLOADS[job["workload"]](root), root / (reader.stores_like or job["reader"])
    importlib.import_module(_IMPORTS.get(job["reader"], "boto3"))  # no reader is timed on its imports
    if job["condition"] == "write":
        for path in (root / "source").rglob("*"):  # every writer finds the source in the page cache
            if path.is_file():
                path.read_bytes()
        started = time.perf_counter()
        reader.write(workload, folder)
        returned = time.perf_counter()
        os.sync()
        return {
            "seconds": [time.perf_counter() - started],
            "unsynced": [returned - started],
            "stored": [size_of(folder) / len(workload)],
        }
    if job["reader"] in ("mosaic", "energon"):
        drop_connections_at_fork()
    (scratch := root / "scratch").mkdir(exist_ok=True)
    case = Case(workload, job.get("location", str(folder)), job["workers"], scratch)
    try:
        if job["condition"] in ("warm", "training"):
            return (warm if job["condition"] == "warm" else training)(reader.load(case))
        loader = reader.load(case) if job["condition"] == "cold" else None
        if loader is not None:
            evict(folder)
        started = time.perf_counter()
        return {
            name: [value] for name, value in one_epoch(reader.load(case) if loader is None else loader, started).items()
        }
    finally:
        shutil.rmtree(scratch, ignore_errors=True)


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    print(f"\nRESULT {json.dumps(run(json.loads(sys.argv[1])))}", flush=True)
