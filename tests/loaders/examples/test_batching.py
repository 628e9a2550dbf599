"""Packing, a batch size for each bucket, and weights."""

from collections import Counter
from itertools import islice

import builders
import numpy as np
import orders
import pytest
import torch
import varied_clips
import varied_clips as clips
from judges import convert, keys, same, same_batches
from stand_in import LateLink

import loaders
import wds_tools
from loaders.delivery import device

PATCHED = loaders.Windows(patch=(1, 2, 2))


@pytest.fixture(scope="module")
def dest(tmp_path_factory):
    return clips.write(tmp_path_factory.mktemp("batching") / "clips", span=3)


def packed(dest, recipe=PATCHED, **options):
    return loaders.ShardDataset(dest, recipe, **{"batch_size": 64, "max_tokens": 150, "pack": True} | options)


def buffers_of(tensors):
    return {tensor.untyped_storage().data_ptr() for tensor in tensors}


@pytest.mark.parametrize("way", ["here", "a worker", "a device", "a worker and a device"])
def test_a_packed_batch_is_views_of_one_buffer_without_padding(dest, monkeypatch, way):
    monkeypatch.setitem(device.LINKS, "cpu", LateLink)
    loader = loaders.Loader(packed(dest), num_workers=int("worker" in way), device="cpu" if "device" in way else None)
    batches = list(loader)
    assert sorted(clips.real_numbers(batches)) == list(range(60))
    for batch in batches:
        counts = [clips.tokens(number) for number in clips.numbers(batch)]
        same(batch["cu_seqlens"], torch.tensor([0, *np.cumsum(counts)], dtype=torch.int32))
        assert type(batch["max_seqlen"]) is int and batch["max_seqlen"] == max(counts) and sum(counts) <= 150
        for name, source in (("video", clips.video), ("text", clips.text)):
            assert len(buffers_of(batch[name])) == 1
            assert batch[name][0].untyped_storage().nbytes() <= sum(each.nbytes for each in batch[name]) + 64
            for got, number in zip(batch[name], clips.numbers(batch), strict=True):
                same(got, source(number))


def test_packing_counts_the_window_and_still_cuts_and_drops_text(dest):
    recipe = loaders.Windows(6, pad={"text": 2}, dropout={"text": 0.5}, patch=(1, 2, 2))
    batches = list(packed(dest, recipe))
    for batch in batches:
        assert batch["cu_seqlens"].diff().tolist() == [each[0].numel() // 4 for each in batch["video"]]
        for place, number in enumerate(clips.numbers(batch)):
            start, is_kept = int(batch["start"][place]), not batch["text_dropped"][place]
            same(batch["video"][place], clips.video(number)[:, start : start + 6])
            same(batch["text"][place], clips.text(number)[:2] * is_kept)
            assert batch["text_mask"][place].tolist() == [is_kept] * len(batch["text"][place])
    assert 15 < sum(int(batch["text_dropped"].sum()) for batch in batches) < 45


def test_rows_and_audio_pack_too(tmp_path):
    made = builders.rows(
        tmp_path / "rows", 12, change=lambda i: {"vae_latent": torch.full((2, 1 + i % 3, 4, 2), i + 1.0)}
    )
    rows = list(packed(convert(made), loaders.TensorRows(patch=(1, 2, 2)), max_tokens=12))
    assert sorted(int(each.max()) for batch in rows for each in batch["vae_latent"]) == list(range(1, 13))
    for batch in rows:
        assert batch["cu_seqlens"].diff().tolist() == [each[0].numel() // 4 for each in batch["vae_latent"]]

    speech = convert(builders.audio(tmp_path / "audio"))
    alone = {batch["clip"][0]: batch for batch in loaders.ShardDataset(speech)}
    tokens = {clip: int(packed(speech, None, max_tokens=999).fetch(clip)["max_seqlen"]) for clip in alone}
    batches = list(packed(speech, None, max_tokens=3 * max(tokens.values())))
    assert len(batches) < len(alone) == len(keys(batches))
    for batch in batches:
        assert batch["cu_seqlens"].diff().tolist() == [tokens[clip] for clip in batch["clip"]]
        for name in ("audio_tokens", "text_tokens"):
            same(batch[name], [alone[clip][name][0] for clip in batch["clip"]])


@pytest.mark.parametrize(
    "lengths",
    [
        lambda random: random.integers(50, 4000, 20_000),
        lambda random: random.lognormal(7, 0.8, 20_000).clip(1, 16_000).astype(int),
        lambda random: random.choice([1560, 4680, 7800, 390], 20_000),
    ],
    ids=["uniform", "a long tail", "four sizes"],
)
def test_packs_are_at_least_95_percent_full_and_new_each_epoch(lengths):
    lengths = lengths(np.random.default_rng(0))
    order = orders.packed(lengths, 16_000, 512, 0, world_size=1)
    count = order.steps.left(0)
    first, second = ([each.numbers for each in orders.batches(order, epoch=epoch)] for epoch in (0, 1))
    assert sorted(np.concatenate(first)) == list(range(len(lengths)))
    assert max(lengths[pack].sum() for pack in first) <= 16_000 and lengths.sum() / (count * 16_000) >= 0.95
    several = [{frozenset(pack) for pack in epoch if len(pack) > 1} for epoch in (first, second)]
    assert len(several[0] & several[1]) < count / 50


def test_a_packed_run_resumes_on_any_ranks_and_batch_size_caps_the_count(dest):
    stopped = loaders.Loader(packed(dest, batch_size=4))
    batches = list(islice(stopped, 5))
    ranks = [loaders.Loader(packed(dest, batch_size=4, rank=rank, world_size=3)) for rank in range(3)]
    for loader in ranks:
        loader.load_state_dict(clips.saved(stopped))
    batches += [batch for step in zip(*ranks, strict=True) for batch in step]
    assert clips.real_numbers(batches) == clips.real_numbers(packed(dest, batch_size=4))
    assert max(len(batch["clip"]) for batch in batches) == 4


def test_an_example_over_the_budget_is_named_and_goes_alone(dest):
    with pytest.warns(UserWarning, match=r"too small for 6 examples.*Clip \d+ has 40 tokens"):
        dataset = packed(dest, max_tokens=35)
    batches = list(dataset)
    assert sorted(clips.real_numbers(batches)) == list(range(60))
    assert all(len(batch["clip"]) == 1 for batch in batches if batch["cu_seqlens"][-1] > 35)


@pytest.mark.parametrize(
    "options, complaint",
    [
        ({"pack": True}, "needs max_tokens"),
        ({"pack": True, "max_tokens": 99, "bucket": True}, "bucket=True"),
        ({"pack": True, "max_tokens": 99, "even": True}, "even=True"),
        ({"weights": "wieght"}, "no column of numbers.*weight"),
        ({"weights": [1, 2]}, "must name a metadata column"),
        ({"batch_size": len}, "needs bucket=True"),
        ({"batch_size": lambda shape: 0, "bucket": True}, r"batch_size\(\(2, \d+, \d, \d\)\) must be a whole number"),
        ({"skip_bad": True}, "skip_bad must be a whole number"),
    ],
)
def test_what_cannot_keep_the_promises_is_refused_when_the_dataset_is_made(dest, options, complaint):
    with pytest.raises(ValueError, match=complaint):
        loaders.ShardDataset(dest, **{"batch_size": 4} | options)


def test_a_batch_size_function_is_asked_once_about_each_shape_that_a_batch_will_have(dest):
    asked = []

    def size_of(shape):
        asked.append(shape)
        return 40 // (shape[2] * shape[3])

    dataset = loaders.ShardDataset(dest, loaders.Windows(3, tensors=["video"]), bucket=True, batch_size=size_of)
    assert sorted(asked) == [(2, 3, *size) for size in clips.SIZES] and {type(each) for each in asked[0]} == {int}
    shapes = Counter(tuple(batch["video"].shape) for batch in dataset)
    assert shapes == {(10, 2, 3, 2, 2): 2, (5, 2, 3, 2, 4): 4, (2, 2, 3, 4, 4): 10}
    dataset.set_epoch(0)
    spawned = list(loaders.Loader(dataset, num_workers=1, multiprocessing_context="spawn"))
    dataset.set_epoch(0)
    same_batches(spawned, dataset)
    assert len(asked) == 3


def test_a_batch_size_function_with_the_same_global_batches_goes_on_with_the_same_steps(dest):
    def loader(size_of, **ranks):
        recipe = loaders.Windows(3, tensors=["video"])
        return loaders.Loader(loaders.ShardDataset(dest, recipe, bucket=True, batch_size=size_of, **ranks))

    stopped = loader(lambda shape: 2 * shape[-1])
    rest = list(loader(lambda shape: 2 * shape[-1]))[3:]
    list(islice(stopped, 3))
    ranks = [loader(lambda shape: shape[-1], rank=rank, world_size=2) for rank in range(2)]
    for each in ranks:
        each.load_state_dict(clips.saved(stopped))
    assert keys(batch for step in zip(*ranks, strict=True) for batch in step) == keys(rest)


def test_an_example_comes_as_often_as_its_weight_on_average_with_a_key_and_draws_of_its_own(dest):
    dataset = loaders.ShardDataset(dest, loaders.Windows(1, tensors=["video"]), weights="weight")
    total, draws_differ = Counter(), []
    for epoch in range(40):
        dataset.set_epoch(epoch)
        batches = list(dataset)
        assert len(batches) == len(dataset) == dataset.num_examples == len(set(keys(batches))) == 63
        total.update(clips.real_numbers(batches))
        draws_differ.append(len({int(batch["start"]) for batch in batches if batch["clip"] == ["23"]}) > 1)
    for weight in clips.WEIGHTS:
        counts = [total[number] / 40 for number in range(60) if clips.weight(number) == weight]
        assert np.mean(counts) == pytest.approx(weight, abs=0.1) and counts == pytest.approx([weight] * 12, abs=0.3)
    assert sum(draws_differ) > 30
    for batch in batches:
        same_batches([dataset.fetch(batch["__key__"][0])], [batch])


def test_weights_come_from_an_added_column_and_bad_ones_name_their_clip(tmp_path):
    dest = clips.write(tmp_path / "clips", 4)
    with wds_tools.edit(dest) as change:
        columns = {"times": [3, 0, 1, 2], "gaps": [1, 1, None, 1], "minus": [1, -1, 1, 1], "tiny": [0.01] * 4}
        change.add_columns({"clip": list("0123"), **columns})
    assert Counter(clips.real_numbers(loaders.ShardDataset(dest, weights="times"))) == {0: 3, 2: 1, 3: 2}
    for column, complaint in (("gaps", "clip 2 has None"), ("minus", "clip 1 has -1"), ("tiny", "round to 0")):
        with pytest.raises(ValueError, match=complaint):
            len(loaders.ShardDataset(dest, weights=column))
    assert len(loaders.ShardDataset(dest, weights="gaps", where=[("gaps", ">", 0)])) == 3


@pytest.mark.parametrize(
    "options", [{"bucket": True}, {"bucket": True, "max_tokens": 60}, {"pack": True, "max_tokens": 60}]
)
def test_a_weight_holds_on_average_in_small_groups_and_every_epoch_is_as_long(dest, options):
    recipe = loaders.Windows(patch=(1, 2, 2))
    loader = loaders.Loader(loaders.ShardDataset(dest, recipe, batch_size=4, weights="weight", **options))
    length, total = len(loader), Counter()
    for _ in range(60):
        batches = list(loader)
        assert len(batches) == length and len(set(keys(batches))) == len(keys(batches))
        total.update(clips.real_numbers(batches))
    assert [total[number] / 60 for number in range(60)] == pytest.approx(list(map(clips.weight, range(60))), abs=0.22)


@pytest.mark.parametrize("pack", [False, True])
def test_count_adds_the_lengths_of_further_tensors_to_the_tokens(dest, pack):
    recipe = loaders.Windows(patch=(1, 2, 2), pad={"text": 3}, reference="first", count=["text", "reference"])
    dataset = loaders.ShardDataset(dest, recipe, batch_size=9, max_tokens=100, pack=pack, bucket=not pack)
    for batch in dataset:
        parts = zip(batch["video"], batch["reference"], batch["text"], strict=True)
        tokens = [(video[0].numel() + reference[0].numel()) // 4 + len(text) for video, reference, text in parts]
        assert sum(tokens) <= 100
        assert not pack or batch["cu_seqlens"].diff().tolist() == tokens
    with pytest.raises(ValueError, match="count names 'txet'"):
        loaders.ShardDataset(dest, loaders.Windows(count=["txet"]))


def test_drop_last_tells_of_shapes_that_would_never_come(tmp_path):
    dest = varied_clips.write(tmp_path / "d", 10)  # with 4, 3 and 3 clips of a shape
    recipe = loaders.Windows(3, pad={"text": 4})
    with pytest.warns(UserWarning, match="no epoch has 6 examples"):
        assert (
            len(loaders.ShardDataset(dest, recipe, batch_size=2, bucket=True, drop_last=True, rank=0, world_size=2))
            == 1
        )
