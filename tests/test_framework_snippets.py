"""The very scripts of docs/frameworks.md, on two real ranks: killed in mid-epoch, they resume as if they were not."""

import json
import re

import builders
import pytest
from judges import REPOSITORY
from test_distributed import torchrun

import loaders
import wds_tools

pytestmark = pytest.mark.integration

PAGE = (REPOSITORY / "docs/frameworks.md").read_text("utf-8")
SCRIPTS = dict(re.findall(r"^## ([^\n]*)\n\n```python\n(.*?)^```", PAGE, re.M | re.S))
SCRIPTS["Trainer that skips"] = SCRIPTS["Hugging Face Trainer"].replace("get_resumed_dataloader", "not_called")
MODEL = """
import json, os, signal
import torch

class Model(torch.nn.Module):
    calls = 0

    def __init__(self):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.ones(1))

    def forward(self, batch):
        if Model.calls == int(os.environ["KILL_AFTER"]):
            torch.distributed.barrier()
            os.killpg(0, signal.SIGKILL)  # torchrun gives each rank, with its workers, a group of its own
        Model.calls += 1
        with open(f"{os.environ['KILL_AFTER']}-{os.environ['RANK']}.jsonl", "a") as log:
            print(json.dumps([batch["__key__"], batch["start_frame"].tolist()]), file=log)
        return (self.weight * batch["x"]).square().mean()
"""
KILLED_AFTER = 11


def unbroken(dest, rank):
    loader = loaders.Loader(loaders.ShardDataset(dest, batch_size=2, rank=rank, world_size=2))
    assert len(loader) == 7
    return [[batch["__key__"], batch["start_frame"].tolist()] for _ in range(3) for batch in loader]


@pytest.mark.parametrize("name", SCRIPTS)
def test_a_killed_script_goes_on_with_the_same_examples_and_draws(tmp_path, monkeypatch, name):
    wds_tools.convert(builders.stream_cache(tmp_path, (9, 20, 7, 12, 14)).source, tmp_path / "shards", val_clips=0)
    (tmp_path / "train.py").write_text(SCRIPTS[name])
    (tmp_path / "my_model.py").write_text(MODEL)
    monkeypatch.setenv("ACCELERATE_USE_CPU", "true")
    for kill_after in (KILLED_AFTER, -1):
        monkeypatch.setenv("KILL_AFTER", str(kill_after))
        with torchrun(2, "train.py", folder=tmp_path) as launcher:
            assert (launcher.wait(200) == 0) == (kill_after < 0)

    for rank in range(2):
        logs = [(tmp_path / f"{run}-{rank}.jsonl").read_text().splitlines() for run in (KILLED_AFTER, -1)]
        killed, resumed = (list(map(json.loads, lines)) for lines in logs)
        want = unbroken(tmp_path / "shards", rank)
        saved_at = len(want) - len(resumed)
        assert killed == want[:KILLED_AFTER] and resumed == want[saved_at:]
        assert 7 < saved_at <= KILLED_AFTER
