"""`as_map` and `fetch` with a list, for trainers that bring their own sampler."""

import builders
import numpy as np
import pytest
import torch
import trainer_caches
import varied_clips
import varied_clips as clips
from judges import in_order, same, same_batches
from torch.utils.data import DataLoader, default_collate

import loaders
import wds_tools

WINDOWS = loaders.Windows(3, pad={"text": 4})
ONE_SHAPE = [("shape", "=", 1)]


@pytest.fixture(scope="module")
def dest(tmp_path_factory):
    return clips.write(tmp_path_factory.mktemp("map") / "clips", 24, span=3)


def without_meta(batch):
    return {name: value for name, value in batch.items() if name != "meta"}


@pytest.mark.parametrize("workers", [0, 2])
def test_a_stock_loader_collates_the_very_batches_of_each_epoch(dest, workers):
    dataset = loaders.ShardDataset(dest, WINDOWS, where=ONE_SHAPE, batch_size=3, shuffle=False)
    examples = dataset.as_map()
    stock = DataLoader(examples, batch_size=3, num_workers=workers, persistent_workers=bool(workers))
    starts = set()
    for epoch, told in enumerate((dataset, dataset, examples)):
        told.set_epoch(epoch)
        batches = list(stock)
        same_batches(batches, map(without_meta, dataset))
        starts.add(str([batch["start"] for batch in batches]))
    assert len(starts) == 3


def test_items_are_the_rows_of_examples_on_every_rank_and_are_not_packed(dest):
    recipe = loaders.Windows(3, stride=3, random_start=False, patch=(1, 2, 2))
    dataset = loaders.ShardDataset(dest, recipe, batch_size=9, pack=True, max_tokens=99, rank=1, world_size=2)
    examples = dataset.as_map()
    assert [item["__key__"] for item in examples] == dataset.examples()["key"].to_pylist()
    item = examples[np.int64(-1)]
    same(item["video"], clips.video(23)[:, int(item["start"]) :][:, :3])
    assert item["clip"] == "23" and "cu_seqlens" not in item and not item["__filler__"]
    with pytest.raises(IndexError, match=f"{len(examples)} examples"):
        examples[len(examples)]
    with pytest.raises(ValueError, match="WeightedRandomSampler"):
        loaders.ShardDataset(dest, weights="weight").as_map()
    with pytest.raises(ValueError, match="stages"):
        dataset.map(dict).as_map()


def test_the_items_of_every_layout_collate(tmp_path):
    sources = builders.every_layout(tmp_path)
    for name in ("musubi", "sd_scripts", "ltx"):
        getattr(trainer_caches, name)(tmp_path / name)
        sources[name] = tmp_path / name, {}
    for layout, (source, options) in sources.items():
        wds_tools.convert(source, tmp_path / f"{layout}.out", workers=1, **options)
        batch = in_order(tmp_path / f"{layout}.out")[0]
        examples = loaders.ShardDataset(tmp_path / f"{layout}.out").as_map()
        examples.set_epoch(0)
        item = examples[0]
        assert {name for name, value in batch.items() if isinstance(value, torch.Tensor)} <= item.keys()
        for name, value in default_collate([item]).items():
            has_an_item_each = isinstance(batch[name], list) and not isinstance(value, list)
            same(default_collate(batch[name]) if has_an_item_each else batch[name], value)


def test_a_single_file_stays_as_it_was(tmp_path):
    content = {"latents": torch.ones(1, 2), "sizes": [3]}
    trainer_caches.save_torch(tmp_path / "cache/0.pth", content)
    wds_tools.convert(tmp_path / "cache", tmp_path / "out", workers=1)
    item = loaders.ShardDataset(tmp_path / "out", loaders.Collated(single=True)).as_map()[0]
    same(item["inputs"], content)
    assert item["clip"] == "0"


@pytest.mark.parametrize("form", [list, tuple, np.array, torch.tensor])
def test_fetch_takes_ids_in_any_order_and_with_repeats(dest, form):
    dataset = loaders.ShardDataset(dest, WINDOWS)
    dataset.set_epoch(3)
    batch = dataset.fetch(form([7, 1, 7, 22]))
    assert batch["clip"] == ["7", "1", "7", "22"]
    for name in ("video", "text", "text_mask", "start", "__filler__"):
        same(batch[name], torch.cat([dataset.fetch(clip)[name] for clip in batch["clip"]]))


def test_fetch_takes_keys_and_draws_and_packs_as_its_dataset_does(dest):
    windows = loaders.ShardDataset(
        dest, loaders.Windows(2, stride=2, random_start=False, pad={"text": 4}), bucket=True, batch_size=5
    )
    packs = loaders.ShardDataset(dest, loaders.Windows(patch=(1, 2, 2)), batch_size=9, pack=True, max_tokens=99)
    for batch in windows:
        same_batches([windows.fetch(batch["__key__"])], [batch])
    for batch in packs:
        fetched = packs.fetch(batch["clip"])
        same(fetched["cu_seqlens"], batch["cu_seqlens"])
        clips.assert_right_bytes(fetched)
    dataset = loaders.ShardDataset(dest, WINDOWS)
    assert dataset.fetch([1, 4], start=1)["video"][:, 0, 0, 0, 0].tolist() == [101, 401]
    for wanted, complaint in (
        ([], "at least one"),
        ([1, "nobody"], "no clip or key 'nobody'"),
        ([0, 1], "bucket=True"),
    ):
        with pytest.raises(ValueError, match=complaint):
            dataset.fetch(wanted)


@pytest.mark.parametrize("batches", [False, True])
@pytest.mark.parametrize("workers", [0, 1])
def test_until_an_epoch_is_set_draws_come_from_torchs_generator(dest, batches, workers):
    items = loaders.ShardDataset(dest, WINDOWS, where=ONE_SHAPE).as_map(batches=batches)
    stock = DataLoader(items, num_workers=workers)

    def starts(seed):
        torch.manual_seed(seed)
        return [int(batch["start"]) for batch in stock]

    assert starts(0) == starts(0) != starts(1)


def test_items_that_are_batches_are_those_of_a_single_rank(dest):
    def make(**ranks):
        return loaders.ShardDataset(dest, WINDOWS, batch_size=3, bucket=True, weights="weight", **ranks)

    items, alone = make(rank=1, world_size=4).as_map(batches=True), make()
    for epoch in (2, 5):
        items.set_epoch(epoch)
        alone.set_epoch(epoch)
        same_batches([items[number] for number in range(len(items))], alone)


@pytest.mark.integration
def test_accelerate_counts_on_from_the_epoch_that_was_set(tmp_path):
    from accelerate.data_loader import DataLoaderShard

    batches = loaders.ShardDataset(varied_clips.write(tmp_path / "d"), loaders.Windows(3), bucket=True).as_map(
        batches=True
    )

    def drawn(items):
        return [(batch["clip"], batch["start"].tolist()) for batch in items]

    epochs = []
    for epoch in (5, 6, 2):
        batches.set_epoch(epoch)
        epochs.append(drawn(batches[number] for number in range(len(batches))))
    prepared = DataLoaderShard(batches, collate_fn=lambda items: items[0])
    batches.set_epoch(5)
    assert [drawn(prepared), drawn(prepared)] == epochs[:2]
    prepared.set_epoch(2)
    assert drawn(prepared) == epochs[2]
