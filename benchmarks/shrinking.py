"""What `--shrink` saves and costs, and the time and memory of `stats`, `export` and `repack(map=)`."""

import os
import shutil
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from statistics import median

import pyarrow as pa
import pyarrow.parquet as pq
import torch

import loaders
import wds_tools
from benchmarks.children import memory_of, processes
from benchmarks.figures import print_figures
from benchmarks.measure import read_through, touch
from benchmarks.servers import s3_client, s3_environment, s3_server

ROUNDS = 5
ROWS = 96
LATENT = (16, 21, 30, 52)
TEXT = (512, 4096)
JOBS = {
    "stats": "wds_tools.stats(source, 'video', workers=2)",
    "export": "wds_tools.export(source, dest, workers=2)",
    "map": "wds_tools.repack(source, dest, map=lambda tensors, meta: (tensors, meta), workers=2, shard_size='64MB')",
}


def _cells(name: str, tensor: torch.Tensor) -> dict[str, object]:
    return {f"{name}_bytes": tensor.numpy().tobytes(), f"{name}_shape": list(tensor.shape), f"{name}_dtype": "float32"}


def _write_rows(folder: Path) -> Path:
    """float32 that was bfloat16, with text that is two thirds padding."""
    folder.mkdir()
    torch.manual_seed(0)
    for first in range(0, ROWS, 8):
        rows = []
        for number in range(first, first + 8):
            text = torch.randn(TEXT).bfloat16().float()
            text[TEXT[0] // 3 :] = 0
            latent = torch.randn(LATENT).bfloat16().float()
            rows.append({"id": str(number)} | _cells("vae_latent", latent) | _cells("text_embedding", text))
        pq.write_table(pa.Table.from_pylist(rows), folder / f"{first:04d}.parquet", compression="none")
    return folder


def _seconds(action: Callable[[], object]) -> float:
    started = time.perf_counter()
    action()
    return time.perf_counter() - started


def _ratio(first: Callable[[], object], second: Callable[[], object]) -> str:
    """Of their times, as they take turns."""
    ratios = sorted(_seconds(first) / _seconds(second) for _ in range(ROUNDS))
    return f"{median(ratios):.2f}x ({ratios[0]:.2f} to {ratios[-1]:.2f})"


def _epochs(location: Path | str, recipe: object = None) -> Callable[[], object]:
    loader = loaders.Loader(loaders.ShardDataset(location, recipe, batch_size=4))
    sum(map(touch, loader))
    return lambda: [sum(map(touch, loader)) for _ in range(3)]


def _size(folder: Path) -> int:
    return sum(path.stat().st_size for path in folder.rglob("*.tar"))


def shrinking(folder: Path) -> Iterator[str]:
    source = _write_rows(folder / "rows")
    plain, shrunk = folder / "plain", folder / "shrunk"
    convert = partial(wds_tools.convert, source, overwrite=True, progress=False)
    yield f"converting takes {_ratio(partial(convert, shrunk, shrink=True), partial(convert, plain))} the time"
    yield f"the dataset has {_size(shrunk) / _size(plain):.2f}x the size"
    read_through(plain)
    read_through(shrunk)
    yield f"from the page cache it gives {_ratio(_epochs(plain), _epochs(shrunk))} the examples a second"
    with s3_server() as endpoint:
        os.environ.update(s3_environment(endpoint))
        s3_client(endpoint).create_bucket(Bucket="bench")
        convert("s3://bench/plain")
        convert("s3://bench/shrunk", shrink=True)
        yield f"from S3 it gives {_ratio(_epochs('s3://bench/plain'), _epochs('s3://bench/shrunk'))}"


def _write_clips(dest: Path, count: int, shape: tuple[int, ...]) -> Path:
    video = torch.randn(shape)
    with wds_tools.DatasetWriter(dest, time_axis={"video": 1}) as writer:
        for number in range(count):
            writer.write(number, {"video": video})
    return dest


def statistics(folder: Path) -> Iterator[str]:
    dest = _write_clips(folder / "d", 512, LATENT)
    read_through(dest)
    loader = loaders.Loader(loaders.ShardDataset(dest, loaders.Windows(), batch_size=4))
    measure = partial(wds_tools.stats, dest, "video", progress=False)
    yield f"stats takes {_ratio(measure, lambda: sum(map(touch, loader)))} the time of an epoch of that tensor"


def peak_megabytes(job: str, source: Path, dest: Path) -> float:
    code = f"import sys, wds_tools; source, dest = sys.argv[1:]; {job}"
    peak = 0
    with subprocess.Popen(["timeout", "600", sys.executable, "-c", code, source, dest]) as process:
        while process.poll() is None:
            peak = max(peak, sum(memory_of(pid, "Pss_Anon") for pid in processes(process.pid)))
            time.sleep(0.01)
    if process.returncode:
        raise SystemExit(f"{job} failed.")
    shutil.rmtree(dest, ignore_errors=True)
    return peak / 1e6


def memory(folder: Path) -> Iterator[str]:
    sources = [_write_clips(folder / str(count), count, (16, 21, 16, 16)) for count in (1_000, 10_000)]
    for name, job in JOBS.items():
        small, large = (peak_megabytes(job, source, folder / "out") for source in sources)
        yield f"{name} peaks at {small:.0f} MB, and at {large:.0f} MB for ten times the clips"


if __name__ == "__main__":
    print_figures(__doc__, [shrinking, statistics, memory])
