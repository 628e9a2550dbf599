"""Every reader on every workload, side by side. `make bench` runs it with the peers installed."""

import argparse
import json
import os
import shutil
import signal
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any

from benchmarks.readers import READERS
from benchmarks.report import chart, tables
from benchmarks.servers import KEY, SECRET, delayed, s3_client, s3_environment, s3_server
from benchmarks.workloads import WORKLOADS, make_source

CONDITIONS = ("warm", "training", "cold", "s3", "s3+50ms")
_QUIET = {"LITDATA_DISABLE_VERSION_CHECK": "1", "HF_HUB_OFFLINE": "1", "HF_HUB_DISABLE_TELEMETRY": "1"}
# Anything that a peer sends beyond loopback meets a closed port.
_QUIET |= dict.fromkeys(("http_proxy", "https_proxy"), "http://127.0.0.1:9")
_REPEATS = 3


def measure(job: dict[str, Any], endpoint: str = "http://127.0.0.1:9") -> dict[str, list[float]]:
    provider = {"type": "s3", "options": {"base_path": "bench", "endpoint_url": endpoint, "region_name": "us-east-1"}}
    credentials = {"type": "S3Credentials", "options": {"access_key": KEY, "secret_key": SECRET}}
    config = Path(job["root"], "msc.json")  # how Energon finds a bucket
    config.write_text(
        json.dumps({"profiles": {"bench": {"storage_provider": provider, "credentials_provider": credentials}}})
    )
    environment = os.environ | s3_environment(endpoint) | _QUIET | {"MSC_CONFIG": str(config)}
    command, output = [sys.executable, "-m", "benchmarks.measure", json.dumps(job)], []
    with subprocess.Popen(
        ["timeout", "600", *command],
        env=environment,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        start_new_session=True,
    ) as child:
        try:
            for line in child.stdout or ():
                if line.startswith("RESULT "):
                    with suppress(subprocess.TimeoutExpired):
                        child.wait(3)  # time to remove its shared memory; some peers never exit
                    return dict(json.loads(line.removeprefix("RESULT ")))
                output.append(line)
        finally:
            with suppress(ProcessLookupError):
                os.killpg(child.pid, signal.SIGKILL)
    print(f"{job} failed:\n{''.join(output[-15:])}", file=sys.stderr)
    return {}


def repeated(job: dict[str, Any], times: int, *arguments: str) -> dict[str, list[float]]:
    results = [measure(job, *arguments) for _ in range(times)]
    return {name: [value for each in results for value in each[name]] for name in results[0] if all(results)}


def from_s3(
    job: dict[str, Any], folder: Path, endpoint: str, conditions: list[str], repeats: int
) -> Iterator[dict[str, Any]]:
    client, prefix = s3_client(endpoint), f"{job['workload']}/{folder.name}"
    files = {f"{prefix}/{path.relative_to(folder)}": path for path in folder.rglob("*") if path.is_file()}
    for key, path in files.items():
        client.upload_file(str(path), "bench", key)
    os.sync()
    job = job | {"workers": 2, "location": f"s3://bench/{prefix}"}
    if "s3" in conditions:
        yield (direct := job | {"condition": "s3"}) | repeated(direct, repeats, endpoint)
    if "s3+50ms" in conditions:
        with delayed(endpoint, 0.05) as (address, received):
            if result := repeated(slow := job | {"condition": "s3+50ms"}, repeats, address):
                examples = repeats * len(WORKLOADS[job["workload"]](folder))
                yield slow | result | {"fetched": [received.value / examples]}
    for key in files:
        client.delete_object(Bucket="bench", Key=key)


def run_reader(job: dict[str, Any], options: argparse.Namespace, endpoint: str) -> Iterator[dict[str, Any]]:
    name, large = job["reader"], job["workload"] in ("rows", "spans")
    folder = Path(job["root"], READERS[name].stores_like or name)
    if not folder.exists():
        yield (write := job | {"condition": "write"}) | measure(write)
    for workers in (0, 2) if name != "ceiling" else (0,):
        for condition, times in (
            ("warm", 1),
            ("training", job["workload"] in ("blocks", "rows")),
            ("cold", large * options.repeats),
        ):
            wanted = (
                condition == "warm" or name not in ("ours-stock", "ceiling") and (condition, workers) != ("cold", 0)
            )
            if condition in options.conditions and times and wanted:
                yield (local := job | {"condition": condition, "workers": workers}) | repeated(local, times)
    remote = [each for each in options.conditions if each.startswith("s3")]
    if large and remote and not READERS[name].stores_like:
        yield from from_s3(job, folder, endpoint, remote, options.repeats)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    for name, choices in (("workloads", WORKLOADS), ("readers", READERS), ("conditions", CONDITIONS)):
        parser.add_argument(f"--{name}", nargs="+", choices=list(choices), default=list(choices))
    parser.add_argument("--repeats", type=int, default=_REPEATS, help="first epochs for each cold or S3 figure")
    parser.add_argument("--folder", type=Path, help="keep the data here, and use what is already there")
    parser.add_argument("--json", type=Path, help="write every measurement here")
    parser.add_argument("--chart", type=Path, help="write a chart here")
    options, results = parser.parse_args(), []
    with ExitStack() as stack:
        top, endpoint = options.folder or Path(stack.enter_context(tempfile.TemporaryDirectory())), ""
        if any(each.startswith("s3") for each in options.conditions):
            if not shutil.which("minio"):
                parser.error("the S3 conditions need minio on PATH; or pass --conditions warm training cold")
            client = s3_client(endpoint := stack.enter_context(s3_server()))
            client.create_bucket(Bucket="bench")
            public = {"Effect": "Allow", "Principal": "*", "Action": "s3:GetObject", "Resource": "arn:aws:s3:::bench/*"}
            client.put_bucket_policy(
                Bucket="bench", Policy=json.dumps({"Version": "2012-10-17", "Statement": [public]})
            )
        for workload in options.workloads:
            if not (root := top.resolve() / workload).exists():
                make_source(WORKLOADS[workload](root), root)
                os.sync()
            for reader in (each for each in options.readers if workload == "blocks" or each != "litdata-windows"):
                for result in run_reader(
                    {"root": str(root), "workload": workload, "reader": reader}, options, endpoint
                ):
                    results.append({name: value for name, value in result.items() if name not in ("root", "location")})
                    print(json.dumps(results[-1]), file=sys.stderr, flush=True)
            if not options.folder:
                shutil.rmtree(root)
    if options.json:
        options.json.write_text(json.dumps(results))
    if options.chart:
        chart(results, options.chart)
    print(tables(results))


if __name__ == "__main__":
    main()
