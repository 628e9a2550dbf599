import copy
import pickle
from collections import Counter
from functools import partial
from itertools import islice

import builders
import numpy as np
import pytest
import torch
import webdataset as wds
from judges import convert, copy_of, flip_tensor, keys, same, same_batches

import loaders
import wds_tools


def dataset(made, epoch=0, **options):
    opened = loaders.ShardDataset(made.dest, **{"batch_size": 2, **options})
    opened.set_epoch(epoch)
    return opened


@pytest.mark.parametrize("method", ["fork", "spawn", "forkserver"])
@pytest.mark.parametrize("ours", [True, False], ids=["Loader", "WebLoader"])
def test_workers_change_nothing_and_hear_of_each_epoch(stream, method, ours):
    opened = dataset(stream, rank=1, world_size=2)
    opened.fetch(opened.clips()["clip"][0].as_py())  # files are open and buffers made before the workers start
    options = {"num_workers": 2, "multiprocessing_context": method, "persistent_workers": True}
    loader = loaders.Loader(opened, **options) if ours else wds.WebLoader(opened, batch_size=None, **options)
    for epoch in (4, 1):
        opened.set_epoch(epoch)
        same_batches(loader, dataset(stream, epoch, rank=1, world_size=2))


@pytest.mark.parametrize("world_size, workers", [(1, 3), (3, 2), (8, 0), (25, 0)])
def test_ranks_share_one_order_and_one_length(rows, world_size, workers):
    datasets = [dataset(rows, rank=rank, world_size=world_size) for rank in range(world_size)]
    ranks = [list(loaders.Loader(each, num_workers=workers, persistent_workers=False)) for each in datasets]
    assert {len(batches) for batches in ranks} == {len(each) for each in datasets} == {-(-21 // (2 * world_size))}
    assert keys(batch for step in zip(*ranks, strict=True) for batch in step) == keys(dataset(rows))


def test_an_epoch_without_batches_is_an_error(rows):
    with pytest.raises(ValueError, match="21 examples: drop_last"):
        len(dataset(rows, batch_size=22, drop_last=True))
    with pytest.raises(ValueError, match="0 examples: check where"):
        list(dataset(rows, where=[("fps", ">", 99)]))


def test_a_loader_moves_on_after_a_finished_pass_and_not_after_an_abandoned_one(rows):
    loader = loaders.Loader(dataset(rows), num_workers=2)
    first = keys(loader)
    next(iter(loader))
    second = keys(batch for _, batch in zip(range(len(loader)), loader, strict=False))  # never sees StopIteration
    assert [first, second, keys(loader)] == [keys(dataset(rows, epoch)) for epoch in range(3)]
    assert len({tuple(first), tuple(second), tuple(keys(dataset(rows, seed=1)))}) == 3


def epochs_of(rows, passes):
    """For each pass, the epoch whose first batches it has."""
    known = [keys(dataset(rows, epoch)) for epoch in range(8)]
    return [next(epoch for epoch, own in enumerate(known) if own[: len(each)] == each) for each in map(keys, passes)]


LOADERS = {
    "Loader": loaders.Loader,
    "Loader with workers": partial(loaders.Loader, num_workers=2),
    "the dataset itself": lambda opened: opened,
    "stock": partial(wds.WebLoader, batch_size=None),
    "stock workers": partial(wds.WebLoader, batch_size=None, num_workers=2),
    "stock persistent workers": partial(wds.WebLoader, batch_size=None, num_workers=2, persistent_workers=True),
}


@pytest.mark.parametrize("is_made_anew", [False, True])
@pytest.mark.parametrize("make_loader", LOADERS.values(), ids=LOADERS)
def test_no_pass_repeats_by_accident(rows, make_loader, is_made_anew):
    opened = loaders.ShardDataset(rows.dest, batch_size=1)
    kept = make_loader(opened)

    def take(count):
        torch.manual_seed(0)  # so every DataLoader has the same seed
        return list(islice(make_loader(opened) if is_made_anew else kept, count))

    assert epochs_of(rows, map(take, [21, None, 3, None, 3, 3, 3, 3])) == [0, 1, 2, 2, 3, 3, 4, 5]
    opened.set_epoch(1)
    assert epochs_of(rows, map(take, [None, None])) == [1, 2]


def test_a_stock_pass_over_an_unshuffled_dataset_has_the_same_draws_each_time(stream):
    opened = loaders.ShardDataset(stream.dest, shuffle=False)
    same_batches(list(opened), opened)


@pytest.mark.parametrize("make_loader", [loaders.Loader, lambda opened: opened])
def test_a_dataset_that_repeats_moves_on_by_the_epochs_that_it_covered(rows, make_loader):
    twice, short = make_loader(dataset(rows).repeat(2)), make_loader(dataset(rows).with_epoch(3))
    assert epochs_of(rows, [list(twice)[:11], list(twice)[:11]]) == [0, 2]
    assert epochs_of(rows, [short, short, short]) == [0, 1, 2]


@pytest.mark.parametrize("workers", [0, 2])
def test_with_epoch_goes_on_through_the_epochs_and_resumes(rows, workers):
    def make():
        return loaders.Loader(loaders.ShardDataset(rows.dest, batch_size=3), num_workers=workers).with_epoch(5)

    loader, seen = make(), []
    for number in range(7):
        seen += keys(loader)
        if number % 2:
            state, loader = loader.state_dict(), make()
            loader.load_state_dict(state)
    assert len(loader) == 5 and seen == [key for epoch in range(5) for key in keys(dataset(rows, epoch))]


def test_a_look_at_a_batch_keeps_a_loaded_position(rows):
    loader = loaders.Loader(dataset(rows))
    loader.seek(11 + 4)
    next(iter(loader))
    loader.set_epoch(1)
    assert keys(loader) == keys(dataset(rows, 1))[8:]


def test_workers_that_started_before_the_rank_was_known_are_started_again(rows, monkeypatch):
    loader = loaders.Loader(dataset(rows), num_workers=1)
    next(iter(loader))
    monkeypatch.setenv("WORLD_SIZE", "2")
    monkeypatch.setenv("RANK", "1")
    assert keys(loader) == keys(dataset(rows, rank=1, world_size=2))


@pytest.mark.parametrize(
    "task, count", [("SLURM_PROCID", "SLURM_NTASKS"), ("OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE")]
)
def test_one_of_several_tasks_without_a_rank_does_not_read_everything(rows, monkeypatch, task, count):
    monkeypatch.setenv(task, "1")
    monkeypatch.setenv(count, "4")
    opened = dataset(rows)
    with pytest.raises(ValueError, match="one of 4 tasks"):
        list(opened)
    assert len(keys(dataset(rows, world_size=1))) == 21
    monkeypatch.setenv(count, "1")
    assert len(keys(opened)) == 21


def test_repeat_goes_through_fresh_epochs(rows):
    want = keys(dataset(rows)) + keys(dataset(rows, 1))
    assert keys(dataset(rows).repeat(2)) == keys(loaders.Loader(dataset(rows)).repeat(2)) == want


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda each: pickle.loads(pickle.dumps(each))])
def test_a_full_copy_has_an_epoch_of_its_own(rows, clone):
    opened = dataset(rows, 2)
    other = clone(opened)
    loader = wds.WebLoader(other, batch_size=None, num_workers=1, persistent_workers=True)
    assert keys(loader) == keys(dataset(rows, 2))
    other.set_epoch(3)
    assert (keys(opened), keys(loader)) == (keys(dataset(rows, 2)), keys(dataset(rows, 3)))


def test_ranks_are_looked_up_when_they_are_needed(rows, monkeypatch):
    opened, alone = dataset(rows), dataset(rows, world_size=1)
    monkeypatch.setenv("WORLD_SIZE", "4")
    assert len(opened) == 3
    with pytest.raises(ValueError, match="RANK is not set"):
        list(opened)
    monkeypatch.setenv("RANK", "3")
    assert keys(opened) == keys(dataset(rows, rank=3, world_size=4)) and len(keys(alone)) == 21
    with pytest.raises(ValueError, match="Pass both"):
        len(dataset(rows, world_size=2))


@pytest.mark.parametrize(
    "options, message",
    [
        ({"batch_size": 0}, "batch_size"),
        ({"rank": 2, "world_size": 2}, "rank must be below"),
        ({"split": "test"}, "It has: train"),
        ({"recipe": loaders.StreamSpans()}, "is for the stream-cache layout"),
        ({"recipe": loaders.TensorRows}, "must be an object"),
        ({"recipe": loaders.TensorRows(columns=["typo"])}, "no tensor 'typo'"),
        ({"where": [("typo", "=", 1)]}, "no metadata column 'typo'"),
        ({"where": [("fps", "~", 1)]}, "cannot be used"),
        ({"where": [("fps", "=", "fast")]}, "cannot be used"),
        ({"max_tokens": 9}, "pad="),
        ({"recipe": loaders.TensorRows(cfg_rate=0.1, columns=["vae_latent"])}, "cfg_rate=0.1 would do nothing"),
        ({"shuffle": "yes"}, "shuffle must be"),
        ({"revision": "latest"}, '"newest"'),
        ({"group": 2}, "group must be"),
        ({"revision": 2}, "revisions 1 to 1"),
        ({"cache_size": "1GB"}, "cache_dir"),
    ],
)
def test_a_wrong_argument_is_refused_at_once(rows, options, message):
    with pytest.raises(ValueError, match=message):
        dataset(rows, **options)


def test_where_and_columns_read_nothing_that_they_leave_out(rows, tmp_path):
    dest = copy_of(rows, tmp_path)
    assert flip_tensor(dest / "train/000000.tar", 1).startswith("r1__")
    chosen = loaders.ShardDataset(dest, where=[("fps", "<", 25), ("clip", "not in", ["r0"])], batch_size=4)
    assert sorted(clip for batch in chosen for clip in batch["clip"]) == sorted(f"r{i}" for i in range(2, 21, 2))
    assert len(keys(loaders.ShardDataset(dest, loaders.TensorRows(columns=["text_embedding"])))) == 21
    assert len(keys(loaders.ShardDataset(dest, verify=False))) == 21
    with pytest.raises(wds_tools.DataError, match=r"vae_latent of key r1__\S+ in train/000000.tar"):
        list(loaders.Loader(loaders.ShardDataset(dest), num_workers=2))


def test_batches_before_a_damaged_one_are_delivered(rows, tmp_path):
    dest, seen = copy_of(rows, tmp_path), []
    flip_tensor(dest / "train/000000.tar", 2)
    with pytest.raises(wds_tools.DataError):
        seen.extend(batch["clip"][0] for batch in loaders.ShardDataset(dest, shuffle=False))
    assert seen == ["r0", "r1"]


def test_buckets_go_by_whole_clips_not_by_their_first_span(tmp_path):
    made = builders.rows(tmp_path, 18, change=lambda i: {"vae_latent": builders.noise(i, 2, 4 + i % 3, 2 + i % 2)})
    made.dest = convert(made, time_axis=["vae_latent=1"], span=2)
    shapes = Counter(batch["vae_latent"].shape for batch in dataset(made, batch_size=3, bucket=True))
    assert shapes == {(3, 2, steps, width): 1 for steps in (4, 5, 6) for width in (2, 3)}
    padded = dataset(made, recipe=loaders.TensorRows(pad=["vae_latent"]), batch_size=9, bucket=True, max_tokens=18)
    batches = list(padded)
    assert (
        len(set(keys(batches))) == 18
        and max(len(each["clip"]) * each["vae_latent_length"].max() for each in batches) == 18
    )


def test_a_mix_keeps_its_weights_and_each_dataset_its_epochs(rows, stream):
    mix = loaders.Mix([dataset(rows), dataset(stream)], [3, 1], steps=20, seed=5)
    loader = loaders.Loader(mix, num_workers=2)
    batches = list(loader) + list(loader)
    assert len(loader) == 20 and sum("x" in batch for batch in batches[:20]) == 5
    for source, made in enumerate((rows, stream)):
        mine = [batch for batch in batches if ("x" in batch) == source]
        alone = [batch for epoch in range(4) for batch in dataset(made, epoch)][: len(mine)]
        same_batches(mine, [batch | {"__source__": torch.full((len(batch["clip"]),), source)} for batch in alone])
    loader.seek(27)
    resumed = loaders.Loader(loaders.Mix([dataset(rows), dataset(stream)], [0.75, 0.25], steps=20, seed=5))
    resumed.load_state_dict(loader.state_dict())
    same_batches(resumed, batches[27:])
    with pytest.raises(ValueError, match="weights"):
        loaders.Loader(loaders.Mix([dataset(rows), dataset(stream)], [1, 1], steps=20, seed=5)).load_state_dict(
            loader.state_dict()
        )


def test_all_ranks_of_a_mix_take_each_step_from_the_same_dataset(rows, stream):
    def kinds(rank):
        datasets = [dataset(made, rank=rank, world_size=2) for made in (rows, stream)]
        return ["x" in batch for batch in loaders.Mix(datasets, [1, 1], steps=16)]

    assert kinds(0) == kinds(1) != sorted(kinds(0))


def test_loading_leaves_the_global_generators_alone(rows):
    before = torch.get_rng_state()
    list(loaders.Loader(dataset(rows), num_workers=1))
    assert torch.equal(torch.get_rng_state(), before)


def test_two_loaders_on_one_dataset_keep_their_own_positions(rows):
    shared, want = dataset(rows), keys(dataset(rows))
    training, preview = loaders.Loader(shared, num_workers=1), loaders.Loader(shared)
    batches = iter(training)
    seen = keys(islice(batches, 3))
    before = training.state_dict()
    assert keys(preview) == want
    preview.set_epoch(7)
    preview.seek(40)
    assert training.state_dict() == before
    assert seen + keys(batches) == want and keys(training) == keys(dataset(rows, 1))
    shared.set_epoch(5)  # this one is for all
    assert keys(training) == keys(preview) == keys(dataset(rows, 5))


def test_a_loader_that_is_made_anew_goes_on_with_the_next_epoch(rows):
    shared = dataset(rows, 3)
    got = [keys(loaders.Loader(shared)), keys(islice(loaders.Loader(shared), 11)), keys(loaders.Loader(shared))]
    assert got == [keys(dataset(rows, epoch)) for epoch in (3, 4, 5)]


def test_a_rank_that_alone_went_through_the_dataset_still_trains_in_step_with_the_others(rows):
    first, second = (dataset(rows, 3, rank=rank, world_size=2) for rank in range(2))
    assert keys(first) != keys(first)  # such as for statistics, before training
    got = keys(loaders.Loader(first)) + keys(loaders.Loader(second))
    assert got == [key for rank in range(2) for key in keys(dataset(rows, 3, rank=rank, world_size=2))]


@pytest.mark.parametrize("options", [{}, {"bucket": True}])
def test_even_fills_every_batch_with_whole_flagged_examples(rows, options):
    ranks = [dataset(rows, batch_size=5, rank=rank, world_size=4, even=True, **options) for rank in range(4)]
    batches = [batch for step in zip(*ranks, strict=True) for batch in step]
    assert sorted(keys(batches)) == sorted(keys(dataset(rows))) and len(batches) == 8
    for batch in batches:
        assert {len(value) for value in batch.values()} == {5}
        same(batch["vae_latent"], torch.stack([rows.rows[int(clip[1:])]["vae_latent"] for clip in batch["clip"]]))


class Repeating:
    def __init__(self, times):
        self.times = times

    def examples(self, index, clips):
        return loaders.Examples(np.concatenate([clips, *[clips[:4]] * (self.times - 1)]))

    def plan(self, index, examples, draw):
        return {"noise": draw.uniform("noise")}


def test_each_repeat_has_draws_of_its_own_and_the_first_keeps_those_that_it_had(rows):
    def noise(times, **options):
        return torch.cat([batch["noise"] for batch in dataset(rows, recipe=Repeating(times), **options)]).tolist()

    repeated = noise(3, shuffle=False)
    assert len(set(repeated)) == 21 + 8 and repeated[:21] == noise(1, shuffle=False)
    assert sorted(noise(3, batch_size=5)) == sorted(repeated)
