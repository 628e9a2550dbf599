"""`Loader.stats()`, the warning about a stalled batch, and asking a silent store again."""

import itertools

import pytest
import varied_clips
from judges import in_order, run, same_batches

import loaders
from loaders.delivery import stalls
from wds_tools.storage import overdue

WINDOWS = loaders.Windows(pad={"text": None})
ALL_BYTES = sum(varied_clips.video(number).nbytes + varied_clips.text(number).nbytes for number in range(60))


@pytest.fixture(scope="module")
def clips(tmp_path_factory):
    return varied_clips.write(tmp_path_factory.mktemp("seen") / "d")


@pytest.fixture
def remote(rows, bucket):
    run("copy", rows.dest, f"{bucket}/d")
    return f"{bucket}/d"


@pytest.mark.parametrize("options", [{}, {"num_workers": 2}, {"num_workers": 1, "multiprocessing_context": "spawn"}])
def test_counts_grow_over_epochs_and_belong_to_one_loader(clips, options):
    dataset = loaders.ShardDataset(clips, WINDOWS, bucket=True, batch_size=8)
    loader, other = loaders.Loader(dataset, **options), loaders.Loader(dataset)
    batches = [*loader, *loader]
    stats = loader.stats()
    assert stats.pop("wait_seconds") > 0 and not any(other.stats().values())
    counts = {"batches": len(batches), "examples": 120, "bytes_read": 2 * ALL_BYTES}
    assert stats == counts | {"requests": 0, "retries": 0, "cache_hits": 0}


def test_examples_are_those_delivered_without_fillers(clips):
    dataset = loaders.ShardDataset(clips, WINDOWS, bucket=True, batch_size=8, even=True)
    loader = loaders.Loader(dataset.map(dict), num_workers=2)
    batches = list(itertools.islice(loader, 7))
    assert loader.stats()["examples"] == len(varied_clips.real_numbers(batches)) < 7 * 8


def test_requests_retries_and_cache_hits(remote, proxy, tmp_path):
    loader = loaders.Loader(loaders.ShardDataset(remote, cache_dir=tmp_path / "cache"))
    proxy.inject(503, "reset")
    list(loader)
    first = loader.stats()
    assert (first["requests"], first["retries"]) == (len(proxy.shard_reads()), 2)
    list(loader)
    assert loader.stats()["requests"] == first["requests"] and loader.stats()["cache_hits"] >= first["cache_hits"] + 21


def test_a_stalled_batch_gives_one_warning_that_names_its_shard(remote, proxy, monkeypatch):
    monkeypatch.setattr(stalls, "STALL_SECONDS", 0.2)
    monkeypatch.setattr(overdue, "LATE_SECONDS", 60)
    dataset = loaders.ShardDataset(remote, shuffle=False, storage_options={"timeout_seconds": 1.5})
    proxy.inject("hold")
    with pytest.warns(UserWarning, match="awaited") as caught:
        next(iter(dataset))
    assert ["train/000000.tar" in str(each.message) for each in caught if "awaited" in str(each.message)] == [True]


@pytest.mark.parametrize("fault", ["hold", "stall"])
def test_a_silent_request_is_made_again_before_its_timeout(rows, remote, proxy, monkeypatch, fault):
    monkeypatch.setattr(overdue, "LATE_SECONDS", 0.5)
    options = {"timeout_seconds": 1000, "retry_seconds": 1}
    loader = loaders.Loader(loaders.ShardDataset(remote, shuffle=False, storage_options=options))
    proxy.inject(fault)
    batches = list(loader)
    assert loader.stats()["retries"] == 1 and loader.stats()["wait_seconds"] < 50  # the fault lasts a minute
    same_batches(batches, in_order(rows.dest))


def test_at_most_one_request_in_twenty_is_given_up():
    waits = overdue.Waits()
    for _ in range(400):
        waits.note_answer(0.1)
    assert not waits.may_give_up(0.2, has_answered=False) and not waits.may_give_up(1, has_answered=True)
    assert sum(waits.may_give_up(0.4, has_answered=False) for _ in range(100)) == 12
    assert sum(waits.may_give_up(3, has_answered=False) for _ in range(100)) == 8


def test_a_store_that_is_always_slow_is_waited_for():
    waits = overdue.Waits()
    for _ in range(400):
        waits.note_answer(3)
    assert not waits.may_give_up(5, has_answered=False)
