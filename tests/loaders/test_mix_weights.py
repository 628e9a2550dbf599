"""Changing the weights of a mix: whenever that is done, no dataset repeats or skips an example."""

from itertools import islice

import pytest
import torch
import varied_clips as clips
import webdataset as wds
from hypothesis import given, settings
from hypothesis import strategies as st
from judges import keys, same, same_batches
from torchdata.stateful_dataloader import StatefulDataLoader

import loaders
import wds_tools

STEPS = 12


@pytest.fixture(scope="module")
def dest(tmp_path_factory):
    return clips.write(tmp_path_factory.mktemp("mix") / "clips", 21)


def part(dest, source):
    return loaders.ShardDataset(dest, loaders.Windows(2, tensors=["video"]), where=[("shape", "=", source)])


def mix_of(dest):
    return loaders.Mix([part(dest, source) for source in range(3)], [1, 1, 1], steps=STEPS)


def sources(batches):
    return [int(batch["__source__"][0]) for batch in batches]


def shares(batches):
    return [sources(batches).count(source) for source in range(3)]


def assert_each_goes_on_in_its_own_order(dest, batches):
    for source in range(3):
        mine = [batch for batch in batches if batch["__source__"][0] == source]
        alone = loaders.Loader(part(dest, source)).repeat(100)
        for got, want in zip(mine, alone, strict=False):
            same(got, want)


def resumed(dest, state, **options):
    mix = mix_of(dest)
    loader = loaders.Loader(mix, **options)
    loader.load_state_dict(state)
    return mix, loader


def test_source_is_the_place_in_the_outermost_mix_and_a_tensor_of_that_name_survives(dest, tmp_path):
    with wds_tools.DatasetWriter(tmp_path / "own") as writer:
        writer.write("own", {"__source__": torch.tensor(7)})
    inner = loaders.Mix([part(dest, 0), loaders.ShardDataset(tmp_path / "own")], [1, 1], steps=4)
    batches = list(loaders.Mix([part(dest, 1), inner], [1, 2], steps=STEPS))
    for batch in batches:
        same(batch["__source__"], torch.tensor([batch["clip"] == ["own"] or clips.numbers(batch)[0] % 3 == 0]).long())
    assert [batch["__source___"].item() for batch in batches if batch["clip"] == ["own"]] == [7] * 4
    with pytest.raises(ValueError, match="inside another Mix"):
        inner.set_weights([1, 0])


WEIGHTS = st.lists(st.sampled_from([0, 0.1, 1, 3]), min_size=3, max_size=3).filter(any)
EVENTS = st.lists(st.tuples(st.integers(1, STEPS + 1), st.none() | WEIGHTS), min_size=1, max_size=6)


@settings(max_examples=25)
@given(events=EVENTS)
def test_any_history_of_stops_and_new_weights_repeats_and_skips_nothing(dest, events):
    batches, loader = [], loaders.Loader(mix_of(dest))
    in_force = [1, 1, 1]
    for steps, weights in events:
        taken = list(islice(loader, steps))
        assert all(in_force[source] for source in sources(taken))
        batches += taken
        mix, loader = resumed(dest, clips.saved(loader))
        if weights:
            mix.set_weights(in_force := weights)
    assert_each_goes_on_in_its_own_order(dest, batches + list(loader) + list(loader))


def persistent(mix):
    return loaders.Loader(mix, num_workers=2)


def stock(**options):
    return lambda mix: wds.WebLoader(mix, batch_size=None, **options)


LOADERS = {
    "Loader": loaders.Loader,
    "Loader with workers": persistent,
    "none": lambda mix: mix,
    "stock workers": stock(num_workers=2),
    "stock persistent workers": stock(num_workers=2, persistent_workers=True),
}


@pytest.mark.parametrize("is_made_anew", [False, True])
@pytest.mark.parametrize("make_loader", LOADERS.values(), ids=LOADERS)
def test_new_weights_reach_the_next_pass_of_any_loader(dest, make_loader, is_made_anew):
    mix, batches = mix_of(dest), []
    loader = make_loader(mix)
    plan = [
        (None, [4, 4, 4]),
        ([3, 1, 0], [9, 3, 0]),
        (None, [9, 3, 0]),
        ([0, 1, 2], [0, 4, 8]),
        ([1, 1, 1], [4, 4, 4]),
    ]
    for epoch, (weights, want) in enumerate(plan):
        if epoch % 2:  # the two calls may come in either order
            mix.set_epoch(epoch)
        if weights:
            mix.set_weights(weights)
        if not epoch % 2:
            mix.set_epoch(epoch)
        batches += make_loader(mix) if is_made_anew else loader
        assert shares(batches[-STEPS:]) == want
    assert_each_goes_on_in_its_own_order(dest, batches)


def test_weights_set_during_a_pass_wait_for_its_end_also_after_a_resume(dest):
    mix = mix_of(dest)
    loader = persistent(mix)
    under_way = iter(loader)
    before = list(islice(under_way, 5))
    mix.set_weights([0, 0, 1])
    _, again = resumed(dest, clips.saved(loader))
    rest, following = list(under_way), list(loader)
    assert shares(before + rest) == [4, 4, 4] and shares(following) == [0, 0, STEPS]
    same_batches([*again, *again], rest + following)


def test_a_pass_that_was_left_for_new_weights_repeats_nothing(dest):
    mix = mix_of(dest)
    loader = loaders.Loader(mix)
    before = list(islice(loader, 5))
    mix.set_weights([1, 0, 1])
    after = list(loader)
    assert shares(after) == [6, 0, 6]
    assert_each_goes_on_in_its_own_order(dest, before + after)


def test_a_state_restores_its_weights_and_a_later_call_wins(dest):
    mix = mix_of(dest)
    mix.set_weights([0, 1, 0])
    loader = loaders.Loader(mix)
    list(islice(loader, 4))
    state = clips.saved(loader)

    other = mix_of(dest)
    other.set_weights([1, 0, 0])
    loader = loaders.Loader(other)
    loader.load_state_dict(state)
    assert sources([*loader, *loader, *loaders.Loader(other)]) == [1] * (3 * STEPS - 4)
    loader.load_state_dict(state)
    other.set_weights([0, 0, 1])
    assert sources(loader) == [2] * (STEPS - 4)
    for broken in ('"weights":[0,0,0]', '"weights":[1]', '"weights":[1,1,"1"]'):
        with pytest.raises(ValueError, match="not a loader's state"):
            loader.load_state_dict(state | {"steps": state["steps"].replace('"weights":[0.0,1.0,0.0]', broken)})


def test_setting_the_weights_that_are_in_force_changes_nothing(dest):
    loader = loaders.Loader(mix_of(dest))
    list(islice(loader, 5))
    mix, again = resumed(dest, clips.saved(loader))
    mix.set_weights([2, 2, 2])
    assert keys(again) == keys(mix_of(dest))[5:]
    for weights in ([1, 1], [0, 0, 0], [1, -1, 1], [1, float("nan"), 1], {0: 1, 1: 1, 2: 1}):
        with pytest.raises(ValueError, match="a weight for each dataset"):
            mix.set_weights(weights)


def test_torchdata_resumes_set_weights_without_workers_and_otherwise_refuses(dest):
    def stateful(weights=None, workers=0):
        mix = mix_of(dest)
        if weights:
            mix.set_weights(weights)
        return StatefulDataLoader(mix, batch_size=None, num_workers=workers)

    stopped, again, unclear = stateful([0, 1, 1]), stateful(), stateful([1, 0, 0])
    under_way = iter(stopped)
    list(islice(under_way, 5))
    for loader in (again, unclear):
        loader.load_state_dict(stopped.state_dict())
    same_batches(again, under_way)
    for loader in (unclear, stateful([0, 1, 1], workers=1)):
        with pytest.raises(ValueError, match=r"Use loaders\.Loader"):
            list(loader)
