"""Each use of another library's private names. A failure here says what an upgrade of that library has changed."""

import os

import pytest
import torch
import webdataset as wds
from torch.utils.data import DataLoader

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


def test_a_process_group_has_a_store(tmp_path):
    torch.distributed.init_process_group("gloo", init_method=f"file://{tmp_path}/store", rank=0, world_size=1)
    try:
        store = compat.store_of_default_group()
        assert [store.compare_set("key", "", value) for value in "12"] == [b"1", b"1"]
    finally:
        torch.distributed.destroy_process_group()


@pytest.mark.integration
def test_accelerate_asks_the_loader_that_was_last_added_for_its_end():
    from accelerate.state import GradientState

    class Ended:
        end_of_dataloader = True

    with compat.as_accelerates_loader(GradientState(), Ended):
        assert GradientState().end_of_dataloader
    assert not GradientState().in_dataloader


@pytest.mark.integration
def test_the_transformers_trainer_has_a_local_named_epoch_when_it_skips_batches():
    from transformers import Trainer

    code = Trainer._run_epoch.__code__
    assert "epoch" in code.co_varnames and "get_resumed_dataloader" in code.co_names
