"""Real processes in a real process group, over loopback."""

import contextlib
import json
import os
import shutil
import signal
import subprocess
import sys
import time
from collections import Counter
from pathlib import Path

import pytest
import torch
import varied_clips as clips
from judges import REPOSITORY, keys, same

import loaders
import wds_tools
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
    with torchrun(2, "tests/support/under_frameworks.py", framework, rows.dest, tmp_path) as launcher:
        assert launcher.wait(200) == 0
    ranks = [json.loads((tmp_path / f"{rank}.json").read_text()) for rank in range(2)]
    dataset = loaders.ShardDataset(rows.dest)
    first = keys(dataset)
    dataset.set_epoch(1)
    assert [key for step in zip(*ranks, strict=True) for batch in step for key in batch] == first + keys(dataset)


@pytest.mark.integration
def test_a_mix_with_buckets_is_killed_on_three_ranks_and_resumes_on_two_after_edits(tmp_path):
    def steps_on(world_size):
        logs = [(tmp_path / f"{world_size}-{rank}.jsonl").read_text().splitlines() for rank in range(world_size)]
        return [list(map(json.loads, step)) for step in zip(*logs, strict=True)]

    for name in "ab":
        clips.write(tmp_path / name, 60)
    with torchrun(3, "tests/support/changing_run.py", tmp_path, 9) as launcher:
        assert launcher.wait(120) != 0
    dropped = set(map(str, range(0, 60, 7)))
    with wds_tools.edit(tmp_path / "a") as change:
        change.drop(clips=sorted(dropped))
    with wds_tools.DatasetWriter(tmp_path / "b", append=True) as writer:
        for number in range(60, 66):
            writer.write(number, {"video": clips.video(number), "text": clips.text(number)})
    with torchrun(2, "tests/support/changing_run.py", tmp_path, 999) as launcher:
        assert launcher.wait(120) == 0

    before, after = steps_on(3)[:7], steps_on(2)
    assert Counter(step[0][0] for step in before + after) == {0: 40, 1: 20}
    for source, due in enumerate([set(map(str, range(60))) - dropped, set(map(str, range(66)))]):
        turns_taken, rest = (
            [clip for step in leg for own, ids in step if own == source for clip in ids] for leg in (before, after)
        )
        left = due - set(turns_taken)
        assert turns_taken and sorted(rest[: len(left)]) == sorted(left)


@pytest.mark.integration
def test_ranks_read_one_revision_and_a_parallel_group_one_batch(tmp_path):
    with wds_tools.DatasetWriter(tmp_path / "d") as writer:
        for number in range(8):
            writer.write(number, {"x": torch.ones(1)})
    with torchrun(4, "tests/support/in_a_group.py", tmp_path) as launcher:
        assert launcher.wait(200) == 0
    ranks = [json.loads((tmp_path / f"{rank}.json").read_text()) for rank in range(4)]
    for way, before in (("Loader", 8), ("fork", 12), ("spawn", 16)):
        seen = sorted(int(clip) for rank in ranks for clip in rank[way])
        assert seen in (list(range(before)), list(range(before + 4)))
    for way in ("mesh", "group", "accelerate"):
        first, second, third, fourth = (rank[way] for rank in ranks)
        assert first == second and third == fourth and sorted(map(int, first + third)) == list(range(20))
