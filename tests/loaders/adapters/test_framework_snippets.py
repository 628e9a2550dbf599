"""The very scripts of docs/frameworks.md, on two real ranks: killed in mid-epoch, they resume as if they were not."""

import json
import re
import textwrap

import builders
import pytest
from judges import REPOSITORY
from test_distributed import torchrun

import loaders
import wds_tools

pytestmark = pytest.mark.integration

PAGE = (REPOSITORY / "docs/frameworks.md").read_text("utf-8")
SCRIPTS = dict(re.findall(r"^## ([^\n]*)\n\n```python\n(.*?)^```", PAGE, re.M | re.S))
IN_EPOCHS = """
import glob
import transformers
from my_model import Model
import loaders

class Trainer(transformers.Trainer):
    def get_train_dataloader(self):
        return loaders.Loader(self.train_dataset, num_workers=1, device=self.args.device)

    def compute_loss(self, model, inputs, **options):
        return model(inputs)

%s
arguments = transformers.TrainingArguments("run", num_train_epochs=3, save_steps=4)
trainer = Trainer(Model(), arguments, train_dataset=loaders.ShardDataset("shards", batch_size=2))
trainer.train(resume_from_checkpoint=bool(glob.glob("run/checkpoint-*")))
"""
SEEKING = textwrap.indent(re.search(r"^def get_resumed_dataloader.*?(?=^```)", PAGE, re.M | re.S)[0], "    ")
ON_THE_SAME_RANKS = SCRIPTS | {"Trainer that seeks": IN_EPOCHS % SEEKING, "Trainer that skips": IN_EPOCHS % ""}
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
        line = [batch["__key__"], batch["start_frame"].tolist(), batch["__filler__"].tolist()]
        with open(f"{os.environ['KILL_AFTER']}-{os.environ['RANK']}.jsonl", "a") as log:
            print(json.dumps(line), file=log)
        return (self.weight * batch["x"]).square().mean()
"""
KILLED_AFTER = 11


def unbroken(dest, rank):
    loader = loaders.Loader(loaders.ShardDataset(dest, batch_size=2, rank=rank, world_size=2))
    assert len(loader) == 7
    return [
        [batch["__key__"], batch["start_frame"].tolist(), batch["__filler__"].tolist()]
        for _ in range(3)
        for batch in loader
    ]


def killed_and_resumed(script, world_size, folder, monkeypatch):
    """Each run's batches, by rank."""
    wds_tools.convert(builders.stream_cache(folder, (9, 20, 7, 12, 14)).source, folder / "shards", val_clips=0)
    (folder / "train.py").write_text(script)
    (folder / "my_model.py").write_text(MODEL)
    monkeypatch.setenv("ACCELERATE_USE_CPU", "true")
    for kill_after, ranks in ((KILLED_AFTER, 2), (-1, world_size)):
        monkeypatch.setenv("KILL_AFTER", str(kill_after))
        with torchrun(ranks, "train.py", folder=folder) as launcher:
            assert (launcher.wait(200) == 0) == (kill_after < 0)
        logs = [(folder / f"{kill_after}-{rank}.jsonl").read_text().splitlines() for rank in range(ranks)]
        yield [list(map(json.loads, lines)) for lines in logs]


@pytest.mark.parametrize("name", ON_THE_SAME_RANKS)
def test_a_killed_script_goes_on_with_the_same_examples_and_draws(tmp_path, monkeypatch, name):
    killed, resumed = killed_and_resumed(ON_THE_SAME_RANKS[name], 2, tmp_path, monkeypatch)
    for rank in range(2):
        want = unbroken(tmp_path / "shards", rank)
        saved_at = len(want) - len(resumed[rank])
        assert killed[rank] == want[:KILLED_AFTER] and resumed[rank] == want[saved_at:]
        assert 7 < saved_at <= KILLED_AFTER


@pytest.mark.parametrize("name", SCRIPTS)
def test_with_buckets_and_on_three_ranks_it_goes_on_with_each_example_once_an_epoch(tmp_path, monkeypatch, name):
    def examples(ranks):
        batches = [batch for step in zip(*ranks, strict=True) for batch in step]
        return [key for keys, _, fillers in batches for key, filler in zip(keys, fillers, strict=True) if not filler]

    script = SCRIPTS[name].replace("batch_size=2", "batch_size=2, bucket=True")
    killed, resumed = killed_and_resumed(script, 3, tmp_path, monkeypatch)
    saved_at = 11 if name == "Accelerate" else 8  # that script counts the steps of each epoch
    seen = examples([batches[:saved_at] for batches in killed]) + examples(resumed)
    everything = sorted(loaders.ShardDataset(tmp_path / "shards").examples()["key"].to_pylist())
    count = len(everything)
    assert [sorted(seen[epoch * count :][:count]) for epoch in range(3)] == [everything] * 3
    assert len(seen) == 3 * count or name == "Hugging Face Trainer"
