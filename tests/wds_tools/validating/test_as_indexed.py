"""The quick way through a shard passes every sound one, and nothing that parsing would find fault with."""

import copy
import random

import builders
import pytest
from judges import flip

import wds_tools
from wds_tools.format.index import Stored
from wds_tools.validating.as_indexed import is_as_indexed


def first_shard(dataset, name="train"):
    table = dataset.written_table(name)
    shard = table.info.shards[0]
    return shard, list(table.samples(0, shard.samples)), table.info.columns


@pytest.fixture(scope="module")
def datasets(tmp_path_factory):
    root = tmp_path_factory.mktemp("layouts")
    for name, (source, options) in builders.every_layout(root).items():
        wds_tools.convert(source, root / f"{name}-dest", workers=1, **options)
    return [wds_tools.open_dataset(dest) for dest in sorted(root.glob("*-dest"))]


def test_every_layout_takes_the_quick_way(datasets):
    for dataset in datasets:
        for name in dataset.manifest.tables:
            shard, samples, columns = first_shard(dataset, name)
            assert is_as_indexed(dataset.store, shard.path, shard, samples, columns), (dataset.layout, name)


def with_one_change(sample):
    for name, value in [("key", "a__000000-000001"), ("clip", "other"), ("stop", 999), ("offset", 1), ("time", "[ ]")]:
        changed = copy.deepcopy(sample)
        setattr(changed, name, value)
        yield changed
    for name, value in sample.meta.items():
        if type(value) in (int, str):
            changed = copy.deepcopy(sample)
            changed.meta[name] += type(value)(1)
            yield changed
    for name, stored in sample.tensors.items():
        others = [stored._replace(**{part: getattr(stored, part) + 1}) for part in ("offset", "size", "checksum")]
        for other in [*others, Stored("U8[3]", *stored[1:])]:
            changed = copy.deepcopy(sample)
            changed.tensors[name] = other
            yield changed


def test_no_change_to_the_index_passes(datasets):
    for dataset in datasets:
        shard, samples, columns = first_shard(dataset)
        assert not is_as_indexed(dataset.store, shard.path, shard, samples[:-1], columns)
        for place in (0, len(samples) - 1):
            for changed in with_one_change(samples[place]):
                rows = [*samples[:place], changed, *samples[place + 1 :]]
                assert not is_as_indexed(dataset.store, shard.path, shard, rows, columns), changed


def test_no_change_to_the_shard_passes(datasets):
    for dataset in datasets:
        shard, samples, columns = first_shard(dataset)
        for offset in [0, shard.size - 1, *random.Random(0).sample(range(shard.size), 10)]:
            flip(dataset.shard_name(shard.path), offset)
            assert not is_as_indexed(dataset.store, shard.path, shard, samples, columns)
            flip(dataset.shard_name(shard.path), offset)
