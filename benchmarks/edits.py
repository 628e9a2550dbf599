"""What edits cost, beside Lance doing the same; what they add to opening and reading; and how fast repack is."""

import os
import shutil
import subprocess
import sys
import time
import warnings
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from statistics import median
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.csv
import pyarrow.parquet as pq

import loaders
import wds_tools
from benchmarks.figures import print_figures
from benchmarks.measure import one_epoch, read_through, size_of
from benchmarks.scale import SHARDIFY, many_clips, watched
from benchmarks.servers import delayed, s3_client, s3_environment, s3_server
from wds_tools.editing.copying import copy_dataset

# Lance has no splits, so it gets a column that says which rows are held out.
_LANCE = {
    "add a column": "dataset.merge(pq.read_table(scores), 'clip')",
    "add a column from CSV": "dataset.merge(csv.read_csv(scores.replace('parquet', 'csv')), 'clip')",
    "drop by a filter": "dataset.delete('score < 0.3')",
    "split": "dataset.add_columns({'held_out': 'random() < 0.02'})",
}
_LANCE_SETUP = """
import sys, lance, pyarrow.csv as csv, pyarrow.parquet as pq
dataset, scores = lance.dataset(sys.argv[1]), sys.argv[2]
"""


def _timed(action: Callable[[], Any]) -> float:
    started = time.perf_counter()
    action()
    return time.perf_counter() - started


def _million(root: Path) -> Path:
    """The dataset; beside it, the same clips in Lance, and a score for each in a shuffled order."""
    import lance

    many_clips(root, 1000)
    clips = wds_tools.open_dataset(root / "all").clips()
    clips = clips.set_column(0, "clip", clips["clip"].cast(pa.string()))
    lance.write_dataset(clips, root / "all.lance")
    random = np.random.default_rng(0)
    ids = clips["clip"].take(random.permutation(len(clips)))
    pq.write_table(pa.table({"clip": ids, "score": random.random(len(ids))}), root / "scores.parquet")
    pq.write_table(pa.table({"clip": ids, "other": random.random(len(ids))}), root / "other.parquet")
    unquoted = pyarrow.csv.WriteOptions(quoting_style="none")
    pyarrow.csv.write_csv(pq.read_table(root / "other.parquet"), root / "scores.csv", unquoted)
    return root / "all"


def million(root: Path) -> Iterator[str]:
    """Whole commands, with their imports."""
    dataset = _million(root)
    ours = {
        "add a column": ["add", dataset, "--columns", root / "scores.parquet"],
        "add a column from CSV": ["add", dataset, "--columns", root / "scores.csv"],
        "drop by a filter": ["drop", dataset, "--where", "score < 0.3"],
        "split": ["split", dataset, "val=0.02"],
    }
    for name, arguments in ours.items():
        seconds, memory = watched(*SHARDIFY, *arguments)
        script = _LANCE_SETUP + _LANCE[name]
        theirs = watched(sys.executable, "-c", script, root / "all.lance", root / "scores.parquet")
        yield f"{name}: {seconds:.1f} s, {memory:.0f} MB; Lance {theirs[0]:.1f} s, {theirs[1]:.0f} MB"


def opening(root: Path) -> Iterator[str]:
    """To the first batch of a million clips, before and after 100 edits: 10 columns, 10 splits and 80 drops."""
    import lance

    dataset, table = _million(root), lance.dataset(root / "all.lance")
    scores = pq.read_table(root / "scores.parquet")
    for number in range(100):
        with wds_tools.edit(dataset) as change:
            if number % 10 == 0:
                column = scores.rename_columns(["clip", f"score{number}"])
                change.add_columns(column)
                table.merge(column, "clip")
            elif number % 10 == 5:
                change.split({"val": 0.001}, seed=number)
                table.add_columns({f"held_out{number}": "random() < 0.001"})
            else:
                change.drop(where=[("score0", "<", number / 1000)])
                table.delete(f"score0 < {number / 1000}")

    def open_ours(revision: int) -> None:
        next(iter(loaders.ShardDataset(dataset, loaders.TensorRows(8), batch_size=32, revision=revision)))

    def open_first(revision: int) -> None:
        shutil.rmtree(root / "cache", ignore_errors=True)
        open_ours(revision)

    def open_lance(version: int) -> None:
        lance.dataset(root / "all.lance", version).take(list(range(0, 640_000, 20_000)))

    for label, action in (("first time on a machine", open_first), ("again", open_ours), ("Lance", open_lance)):
        action(1)
        action(101)
        rounds = [[_timed(partial(action, revision)) for revision in (1, 101)] for _ in range(5)]
        before, after = np.median(rounds, axis=0)
        yield f"{label}: {before:.3f} s before, {after:.3f} s after: {after / before:.1f}x"


def revisions(root: Path) -> Iterator[str]:
    """Opening from MinIO with 50 ms a request, to the first batch. Of the later revisions, one in ten is an edit."""
    for number in range(100):
        if number % 10 == 9:
            with wds_tools.edit(root / "old") as change:
                change.add_columns({"clip": ["0-0"], f"score{number}": [0.5]})
                change.drop(clips=[f"{number - 1}-1"])
            continue
        with wds_tools.DatasetWriter(root / "old", append=number > 0) as writer:
            for clip in range(10):
                writer.write(f"{number}-{clip}", {"x": np.ones(4096, np.float32)}, {"week": number})
    wds_tools.repack(root / "old", root / "new")

    def first_batch(name: str) -> None:
        next(iter(loaders.ShardDataset(f"s3://bench/{name}", storage_options={"endpoint_url": slow})))

    with s3_server() as endpoint, delayed(endpoint, 0.05) as (slow, _):
        os.environ.update(s3_environment(endpoint))
        s3_client(endpoint).create_bucket(Bucket="bench")
        for name in ("new", "old"):
            copy_dataset(root / name, f"s3://bench/{name}")
        rounds = [[_timed(partial(first_batch, name)) for name in ("new", "old")] for _ in range(9)]
    new, old = np.median(rounds, axis=0)
    yield f"{new:.3f} s new, {old:.3f} s with 100 revisions: {old / new:.1f}x"


_SHAPES = {"16 KiB clips": (32_768, (4, 1, 32, 32), 256), "5 MB clips": (256, (16, 21, 60, 64), 4)}


def _edited(root: Path, count: int, shape: tuple[int, ...]) -> Path:
    random = np.random.default_rng(0)
    video, text = random.random(shape, np.float32), random.random(np.prod(shape) // 8, np.float32)
    with (
        wds_tools.DatasetWriter(root / "edited", time_axis={"video": 1}) as clips,
        wds_tools.DatasetWriter(root / "text") as texts,
    ):
        for number in range(count):
            clips.write(number, {"video": video + number})
            texts.write(number, {"text": text + number})
    with wds_tools.edit(root / "edited") as change:
        change.add_columns({"clip": range(count), "score": random.random(count)})
        change.add_tensors(root / "text")
        change.drop(where=[("score", "<", 0.05)])
        change.split({"val": 0.02})
    return root / "edited"


def repacking(root: Path) -> Iterator[str]:
    """A dataset with an added column, an added tensor, dropped clips and a split."""
    for name, (count, shape, batch_size) in _SHAPES.items():
        edited, plain = _edited(root / name, count, shape), root / name / "plain"
        copy = partial(subprocess.run, ["cp", "-r", edited, plain], check=True)
        seconds: dict[str, list[float]] = {"cp": [], "repack": []}
        for _ in range(3):
            for label, action in (("cp", copy), ("repack", partial(wds_tools.repack, edited, plain))):
                shutil.rmtree(plain, ignore_errors=True)
                os.sync()
                read_through(edited)
                seconds[label].append(_timed(action) + _timed(os.sync))
        copying, packing = median(seconds["cp"]), median(seconds["repack"])
        size = size_of(edited) / 1e9
        yield f"{name}, {size:.1f} GB: repack {packing:.2f} s, cp and sync {copying:.2f} s: {packing / copying:.1f}x"

        read_through(plain)
        pair = [loaders.Loader(loaders.ShardDataset(each, batch_size=batch_size)) for each in (edited, plain)]
        epochs = [[one_epoch(loader, time.perf_counter())["rate"] for loader in pair] for _ in range(15)]
        with_edits, repacked = np.median(epochs, axis=0)
        yield f"{name}: reading {with_edits:,.0f} MB/s edited, {repacked:,.0f} repacked: {with_edits / repacked:.0%}"
        shutil.rmtree(root / name)


def _keep_caches_in(root: Path) -> None:
    os.environ["XDG_CACHE_HOME"] = str(root / "cache")


if __name__ == "__main__":
    warnings.filterwarnings("ignore", "lance is not fork-safe")
    print_figures(__doc__, [million, opening, revisions, repacking], _keep_caches_in)
