"""One reader in a process of its own: `python -m benchmarks.measure JOB_AS_JSON` measures what each line asks."""

import gc
import importlib
import json
import os
import shutil
import sys
import tempfile
import time
import warnings
from collections.abc import Iterable, Iterator
from functools import cached_property
from itertools import chain, islice, repeat
from pathlib import Path
from typing import Any

import numpy as np
import torch
import urllib3

from benchmarks.children import Figures
from benchmarks.readers import READERS, Case
from benchmarks.workloads import WORKLOADS

PASS_SECONDS, STEPS = 1.0, 40
GPU_STEP_SECONDS = 0.05  # long enough for any reader to get ahead
_IMPORTS = {
    "mosaic": ["streaming"],
    "energon": ["megatron.energon"],
    "spdl": ["spdl.io", "spdl.pipeline"],
    "lance": ["lance"],
    "grain": ["grain.python"],
}
_IMPORTS |= dict.fromkeys(("litdata", "litdata-windows"), ["litdata"])
_IMPORTS |= dict.fromkeys(("ours", "ours-stock"), ["wds_tools.converting.run", "wds_tools.storage.s3"])


def touch(batch: dict[str, Any]) -> int:
    """Read a byte of every page, and count the bytes."""
    size = 0
    for value in batch.values():
        if getattr(value, "nbytes", 0) >= 4096:
            flat = value.reshape(-1)
            data = flat.view(np.uint8) if isinstance(flat, np.ndarray) else flat.view(torch.uint8).numpy()
            data[::4096].max()
            size += value.nbytes
    return size


def _files(folder: Path) -> Iterator[Path]:
    return filter(Path.is_file, folder.rglob("*"))


def size_of(folder: Path) -> int:
    return sum(path.stat().st_size for path in _files(folder))


def evict(folder: Path) -> None:
    for path in _files(folder):
        with open(path, "rb") as file:
            os.fsync(file.fileno())
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def read_through(folder: Path) -> None:
    buffer = bytearray(1 << 20)
    for path in _files(folder):
        with open(path, "rb", buffering=0) as file:
            while file.readinto(buffer):
                pass


def one_epoch(loader: Iterable[Any], started: float) -> Figures:
    size, first = 0, 0.0
    for batch in loader:
        size += touch(batch)
        first = first or time.perf_counter() - started
    return {"rate": size / (time.perf_counter() - started) / 1e6, "first": first}


def drop_connections_at_fork() -> None:
    """Mosaic's and Energon's workers inherit the parent's open connection, and then read each other's responses."""
    initialise = urllib3.PoolManager.__init__

    def tracked(pools: urllib3.PoolManager, *arguments: Any, **options: Any) -> None:
        initialise(pools, *arguments, **options)
        os.register_at_fork(after_in_child=pools.clear)

    urllib3.PoolManager.__init__ = tracked


class Subject:
    """Each public method is a question."""

    def __init__(self, job: dict[str, Any], scratch: Path) -> None:
        root, self._reader = Path(job["root"]), READERS[job["reader"]]
        self._folder = root / (self._reader.stores_like or job["reader"])
        location = job.get("location", str(self._folder))
        self._case = Case(WORKLOADS[job["workload"]](root), location, job.get("workers", 0), scratch, job.get("device"))

    @cached_property
    def _loader(self) -> Iterable[Any]:
        return self._reader.load(self._case)

    def write(self) -> Figures:
        shutil.rmtree(self._folder, ignore_errors=True)
        os.sync()
        read_through(self._folder.with_name("source"))
        started = time.perf_counter()
        self._reader.write(self._case.workload, self._folder)
        returned = time.perf_counter()
        os.sync()
        seconds, stored = time.perf_counter() - started, size_of(self._folder) / len(self._case.workload)
        return {"seconds": seconds, "unsynced": returned - started, "stored": stored}

    def store(self) -> Figures:
        """`write`, untimed."""
        self._reader.write(self._case.workload, self._folder)
        return {}

    def heat(self) -> Figures:
        """A quick look at the rate, after the first batches. It leaves out what starting an epoch costs."""
        read_through(self._folder)
        batches = chain.from_iterable(repeat(self._loader))
        for batch in islice(batches, 3):  # by then every worker has started
            touch(batch)
        started, size = time.perf_counter(), 0
        while time.perf_counter() - started < PASS_SECONDS:
            size += touch(next(batches))
        return {"rate": size / (time.perf_counter() - started) / 1e6}

    def warm(self) -> Figures:
        """Whole epochs, for a second or more."""
        read_through(self._folder)
        loader, started, size = self._loader, time.perf_counter(), 0
        worked = time.process_time()
        while time.perf_counter() - started < PASS_SECONDS:
            for batch in loader:
                size += touch(batch)
        figures = {"rate": size / (time.perf_counter() - started) / 1e6}
        if not self._case.workers:  # the time of workers is not in this process's
            figures["cpu"] = (time.process_time() - worked) / (size / 1e9)
        return figures

    def cold(self) -> Figures:
        loader = self._loader
        evict(self._folder)
        return one_epoch(loader, time.perf_counter())

    def remote(self) -> Figures:
        started = time.perf_counter()
        return one_epoch(self._loader, started)

    def _synchronize(self) -> None:
        if self._case.pins:
            torch.cuda.synchronize()

    def _move(self, batch: dict[str, Any]) -> int:
        """As a trainer does, and count the bytes. Ours are on the device already."""
        tensors = [value for value in batch.values() if isinstance(value, torch.Tensor)]
        for tensor in tensors:
            if tensor.is_cpu and self._case.pins:
                tensor = tensor.pin_memory()  # does nothing if the reader has pinned it
            tensor.to(self._case.device, non_blocking=True)
        return sum(tensor.nbytes for tensor in tensors)

    def onto_device(self) -> Figures:
        """The rate of whole epochs; and how long the training thread spends on getting a batch that is ready."""
        read_through(self._folder)
        started, size = time.perf_counter(), 0
        while time.perf_counter() - started < PASS_SECONDS:
            size += sum(map(self._move, self._loader))
        self._synchronize()
        rate = size / (time.perf_counter() - started) / 1e6

        batches, waits = chain.from_iterable(repeat(self._loader)), []
        for _ in range(STEPS + 8):
            asked = time.perf_counter()
            self._move(next(batches))
            waits.append(time.perf_counter() - asked)
            time.sleep(GPU_STEP_SECONDS)
        return {"rate": rate, "blocked": 1000 * float(np.mean(waits[8:]))}

    def pinned_copy(self) -> Figures:
        """A batch's worth of bytes, again and again from one pinned buffer."""
        size = self._move(next(iter(self._loader)))
        host = torch.ones(size, dtype=torch.uint8, pin_memory=self._case.pins)
        target = torch.empty_like(host, device=self._case.device)
        self._synchronize()
        started = time.perf_counter()
        for _ in range(STEPS):
            target.copy_(host, non_blocking=True)
        self._synchronize()
        return {"rate": STEPS * size / (time.perf_counter() - started) / 1e6}

    @cached_property
    def _trainer(self) -> tuple[Any, Any, Iterator[Any]]:
        torch.set_num_threads(1)
        layers = (layer for _ in range(150) for layer in (torch.nn.Linear(64, 64), torch.nn.Tanh()))
        model = torch.nn.Sequential(*layers)
        return model, torch.optim.AdamW(model.parameters()), chain.from_iterable(repeat(self._loader))

    def training(self) -> Figures:
        """The share of time lost to loading, beside a step of many small operations on one core."""
        (model, optimizer, batches), inputs = self._trainer, torch.randn(32, 64)

        def seconds(source: Iterable[Any], steps: int = STEPS) -> float:
            started = time.perf_counter()
            for _ in islice(source, steps):
                model(inputs).square().mean().backward()
                optimizer.step()
                optimizer.zero_grad()
            return time.perf_counter() - started

        read_through(self._folder)
        seconds(batches, 5)
        busy = seconds(batches)
        time.sleep(0.2)  # reading ahead settles
        idle = seconds(repeat(None))
        return {"lost": 100 * (1 - idle / busy), "step": 1000 * idle / STEPS}


def serve(job: dict[str, Any]) -> None:
    for module in ("soundfile", *_IMPORTS.get(job["reader"], ())):
        importlib.import_module(module)  # no reader is timed on its imports
    gc.collect()  # or on the collection that they have made due
    if job["reader"] in ("mosaic", "energon"):
        drop_connections_at_fork()
    with tempfile.TemporaryDirectory(dir=job["root"], ignore_cleanup_errors=True) as scratch:
        subjects: dict[int | None, Subject] = {}
        print("\nRESULT {}", flush=True)
        for question, workers in map(json.loads, sys.stdin):
            if workers not in subjects:
                subjects[workers] = Subject(job if workers is None else job | {"workers": workers}, Path(scratch))
            print(f"\nRESULT {json.dumps(getattr(subjects[workers], question)())}", flush=True)


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    serve(json.loads(sys.argv[1]))
