"""`skip_bad`: damage is named and replaced, ranks stay in step, and an outage is never taken for damage."""

import os
import re
import warnings

import builders
import pytest
import varied_clips as clips
import webdataset as wds
from judges import convert, same_batches
from stand_in import LateLink

import loaders
import wds_tools
from benchmarks.servers import s3_client
from loaders.delivery import device
from wds_tools.errors import StoreError

WINDOWS = loaders.Windows(3, pad={"text": 4})
DAMAGED = [3, 4, 17, 30]


@pytest.fixture(scope="module")
def whole(tmp_path_factory):
    return clips.write(tmp_path_factory.mktemp("skip") / "whole", 36)


@pytest.fixture(scope="module")
def damaged(whole):
    return clips.damaged_copy(whole, whole.with_name("damaged"), DAMAGED)


def dataset(dest, skip_bad=4, recipe=WINDOWS, **options):
    return loaders.ShardDataset(dest, recipe, skip_bad=skip_bad, **{"batch_size": 4, "bucket": True} | options)


def with_skipped(batches):
    """The batches, and the clips that warnings named."""
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        batches = list(batches)
    found = (re.match(r"Skipped (\d+)__.*\.tar", str(warning.message)) for warning in caught)
    return batches, [int(each[1]) for each in found if each]


@pytest.mark.parametrize("batch_size", [1, 4])
@pytest.mark.parametrize("way", ["here", "workers", "a device", "stages and a collate function"])
def test_a_loader_names_each_damaged_example_and_keeps_every_batchs_shape(whole, damaged, monkeypatch, way, batch_size):
    monkeypatch.setitem(device.LINKS, "cpu", LateLink)
    source, options = dataset(damaged, batch_size=batch_size), {"num_workers": 0 if way == "here" else 2}
    if way == "a device":
        options["device"] = "cpu"
    elif way.startswith("stages"):
        source, options["collate_fn"] = source.map(dict), dict
    loader = loaders.Loader(source, **options)
    for epoch in range(2):
        batches, skipped = with_skipped(loader)
        sound = dataset(whole, batch_size=batch_size)
        sound.set_epoch(epoch)
        assert skipped == [number for number in clips.real_numbers(sound) if number in DAMAGED]
        sound.set_epoch(epoch)
        for got, want in zip(batches, sound, strict=True):
            assert got["video"].shape == want["video"].shape and not set(clips.numbers(got)) & set(DAMAGED)
            assert got["__filler__"].tolist() == [number in DAMAGED for number in clips.numbers(want)]
            clips.assert_right_bytes(got)
    again = dataset(damaged, batch_size=batch_size)
    again.set_epoch(1)
    same_batches(with_skipped(again)[0], batches)


@pytest.mark.filterwarnings("ignore:Skipped")
@pytest.mark.parametrize("workers", [0, 3])
def test_the_limit_is_for_a_rank_however_many_workers_it_has(damaged, workers):
    def make(skip_bad):
        return dataset(damaged, skip_bad, batch_size=1, bucket=False, shuffle=False)

    delivered = []
    with pytest.raises(wds_tools.DataError, match=r"30__.* number 4 of rank 0 in epoch 0, and skip_bad=3"):
        delivered.extend(loaders.Loader(make(3), num_workers=workers))
    assert len(delivered) == 30
    with pytest.raises(wds_tools.DataError, match="skip_bad=3"):
        list(wds.WebLoader(make(3), batch_size=None, num_workers=workers))
    enough = make(4)
    for epoch in (0, 1, 1):
        enough.set_epoch(epoch)
        assert len(list(wds.WebLoader(enough, batch_size=None, num_workers=workers))) == 36


@pytest.mark.filterwarnings("ignore:Skipped")
def test_each_rank_and_each_dataset_of_a_mix_has_its_own_limit(whole, damaged):
    options = {"batch_size": 1, "bucket": False, "shuffle": False, "world_size": 2}
    ranks = [loaders.Loader(dataset(damaged, 2, rank=rank, **options)) for rank in range(2)]
    steps = list(zip(*ranks, strict=True))
    assert len(steps) == 18 and sorted(clips.real_numbers(sum(steps, ()))) == sorted(set(range(36)) - set(DAMAGED))

    inner = loaders.Mix([dataset(whole, 0), dataset(damaged)], [1, 1], steps=5)
    batches, skipped = with_skipped(loaders.Loader(loaders.Mix([dataset(whole, 0), inner], [1, 2], steps=54)))
    assert sorted(skipped) == sorted(2 * DAMAGED) and all(
        batch["__source__"].all() for batch in batches if batch["__filler__"].any()
    )
    with pytest.raises(wds_tools.DataError, match="checksum"):
        list(loaders.Mix([dataset(whole), dataset(damaged, 0)], [1, 1], steps=18))


def test_a_mended_pack_stays_within_its_budget(damaged):
    recipe = loaders.Windows(patch=(1, 2, 2))
    for seed in range(6):
        packs = dataset(damaged, 4, recipe, batch_size=64, bucket=False, pack=True, max_tokens=60, seed=seed)
        batches, skipped = with_skipped(packs)
        assert sorted(clips.real_numbers(batches) + skipped) == list(range(36))
        for batch in batches:
            counts = list(map(clips.tokens, clips.numbers(batch)))
            assert batch["cu_seqlens"].diff().tolist() == counts and sum(counts) <= 60


def test_a_bucket_without_a_good_example_borrows_one_and_a_dataset_without_one_raises(damaged):
    batches, skipped = with_skipped(dataset(damaged, where=[("number", "in", [3, 30, 1])]))
    assert sorted(skipped) == [3, 30] and [clips.numbers(batch) for batch in batches] == [[1], [1]]
    with pytest.raises(wds_tools.DataError, match="so is each example tried instead"):
        list(dataset(damaged, where=[("number", "in", DAMAGED)]))


def test_a_member_that_cannot_be_decoded_is_damage_but_a_missing_library_is_not(tmp_path):
    class Decoded:
        def __init__(self, error):
            self.error = error

        def examples(self, index, clips):
            return loaders.Examples(clips)

        def plan(self, index, examples, draw):
            return {"size": loaders.Field(index.table, examples.clip, "audio", decode=self.decode)}

        def decode(self, data, extension):
            if bytes(data) == vars(self).setdefault("first", bytes(data)):
                raise self.error
            return len(data)

    dest = convert(builders.audio(tmp_path))
    with pytest.warns(UserWarning, match="Skipped .* cannot be decoded .* truncated"):
        batches = list(loaders.ShardDataset(dest, Decoded(OSError("truncated")), batch_size=2, skip_bad=9))
    assert any(batch["__filler__"].any() for batch in batches)
    for error in (ImportError("no codec"), OSError(5, "Input/output error")):
        with pytest.raises(wds_tools.DataError, match=str(error.args[-1])):
            list(loaders.ShardDataset(dest, Decoded(error), batch_size=2, skip_bad=9))


def test_a_missing_shard_is_never_skipped(tmp_path):
    dest = clips.write(tmp_path / "clips", 12, shard_size="10kB")
    os.remove(sorted(dest.glob("train/*.tar"))[1])
    with pytest.raises(StoreError):
        list(dataset(dest, 100))


def test_damage_in_a_store_is_skipped_and_a_refusal_is_not(whole, damaged, bucket, proxy):
    client = s3_client(proxy.url)
    for path in (path for path in damaged.rglob("*") if path.is_file()):
        client.put_object(Bucket=bucket[5:], Key=str(path.relative_to(damaged)), Body=path.read_bytes())
    remote = dataset(bucket, 100)
    batches, skipped = with_skipped(remote)
    assert sorted(skipped) == DAMAGED
    same_batches(batches, with_skipped(dataset(damaged))[0])
    proxy.choose = lambda method, path: 403 if path.endswith(".tar") else None
    remote.set_epoch(1)
    with warnings.catch_warnings(), pytest.raises(StoreError):
        warnings.simplefilter("error")
        list(remote)
