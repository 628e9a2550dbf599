"""What a step, an epoch and a written sample cost the processor, and what slow requests cost a run.

With `--against CHECKOUT`, another version takes turns with this one. Its kernel must have been built in place.
"""

import argparse
import os
import subprocess
import sys
import time
from collections.abc import Iterator
from pathlib import Path
from statistics import median

import numpy as np

import loaders
import wds_tools
from benchmarks import probes
from benchmarks.figures import print_figures
from benchmarks.servers import delayed, s3_client, s3_environment, s3_server

ROUNDS = 5
_HERE = Path(__file__).parent.parent
_checkouts = [_HERE]


def _probe(name: str, location: Path | str, checkout: Path) -> float:
    command = [sys.executable, probes.__file__, name, str(location)]
    return float(subprocess.check_output(command, env=os.environ | {"PYTHONPATH": str(checkout)}, timeout=600))


def _in_turns(name: str, location: Path | str, unit: str, scale: float = 1) -> str:
    rounds = [[scale * _probe(name, location, checkout) for checkout in _checkouts] for _ in range(ROUNDS)]
    text = f"{name}: {median(each[0] for each in rounds):.3g} {unit}"
    if len(_checkouts) == 1:
        return text
    ratios = sorted(other / ours for ours, other in rounds)
    other = median(each[1] for each in rounds)
    return f"{text}, against {other:.3g}: {median(ratios):.2f}x less ({ratios[0]:.2f} to {ratios[-1]:.2f})"


def _write_clips(dest: Path | str, count: int, size: int) -> None:
    values = np.random.default_rng(0).integers(0, 255, size, np.uint8)
    with wds_tools.DatasetWriter(dest) as writer:
        for number in range(count):
            writer.write(number, {"latent": values})


def step(folder: Path) -> Iterator[str]:
    dice = np.random.default_rng(0)
    with wds_tools.DatasetWriter(folder / "d", time_axis={"video": 1}, span=8, references={"prompt": "p"}) as writer:
        rows = [writer.share("p", {"text": np.ones((20 + number % 100, 256), np.float16)}) for number in range(500)]
        for number in range(4096):
            video = dice.random((4, 12 + number % 20, 16, 16), np.float32)
            writer.write(number, {"video": video}, {"prompt": rows[number % 500], "fps": 24})
    yield _in_turns("next_batch", folder / "d", "ms")


def small(folder: Path) -> Iterator[str]:
    _write_clips(folder / "d", probes.SMALL_COUNT, 16 << 10)
    yield _in_turns("small_epoch", folder / "d", "s a GB", 1e9 / (probes.SMALL_COUNT << 14))


def writing(folder: Path) -> Iterator[str]:
    probes.write_small(folder / "d")
    for name in ("writer", "convert", "repack"):
        yield _in_turns(name, folder / "d", "us a sample", 1e6 / probes.SMALL_COUNT)


def tls(folder: Path) -> Iterator[str]:
    with s3_server(tls=True) as endpoint:
        os.environ.update(s3_environment(endpoint))
        s3_client(endpoint).create_bucket(Bucket="bench")
        _write_clips("s3://bench/d", 128, 4 << 20)
        yield _in_turns("large_epoch", "s3://bench/d", "s a GB", 1e9 / (128 << 22))


def _waits(endpoint: str) -> tuple[list[float], dict[str, float]]:
    dataset = loaders.ShardDataset("s3://bench/d", batch_size=4, storage_options={"endpoint_url": endpoint})
    loader = loaders.Loader(dataset)
    times = [time.perf_counter(), *(time.perf_counter() for _ in loader)]
    return list(np.diff(times)), loader.stats()


def slow_requests(folder: Path) -> Iterator[str]:
    """Every request takes 20 ms, and then one in a hundred takes 10 s."""
    with s3_server() as endpoint:
        os.environ.update(s3_environment(endpoint))
        s3_client(endpoint).create_bucket(Bucket="bench")
        _write_clips("s3://bench/d", 4000, 256 << 10)
        seconds = []
        for held_share in (0, 0.01):
            with delayed(endpoint, 0.02, held_share=held_share) as (address, _):
                waits, stats = _waits(address)
            seconds.append(sum(waits))
            further = stats["retries"] / stats["requests"]
            yield (
                f"{held_share:.0%} held: {sum(waits):.1f} s an epoch, the longest wait {max(waits):.2f} s, "
                f"{further:.1%} further requests"
            )
        yield f"it keeps {seconds[0] / seconds[1]:.0%} of its rate"


if __name__ == "__main__":
    parser = argparse.ArgumentParser(add_help=False)
    parser.add_argument("--against", type=Path)
    options, sys.argv[1:] = parser.parse_known_args()
    if options.against:
        _checkouts.append(options.against.resolve())
    print_figures(__doc__, [step, small, writing, tls, slow_requests])
