"""Small samples: how well each order mixes, what `shuffle="blocks"` fetches, and adopted tars beside webdataset."""

import time
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from itertools import islice
from pathlib import Path
from statistics import median

import numpy as np
import webdataset as wds

import loaders
import wds_tools
from benchmarks.figures import print_figures
from benchmarks.measure import one_epoch, read_through, size_of
from benchmarks.readers import READERS, Case
from benchmarks.scale import bench_bucket
from benchmarks.servers import delayed, s3_client
from benchmarks.workloads import Small, make_source
from loaders.order.arranging import Shuffle
from loaders.order.base import OrderSteps
from loaders.order.blocks import BlockSteps
from loaders.order.dealing import Dealing
from loaders.order.lanes import make_lanes
from loaders.order.plain import PlainSteps
from wds_tools.editing.indexing import index
from wds_tools.storage.s3 import S3Store

MIB = 1 << 20
# The source of `mixing`: 16 KiB samples with their tar headers, sorted by video, and the videos by class.
SAMPLES, SAMPLE_BYTES, VIDEO_SAMPLES, CLASS_SAMPLES = 1_000_000, 18_432, 100, 1000
BATCH, STEPS, STRETCH = 256, 1000, 100


def _steps_of(steps: OrderSteps) -> list[np.ndarray]:
    return [steps.share(0, steps.advance(0, step), 0).places for step in range(STEPS)]


def _webdataset_steps(ranks: int, workers: int, buffer: int) -> list[np.ndarray]:
    """Shuffled shards of 64 MiB are dealt to the workers. Each has webdataset's own buffer, and makes whole batches."""
    shards = np.array_split(np.arange(SAMPLES), SAMPLES * SAMPLE_BYTES // (64 * MIB))
    shuffled = [shards[number] for number in np.random.default_rng(0).permutation(len(shards))]
    readers = ranks * workers
    streams = [
        wds.shuffle(buffer, initial=buffer, seed=reader)(iter(np.concatenate(shuffled[reader::readers]).tolist()))
        for reader in range(readers)
    ]
    steps = []
    for step in range(STEPS):
        whose_turn = streams[step % workers :: workers]
        steps.append(np.array([number for stream in whose_turn for number in islice(stream, BATCH // ranks)]))
    return steps


def _variety(steps: Iterable[np.ndarray], group_size: int) -> float:
    return float(np.mean([len(np.unique(step // group_size)) for step in steps]))


def mixing(root: Path) -> Iterator[str]:
    """Our orders are the same on any number of ranks, so they are measured on one."""
    ways = {"the global shuffle": _steps_of(PlainSteps(SAMPLES, BATCH, Shuffle(0), Dealing(1)))}
    for lanes in (64, 256):
        dealt = make_lanes(np.arange(SAMPLES + 1) * SAMPLE_BYTES, lanes, seed=0)
        ways[f"blocks, {lanes} lanes"] = _steps_of(BlockSteps(dealt, BATCH, 0, Dealing(1)))
    for ranks in (1, 8):
        ways[f"webdataset, {ranks} x 4 workers, buffers of 1,000"] = _webdataset_steps(ranks, 4, 1000)
    for name, steps in ways.items():
        stretches = [np.concatenate(steps[first : first + STRETCH]) for first in range(0, STEPS, STRETCH)]
        yield (
            f"{name}: a step has {_variety(steps, VIDEO_SAMPLES):.0f} videos and {_variety(steps, CLASS_SAMPLES):.0f} "
            f"classes; {STRETCH} steps have {_variety(stretches, CLASS_SAMPLES):.0f} classes"
        )


def fetching(root: Path) -> Iterator[str]:
    make_source(workload := Small(root), root)
    with bench_bucket() as endpoint, delayed(endpoint, 0) as (address, traffic):
        wds_tools.convert(workload, "s3://bench")
        tars = wds_tools.open_dataset("s3://bench").manifest.tables["train"].size
        for world_size, workers, cached in ((1, 0, False), (1, 4, False), (8, 2, False), (8, 2, True)):
            share = tars // world_size
            cache = {"cache_dir": root / "cache", "cache_size": int(1.05 * share)} if cached else {}
            options = {"rank": world_size - 1, "world_size": world_size, "storage_options": {"endpoint_url": address}}
            for epoch in range(1 + cached):
                # A new dataset, so that only the disk can have kept anything.
                dataset = loaders.ShardDataset("s3://bench", batch_size=32, shuffle="blocks", **options, **cache)
                dataset.set_epoch(epoch)
                traffic.take()
                one_epoch(loaders.Loader(dataset, num_workers=workers), time.perf_counter())
                size, requests = traffic.take()
                yield (
                    f"1 of {world_size} ranks, {workers} workers, cache {cached}, epoch {epoch}: "
                    f"{size / share:.3f}x its share, in {requests / (share / MIB):.2f} requests a MiB"
                )


def request_sizes(root: Path) -> Iterator[str]:
    """What the server and these cores can do at best: bare ranges on 32 threads, neither checked nor assembled."""
    size = 512 * MIB
    with bench_bucket() as endpoint, ThreadPoolExecutor(32) as threads:
        s3_client(endpoint).put_object(Bucket="bench", Key="bytes", Body=np.random.default_rng(0).bytes(size))
        store = S3Store("s3://bench", {})
        for request_size in (MIB, 4 * MIB, 64 * MIB):
            fetch = partial(store.read_into, "bytes", view=np.ones(request_size, np.uint8).data)
            offsets = range(SAMPLE_BYTES, size - request_size, request_size)  # blocks do not start at round offsets
            rates = []
            for _ in range(5):
                started = time.perf_counter()
                list(threads.map(fetch, offsets))
                rates.append(len(offsets) * request_size / (time.perf_counter() - started) / 1e6)
            yield f"{request_size // MIB} MiB a request: {median(rates):,.0f} MB/s"


def adopted(root: Path) -> Iterator[str]:
    make_source(workload := Small(root), root)
    READERS["webdataset"].write(workload, tars := root / "webdataset")
    started = time.perf_counter()
    index(tars, root / "adopted", columns=True)
    yield f"indexing {len(workload):,} samples, {size_of(tars) / 1e6:.0f} MB: {time.perf_counter() - started:.1f} s"

    read_through(tars)
    ways = {}
    for workers in (0, 2):
        for reader, location in (("ours", root / "adopted"), ("webdataset", tars)):
            ways[reader, workers] = READERS[reader].load(Case(workload, str(location), workers, root / "scratch"))
    rates: dict[tuple[str, int], list[float]] = {way: [] for way in ways}
    for _ in range(3):
        for way, loader in ways.items():
            rates[way].append(one_epoch(loader, time.perf_counter())["rate"])
    ours, theirs = (max(median(rates[reader, workers]) for workers in (0, 2)) for reader in ("ours", "webdataset"))
    yield f"{ours:,.0f} MB/s against webdataset's {theirs:,.0f}: {ours / theirs:.1f}x"


if __name__ == "__main__":
    print_figures(__doc__, [mixing, fetching, request_sizes, adopted])
