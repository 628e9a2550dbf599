"""Delivery to a device. A stand-in whose copies end late checks who owns a buffer, and any GPU the rest."""

import gc
import threading
from itertools import islice

import builders
import pytest
import torch
import webdataset as wds
from judges import convert, copy_of, eventually, flip_tensor, keys, same, same_batches
from stand_in import LateLink
from torch.utils._python_dispatch import TorchDispatchMode
from torchdata.stateful_dataloader import StatefulDataLoader

import loaders
import wds_tools
from loaders.delivery import device
from loaders.delivery.buffers import BufferPool
from loaders.delivery.parcels import make_parcel, open_parcel
from loaders.order.cursor import Cursor
from loaders.pipeline import read_pass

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
def links(monkeypatch):
    """Makes "cpu" a device that is reached as a GPU is, and lists the links that are made to it."""
    made = []
    monkeypatch.setitem(device.LINKS, "cpu", lambda target: made.append(LateLink(target)) or made[-1])
    return made


def onto_device(dataset, way, workers=0):
    if way == "stock":
        return loaders.to_device(wds.WebLoader(dataset, batch_size=None, num_workers=workers), "cpu")
    if way == "to_device":
        return loaders.to_device(loaders.Loader(dataset, num_workers=workers), "cpu")
    return loaders.Loader(dataset.map(dict) if way == "staged" else dataset, device="cpu", num_workers=workers)


@pytest.mark.parametrize("workers", [0, 1])
@pytest.mark.parametrize("layout", RECIPES)
def test_a_batch_is_one_transfer_and_has_identical_bits(datasets, links, layout, workers):
    same_batches(onto_device(datasets(layout), "direct", workers), datasets(layout))
    assert len(links[0].transfers) == len(datasets(layout))


@pytest.mark.parametrize("lag", [0, 2, 99])
@pytest.mark.parametrize("way, workers", [("direct", 0), ("direct", 2), ("staged", 0), ("to_device", 0), ("stock", 2)])
def test_no_buffer_is_used_again_before_its_transfer_has_ended(rows, links, monkeypatch, way, workers, lag):
    monkeypatch.setattr(LateLink, "lag", lag)
    batches = onto_device(loaders.ShardDataset(rows.dest, shuffle=False), way, workers)
    for count in (21, 5, 21):
        for step, batch in enumerate(islice(batches, count)):
            same(batch["vae_latent"][0], rows.rows[step]["vae_latent"])
            assert len(links[0].under_way()) <= 4
        assert not links[0].under_way(), "leaving a loop must wait for its transfers"
    (link,) = links
    assert link.pins < 21 and link.threads == {threading.current_thread()}


@pytest.mark.parametrize("own_device", ["cpu", None])
def test_two_batches_are_sent_ahead_and_do_not_count_as_delivered(rows, links, own_device):
    first = loaders.Loader(loaders.ShardDataset(rows.dest), device=own_device)
    seen = keys(islice(first if own_device else loaders.to_device(first, "cpu"), 4))
    assert len(links[0].transfers) == 6
    second = loaders.Loader(loaders.ShardDataset(rows.dest))
    second.load_state_dict(first.state_dict())
    assert seen + keys(second) == keys(loaders.ShardDataset(rows.dest))


@pytest.mark.parametrize("way", ["direct", "stock"])
def test_sending_ahead_delivers_what_came_before_an_error(rows, links, tmp_path, way):
    dest, seen = copy_of(rows, tmp_path), []
    flip_tensor(dest / "train/000000.tar", 2)
    with pytest.raises(wds_tools.DataError):
        seen.extend(batch["clip"][0] for batch in onto_device(loaders.ShardDataset(dest, shuffle=False), way))
    assert seen == ["r0", "r1"]


def test_memory_is_unpinned_when_its_loader_goes(rows, links):
    list(loader := onto_device(loaders.ShardDataset(rows.dest), "direct"))
    assert links[0].pinned
    del loader
    gc.collect()
    assert not links[0].pinned


def test_only_stored_bytes_are_sent_and_a_stage_sees_finished_batches(tmp_path, links):
    made = builders.rows(tmp_path, 3, change=lambda i: {"text_embedding": builders.noise(i, 1 + i, 4096)})
    dataset = loaders.ShardDataset(convert(made), batch_size=3)
    (batch,) = loaders.Loader(dataset, device="cpu")
    stored = sum(row[name].nbytes for row in made.rows for name in ("text_embedding", "vae_latent"))
    assert stored < links[0].sizes[0] < stored + batch["text_attention_mask"].nbytes + 2000
    shapes = loaders.Loader(dataset.map(lambda batch: batch["text_embedding"].shape), device="cpu")
    assert list(shapes) == [(3, 512, 4096)]


def test_padding_takes_as_many_operations_for_any_batch_size(rows):
    class Counting(TorchDispatchMode):
        count = 0

        def __torch_dispatch__(self, function, types, arguments=(), options=None):
            self.count += 1
            return function(*arguments, **options or {})

    def operations(batch_size):
        dataset = loaders.ShardDataset(rows.dest, batch_size=batch_size)
        parcel = next(read_pass(dataset.schedule, dataset.schedule.settled(Cursor()), parcel_pool=BufferPool())).batch
        with Counting() as counting:
            open_parcel(parcel.contents, parcel.buffer)
        return counting.count

    assert 0 < operations(2) == operations(20)


def test_any_tensor_survives_a_parcel_in_memory_of_its_own():
    image = builders.noise(1, 2, 3, 4, 5)
    odd = [image.to(memory_format=torch.channels_last), image[0, 0, 0].expand(3, 5), image[:0], image.sum(), image > 0]
    parcel = make_parcel(
        {"odd": odd, "learnt": torch.ones(2, requires_grad=True), "sparse": image.to_sparse()}, BufferPool()
    )
    arrived = open_parcel(parcel.contents, parcel.buffer)
    parcel.buffer.zero_()
    for got, want in zip(arrived["odd"], odd, strict=True):
        same(got, want)
    assert arrived["odd"][0].stride() == odd[0].stride()
    assert arrived["learnt"].requires_grad and arrived["sparse"].is_sparse


def test_to_device_moves_nested_tensors_and_nothing_else():
    (moved,) = loaders.to_device([({"a": [torch.ones(1)], "b": "text"}, 3)], "meta")
    assert moved[0]["a"][0].is_meta and moved[0]["b"] == "text" and moved[1] == 3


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


@pytest.mark.parametrize("workers", [0, 1])
def test_slots_that_other_threads_give_up_are_unpinned_by_the_training_thread(tmp_path, links, workers):
    made = builders.rows(tmp_path, 30, change=lambda i: {"vae_latent": torch.ones(9000 + 2000 * i)})
    dataset = loaders.ShardDataset(convert(made), loaders.TensorRows(4), shuffle=False)
    loader = loaders.Loader(dataset, device="cpu", num_workers=workers, persistent_workers=False)
    eventually(lambda: list(loader) and len(links[0].pinned) < links[0].pins)
    assert links[0].threads == {threading.current_thread()}


def test_a_stateful_loaders_state_counts_only_what_reached_the_device(rows, links):
    def stateful():
        return StatefulDataLoader(loaders.ShardDataset(rows.dest, batch_size=2), batch_size=None)

    first, resumed = stateful(), stateful()
    moved = iter(loaders.to_device(first, "cpu"))
    seen = [next(moved), next(moved)]
    resumed.load_state_dict(first.state_dict())
    same_batches([*seen, *loaders.to_device(resumed, "cpu")], stateful())
    assert len(links[0].transfers) == 2
