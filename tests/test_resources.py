"""A batch is the user's, and nothing piles up."""

import gc
import multiprocessing
import os
import resource
import signal
import subprocess
import sys
import threading
import time
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path

import builders
import pytest
import torch
import webdataset as wds
from judges import convert, keys, same

import loaders
import wds_tools
from loaders import buffers

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")


def slots_mapped():
    return Path("/proc/self/maps").read_text().count("memfd:wds-tools")


def eventually(holds):
    deadline = time.monotonic() + 20
    while not holds():
        assert time.monotonic() < deadline
        gc.collect()
        time.sleep(0.05)


@pytest.mark.parametrize("workers, persistent", [(0, False), (2, False), (2, True)])
@pytest.mark.parametrize("limit", [3, 256])
def test_held_views_are_never_written_over(rows, monkeypatch, workers, persistent, limit):
    monkeypatch.setattr(buffers, "MAX_SLOTS", limit)
    staged = loaders.ShardDataset(rows.dest).to_tuple("clip", "vae_latent")
    loader, held = loaders.Loader(staged, num_workers=workers, persistent_workers=persistent), []
    for _ in range(3):
        held += [(int(clip[0][1:]), latent[0, 1].numpy()[1:]) for step, (clip, latent) in enumerate(loader) if step % 2]
    del loader
    for number, view in held:
        same(torch.from_numpy(view), rows.rows[number]["vae_latent"][1, 1:])


def test_a_batch_that_a_worker_keeps_or_sends_twice_stays_whole(rows):
    kept = []

    def with_first(batch):
        kept.append(kept[0] if kept else batch["vae_latent"])
        return batch["vae_latent"][:, 1:], kept[0]

    dataset = loaders.ShardDataset(rows.dest, shuffle=False).map(with_first)
    for row, (view, first) in zip(rows.rows, loaders.Loader(dataset, num_workers=1), strict=True):
        same({"view": view[0], "first": first[0]}, {"view": row["vae_latent"][1:], "first": rows.rows[0]["vae_latent"]})


def test_writing_into_a_batch_harms_no_other(stream):
    dataset = loaders.ShardDataset(stream.dest, shuffle=False)
    want = [
        {name: value.clone() for name, value in batch.items() if isinstance(value, torch.Tensor)} for batch in dataset
    ]
    for batch, expected in zip(dataset, want, strict=True):
        same(batch, expected)
        assert len({batch[name].untyped_storage().data_ptr() for name in expected}) == len(expected)
        for name in expected:
            batch[name].fill_(1)


@pytest.mark.parametrize("workers, persistent", [(0, False), (2, False), (2, True)])
def test_nothing_grows_over_20_epochs_of_50_buckets(tmp_path, workers, persistent):
    made = builders.rows(
        tmp_path, 100, per_file=100, change=lambda i: {"vae_latent": torch.ones(9000 + 400 * (i % 50))}
    )
    dataset = loaders.ShardDataset(convert(made), batch_size=2, bucket=True)
    loader, counts = loaders.Loader(dataset, num_workers=workers, persistent_workers=persistent), []
    eventually(lambda: not slots_mapped())
    for epoch in range(20):
        for step, _ in enumerate(loader):
            if epoch % 3 == 1 and step == 5:
                break
        counts.append((threading.active_count(), len(os.listdir("/proc/self/fd"))))
    assert all(late <= early + 4 for early, late in zip(counts[2], counts[-2], strict=True))
    eventually(lambda: len(dataset._pool.get().slots) + slots_mapped() <= 24)
    del loader, _
    eventually(
        lambda: not slots_mapped() and not any(each.name.startswith("wds-tools") for each in threading.enumerate())
    )


def test_5000_shards_load_under_a_limit_of_1024_files(tmp_path, monkeypatch):
    monkeypatch.setattr(os, "fsync", lambda fd: None)

    class Many:
        def scan(self):
            return (wds_tools.Entry(id=str(i), size=8, group="all") for i in range(5000))

        def read(self, entries):
            return (wds_tools.Clip(tensors={"x": torch.tensor(int(entry.id))}) for entry in entries)

    wds_tools.convert(Many(), tmp_path / "d", shard_size=1)
    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (1024, limits[1]))
    try:
        values = torch.cat([batch["x"] for batch in loaders.ShardDataset(tmp_path / "d", batch_size=2500)])
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, limits)
    assert sorted(values.tolist()) == list(range(5000)) and len(os.listdir(tmp_path / "d/train")) == 5000


def test_reading_ahead_stops_at_its_bound_in_bytes(rows):
    dataset = loaders.ShardDataset(rows.dest, loaders.TensorRows(text_length=5 << 20))  # 84 MB a batch, once padded
    batches = iter(dataset)
    next(batches)
    assert sum(slot.capacity for slot in dataset._pool.get().slots) < 300e6


@pytest.mark.parametrize("ours", [True, False])
def test_a_killed_worker_raises_and_the_next_pass_works(rows, ours):
    dataset, others = loaders.ShardDataset(rows.dest, shuffle=False), set(multiprocessing.active_children())
    loader = loaders.Loader(dataset, num_workers=2) if ours else wds.WebLoader(dataset, batch_size=None, num_workers=2)
    with pytest.raises((RuntimeError, OSError, EOFError)):
        for step, _ in enumerate(loader):
            if step == 1:
                os.kill((set(multiprocessing.active_children()) - others).pop().pid, signal.SIGKILL)
                time.sleep(0.1)
    assert len(set(keys(loader))) == 21


def test_no_thread_of_ours_is_running_when_python_shuts_down(rows):
    script = (
        "import atexit, sys, threading\n"
        "names = lambda: print([each.name for each in threading.enumerate() if 'wds-tools' in each.name])\n"
        "atexit.register(names)\n"  # the first to be registered is the last to run
        "import loaders\n"
        "next(batches := iter(loaders.Loader(loaders.ShardDataset(sys.argv[1]), num_workers=1)))\n"
        "names()\n"
    )
    output = subprocess.check_output([sys.executable, "-c", script, rows.dest], text=True, timeout=120)
    assert output.splitlines() == ["['wds-tools-unmap']", "[]"]


def test_calls_for_the_reading_thread_do_not_pile_up_while_it_is_busy(rows, monkeypatch):
    calls = []
    monkeypatch.setattr(ThreadPoolExecutor, "submit", lambda *_: calls.append(Future()) or calls[-1])  # never answered
    assert len(keys(loaders.ShardDataset(rows.dest))) == 21 and 1 <= len(calls) <= 4
