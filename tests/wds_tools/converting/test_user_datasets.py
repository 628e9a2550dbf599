"""Converting any object with `__len__` and `__getitem__`."""

import io
import os
import random
from collections import Counter

import numpy as np
import pytest
import torch
import user_datasets
from judges import hashes, hold, in_order, run, same
from user_datasets import COUNT, Clips, values

import loaders
import wds_tools


def reads(folder):
    lines = [line.split() for line in (folder / "log").read_text().splitlines()]
    (folder / "log").unlink()
    return Counter(int(number) for number, _ in lines), {int(pid) for _, pid in lines}


def ids(dest):
    return wds_tools.open_dataset(dest).clips()["clip"].to_pylist()


@pytest.mark.parametrize("shard_size", ["1MB", "5kB"])
def test_workers_read_each_item_once_and_write_what_one_process_does(tmp_path, shard_size):
    options = {"id": "name", "time_axis": {"video": 1}, "span": 2, "shard_size": shard_size}
    wds_tools.convert(Clips(40, tmp_path), tmp_path / "d", workers=2, **options)
    counts, processes = reads(tmp_path)
    assert counts == Counter([*range(40), 0, 0, 19, 39]) and os.getpid() not in processes and len(processes) > 2
    wds_tools.convert(Clips(40, tmp_path), tmp_path / "alone", **options)
    assert reads(tmp_path)[1] == {os.getpid()}
    assert hashes(tmp_path / "d") == hashes(tmp_path / "alone")

    assert ids(tmp_path / "d") == [f"set/t{number}" for number in range(40)]
    assert wds_tools.validate(tmp_path / "d", against=Clips(40), workers=1).ok
    for got, want in zip(in_order(tmp_path / "d"), torch.utils.data.DataLoader(Clips(40)), strict=True):
        same(got["text"]["pair"][0], want["text"].pop("pair")[0])
        same(got, want)
    same(
        loaders.ShardDataset(tmp_path / "d", loaders.Windows(2)).fetch("set/t7")["video"][0],
        torch.full((2, 2, 50), 7.0),
    )


def test_an_item_that_raises_is_named_and_can_be_skipped_and_appended_later(tmp_path):
    (tmp_path / "broken").write_text("0 33")
    dataset = Clips(40, tmp_path)
    with pytest.raises(wds_tools.DataError, match=r"Item 0: the dataset raised OSError: no such video.*--skip-bad"):
        wds_tools.convert(dataset, tmp_path / "d", id="name", workers=2)
    summary = wds_tools.convert(dataset, tmp_path / "d", id="name", workers=2, skip_bad=True, shrink=True)
    assert [line[:8] for line in summary.skipped] == ["Item 0: ", "Item 33:"] and len(ids(tmp_path / "d")) == 38
    (tmp_path / "broken").unlink()
    wds_tools.convert(Clips(42), tmp_path / "d", append=True, workers=2)
    assert ids(tmp_path / "d")[38:] == ["set/t0", "set/t33", "set/t40", "set/t41"]
    assert wds_tools.validate(tmp_path / "d", against=Clips(42), workers=1).ok


def test_the_same_call_goes_on_from_the_finished_shards(tmp_path):
    (tmp_path / "broken").write_text("33")
    with pytest.raises(wds_tools.DataError, match="Item 33"):
        wds_tools.convert(Clips(40, tmp_path), tmp_path / "d", shard_size="20kB")
    (tmp_path / "broken").unlink()
    reads(tmp_path)
    wds_tools.convert(Clips(40, tmp_path), tmp_path / "d", shard_size="20kB")
    assert not reads(tmp_path)[0].keys() & range(1, 19)
    assert ids(tmp_path / "d") == list(map(str, range(40)))


def test_an_append_knows_items_by_their_ids_wherever_they_have_moved(tmp_path):
    items = [{"key": f"k{number}", "x": values(number)} for number in range(6)]
    wds_tools.convert(items[2:], tmp_path / "d", id="key")
    wds_tools.convert(items, tmp_path / "d", append=True)
    assert ids(tmp_path / "d") == ["k2", "k3", "k4", "k5", "k0", "k1"]
    with pytest.raises(wds_tools.DataError, match="Item 0: k1 differs"):
        wds_tools.convert([{"key": "k1", "x": values(9)}], tmp_path / "d", append=True)


class Augmenting:
    def __len__(self):
        return 30

    def __getitem__(self, number):
        return torch.tensor([torch.rand(()), np.random.rand(), random.random()])


def test_random_items_are_told_and_frozen_alike_on_any_workers(tmp_path):
    state = torch.get_rng_state()
    assert "freezes one draw" in str(wds_tools.convert(Augmenting(), tmp_path / "d"))
    assert torch.equal(torch.get_rng_state(), state)
    wds_tools.convert(Augmenting(), tmp_path / "two", workers=2)
    assert hashes(tmp_path / "d") == hashes(tmp_path / "two")
    draws = torch.cat([batch["tensor"] for batch in in_order(tmp_path / "d")])
    assert all(len(column.unique()) == 30 for column in draws.T)
    assert "freezes" not in str(wds_tools.convert(Clips(3), tmp_path / "steady"))


def test_forked_workers_do_not_move_each_others_file_positions(tmp_path):
    np.arange(3000).repeat(64).tofile(tmp_path / "records")
    dataset = user_datasets.OneOpenFile(tmp_path / "records")
    with dataset.file:
        wds_tools.convert(dataset, tmp_path / "d", workers=4)
    hold(in_order(tmp_path / "d", batch_size=3000), [{"video": torch.arange(3000)[:, None].expand(-1, 64)}])


class BoundToItsProcess(Clips):
    def __init__(self):
        super().__init__(5)
        self.process = os.getpid()

    def __getitem__(self, number):
        if os.getpid() != self.process:
            raise RuntimeError("this handle is another process's")
        return super().__getitem__(number)


def test_a_dataset_that_fails_in_workers_loses_no_item_to_skip_bad(tmp_path):
    summary = wds_tools.convert(BoundToItsProcess(), tmp_path / "object", workers=2, skip_bad=True)
    assert "one process has read it" in str(summary) and len(ids(tmp_path / "object")) == 5
    assert "Warning" not in str(wds_tools.convert(BoundToItsProcess, tmp_path / "function", workers=2))
    assert hashes(tmp_path / "function") == hashes(tmp_path / "object")


def test_the_command_takes_a_function_and_parts(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path / "elsewhere")  # so that the path is put back
    (tmp_path / "my_data.py").write_text("import user_datasets\ndef make():\n    return user_datasets.Clips(9)\n")
    for part, name in enumerate(["my_data:make", "./my_data.py:make"]):
        run("convert", "--dataset", name, "d", "--id", "name", "--shard-size", "9kB", "--part", f"{part}/2")
    run("commit", "d")
    assert ids("d") == [f"set/t{number}" for number in range(9)]
    assert "and against the source" in run("validate", "d", "--dataset", name)
    assert "against the source" not in run("validate", "d", "--against", name, status=1)
    assert "cannot be imported" in run("convert", "e", "--dataset", "my_data:missing", status=2)
    assert "my_module:make_dataset" in run("convert", "e", "--dataset", "my_data", status=2)
    assert "not an option of a Dataset" in run("convert", "e", "--dataset=my_data:make", "--val-clips", 1, status=2)


@pytest.mark.parametrize(
    "given, options, said",
    [
        (iter([]), {}, "DatasetWriter"),
        (lambda: iter([]), {}, "DatasetWriter"),
        ({"train": Clips(1)}, {}, "keys train"),
        ([], {}, "no items"),
        ([{"x": [1.0, 2.0]}], {}, "with_format"),
        ([{"x": values(0), "image": object()}], {}, "Item 0: in image"),
        (Clips(1), {"id": "path"}, "no key 'path'.*name"),
        (Clips(1), {"id": "fps"}, "a text or a whole number"),
    ],
)
def test_what_cannot_be_converted_is_refused(tmp_path, given, options, said):
    with pytest.raises((ValueError, wds_tools.DataError), match=said):
        wds_tools.convert(given, tmp_path / "d", **options)


def write_lmdb():
    import lmdb

    with lmdb.open("lmdb", map_size=1 << 26) as environment, environment.begin(write=True) as transaction:
        for number in range(COUNT):
            np.save(saved := io.BytesIO(), values(number))
            transaction.put(b"%d" % number, saved.getvalue())


def write_hdf5():
    import h5py

    with h5py.File("clips.h5", "w") as file:
        for number in range(COUNT):
            file.create_dataset(str(number), data=values(number), compression="gzip")


def write_hugging_face():
    import datasets

    datasets.Dataset.from_list([{"video": values(number)} for number in range(COUNT)]).save_to_disk("hub")


def write_mosaic():
    streaming = pytest.importorskip("streaming", reason="it needs an older NumPy, so only make bench installs it")
    with streaming.MDSWriter(out="mds", columns={"video": "ndarray"}, size_limit=50_000) as writer:
        for number in range(COUNT):
            writer.write({"video": values(number)})


STORES = {"InLmdb": write_lmdb, "InHdf5": write_hdf5, "in_hugging_face": write_hugging_face, "in_mosaic": write_mosaic}


@pytest.mark.integration
@pytest.mark.parametrize("function", STORES)
def test_real_stores_convert_as_an_object_and_from_a_function(tmp_path, monkeypatch, function):
    monkeypatch.chdir(tmp_path)
    STORES[function]()
    run("convert", "--dataset", f"user_datasets:{function}", "by_function", "--workers", 2, "--shard-size", "200kB")
    workers = None if function == "InLmdb" else 2  # its locks belong to the process that opened it
    wds_tools.convert(getattr(user_datasets, function)(), "by_object", workers=workers)
    for dest in ("by_function", "by_object"):
        hold(in_order(dest), [{"video": torch.from_numpy(values(number))[None]} for number in range(COUNT)])


@pytest.mark.integration
def test_ray_converts_a_dataset(tmp_path):
    items = [{"x": values(number)} for number in range(20)]
    wds_tools.convert(lambda: items, tmp_path / "ray", ray="local", workers=2, shard_size="20kB")
    wds_tools.convert(items, tmp_path / "here", shard_size="20kB")
    assert hashes(tmp_path / "ray") == hashes(tmp_path / "here")
