"""Every reader on every workload, under every condition. `make bench ARGS=--all` runs it with the peers installed.

Readers take turns, a round at a time, so that a machine's slow minutes fall on all of them alike.
"""

import argparse
import json
import os
import shutil
import sys
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

from benchmarks.children import Figures, started
from benchmarks.measure import evict
from benchmarks.readers import READERS
from benchmarks.report import tables
from benchmarks.servers import delayed, s3_client, s3_server
from benchmarks.workloads import WORKLOADS, make_source

CONDITIONS = ("write", "warm", "training", "cold", "s3", "s3+50ms", "s3+tls")
WARM_ONLY = ("ours-stock", "ceiling", "bare")
ONE_WORKLOAD = {"litdata-windows": "blocks", "bare": "small"}
Job = dict[str, Any]
Measured = Iterator[tuple[Job, str, Figures]]


def folder_of(job: Job) -> Path:
    return Path(job["root"], READERS[job["reader"]].stores_like or job["reader"])


def writing(jobs: list[Job], rounds: int) -> Measured:
    """With no rounds, only what is missing is written."""
    with ExitStack() as stack:
        writers = [job for job in jobs if not READERS[job["reader"]].stores_like]
        children = [stack.enter_context(started(job)) for job in writers if rounds or not folder_of(job).exists()]
        for child in children * max(rounds, 1):
            yield child.job, "write", child.ask("write")
            evict(folder_of(child.job))


def from_memory(jobs: list[Job], workers: int, rounds: dict[str, int]) -> Measured:
    with ExitStack() as stack:
        children = []
        for job in (job | {"workers": workers} for job in jobs if not workers or READERS[job["reader"]].takes_workers):
            children.append(child := stack.enter_context(started(job)))
            yield job, "warm", {"imported": child.memory(), "memory": child.peak_during("warm")}
        for condition, count in rounds.items():
            for child in children * count:
                if condition == "warm" or child.job["reader"] not in WARM_ONLY:
                    yield child.job, condition, child.ask(condition)


def from_disk(jobs: list[Job], rounds: int) -> Measured:
    for job in [job | {"workers": 2} for job in jobs if job["reader"] not in WARM_ONLY] * rounds:
        with started(job) as child:
            yield job, "cold", child.ask("cold")
        evict(folder_of(job))


def from_s3(jobs: list[Job], endpoint: str, conditions: list[str], rounds: int) -> Measured:
    client, keys, remote = s3_client(endpoint), [], []
    for job in jobs:
        reader = READERS[job["reader"]]
        if reader.stores_like or not reader.reads_stores:
            continue
        folder, prefix = folder_of(job), f"{job['workload']}/{job['reader']}"
        for path in filter(Path.is_file, folder.rglob("*")):
            keys.append(f"{prefix}/{path.relative_to(folder)}")
            client.upload_file(str(path), "bench", keys[-1])
        evict(folder)
        remote += [job | {"workers": workers, "location": f"s3://bench/{prefix}"} for workers in (0, 2)]
    os.sync()
    with delayed(endpoint, 0.05) as (address, traffic):
        for condition in conditions:
            for job in remote * rounds:
                traffic.take()
                with started(job, address if condition == "s3+50ms" else endpoint) as child:
                    figures = child.ask("remote")
                fetched = traffic.take()[0] / len(WORKLOADS[job["workload"]](Path(job["root"])))
                yield job, condition, figures | ({"fetched": fetched} if fetched else {})
    for key in keys:
        client.delete_object(Bucket="bench", Key=key)


@contextmanager
def public_bucket(*, tls: bool) -> Iterator[str]:
    """The endpoint of a server with the bucket `bench`. It is public for webdataset, which signs nothing."""
    with s3_server(tls=tls) as endpoint:
        client = s3_client(endpoint)
        client.create_bucket(Bucket="bench")
        public = {"Effect": "Allow", "Principal": "*", "Action": "s3:GetObject", "Resource": "arn:aws:s3:::bench/*"}
        client.put_bucket_policy(Bucket="bench", Policy=json.dumps({"Version": "2012-10-17", "Statement": [public]}))
        yield endpoint


def jobs_for(root: Path, readers: list[str]) -> list[Job]:
    workload = root.name
    fitting = [reader for reader in readers if ONE_WORKLOAD.get(reader, workload) == workload]
    return [{"root": str(root), "workload": workload, "reader": reader} for reader in fitting]


def run_workload(root: Path, options: argparse.Namespace) -> Measured:
    workload, large = root.name, root.name in ("rows", "spans")
    jobs = jobs_for(root, options.readers)
    rounds = {condition: options.repeats * (condition in options.conditions) for condition in CONDITIONS}
    yield from writing(jobs, rounds["write"])
    warm = {"warm": 2 * rounds["warm"], "training": rounds["training"] * (workload in ("blocks", "rows"))}
    for workers in (0, 2) if any(warm.values()) else ():
        yield from from_memory(jobs, workers, warm)
    yield from from_disk(jobs, rounds["cold"] * large)
    if large or workload == "small":
        for tls, conditions in ((False, ["s3", "s3+50ms"]), (True, ["s3+tls"])):
            if chosen := [each for each in conditions if rounds[each]]:
                with public_bucket(tls=tls) as endpoint:
                    yield from from_s3(jobs, endpoint, chosen, options.repeats)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    for name, choices in (("workloads", WORKLOADS), ("readers", READERS), ("conditions", CONDITIONS)):
        parser.add_argument(f"--{name}", nargs="+", choices=list(choices), default=list(choices))
    parser.add_argument("--repeats", type=int, default=3, help="rounds for each figure; twice as many for warm ones")
    parser.add_argument("--folder", type=Path, help="keep the data here, and use what is already there")
    parser.add_argument("--json", type=Path, help="write every measurement here")
    options, found = parser.parse_args(), {}
    with ExitStack() as stack:
        top = options.folder or Path(stack.enter_context(tempfile.TemporaryDirectory()))
        if any(each.startswith("s3") for each in options.conditions) and not shutil.which("minio"):
            parser.error("the S3 conditions need minio on PATH; or pass --conditions warm training cold")
        for workload in options.workloads:
            if not (root := top.resolve() / workload).exists():
                make_source(WORKLOADS[workload](root), root)
                os.sync()
            for job, condition, figures in run_workload(root, options):
                name = {key: job[key] for key in ("workload", "reader", "workers") if key in job}
                name["condition"] = condition
                print(json.dumps(name | figures), file=sys.stderr, flush=True)
                result = found.setdefault(tuple(name.values()), name)
                for measure, value in figures.items():
                    result.setdefault(measure, []).append(value)
            if not options.folder:
                shutil.rmtree(root)
    results = list(found.values())
    if options.json:
        options.json.write_text(json.dumps(results))
    print(tables(results))


if __name__ == "__main__":
    main()
