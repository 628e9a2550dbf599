"""Released runs, on every rank and from the middle: each option of a Field, each order, and each kind of state.

tests/frozen/runs-1 was written by the first release. Never change it.
"""

import hashlib
import json
import sys
from dataclasses import dataclass, field
from itertools import islice

import builders
import numpy as np
import pytest
import torch
from judges import REPOSITORY
from test_frozen import digest
from torchdata.stateful_dataloader import StatefulDataLoader

import loaders
import wds_tools

ROOT = REPOSITORY / "tests/frozen/runs-1"
CLIPS = 19


@dataclass(frozen=True)
class EveryOption:
    """Its private field is part of a released state's text."""

    scale: object = None
    _note: str = field(default="")

    def examples(self, index, clips):
        return loaders.Examples(clips[index.table.steps(clips) > 2])

    def plan(self, index, examples, draw):
        table, clips, prompts = index.table, examples.clip, index.shared("prompts")
        start = draw.below("start", table.steps(clips) - 2)
        window, frame = {"start": start, "stop": start + 3}, {2: None, 3: 3}
        blank, prompt = draw.uniform("blank") < 0.3, table.values("prompt", clips)
        return {
            "video": loaders.Field(table, clips, "video", **window, pad_to=frame, pad_value=-2, length="height"),
            "wide": loaders.Field(table, clips, "video", pad_to={1: 5, **frame}, dtype=torch.float32, mask="steps"),
            "actions": loaders.Field(table, clips, "actions", **window, pad_to={0: None}, dtype=torch.float64),
            "rest": loaders.Field(table, clips, "actions", start=2, pad_to={0: None}, pad_value=7, length="items"),
            "extra": loaders.Field(table, clips, "label", dtype=torch.int16),
            "emb": loaders.Field(prompts, prompt, "emb", pad_to={0: 4}, blank=blank, dtype=torch.float32, mask="real"),
            "start": start,
        }


def of(recipe=None, **options):
    return lambda **ranks: loaders.ShardDataset(ROOT / "clips", recipe, **{"seed": 5, **options}, **ranks)


def mix_of(makers, weights, steps):
    return lambda **ranks: loaders.Mix([make(**ranks) for make in makers], weights, steps=steps, seed=2)


OWN = of(EveryOption(np.arange(3), "private"), batch_size=3)
BUCKETS = of(loaders.Windows(4, pad_value=1), batch_size=2, bucket=True)
RUNS = {
    "own recipe": OWN,
    "buckets": BUCKETS,
    "every window": of(loaders.Windows(3, stride=2, random_start=False), batch_size=2, bucket=True, drop_last=True),
    "token budget": of(loaders.Windows(), batch_size=4, bucket=True, max_tokens=16),
    "in order": of(loaders.Windows(2), shuffle=False, where=[("clip", "not in", np.array(["c1", "c7"]))]),
    "a column named steps": of(loaders.Windows(2), where=[("steps", "=", 50)]),
    "mix of a mix": mix_of([mix_of([OWN, BUCKETS], [1, 2], 4), OWN], [3, 1], 11),
}


def summary(batches):
    """A hash for each key, over all the batches."""
    hashes = {}
    for batch in batches:
        for name, value in batch.items():
            hashes.setdefault(name, hashlib.sha256()).update(digest(value).encode())
    return {name: each.hexdigest()[:10] for name, each in hashes.items()}


def ranks_of(make, world_size):
    return [loaders.Loader(make(rank=rank, world_size=world_size)) for rank in range(world_size)]


def two_epochs(ranks):
    return summary(batch for loader in ranks for _ in range(2) for batch in loader)


def stateful(workers):
    dataset = OWN(rank=0, world_size=1)
    dataset.set_epoch(2)
    return StatefulDataLoader(dataset, batch_size=None, num_workers=workers)


def assert_holds(got, want):
    """A later release may add keys to a batch."""
    assert want and {name: got[name] for name in want} == want


@pytest.fixture(scope="module")
def expected():
    return json.loads((ROOT / "expected.json").read_text())


@pytest.mark.filterwarnings("ignore:where names")
@pytest.mark.parametrize("world_size", [1, 3])
@pytest.mark.parametrize("name", RUNS)
def test_a_released_run_gives_the_same_batches_and_resumes(expected, name, world_size):
    want = expected[f"{name} on {world_size}"]
    if name != "mix of a mix":  # the dataset that stands in it twice had one order, which was wrong
        assert_holds(two_epochs(ranks_of(RUNS[name], world_size)), want["batches"])
    resumed = ranks_of(RUNS[name], world_size)
    for loader in resumed:
        loader.load_state_dict(want["state"])
    assert_holds(two_epochs(resumed), want["resumed"])


@pytest.mark.parametrize("workers", [0, 2])
def test_a_released_state_of_torchdata_resumes(expected, workers):
    want, loader = expected[f"torchdata with {workers}"], stateful(workers)
    loader.load_state_dict(torch.load(ROOT / f"torchdata-{workers}.pt", weights_only=True))
    assert_holds(summary(loader), want)


def test_a_released_state_is_still_compared_by_its_text(expected):
    loader = loaders.Loader(of(EveryOption(np.arange(4), "private"), batch_size=3)())
    with pytest.raises(ValueError, match=r"recipe is EveryOption\(scale=\[0 1 2\]"):
        loader.load_state_dict(expected["own recipe on 1"]["state"])


def freeze():
    with wds_tools.DatasetWriter(ROOT / "clips", time_axis={"video": 1, "actions": "0:causal2"}, span=4) as writer:
        for row in range(4):
            writer.share("prompts", {"emb": builders.noise(row, 2 + row, 3, dtype=torch.bfloat16)})
        for i in range(CLIPS):
            steps = 2 + i * 5 % 9
            video = builders.noise(i, 2, steps, 2 + i % 2, 2 + i % 2 * 2, dtype=torch.float16)
            tensors = {"video": video, "actions": builders.noise(-i, 2 * steps - 1, 2), "label": torch.tensor(i)}
            writer.write(f"c{i}", tensors, {"prompt": i % 4, "steps": 50 if i % 3 else 4})
    results = {}
    for name, make in RUNS.items():
        for world_size in (1, 3):
            stopped = ranks_of(make, world_size)[0]
            stopped.set_epoch(4)
            list(islice(stopped, 2))
            resumed = ranks_of(make, world_size)
            for loader in resumed:
                loader.load_state_dict(stopped.state_dict())
            results[f"{name} on {world_size}"] = {
                "batches": two_epochs(ranks_of(make, world_size)),
                "state": stopped.state_dict(),
                "resumed": two_epochs(resumed),
            }
    for workers in (0, 2):
        batches = iter(loader := stateful(workers))
        list(islice(batches, 3))
        torch.save(loader.state_dict(), ROOT / f"torchdata-{workers}.pt")
        results[f"torchdata with {workers}"] = summary(batches)
    (ROOT / "expected.json").write_text(json.dumps(results, indent=1) + "\n")


if __name__ == "__main__":
    sys.exit(freeze())
