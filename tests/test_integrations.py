"""Other readers of our shards, and Ray."""

import os
import socket
import subprocess

import builders
import pytest
import safetensors.torch
from judges import COMMAND, convert, hashes, read_tars, same

import wds_tools

pytestmark = pytest.mark.integration


def test_wids_reads_the_train_split(stream, tmp_path):
    import wids

    dataset = wids.ShardListDataset(str(stream.dest / "dataset.json"), cache_dir=str(tmp_path), transformations=[])
    want = read_tars(stream.dest)
    assert len(dataset) == len(want)
    for number, key in enumerate(want):
        assert dataset[number]["__key__"] == key
        same(safetensors.torch.load(dataset[number][".safetensors"].read()), want[key]["safetensors"])


def test_hugging_face_datasets_reads_the_splits_and_nothing_else(tmp_path):
    import datasets

    def late(i):
        return {
            "fps": 24 if i < 6 else 23.976,
            "note": "😀" if i == 8 else None,
            "boxes": [[1, i]],
            "a: b": {"c": [{"d": i}]},
        }

    sources = builders.every_layout(tmp_path) | {"late": (builders.rows(tmp_path, change=late).source, {})}
    sources["stream-cache"][1]["val_clips"] = 1
    for name, (source, options) in sources.items():
        wds_tools.convert(source, dest := tmp_path / name, workers=1, **options)
        loaded = datasets.load_dataset(str(dest), cache_dir=str(tmp_path / "cache"))
        assert list(loaded) == wds_tools.open_dataset(dest).splits
        for split, samples in loaded.items():
            want = read_tars(dest, split)
            assert [sample["__key__"] for sample in samples] == list(want)
            for sample in samples:
                tensors = (
                    {"safetensors": safetensors.torch.load(sample["safetensors"])} if "safetensors" in sample else {}
                )
                same(sample | tensors, want[sample["__key__"]])


def test_ray_writes_the_same_tars_and_asks_nothing_of_the_network(tmp_path):
    made = builders.rows(tmp_path, 18)
    with socket.create_server(("127.0.0.1", 0)) as trap:
        proxies = dict.fromkeys(("http_proxy", "https_proxy"), f"http://127.0.0.1:{trap.getsockname()[1]}")
        command = [
            *COMMAND,
            "convert",
            made.source,
            tmp_path / "ray",
            "--shard-size",
            "6kB",
            "--ray",
            "local",
            "--workers",
            "2",
        ]
        subprocess.run(command, env=os.environ | proxies | {"RAY_USAGE_STATS_ENABLED": "0"}, check=True, timeout=200)
        trap.setblocking(False)
        with pytest.raises(BlockingIOError):
            trap.accept()
    assert hashes(tmp_path / "ray") == hashes(convert(made, shard_size="6kB"))
