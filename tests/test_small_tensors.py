"""Batches of many small tensors take quicker ways than the rest, and must come out the same."""

import builders
import pyarrow as pa
import pytest
import torch
from judges import convert, flip_tensor, in_order, same, same_batches

import loaders
import wds_tools
from loaders import stacks
from wds_tools.cells import getter


class StepByStep(loaders.LatentBlocks):
    def plan(self, index, examples, draw):
        return super().plan(index, examples, draw) | {"count": [len(examples)] * len(examples)}


def latent_table(root, count):
    made = builders.latent_table(root, count)
    made.dest = convert(made, text_embeds=root / "embeds.safetensors", val_mod=10**9)
    return made


@pytest.mark.parametrize("dtype", [torch.float16, torch.float32, torch.bfloat16, torch.int8])
@pytest.mark.parametrize("group_bytes", [1, 1200, 1 << 20])
def test_windows_equal_the_source_however_many_are_copied_at_once(tmp_path, monkeypatch, dtype, group_bytes):
    monkeypatch.setattr(stacks, "_GROUP_BYTES", group_bytes)
    made = latent_table(tmp_path, 23)
    for batch in loaders.ShardDataset(made.dest, loaders.LatentBlocks(dtype=dtype), batch_size=8):
        places = zip(batch["global_idx"] // 10, batch["start"], strict=True)
        same(batch["latents"], torch.stack([made.latents[i, :, at : at + 4].to(dtype) for i, at in places]))
        same(batch["text_emb"], made.embeds["emb"][batch["caption_id"]])


@pytest.mark.parametrize("count, world_size, workers", [(41, 1, 0), (41, 4, 0), (43, 3, 2)])
def test_steps_planned_together_equal_steps_planned_alone(tmp_path, count, world_size, workers):
    made = latent_table(tmp_path, count)
    for rank in range(world_size):
        options = {"batch_size": 5, "rank": rank, "world_size": world_size}
        together, alone = (
            list(loaders.Loader(loaders.ShardDataset(made.dest, recipe, **options), num_workers=workers))
            for recipe in (loaders.LatentBlocks(), StepByStep())
        )
        assert all(batch.pop("count")[0] == len(batch["clip"]) for batch in alone)  # a subclass sees one batch
        same_batches(together, alone)


@pytest.mark.parametrize("batch_size", [1, 6])
def test_widening_works_in_inference_mode_and_leaves_the_thread_count_alone(tmp_path, batch_size):
    made, threads = latent_table(tmp_path, 60), torch.get_num_threads()
    want = in_order(made.dest, batch_size=batch_size)
    with torch.inference_mode():
        same_batches(in_order(made.dest, batch_size=batch_size), want)
    assert torch.get_num_threads() == threads


def test_a_damaged_shared_row_is_an_error_every_time(tmp_path):
    made = latent_table(tmp_path, 12)
    key = flip_tensor(made.dest / "shared/captions/000000.tar", 2)
    dataset = loaders.ShardDataset(made.dest, loaders.LatentBlocks(random_caption=False), batch_size=12, shuffle=False)
    for _ in range(2):
        with pytest.raises(wds_tools.DataError, match=key):
            list(dataset)


@pytest.mark.parametrize(
    "values, kind",
    [
        ([-(1 << 63), 0, 1 << 62], pa.int64()),
        ([0.5, float("inf")], pa.float64()),
        ([True, False], pa.bool_()),
        (["", "猫", "a\0b"], pa.large_string()),
        ([""], pa.string()),
        ([[], [1, 2], [3]], pa.large_list(pa.int64())),
        ([[]], pa.list_(pa.float64())),
        ([[1, None], []], pa.list_(pa.int64())),
        ([["a"], []], pa.list_(pa.string())),
    ],
)
def test_cells_read_in_place_equal_arrows_own(values, kind):
    for whole in (values * 9, [*values, None] * 9, [None] * 12):
        for skipped in (0, 1, 8):
            array = pa.array(whole, kind)[skipped:]
            assert repr(list(map(getter(array), range(len(array))))) == repr(whole[skipped:])
