"""Batches that are planned together are those that each would be if it were planned by itself."""

import builders
import pytest
import torch
import trainer_caches
import varied_clips
from judges import same_batches

import loaders
import wds_tools
from loaders import bursts

GROUPINGS = [
    {"batch_size": 3, "bucket": True},
    {"batch_size": 4, "bucket": True, "max_tokens": 40, "weights": "weight"},
    {"batch_size": 5, "pack": True, "max_tokens": 60},
    {"batch_size": 2, "bucket": True, "rank": 1, "world_size": 3, "even": True},
]


@pytest.fixture
def together(monkeypatch):
    """How many batches each burst has planned in one pass."""
    counts, plan_batches = [], bursts.plan_batches

    def counting(*arguments, **options):
        plans = plan_batches(*arguments, **options)
        counts.append(len(plans))
        return plans

    monkeypatch.setattr(bursts, "plan_batches", counting)
    return counts


def one_by_one(make, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(bursts, "_MOST_STEPS", 1)
        return list(make())


@pytest.mark.parametrize("options", GROUPINGS, ids=str)
@pytest.mark.parametrize("length", [None, 5])
def test_windows(tmp_path, monkeypatch, together, options, length):
    dest = varied_clips.write(tmp_path / "d", span=3, shard_size=9000)
    recipe = loaders.Windows(
        length, pad_value=-1, pad={"text": None}, dropout={"text": 0.3}, reference="random", patch=(1, 2, 2)
    )
    want = one_by_one(lambda: loaders.ShardDataset(dest, recipe, **options), monkeypatch)
    assert not together
    same_batches(loaders.ShardDataset(dest, recipe, **options), want)
    assert sum(together) >= len(want) - 2


@pytest.mark.parametrize("layout", ["stream-cache", "arrow-rows", "latent-table", "teacher-latents", "musubi"])
def test_the_recipe_of_each_layout(tmp_path, monkeypatch, together, layout):
    sources = builders.every_layout(tmp_path) | {"musubi": (tmp_path / "m", {})}
    trainer_caches.musubi(tmp_path / "m", stems=("a", "b", "c"))
    source, options = sources[layout]
    wds_tools.convert(source, tmp_path / "out", workers=1, **options)

    def make():
        return loaders.Mix([loaders.ShardDataset(tmp_path / "out", bucket=True)] * 2, [1, 1], steps=30)

    same_batches(make(), one_by_one(make, monkeypatch))
    assert together


def test_a_tensor_that_only_some_batches_have_is_in_only_those(tmp_path):
    with wds_tools.DatasetWriter(tmp_path / "d") as writer:
        for number in range(20):
            writer.write(number, {"x": torch.ones(2)} | ({"y": torch.ones(1)} if number % 2 else {}))
    batches = list(loaders.ShardDataset(tmp_path / "d", shuffle=False))
    assert ["y" in batch for batch in batches] == [False, True] * 10


def test_a_batch_that_cannot_be_planned_raises_after_those_before_it(tmp_path):
    with wds_tools.DatasetWriter(tmp_path / "d") as writer:
        for number in range(20):
            writer.write(number, {"x": torch.ones(3 if number == 11 else 2)})
    batches = iter(loaders.ShardDataset(tmp_path / "d", shuffle=False, batch_size=2))
    assert [next(batches)["clip"][0] for _ in range(5)] == ["0", "2", "4", "6", "8"]
    with pytest.raises(ValueError, match="clip 11"):
        next(batches)


def test_a_subclass_with_a_plan_of_its_own_is_given_one_batch_at_a_time(tmp_path):
    class Counting(loaders.Windows):
        def plan(self, index, examples, draw):
            return super().plan(index, examples, draw) | {"count": len(examples)}

    dataset = loaders.ShardDataset(varied_clips.write(tmp_path / "d"), Counting(tensors=["video"]), bucket=True)
    assert {batch["count"] for batch in dataset} == {1}
