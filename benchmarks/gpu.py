"""Batches onto a GPU: ours beside the peers and a bare copy from pinned memory. `make bench-gpu` runs it.

Each reader is measured at every number of workers, and its best rate counts.
"""

import argparse
import tempfile
from contextlib import ExitStack
from pathlib import Path
from statistics import median

import torch

from benchmarks.children import Figures, started
from benchmarks.compare import Job, jobs_for, writing
from benchmarks.readers import PEERS
from benchmarks.workloads import WORKLOADS, make_source

_LEAST_SHARE_OF_COPY = 0.7
_MOST_MILLISECONDS = 0.3
_LEAST_LEAD = 3
_FASTEST = ["ours", "litdata", "litdata-windows", "spdl"]  # on the host. With all readers a run takes far longer


def _medians(rounds: list[Figures]) -> Figures:
    return {name: median(figures[name] for figures in rounds) for name in rounds[0]}


def _measure(job: Job, question: str, repeats: int) -> Figures:
    with started(job) as child:
        child.ask(question)  # buffers are pinned and workers started
        return _medians([child.ask(question) for _ in range(repeats)])


def _report(root: Path, options: argparse.Namespace) -> None:
    jobs = [job | {"device": options.device} for job in jobs_for(root, options.readers)]
    list(writing(jobs, rounds=0))
    copy_rate = _measure(jobs[0] | {"reader": "plain"}, "pinned_copy", options.repeats)["rate"]
    print(f"\n**{root.name}**: a bare copy from pinned memory moves {copy_rate:,.0f} MB/s\n")
    print("| reader | workers | MB/s | of the bare copy | ms of the training thread a step |\n|---|--:|--:|--:|--:|")
    best = {}
    for job in jobs:
        found = {
            workers: _measure(job | {"workers": workers}, "onto_device", options.repeats) for workers in options.workers
        }
        workers = max(found, key=lambda count: found[count]["rate"])
        figures = best[job["reader"]] = found[workers]
        share = figures["rate"] / copy_rate
        print(f"| {job['reader']} | {workers} | {figures['rate']:,.0f} | {share:.0%} | {figures['blocked']:.2f} |")
    if "ours" in best and (peers := [figures["rate"] for reader, figures in best.items() if reader in PEERS]):
        print(f"\nOurs is {best['ours']['rate'] / max(peers):.1f}× the best peer. The target is {_LEAST_LEAD}×.")
    if root.name == "rows" and "ours" in best:
        is_fast = best["ours"]["rate"] >= _LEAST_SHARE_OF_COPY * copy_rate
        is_light = best["ours"]["blocked"] < _MOST_MILLISECONDS
        print(f"\n{_LEAST_SHARE_OF_COPY:.0%} of the bare copy: {'met' if is_fast else 'missed'}.")
        print(f"Under {_MOST_MILLISECONDS} ms of the training thread: {'met' if is_light else 'missed'}.")


def main() -> None:
    readers = ["ours", "plain", *PEERS]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--workloads", nargs="+", choices=list(WORKLOADS), default=["rows", "small", "blocks", "spans"])
    parser.add_argument("--readers", nargs="+", choices=readers, default=_FASTEST)
    parser.add_argument("--workers", nargs="+", type=int, default=[0, 8])
    parser.add_argument("--repeats", type=int, default=1)
    parser.add_argument("--device", default="cuda", help="cpu only tries out the benchmark itself")
    parser.add_argument("--folder", type=Path, help="keep the data here, and use what is already there")
    options = parser.parse_args()
    if torch.device(options.device).type == "cuda" and not torch.cuda.is_available():
        parser.error("torch sees no CUDA device. Run this on a machine that has one.")
    with ExitStack() as stack:
        top = options.folder or Path(stack.enter_context(tempfile.TemporaryDirectory()))
        for workload in options.workloads:
            root = top.resolve() / workload
            if not root.exists():
                make_source(WORKLOADS[workload](root), root)
            _report(root, options)


if __name__ == "__main__":
    main()
