from itertools import islice

import builders
import pytest
import torch
import webdataset as wds
from judges import convert, keys, same_batches

import loaders
import wds_tools
from loaders import device, loader
from loaders.unfinished import Packed

needs_cuda = pytest.mark.skipif(not torch.cuda.is_available(), reason="no CUDA device")
RECIPES = {
    "arrow-rows": loaders.TensorRows(4, cfg_rate=0.5),
    "safetensors": loaders.Windows(5, pad_value=-1.5),
    **dict.fromkeys(["stream-cache", "latent-table", "teacher-latents", "audio-manifest"]),
}


@pytest.fixture(scope="module")
def datasets(tmp_path_factory):
    root = tmp_path_factory.mktemp("layouts")
    for layout, (source, options) in builders.every_layout(root).items():
        wds_tools.convert(source, root / layout, workers=1, **options)
    return lambda layout: loaders.ShardDataset(root / layout, RECIPES[layout], batch_size=3)


@pytest.fixture
def finished(monkeypatch):
    """Makes the CPU finish batches as a GPU would, and lists what it was given to finish."""
    seen, finish = [], Packed.finish
    monkeypatch.setattr(loader, "finishes_batches", lambda _: True)
    monkeypatch.setattr(Packed, "finish", lambda self: seen.append(self) or finish(self))
    return seen


@pytest.mark.parametrize("workers", [0, 1])
@pytest.mark.parametrize("layout", RECIPES)
def test_finishing_on_the_device_gives_identical_bits(datasets, finished, layout, workers):
    same_batches(loaders.Loader(datasets(layout), device="cpu", num_workers=workers), datasets(layout))
    assert finished or layout == "audio-manifest"


def test_only_stored_bytes_are_sent_and_a_stage_sees_finished_batches(tmp_path, finished):
    made = builders.rows(tmp_path, 3)
    dataset = loaders.ShardDataset(convert(made), batch_size=3)
    list(loaders.Loader(dataset, device="cpu"))
    assert [each.values.nbytes for each in finished] == [sum(row["text_embedding"].nbytes for row in made.rows)]
    shapes = loaders.Loader(dataset.map(lambda batch: batch["text_embedding"].shape), device="cpu")
    assert list(shapes) == [(3, 512, 8)] and len(finished) == 1


def test_to_device_moves_nested_tensors_and_nothing_else():
    (moved,) = loaders.to_device([({"a": [torch.ones(1)], "b": "text"}, 3)], "meta")
    assert moved[0]["a"][0].is_meta and moved[0]["b"] == "text" and moved[1] == 3


def test_a_batch_that_is_copied_ahead_does_not_count_as_delivered(rows, monkeypatch):
    monkeypatch.setattr(
        loader, "on_device", lambda items, _: device.one_ahead(items, tuple, lambda sent: sent.result())
    )
    first, second = (loaders.Loader(loaders.ShardDataset(rows.dest)) for _ in range(2))
    seen = keys(islice(loaders.to_device(first, "cpu"), 4))
    second.load_state_dict(first.state_dict())
    assert seen + keys(second) == keys(loaders.ShardDataset(rows.dest))


def test_copying_ahead_delivers_what_came_before_an_error():
    seen = []
    with pytest.raises(ZeroDivisionError):
        seen.extend(device.one_ahead((6 // n for n in (3, 2, 0)), str, lambda sent: sent.result()))
    assert seen == ["2", "3"]


@pytest.mark.parametrize("name, message", [("cuda:99", "CUDA devices"), ("gpu", "not a device")])
def test_a_device_that_is_not_there_is_a_clear_error(rows, name, message):
    with pytest.raises(ValueError, match=message):
        loaders.Loader(loaders.ShardDataset(rows.dest), device=name)
    with pytest.raises(ValueError, match=message):
        loaders.to_device([], name)


@needs_cuda
@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize("layout", RECIPES)
def test_cuda_batches_have_identical_bits(datasets, layout, workers):
    stock = wds.WebLoader(datasets(layout), batch_size=None, num_workers=workers)
    for batches in (
        loaders.Loader(datasets(layout), device="cuda", num_workers=workers),
        loaders.to_device(stock, "cuda"),
    ):
        held = list(batches)
        assert all(batch["__filler__"].is_cuda for batch in held)
        same_batches(loaders.to_device(held, "cpu"), datasets(layout))


@needs_cuda
def test_cuda_memory_is_not_reused_while_the_users_stream_lags(rows):
    busy, sums = torch.randn(4096, 4096, device="cuda"), []
    for batch in loaders.Loader(loaders.ShardDataset(rows.dest, shuffle=False), device="cuda"):
        for _ in range(10):
            busy @ busy
        sums.append(batch["vae_latent"].view(torch.int32).sum())
    assert [each.item() for each in sums] == [row["vae_latent"].view(torch.int32).sum().item() for row in rows.rows]
