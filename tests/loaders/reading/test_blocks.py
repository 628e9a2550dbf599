"""`shuffle="blocks"`: what it fetches, and from where. test_promises.py holds it to what every order promises."""

import gc
import math
import os
import pickle
import shutil
import warnings
from collections import Counter
from itertools import islice

import numpy as np
import orders
import pytest
import torch
import webdataset as wds
from hypothesis import given
from hypothesis import strategies as st
from judges import flip_tensor, run, upload

import loaders
import wds_tools
from loaders.delivery.prefetch import limits_for
from loaders.examples import blocks
from loaders.order.lanes import make_lanes

COUNT = 1400
MIB = 1 << 20


def write(dest, name="x", count=COUNT):
    with wds_tools.DatasetWriter(dest, shard_size="9MB") as writer:
        for number in range(count):
            writer.write(number, {name: np.full(4096, number, np.float32)}, {"number": number})
    return dest


@pytest.fixture(scope="module")
def small(tmp_path_factory):
    return write(tmp_path_factory.mktemp("blocks") / "small")


@pytest.fixture
def remote(small, bucket, endpoint, proxy):
    return upload(small, bucket, endpoint)


def size_of_tars(folder):
    return sum(path.stat().st_size for path in folder.rglob("*.tar"))


def in_blocks(location, **options):
    return loaders.ShardDataset(location, **{"shuffle": "blocks", "lanes": 4, "batch_size": 16} | options)


def numbers_in(batches, name="x"):
    """Each batch is checked against what its clips were written with."""
    numbers = []
    for batch in batches:
        clips = torch.tensor(list(map(int, batch["clip"])))
        assert (batch[name] == clips[:, None]).all()
        numbers += clips[~batch["__filler__"]].tolist()
    return numbers


def fetched(proxy):
    """The bytes and the requests since the last call."""
    reads = proxy.shard_reads()
    proxy.log.clear()
    return sum(size for _, size in reads), len(reads)


@given(
    count=st.integers(1, 3000),
    lanes=st.sampled_from([1, 6, 12, 64, 192]),
    ranks=st.integers(1, 12),
    batch_size=st.integers(40, 70),
    largest=st.sampled_from([1000, 100_000, 3_000_000]),
)
def test_a_rank_keeps_its_examples_and_only_the_last_step_is_uneven(count, lanes, ranks, batch_size, largest):
    world_size = np.gcd(ranks, lanes).item()
    sizes = np.sort(np.random.default_rng(0).integers(1, largest, count))
    dealt = make_lanes(np.append(0, sizes.cumsum()), lanes, seed=3)
    lengths = np.bincount(dealt.lane_of_block, np.diff(dealt.edges), lanes)
    assert lengths.max() - lengths.min() <= 1

    order = orders.in_blocks(dealt, batch_size, 3, world_size=world_size)
    seen = []
    for rank in range(world_size):
        shares = []
        for epoch in (0, 1):
            steps = orders.batches(order, rank, epoch)
            assert all(len(each.numbers) == batch_size and not each.filler.any() for each in steps[:-1])
            shares.append(sorted(number for each in steps for number in each.numbers[~each.filler]))
            runs = order.steps.runs_around(steps[-1].numbers)
            assert all(any(start <= number < stop for start, stop in runs) for number in steps[-1].numbers)
            assert count < lanes or set(steps[-1].numbers) <= set(shares[-1])
        assert shares[0] == shares[1]
        seen += shares[0]
    assert sorted(seen) == list(range(count))


@pytest.mark.parametrize("lanes, world_size", [(4, 1), (64, 1), (1024, 1), (1024, 4), (1024, 64)])
def test_a_rank_is_in_the_middle_of_a_bounded_number_of_bytes(lanes, world_size):
    count, size = 500_000, 4096
    dealt = make_lanes(np.arange(count + 1) * size, lanes, seed=0)
    order = orders.in_blocks(dealt, 2048 // world_size, 0, world_size=world_size)
    left, most, lengths = Counter(), 0, []
    for step in range(24):
        numbers = np.sort(orders.batch(order, step).numbers)
        for start, stop in order.steps.runs_around(numbers):
            left[start, stop] = left.get((start, stop), stop - start) - np.ptp(numbers.searchsorted([start, stop]))
            lengths.append(stop - start)
        most = max(most, sum(stop - start for (start, stop), rest in left.items() if rest))
    assert most * size < 80 * MIB
    assert lanes // world_size > 64 or min(lengths) * size > MIB // 2


@pytest.mark.parametrize("workers", [0, 1, 2, 4])
@pytest.mark.parametrize("batch_size", [32, 256, 1024])
@pytest.mark.parametrize("count", [12_500, 16_300, 32_768, 100_000])
def test_reading_ahead_never_writes_over_a_block_that_is_still_needed(count, batch_size, workers):
    """At worst, a rank has all 64 lanes, and every batch that may be under way fetches before the oldest reads."""
    sample_bytes = 18_432
    lanes = make_lanes(np.arange(count + 1) * sample_bytes, 64, seed=0)
    order = orders.in_blocks(lanes, batch_size, 0, world_size=1)
    first_step, last_step = {}, {}
    for step in range(order.steps.left(0)):
        for run_of_examples in order.steps.runs_around(orders.batch(order, step).numbers):
            first_step.setdefault(run_of_examples, step)
            last_step[run_of_examples] = step

    limits = limits_for(remote=True, workers=workers)
    batches = min(math.ceil(limits.size / (blocks._HELD_FOR_EACH_BYTE * batch_size * sample_bytes)), limits.batches)
    steps_ahead = max(workers, 1) * batches - 1
    opened = np.array(list(first_step.values()))
    sizes = np.array([stop - start for start, stop in first_step]) * sample_bytes
    for run_of_examples, first in first_step.items():
        put_in_meanwhile = sizes[(opened >= first) & (opened <= last_step[run_of_examples] + steps_ahead)].sum()
        assert put_in_meanwhile < blocks.ring_bytes(workers)


def test_a_batch_mixes_a_sorted_source_and_each_epoch_differs(small):
    loader = loaders.Loader(in_blocks(small, batch_size=64, lanes=64))
    first, second = numbers_in(loader), numbers_in(loader)
    assert sorted(first) == sorted(second) == list(range(COUNT)) and first != second
    assert len({number // 20 for number in first[:64]}) > 40


@pytest.mark.parametrize(
    "make_loader",
    [
        loaders.Loader,
        lambda dataset: loaders.Loader(dataset, num_workers=3),
        lambda dataset: loaders.Loader(dataset, num_workers=2, multiprocessing_context="spawn"),
        lambda dataset: wds.WebLoader(dataset, batch_size=None, num_workers=2),
    ],
    ids=["threads", "workers", "spawned", "stock"],
)
def test_a_rank_fetches_its_share_once_in_few_requests(small, remote, proxy, make_loader):
    want = numbers_in(in_blocks(small, rank=1, world_size=2))
    assert numbers_in(make_loader(in_blocks(remote, rank=1, world_size=2))) == want
    size, requests = fetched(proxy)
    assert 0.9 < size / (size_of_tars(small) / 2) < 1.02 and requests < 1.5 * size / MIB


def test_a_block_that_an_earlier_epoch_left_in_the_ring_is_not_relied_on(remote, proxy):
    loader = loaders.Loader(in_blocks(remote, rank=0, world_size=4))
    first = numbers_in(loader)
    traffic = fetched(proxy)
    assert sorted(numbers_in(loader)) == sorted(first) and fetched(proxy) == traffic


def test_with_a_cache_that_holds_its_share_a_rank_fetches_nothing_again(small, remote, proxy, tmp_path):
    options = {"rank": 2, "world_size": 4, "cache_dir": tmp_path, "cache_size": int(0.27 * size_of_tars(small))}
    first = numbers_in(loaders.Loader(in_blocks(remote, **options), num_workers=2))
    assert fetched(proxy)[0]
    later = in_blocks(remote, **options)
    later.set_epoch(1)
    assert sorted(numbers_in(later)) == sorted(first) and fetched(proxy) == (0, 0)

    for number, entry in enumerate(tmp_path.glob("tensors/*/*")):
        entry.write_bytes(bytes(entry.stat().st_size * (number % 2)))
    assert numbers_in(in_blocks(remote, verify=False, **options)) == first


def test_a_ring_that_is_too_small_costs_requests_and_nothing_else(small, remote, proxy, monkeypatch):
    monkeypatch.setattr(blocks, "_RING_BYTES", 3 * MIB)
    monkeypatch.setattr(blocks, "_RING_BYTES_A_PROCESS", 0)
    got = numbers_in(islice(loaders.Loader(in_blocks(remote, verify=False, lanes=8), num_workers=2), 6))
    assert got == numbers_in(islice(in_blocks(small, lanes=8), 6)) and fetched(proxy)[0] > size_of_tars(small)


def test_a_resumed_rank_gives_the_rest(small, remote):
    stopped, resumed = loaders.Loader(in_blocks(small)), loaders.Loader(in_blocks(remote, batch_size=10))
    before = numbers_in(islice(stopped, 30))
    resumed.load_state_dict(stopped.state_dict())
    assert sorted(before + numbers_in(resumed)) == list(range(COUNT))
    for other in (in_blocks(remote, lanes=8), in_blocks(small, shuffle=True)):
        resumed = loaders.Loader(other)
        resumed.load_state_dict(stopped.state_dict())
        assert sorted(before + numbers_in(resumed)) == list(range(COUNT))


def test_edits_and_filters_keep_requests_few(small, bucket, endpoint, proxy, tmp_path):
    edited = shutil.copytree(small, tmp_path / "edited")
    with wds_tools.edit(edited) as change:
        change.add_tensors(write(tmp_path / "more", "y"))
        change.drop(clips=[str(number) for number in range(0, COUNT, 3)])
    batches = list(in_blocks(upload(edited, bucket, endpoint), where=[("number", ">", 99)]))
    assert sorted(numbers_in(batches, "y")) == [number for number in range(100, COUNT) if number % 3]
    size, requests = fetched(proxy)
    assert size < size_of_tars(edited) and requests < 2.5 * size / MIB


def test_damage_is_named_or_skipped_and_a_fault_of_the_wire_is_mended(small, bucket, endpoint, proxy, tmp_path):
    damaged = shutil.copytree(small, tmp_path / "damaged")
    key = flip_tensor(damaged / "train/000000.tar", 7)
    last = max(damaged.glob("train/*.tar"))
    os.truncate(last, last.stat().st_size - 9000)
    upload(damaged, bucket, endpoint)
    with pytest.raises(wds_tools.DataError, match=f"{key}|{COUNT - 1}__"):
        list(in_blocks(bucket))
    proxy.inject("flip", "short", "reset", 503)
    with pytest.warns(UserWarning, match="Skipped"):
        assert set(range(COUNT)) - set(numbers_in(in_blocks(bucket, skip_bad=2))) == {7, COUNT - 1}
    proxy.choose = lambda method, path: 403 if path.endswith(".tar") else None
    with pytest.raises(wds_tools.DataError, match=r"Reading x of key .*403"):
        list(in_blocks(bucket, skip_bad=2))


def test_a_copy_of_the_dataset_loads_and_nothing_stays_open(remote):
    def spools():
        gc.collect()
        paths = [f"/proc/self/fd/{fd}" for fd in os.listdir("/proc/self/fd")]
        return sum("wds-tools-blocks" in os.path.realpath(path) for path in paths)

    before = spools()
    dataset = in_blocks(remote)
    assert numbers_in(pickle.loads(pickle.dumps(dataset))) == numbers_in(dataset)
    assert spools() > before
    del dataset
    assert spools() == before


@pytest.mark.parametrize(
    "options, message",
    [
        ({"rank": 0, "world_size": 6, "lanes": 64}, "lanes=66"),
        ({"max_tokens": 9}, "max_tokens"),
        ({"weights": "number"}, "weights"),
        ({"lanes": 0}, "lanes"),
        ({"lanes": 1 << 30}, "at most"),
        ({"shuffle": "block"}, '"blocks"'),
    ],
)
def test_what_does_not_go_with_blocks_is_refused_by_name(small, options, message):
    with pytest.raises(ValueError, match=message):
        in_blocks(small, **options)


def test_many_small_requests_to_a_store_bring_advice(small, remote, rows):
    with pytest.warns(UserWarning, match='shuffle="blocks"') as caught:
        list(islice(loaders.ShardDataset(remote), 3))
    assert len(caught) == 1
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        for location, options in [(small, {}), (remote, {"shuffle": False}), (remote, {"bucket": True})]:
            loaders.ShardDataset(location, **options)
        in_blocks(remote)
    assert run("bench", remote, "--seconds", 0.01).count('shuffle="blocks"') == 1
    assert 'batch_size=1, shuffle="blocks")' in run("inspect", remote)
    assert "blocks" not in run("inspect", rows.dest)


def test_buckets_in_blocks_need_a_repack_by_shape_and_then_fetch_each_byte_about_once(
    tmp_path, bucket, endpoint, proxy
):
    with wds_tools.DatasetWriter(tmp_path / "mixed") as writer:
        for number in range(1800):
            writer.write(number, {"x": torch.full((2, 2048 + 256 * (number % 3)), float(number))})
    with pytest.raises(ValueError, match="--by-shape"):
        in_blocks(tmp_path / "mixed", bucket=True)
    wds_tools.repack(tmp_path / "mixed", tmp_path / "sorted", by_shape=True, workers=1)
    remote = upload(tmp_path / "sorted", bucket, endpoint)
    ranks = [list(in_blocks(remote, bucket=True, lanes=None, rank=rank, world_size=3)) for rank in range(3)]
    widths = [[batch["x"].shape[2] for batch in batches] for batches in ranks]
    assert widths[0] == widths[1] == widths[2] and len(set(widths[0][:12])) == 3
    real = [batch["x"][~batch["__filler__"], 0, 0] for batches in ranks for batch in batches]
    assert sorted(torch.cat(real).tolist()) == list(range(1800))
    size, requests = fetched(proxy)
    assert size < 1.1 * size_of_tars(tmp_path / "sorted") and requests < 100
