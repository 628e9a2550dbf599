"""The headline table: warm rates, with each reader at its best. `make bench` runs it; `--all` runs compare.py instead.

Every reader first has a short heat with each number of workers. Ours, the plain reader and the fastest peers then take
turns at whole epochs. A ratio is taken within each round, so that a machine's slow seconds fall on both of its sides.
"""

import argparse
import json
import os
import shutil
import sys
import tempfile
import time
from contextlib import ExitStack
from dataclasses import dataclass, field
from pathlib import Path
from statistics import median, quantiles

from benchmarks import compare
from benchmarks.children import Child, started
from benchmarks.picture import as_svg
from benchmarks.readers import PEERS, READERS
from benchmarks.workloads import WORKLOADS, make_source

HEADLINE = ("small", "blocks", "rows", "spans")
OVER_TLS = "rows"
WORKERS = (0, 2)
PEERS_IN_FINAL = 3
SIFTING_ROUNDS = 3  # after these, only the fastest peer goes on, and each reader with its better number of workers
CLOSE_ENOUGH = 0.75  # of a reader's better heat, for its other number of workers to be in the final too
# By default glibc may hand a batch's memory back and fault it in again, or may not. That makes a reader that allocates
# for every batch up to 40% slower in one process than in the next. This keeps every reader in the faster state.
KEEP_FREED_MEMORY = "glibc.malloc.mmap_max=0:glibc.malloc.trim_threshold=1073741824"


@dataclass
class Entrant:
    reader: str
    child: Child
    leave: ExitStack  # ends its process, and deletes its files
    heats: dict[int, float]  # MB/s by workers
    finals: dict[int, list[float]] = field(default_factory=dict)

    @property
    def best_heat(self) -> float:
        return max(self.heats.values())

    @property
    def best_workers(self) -> int:
        return max(self.finals, key=lambda workers: median(self.finals[workers]))

    @property
    def rounds(self) -> list[float]:
        return self.finals[self.best_workers]


def _heat(job: compare.Job, stack: ExitStack) -> Entrant:
    leave = stack.enter_context(ExitStack())
    if job["reader"] != "plain":
        leave.callback(shutil.rmtree, compare.folder_of(job), ignore_errors=True)
    child = leave.enter_context(started(job))
    if job["reader"] != "plain":
        child.ask("store")
    heats = {workers: child.ask("heat", workers)["rate"] for workers in WORKERS}
    heats[0] = max(heats[0], child.ask("heat", 0)["rate"])  # the very first can be slow on files that are just written
    print(time.strftime("%X"), job["workload"], job["reader"], *map(round, heats.values()), file=sys.stderr)
    return Entrant(job["reader"], child, leave, heats)


def _play(finalists: list[Entrant], rounds: int) -> None:
    for _ in range(rounds):
        for entrant in finalists:
            for workers, rates in entrant.finals.items():
                rates.append(entrant.child.ask("warm", workers)["rate"])


def _final(finalists: list[Entrant], rounds: int) -> None:
    """Afterwards only ours, the plain reader and the fastest peer have `finals`."""
    for entrant in finalists:
        close = [workers for workers, rate in entrant.heats.items() if rate >= CLOSE_ENOUGH * entrant.best_heat]
        entrant.finals = {workers: [] for workers in close}
    _play(finalists, min(rounds, SIFTING_ROUNDS))

    peers = [each for each in finalists if each.reader in PEERS]
    fastest = max(peers, key=lambda each: median(each.rounds))
    for entrant in finalists:
        goes_on = entrant is fastest or entrant.reader not in PEERS
        entrant.finals = {entrant.best_workers: entrant.rounds} if goes_on else {}
    _play(finalists, rounds - SIFTING_ROUNDS)


def _race(root: Path, readers: list[str], rounds: int) -> list[Entrant]:
    entrants: list[Entrant] = []
    with ExitStack() as stack:
        for job in compare.jobs_for(root, readers):
            entrants.append(_heat(job, stack))
            peers = sorted((each for each in entrants if each.reader in PEERS), key=lambda each: -each.best_heat)
            for beaten in peers[PEERS_IN_FINAL:]:
                beaten.leave.close()
        os.sync()
        _final([each for each in entrants if each.reader not in PEERS] + peers[:PEERS_IN_FINAL], rounds)
    return entrants


def _over_tls(root: Path, readers: list[str]) -> str:
    """MB/s, with each reader at its better number of workers."""
    jobs = compare.jobs_for(root, [reader for reader in readers if READERS[reader].reads_stores])
    list(compare.writing(jobs, rounds=0))
    rates: dict[str, float] = {}
    with compare.public_bucket(tls=True) as endpoint:
        for job, _, figures in compare.from_s3(jobs, endpoint, ["s3+tls"], rounds=1):
            rates[job["reader"]] = max(rates.get(job["reader"], 0), figures["rate"])
    return ", ".join(f"{reader} {rate:,.0f} MB/s" for reader, rate in rates.items())


def _ratio(ours: Entrant, other: Entrant) -> str:
    """The median over the rounds, and the range of their middle half."""
    low, middle, high = quantiles([one / two for one, two in zip(ours.rounds, other.rounds, strict=True)], n=4)
    return f"{middle:.1f}× ({low:.1f} to {high:.1f})"


def _headline_row(workload: str, entrants: list[Entrant]) -> str:
    finalists = {each.reader: each for each in entrants if each.finals}
    ours, plain = finalists.pop("ours"), finalists.pop("plain")
    (peer,) = finalists.values()
    rate = f"{median(ours.rounds) / 1000:.1f}"
    return f"| {workload} | {rate} | {peer.reader} | {_ratio(ours, peer)} | {_ratio(ours, plain)} |"


def _tables(races: dict[str, list[Entrant]]) -> str:
    lines = ["| workload | ours, GB/s | the fastest peer | against that peer | against the plain reader |"]
    lines += ["|---|--:|---|--:|--:|", *(_headline_row(workload, entrants) for workload, entrants in races.items())]
    lines += [
        "",
        f"| MB/s in the heats, with 0 / 2 workers | {' | '.join(races)} |",
        "|---" + "|--:" * len(races) + "|",
    ]
    cells: dict[str, dict[str, str]] = {}
    for workload, entrants in races.items():
        for each in entrants:
            cells.setdefault(each.reader, {})[workload] = " / ".join(f"{rate:,.0f}" for rate in each.heats.values())
    for reader, row in cells.items():
        lines.append(f"| {reader} | {' | '.join(row.get(workload, '') for workload in races)} |")
    return "\n".join(lines)


def main() -> None:
    if "--all" in sys.argv:
        sys.argv.remove("--all")
        compare.main()
        return
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--workloads", nargs="+", choices=list(WORKLOADS), default=HEADLINE)
    parser.add_argument("--peers", nargs="+", choices=list(PEERS), default=list(PEERS))
    parser.add_argument("--rounds", type=int, default=9, help="of the final (default: 9)")
    parser.add_argument("--json", type=Path, help="write every round here")
    parser.add_argument("--picture", type=Path, default="docs/speed.svg", help="written if every reader has run")
    options = parser.parse_args()
    if options.rounds < 2:
        parser.error("a spread needs two rounds or more")
    os.environ["GLIBC_TUNABLES"] = KEEP_FREED_MEMORY  # for the readers' processes
    began, races, over_tls = time.monotonic(), {}, "not measured. It needs the workload rows, and minio on PATH."
    for workload in options.workloads:
        with tempfile.TemporaryDirectory() as folder:
            root = Path(folder, workload)
            make_source(WORKLOADS[workload](root), root)
            races[workload] = _race(root, ["ours", "plain", *options.peers], options.rounds)
            if workload == OVER_TLS and shutil.which("minio"):
                over_tls = _over_tls(root, ["ours", *options.peers])
    if options.json:
        rounds = {name: {each.reader: each.finals for each in entrants} for name, entrants in races.items()}
        options.json.write_text(json.dumps(rounds))
    if set(races) == set(HEADLINE) and set(options.peers) == set(PEERS):
        heats = {name: {each.reader: each.best_heat for each in entrants} for name, entrants in races.items()}
        options.picture.write_text(as_svg(heats), "utf-8")
    print(_tables(races))
    print(f"\nA first epoch of {OVER_TLS} from MinIO over TLS: {over_tls}")
    print(f"\nThis took {(time.monotonic() - began) / 60:.1f} minutes.")


if __name__ == "__main__":
    main()
