"""Each use of another library's private names. A failure here says what an upgrade of that library has changed."""

import os
from types import SimpleNamespace

import pytest
import torch
import webdataset as wds
from torch.utils.data import DataLoader, IterableDataset

from loaders import compat


def test_a_dataloader_keeps_its_workers_in_iterator_workers_and_stops_them_with_shutdown_workers():
    loader = DataLoader(range(2), num_workers=1, persistent_workers=True)
    list(loader)
    (worker,) = loader._iterator._workers
    assert not compat.has_dead_worker(loader)
    compat.stop_workers(loader)
    assert not worker.is_alive() and len(list(loader)) == 2


def test_webdatasets_stages_are_known_by_their_functions_private_names():
    def staged():
        return wds.WebLoader([0])

    assert compat.uncounted_stage(staged().map(str).map_dict().map_tuple().to_tuple("a").rename(a="b")) is None
    assert compat.uncounted_stage(staged().select(bool)) == "select"


@pytest.mark.skipif(not torch.backends.openmp.is_available(), reason="this torch has no OpenMP")
def test_openmp_is_reached_through_torchs_extension_module():
    before = torch.get_num_threads()
    assert compat.openmp_thread_setter()
    with compat.torch_on_this_thread_only():
        assert torch.get_num_threads() == 1
    assert torch.get_num_threads() == before


def test_the_c_library_makes_memory_files():
    fd = compat.memory_file("test")
    assert "memfd:test" in os.readlink(f"/proc/self/fd/{fd}") and not os.get_inheritable(fd)
    os.close(fd)


@pytest.mark.integration
def test_accelerates_loaders_are_told_by_the_names_of_their_frames():
    from accelerate import Accelerator, skip_first_batches

    class Asking(IterableDataset):
        def __iter__(self):
            yield torch.tensor([compat.is_under_accelerate_loader()])

    class Loader(DataLoader):
        asked = []

        def __getattribute__(self, name):
            if name == "dataset":
                Loader.asked.append(compat.is_asked_by_skip_first_batches())
            return super().__getattribute__(name)

    stock = Loader(Asking(), batch_size=None)
    assert list(Accelerator(cpu=True).prepare(stock)) == [True] and not any(Loader.asked)
    assert list(skip_first_batches(stock, 0)) == [False] and any(Loader.asked)


@pytest.mark.integration
def test_lightning_sets_epochs_from_a_function_named_set_sampler_epoch():
    from lightning.fabric.utilities.data import _set_sampler_epoch

    told = []
    sampler = SimpleNamespace(set_epoch=lambda epoch: told.append(compat.is_told_by_lightning()))
    _set_sampler_epoch(SimpleNamespace(sampler=sampler), 0)
    sampler.set_epoch(0)
    assert told == [True, False]


def test_torchdata_loads_a_datasets_state_from_its_own_package():
    from torchdata.stateful_dataloader import StatefulDataLoader

    class Asking(IterableDataset):
        told = []

        def __iter__(self):
            return iter([0])

        def state_dict(self):
            return {"any": 1}

        def load_state_dict(self, state):
            Asking.told.append(compat.is_told_by_torchdata())

    loader = StatefulDataLoader(Asking())
    loader.load_state_dict(loader.state_dict())
    list(loader)
    Asking().load_state_dict({})
    assert Asking.told == [True, False]


@pytest.mark.integration
def test_the_transformers_trainer_has_a_local_named_epoch_when_it_skips_batches():
    from transformers import Trainer

    code = Trainer._run_epoch.__code__
    assert "epoch" in code.co_varnames and "get_resumed_dataloader" in code.co_names
    assert compat.epoch_of_transformers_trainer() is None
