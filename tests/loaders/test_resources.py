"""A batch is the user's, and nothing piles up."""

import contextlib
import gc
import io
import multiprocessing
import os
import resource
import shutil
import signal
import subprocess
import sys
import tarfile
import threading
import time
from pathlib import Path

import builders
import pytest
import torch
import webdataset as wds
from judges import convert, copy_of, eventually, flip_tensor, in_order, keys, run, same, same_batches

import loaders
import wds_tools
from loaders.delivery import buffers, prefetch
from loaders.reading import open_files

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")


def slots_mapped():
    return Path("/proc/self/maps").read_text().count("memfd:wds-tools ")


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
    # Slots that an earlier test pinned wait for this thread's next call to a device.
    eventually(lambda: buffers.unpin_dropped_slots() or not slots_mapped())
    for epoch in range(20):
        for step, _ in enumerate(loader):
            if epoch % 3 == 1 and step == 5:
                break
        counts.append((threading.active_count(), len(os.listdir("/proc/self/fd"))))
    assert all(late <= early + 4 for early, late in zip(counts[2], counts[-2], strict=True))
    eventually(lambda: len(dataset.schedule.pool.get().slots) + slots_mapped() <= 24)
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
    assert sum(slot.capacity for slot in dataset.schedule.pool.get().slots) < 300e6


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


def test_no_reading_thread_is_left_when_python_shuts_down_in_mid_pass(rows):
    script = (
        "import atexit, sys, threading\n"
        "names = lambda: print(sorted({t.name for t in threading.enumerate() if 'wds-tools' in t.name}))\n"
        "atexit.register(names)\n"
        "import loaders\n"
        "next(batches := iter(loaders.Loader(loaders.ShardDataset(sys.argv[1]))))\n"
        "names()\n"
    )
    output = subprocess.check_output([sys.executable, "-c", script, rows.dest], text=True, timeout=120)
    assert output.splitlines() == ["['wds-tools-read', 'wds-tools-watch']", "[]"]


@pytest.mark.parametrize("workers", [0, 2])
def test_a_script_that_ends_in_mid_pass_prints_no_error(rows, workers):
    script = (
        "import os, sys, loaders\n"
        f"loader = loaders.Loader(loaders.ShardDataset(sys.argv[1]), num_workers={workers})\n"
        "next(batches := iter(loader))\n"
        "os.batches = batches  # so that it is among the last things to go\n"
    )
    ended = subprocess.run([sys.executable, "-c", script, rows.dest], capture_output=True, text=True, timeout=120)
    assert (ended.returncode, ended.stderr) == (0, "")


def test_workers_keep_out_of_dev_shm_on_a_python_without_memfd_create(rows, monkeypatch):
    monkeypatch.delattr(os, "memfd_create")
    before = Path("/proc/self/maps").read_text().count("/dev/shm/")
    dataset = loaders.ShardDataset(rows.dest, loaders.TensorRows(text_length=9000))  # its masks are large too
    held = list(loaders.Loader(dataset, num_workers=1))
    assert Path("/proc/self/maps").read_text().count("/dev/shm/") - before < 10 < len(held) <= slots_mapped()


def open_shards(folder):
    with os.scandir("/proc/self/fd") as descriptors:
        return [fd for fd in descriptors if os.path.realpath(fd).startswith(str(folder))]


@contextlib.contextmanager
def spare_files(count):
    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (len(os.listdir("/proc/self/fd")) + count, limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, limits)


def test_all_datasets_share_one_allowance_of_open_files_and_give_theirs_back(rows, tmp_path, monkeypatch):
    monkeypatch.setattr(open_files, "MAX_OPEN_FILES", 8)
    dest = copy_of(rows, tmp_path)
    datasets = [loaders.ShardDataset(dest, batch_size=7, seed=seed) for seed in range(4)]
    assert len(keys(loaders.Mix(datasets, [1] * 4, steps=12))) == 4 * 21
    assert 0 < len(open_shards(dest)) <= 8
    del datasets
    eventually(lambda: not open_shards(dest))


def test_two_readers_that_open_shards_at_the_same_moment_keep_to_the_allowance(tmp_path, monkeypatch):
    monkeypatch.setattr(open_files, "MAX_OPEN_FILES", 2)

    def name_of(shard):
        if shard == "slow":  # between its making room and its taking it
            shards.open("quick")
        (tmp_path / shard).touch()
        return str(tmp_path / shard)

    shards = open_files.OpenShards(name_of)
    for shard in ("first", "second", "slow"):
        shards.open(shard)
    assert len(open_shards(tmp_path)) == 2


def test_tars_in_a_folder_each_are_validated_adopted_and_read_with_few_files(tmp_path):
    for number in range(150):
        (tmp_path / f"tars/{number}").mkdir(parents=True)
        with tarfile.open(tmp_path / f"tars/{number}/part.tar", "w") as tar:
            member = tarfile.TarInfo(f"item{number}.txt")
            member.size = 2
            tar.addfile(member, io.BytesIO(b"hi"))
    with spare_files(60):
        assert wds_tools.validate(tmp_path / "tars", workers=1).samples == 150
        run("index", tmp_path / "tars", tmp_path / "adopted")
        (batch,) = loaders.ShardDataset(tmp_path / "adopted", batch_size=150)
    assert batch["txt"] == ["hi"] * 150


@pytest.mark.parametrize("damage", [lambda shard: os.truncate(shard, 999), flip_tensor, os.unlink])
def test_a_shard_that_is_restored_is_read_by_a_dataset_that_had_it_open(rows, tmp_path, damage):
    dest = copy_of(rows, tmp_path)
    shard, dataset = dest / "train/000001.tar", loaders.ShardDataset(dest, batch_size=21, shuffle=False)
    backup = shutil.copy(shard, tmp_path / "backup")
    damage(shard)
    with pytest.raises(wds_tools.DataError, match="000001.tar"):
        list(dataset)
    os.replace(backup, shard)
    same_batches(dataset, in_order(rows.dest, batch_size=21))


def test_a_dataset_opened_after_an_overwrite_reads_the_new_files_even_unchecked(tmp_path):
    old = loaders.ShardDataset(convert(builders.rows(tmp_path / "old", 3), tmp_path / "dest"), verify=False)
    list(old)
    made = builders.rows(tmp_path / "new", 3, change=lambda i: {"vae_latent": builders.noise(-i - 1, 2, 3, 4, 4)})
    first, *_ = in_order(convert(made, tmp_path / "dest", overwrite=True), verify=False)
    same(first["vae_latent"][0], made.rows[0]["vae_latent"])


@pytest.mark.parametrize("cores, ranks, threads", [(16, "1", 8), (16, "4", 4), (2, "8", 2)])
def test_a_loader_without_workers_uses_its_ranks_share_of_the_cores(stream, monkeypatch, cores, ranks, threads):
    want = in_order(stream.dest, batch_size=16)
    monkeypatch.setattr("wds_tools.processes.usable_cores", lambda: cores)
    monkeypatch.setenv("LOCAL_WORLD_SIZE", ranks)
    assert prefetch.limits_for(remote=False, workers=0).threads + 1 == threads
    same_batches(in_order(stream.dest, batch_size=16), want)


@pytest.mark.parametrize("options", [{}, {"pack": True, "max_tokens": 9, "batch_size": 2}], ids=["stacked", "packed"])
def test_a_batch_gives_its_memory_back_without_the_garbage_collector(rows, options):
    dataset = loaders.ShardDataset(rows.dest, loaders.TensorRows(pad=["vae_latent"]), **options)
    gc.disable()
    try:
        assert sum(1 for _ in loaders.Loader(dataset)) > 10
    finally:
        slots = dataset.schedule.pool.get().slots
        are_free = [slot.is_free() for slot in slots]
        gc.enable()
    assert 0 < len(slots) <= 8 and all(are_free)
