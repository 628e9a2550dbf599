import os

import builders
import pytest
from judges import flip, hashes, in_order, run, same_batches

import loaders
import wds_tools
from wds_tools.dataset import index_cache


@pytest.fixture
def remote(rows, bucket, proxy):
    run("copy", rows.dest, bucket)
    return bucket


def entries(folder):
    return [path for path in folder.glob("tensors/*/*") if path.is_file()]


def test_what_ranks_have_cached_is_not_fetched_again(rows, remote, proxy, tmp_path):
    for rank in range(2):
        dataset = loaders.ShardDataset(remote, rank=rank, world_size=2, cache_dir=tmp_path)
        list(loaders.Loader(dataset, num_workers=2))
    proxy.log.clear()
    same_batches(in_order(remote, cache_dir=tmp_path), in_order(rows.dest))
    assert not proxy.shard_reads()


def test_the_cache_stays_within_its_bound_and_removes_only_its_own(rows, remote, tmp_path):
    (tmp_path / "tensors/00").mkdir(parents=True)
    (tmp_path / "tensors/00/mine").write_text("")
    (tmp_path / f"tensors/00/{'0' * 16}-250000.{'a' * 32}").write_bytes(bytes(250_000))  # left by a killed writer
    dataset = loaders.ShardDataset(remote, shuffle=False, cache_dir=tmp_path, cache_size="300kB")
    loader = loaders.Loader(dataset, num_workers=2)
    for _ in range(3):
        same_batches(loader, in_order(rows.dest))
        assert 60_000 < sum(path.stat().st_size for path in entries(tmp_path)) <= 300_000
    assert (tmp_path / "tensors/00/mine").exists()


@pytest.mark.parametrize("verify", [True, False])
def test_a_damaged_entry_is_fetched_again(rows, remote, tmp_path, verify):
    in_order(remote, cache_dir=tmp_path)
    before = hashes(tmp_path, "*-*")
    for number, path in enumerate(entries(tmp_path)):
        flip(path, 1) if number % 2 else os.truncate(path, 3)
    (tmp_path / "tensors/used").write_text("nonsense")
    same_batches(in_order(remote, cache_dir=tmp_path, verify=verify), in_order(rows.dest))
    assert hashes(tmp_path, "*-*") == before


def test_a_replaced_dataset_is_never_served_stale(remote, tmp_path):
    in_order(remote, cache_dir=tmp_path / "cache")
    made = builders.rows(tmp_path, 3, change=lambda i: {"vae_latent": builders.noise(-1 - i, 4, 4, 32, 32)})
    run("convert", made.source, remote, "--overwrite")
    assert in_order(remote, cache_dir=tmp_path / "cache")[0]["vae_latent"][0].equal(made.rows[0]["vae_latent"])


def test_a_large_index_is_decoded_once_and_again_if_its_copy_is_damaged(rows, remote, proxy, tmp_path, monkeypatch):
    want = in_order(rows.dest)
    monkeypatch.setattr(index_cache, "MAPPED_FROM_SAMPLES", 1)
    fetches = []
    for damage in (False, True, False):
        proxy.log.clear()
        same_batches(in_order(remote, cache_dir=tmp_path), want)
        fetches.append(sum(path.endswith(".parquet") for _, path, _ in proxy.log))
        (mapped,) = tmp_path.glob("index/*.arrow")
        if damage:
            flip(mapped, mapped.read_bytes().index(b"row 7"))
    assert fetches == [1, 0, 1]


def test_a_mapped_index_keeps_columns_whose_names_look_like_paths_apart(tmp_path, monkeypatch):
    meta = {"a": {"b": 1, "c": [2]}, "a.b": "text", "none": None}
    with wds_tools.DatasetWriter(tmp_path / "dest") as writer:
        writer.write("one", {"x": builders.noise(1, 2), "x.y": builders.noise(2, 3)}, meta)
    monkeypatch.setattr(index_cache, "MAPPED_FROM_SAMPLES", 1)
    for _ in range(2):
        (batch,) = in_order(tmp_path / "dest", cache_dir=tmp_path / "cache")
        assert batch["meta"] == [meta] and batch["x.y"][0].equal(builders.noise(2, 3))


@pytest.mark.parametrize("values", [1, 1100])
def test_cache_size_counts_the_disk_blocks_of_small_tensors_and_their_folders(tmp_path, values):
    with wds_tools.DatasetWriter(tmp_path / "dest") as writer:
        for number in range(400):
            writer.write(number, {"x": builders.noise(number, values)})
    cache = tmp_path / "cache"
    for _ in loaders.ShardDataset(tmp_path / "dest", batch_size=400, cache_dir=cache, cache_size="500kB"):
        assert 250_000 < sum(512 * path.stat().st_blocks for path in cache.rglob("*")) <= 500_000
