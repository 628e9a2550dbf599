"""Real processes in a real process group, over loopback."""

import contextlib
import json
import os
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest
import torch
from judges import REPOSITORY, keys, same

import loaders
from benchmarks.servers import free_port


@contextlib.contextmanager
def torchrun(processes, *arguments, folder=REPOSITORY):
    where = ["--master-addr", "127.0.0.1", "--master-port", free_port(), "--nproc-per-node", processes]
    command = [sys.executable, "-m", "torch.distributed.run", *where, *arguments]
    environment = os.environ | {"CUDA_VISIBLE_DEVICES": "", "OMP_NUM_THREADS": "1", "HF_HUB_OFFLINE": "1"}
    launcher = subprocess.Popen(list(map(str, command)), env=environment, cwd=folder)
    try:
        yield launcher
    finally:
        launcher.terminate()
        launcher.wait(60)


def examples_by_step(run, ranks):
    steps = {}
    for rank in range(ranks):
        latest = {
            line["step"]: line["seen"] for line in map(json.loads, (run / f"rank{rank}.jsonl").read_text().splitlines())
        }
        steps = {step: steps.get(step, []) + seen for step, seen in latest.items()}
    return steps


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
@pytest.mark.integration
def test_a_killed_training_run_resumes_exactly(stream, tmp_path):
    def train(run, processes, *options):
        return torchrun(processes, "examples/train_flow.py", stream.dest, tmp_path / run, "--steps", 11, *options)

    with train("unbroken", 2) as launcher:
        assert launcher.wait(120) == 0
    with train("killed", 2, "--pause", 0.2) as launcher:
        log = tmp_path / "killed/rank0.jsonl"
        while launcher.poll() is None and (not log.exists() or log.read_text().count("\n") < 7):
            time.sleep(0.01)
        for rank in Path(f"/proc/{launcher.pid}/task/{launcher.pid}/children").read_text().split():
            os.killpg(int(rank), signal.SIGKILL)  # torchrun gives each rank, with its workers, a group of its own
        assert launcher.wait(60) != 0
    saved = torch.load(tmp_path / "killed/checkpoint.pt")
    assert saved["step"] < 11 and saved["data"]["epoch"] and saved["data"]["consumed"]
    (tmp_path / "alone").mkdir()
    shutil.copy(tmp_path / "killed/checkpoint.pt", tmp_path / "alone")
    for run, processes in (("killed", 2), ("alone", 1)):
        with train(run, processes) as launcher:
            assert launcher.wait(120) == 0
    same(*(torch.load(tmp_path / run / "checkpoint.pt")["model"] for run in ("killed", "unbroken")))
    want = examples_by_step(tmp_path / "unbroken", 2)
    assert examples_by_step(tmp_path / "alone", 1) == {
        step: seen for step, seen in want.items() if step > saved["step"]
    }


@pytest.mark.integration
@pytest.mark.parametrize("framework", ["accelerate", "lightning"])
def test_frameworks_cover_each_example_once_an_epoch(rows, tmp_path, framework):
    with torchrun(2, "tests/under_frameworks.py", framework, rows.dest, tmp_path) as launcher:
        assert launcher.wait(200) == 0
    ranks = [json.loads((tmp_path / f"{rank}.json").read_text()) for rank in range(2)]
    dataset = loaders.ShardDataset(rows.dest)
    first = keys(dataset)
    dataset.set_epoch(1)
    assert [key for step in zip(*ranks, strict=True) for batch in step for key in batch] == first + keys(dataset)
