"""Figures that need no peer: real-size clips on S3, a very large index, huge rows, converting and validating."""

import json
import os
import shutil
import subprocess
import sys
import time
import timeit
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
import torch

import loaders
import wds_tools
from benchmarks.children import memory_of, processes
from benchmarks.figures import print_figures
from benchmarks.measure import evict, one_epoch, read_through, size_of
from benchmarks.servers import delayed, s3_client, s3_environment, s3_server
from benchmarks.workloads import WORKLOADS, Blocks, Rows, Small, Spans, make_source
from loaders.commands.stages import stage_seconds
from wds_tools.format.files import MANIFEST, StoredFile, index_path, shard_path
from wds_tools.format.index import encode_index
from wds_tools.format.manifest import Manifest, TableInfo
from wds_tools.storage import open_store

SHARDIFY = [sys.executable, "-m", "shardify"]


def watched(*command: Any) -> tuple[float, float]:
    """A command's seconds, and the peak MB of private memory in any one of its processes."""
    started, peak = time.perf_counter(), 0
    with subprocess.Popen(list(map(str, command)), stdout=subprocess.DEVNULL) as child:
        while child.poll() is None:
            peak = max(peak, *(memory_of(pid, "Anonymous") for pid in processes(child.pid)))
            time.sleep(0.02)
    if child.returncode:
        raise SystemExit(f"{command} failed")
    return time.perf_counter() - started, peak / 1e6


@contextmanager
def bench_bucket() -> Iterator[str]:
    """The endpoint of a server with an empty s3://bench, to which the environment now points."""
    with s3_server() as endpoint:
        os.environ.update(s3_environment(endpoint))
        s3_client(endpoint).create_bucket(Bucket="bench")
        yield endpoint


def real_clips(root: Path) -> Iterator[str]:
    make_source(workload := Spans(root, clips=2, chunks=54), root)
    with bench_bucket():
        seconds, memory = watched(*SHARDIFY, "convert", workload.source, "s3://bench", "--val-clips", 0)
        stored, source = sum(open_store("s3://bench").list().values()), size_of(workload.source)
        yield f"2 clips, {source / 1e6:,.0f} MB, to S3: {seconds:.1f} s, {memory:.0f} MB; {stored / source:.4f}x stored"
        yield str(wds_tools.validate("s3://bench", against=workload.source))
        for workers in (0, 2):
            equal = []
            for batch in loaders.Loader(loaders.ShardDataset("s3://bench"), num_workers=workers):
                want = workload.example(int(batch["clip"][0][-1]), int(batch["span_start"]), int(batch["start_frame"]))
                equal.append(all(batch[name][0].equal(value) for name, value in want.items()))
            yield f"{workers} workers: {sum(equal)} of {len(equal)} examples equal the source"


def latency(root: Path) -> Iterator[str]:
    make_source(workload := Rows(root), root)
    with bench_bucket() as endpoint, delayed(endpoint, 0) as near, delayed(endpoint, 0.05) as far:
        wds_tools.convert(workload.source, "s3://bench")
        for workers in (0, 2):
            datasets = [
                loaders.ShardDataset("s3://bench", batch_size=2, storage_options={"endpoint_url": address})
                for address, _ in (near, far)
            ]
            pair = [loaders.Loader(dataset, num_workers=workers) for dataset in datasets]
            epochs = [[one_epoch(loader, time.perf_counter())["rate"] for loader in pair] for _ in range(7)]
            quick, slow = np.median(epochs, axis=0)
            yield f"{workers} workers: {quick:,.0f} MB/s, and with 50 ms a request {slow:,.0f}: {slow / quick:.0%}"
        used = sum(each.nbytes for number in range(len(workload)) for each in workload[number].values())
        yield f"fetched {far[1].take()[0] / (2 * 7 * used):.4f}x the tensors' bytes"


def profile(root: Path) -> Iterator[str]:
    """Where a batch's time and the loader's memory go."""
    for name, kind in WORKLOADS.items():
        make_source(workload := kind(folder := root / name), folder)
        workload.convert(folder / "dest")
        dataset, rounds = loaders.ShardDataset(folder / "dest", batch_size=workload.batch_size), []
        loader = loaders.Loader(dataset)
        for _ in range(7):
            read_through(folder / "dest")
            seconds = timeit.timeit(partial(one_epoch, loader, 0), number=1) / len(loader)
            rounds.append(stage_seconds(dataset, None, 0.5) | {"Loader and consumer, on all cores": seconds})
        times = (f"{stage} {1000 * np.median([each[stage] for each in rounds]):.2f} ms" for stage in rounds[0])
        yield f"{name}, a batch: {', '.join(times)}"
        slots = sum(slot.capacity for slot in dataset.schedule.pool.get().slots)
        yield f"{name}: {slots / 1e6:.0f} MB of batches"
        shutil.rmtree(folder)


_OPEN = """
import json, multiprocessing, os, sys, time
begun = time.perf_counter()
import loaders
from benchmarks.children import memory_of
imports = time.perf_counter() - begun, memory_of(os.getpid(), "Private_Dirty") / 1e6
started = time.perf_counter()
dataset = loaders.ShardDataset(sys.argv[1], loaders.TensorRows(8), batch_size=32)
opened = time.perf_counter()
loader = loaders.Loader(dataset, num_workers=2, multiprocessing_context=sys.argv[2])
loader.seek(int(sys.argv[3]))
next(batches := iter(loader))
first = time.perf_counter()
for _ in range(2000):
    next(batches)
workers = [memory_of(child.pid, "Private_Dirty") for child in multiprocessing.active_children()]
print(json.dumps([opened - started, first - opened, max(workers) / 1e6, *imports]))
"""


def _write_rows(dest: Path, count: int) -> None:
    with wds_tools.DatasetWriter(dest) as writer:
        for i in range(count):
            tensors = {"vae_latent": torch.randn(4, 4), "text_embedding": torch.randn(1 + i % 300, 2)}
            writer.write(i, tensors, {"caption": "", "fps": 24.0})


def many_clips(
    root: Path, shards: int, per_shard: int = 1000, write: Callable[[Path, int], None] = _write_rows
) -> StoredFile:
    """Make the dataset `root/all`, and return its index file.

    One real shard stands in for all, through links. Keys, ids and captions differ; checksums repeat.
    """
    write(root / "one", per_shard)
    one, store, count = (
        wds_tools.open_dataset(root / "one").manifest.tables["train"],
        open_store(root / "all"),
        shards * per_shard,
    )
    rows, numbers = (
        pq.read_table(root / "one/index/train.parquet").take(np.arange(count) % per_shard),
        pa.array(np.arange(count)),
    )

    def text(before: str, after: Any = "") -> Any:
        return pc.binary_join_element_wise(before, numbers.cast(pa.string()), after, "").cast(pa.large_string())

    changed = {
        "key": text("clip_", pc.utf8_slice_codeunits(rows["key"], -len("__000000-000001")).cast(pa.string())),
        "clip": text("clip_"),
        "meta:caption": text("a short caption, number "),
    }
    for name, values in (changed | {"shard": pa.array(np.arange(count, dtype=np.int32) // per_shard)}).items():
        rows = rows.set_column(rows.schema.get_field_index(name), name, values)
    data = encode_index(rows)
    index = StoredFile.holding(data, path=index_path("train", 1), rows=count, revision=1)
    store.write(index.path, data)
    del rows, changed, data
    files = tuple(StoredFile(**vars(one.shards[0]) | {"path": shard_path("train", n)}) for n in range(shards))
    (root / "all/train").mkdir()
    for file in files:
        os.link(root / "one/train/000000.tar", root / "all" / file.path)
    table = TableInfo(columns=one.columns, shards=files, index=(index,))
    store.write(MANIFEST, Manifest(layout="arrow-rows", tables={"train": table}).encode())
    return index


def large_index(root: Path) -> Iterator[str]:
    index, store = many_clips(root, 10_000), open_store(root / "all")
    runs = [("first open", "fork", 0)] * 3 + [("again, resumed", "fork", 300_000), ("again", "spawn", 0)]
    for label, method, step in runs:
        if label == "first open":
            shutil.rmtree(root / "wds-tools", ignore_errors=True)
        os.sync()  # a cached index that is not yet on disk would count as dirty memory
        command, environment = (
            [sys.executable, "-c", _OPEN, store.url, method, str(step)],
            os.environ | {"XDG_CACHE_HOME": str(root)},
        )
        opened, first, memory, *imports = json.loads(subprocess.check_output(command, env=environment))
        yield f"{label} ({method}): {opened:.2f} s, first batch {first:.2f} s more, {memory:.0f} MB a worker"
    started, piece = time.perf_counter(), os.urandom(1 << 20)
    with open(root / "plain", "wb") as plain:
        plain.writelines([piece] * (size_of(root / "wds-tools") >> 20))
    yield f"plainly writing as many bytes as the mapped index has: {time.perf_counter() - started:.2f} s"
    yield f"importing torch and the package: {imports[0]:.2f} s, {imports[1]:.0f} MB"
    mapped = size_of(root / "wds-tools")
    yield f"{index.samples:,} samples: index {index.size / 1e6:.0f} MB, {mapped / 1e6:.0f} MB mapped"


def growth(root: Path) -> Iterator[str]:
    for count in (20_000, 200_000):
        (source := root / f"source{count}").mkdir()
        for part in range(count // 1000):
            cells = {"id": [f"{part}_{i}" for i in range(1000)], "x_bytes": [os.urandom(4096) for _ in range(1000)]}
            pq.write_table(pa.table(cells | {"x_shape": [[1024]] * 1000}), source / f"{part}.parquet")
        seconds, memory = watched(*SHARDIFY, "convert", source, root / f"dest{count}", "--shard-size", "32MB")
        yield f"{count:,} rows of 4 kB: {seconds:.1f} s, {memory:.0f} MB"


def huge_rows(root: Path) -> Iterator[str]:
    shape = [1, 48, 16, 21, 60, 104]
    cells = pa.chunked_array([pa.array([os.urandom(4 * int(np.prod(shape)))]) for _ in range(8)])
    pq.write_table(pa.table({"x_bytes": cells, "x_shape": [shape] * 8}), root / "rows.parquet", compression="zstd")
    del cells
    seconds, memory = watched(*SHARDIFY, "convert", root / "rows.parquet", root / "dest")
    groups = pq.ParquetFile(root / "rows.parquet").num_row_groups
    yield f"8 rows of 403 MB in {groups} row group: {seconds:.1f} s, {memory:,.0f} MB"


def prompts(root: Path) -> Iterator[str]:
    (root / "clips").mkdir()
    bank = {name: torch.ones(rows, 512, 4096, dtype=torch.float16) for name, rows in (("pos", 1000), ("neg", 1))}
    torch.save(bank | {"prompts": list(map(str, range(1000)))}, root / "prompts.pt")
    torch.save({"latents": torch.ones(16, 21, 46, 80, dtype=torch.float16), "prompt_idx": 9}, root / "clips/p.pt")
    del bank
    seconds, memory = watched(*SHARDIFY, "convert", root / "clips", root / "dest")
    yield f"a prompts file of {(root / 'prompts.pt').stat().st_size / 1e9:.1f} GB: {seconds:.1f} s, {memory:.0f} MB"


def against_plain_io(root: Path) -> Iterator[str]:
    def best(action: Callable[[], Any], before: Callable[[], Any]) -> float:
        times = []
        for _ in range(3):
            before()
            started = time.perf_counter()
            action()
            times.append(time.perf_counter() - started)
        return min(times)

    spans = Spans(root / "spans", clips=3, chunks=54)
    for name, workload in (("spans", spans), ("blocks", Blocks(root / "blocks")), ("small", Small(root / "small"))):
        make_source(workload, root / name)
        dest = root / name / "dest"
        read = partial(read_through, dest)

        def clear(dest: Path = dest) -> None:
            shutil.rmtree(dest, ignore_errors=True)
            os.sync()

        copying = best(lambda: (subprocess.run(["cp", "-r", workload.source, dest], check=True), os.sync()), clear)  # noqa: B023
        converting = best(partial(workload.convert, dest), clear)
        yield f"{name}, {size_of(dest) / 1e9:.1f} GB: convert {converting:.2f} s, cp and sync {copying:.2f} s"
        for cache, prepare in (("warm", read), ("cold", partial(evict, dest))):
            reading, checking = best(read, prepare), best(partial(wds_tools.validate, dest), prepare)
            yield f"{name}, {cache}: validate {checking:.2f} s, reading {reading:.2f} s: {checking / reading:.1f}x"


if __name__ == "__main__":
    print_figures(__doc__, [real_clips, latency, large_index, growth, huge_rows, prompts, against_plain_io, profile])
