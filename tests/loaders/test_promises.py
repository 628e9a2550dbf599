"""Every order keeps the five promises of docs/training.md. To cover a new one, add a line to ORDERS."""

import math
from collections import Counter
from dataclasses import dataclass, field

import pytest
import varied_clips as clips
from hypothesis import given, settings
from hypothesis import strategies as st
from judges import keys, same_batches

import loaders
import wds_tools

ONE_SHAPE = [("shape", "=", 0)]
WINDOWS = loaders.Windows(3, pad={"text": 4})
WHOLE = loaders.Windows(pad={"text": 4}, patch=(1, 2, 2))


@dataclass(frozen=True)
class Way:
    """`options` are ShardDataset's. A mix is of two such datasets, and may have its weights changed."""

    options: dict = field(default_factory=dict)
    is_mix: bool = False
    new_weights: list | None = None
    ranks_share_a_step: bool = True  # whether a step has the same examples on any ranks, at the same global batch


ORDERS = {
    "plain": Way({"where": ONE_SHAPE}),
    "buckets": Way({"bucket": True}),
    "a size for each bucket": Way(
        {"bucket": True, "batch_size": lambda shape: 6 - shape[-1]}, ranks_share_a_step=False
    ),
    "token budget": Way({"recipe": WHOLE, "bucket": True, "max_tokens": 48}, ranks_share_a_step=False),
    "packed": Way({"recipe": WHOLE, "pack": True, "max_tokens": 64, "even": False}, ranks_share_a_step=False),
    "weights": Way({"where": ONE_SHAPE, "weights": "weight"}),
    "weights in buckets": Way({"bucket": True, "weights": "weight"}),
    "blocks": Way({"where": ONE_SHAPE, "shuffle": "blocks", "lanes": 12}),
    "blocks in many lanes": Way({"where": ONE_SHAPE, "shuffle": "blocks", "lanes": 132}),
    "mix of blocks": Way({"where": ONE_SHAPE, "shuffle": "blocks", "lanes": 12}, is_mix=True),
    "mix": Way({"bucket": True}, is_mix=True),
    "mix with new weights": Way({"bucket": True}, is_mix=True, new_weights=[1, 4]),
}
RUNS = st.fixed_dictionaries(
    {
        "count": st.integers(1, 60),
        "world_size": st.integers(1, 4),
        "workers": st.integers(1, 3),
        "epoch": st.integers(0, 3),
        "options": st.fixed_dictionaries(
            {
                "batch_size": st.integers(2, 5),
                "seed": st.integers(0, 9),
                "shuffle": st.booleans(),
                "even": st.booleans(),
            }
        ),
    }
)
MIX_STEPS = 9


@pytest.fixture(scope="module")
def whole(tmp_path_factory):
    return clips.write(tmp_path_factory.mktemp("promises") / "whole")


@pytest.fixture(scope="module")
def damaged(whole):
    return clips.damaged_copy(whole, whole.with_name("damaged"), [0])


def make(way, dest, run, rank=0, **changed):
    options = {"recipe": WINDOWS, "world_size": run["world_size"]} | run["options"] | way.options | changed
    options["where"] = [("number", "<", run["count"]), *options.get("where", [])]
    dataset = loaders.ShardDataset(dest, rank=rank, **options)
    if way.is_mix:
        other = loaders.ShardDataset(dest, rank=rank, **options | {"seed": 10})
        dataset = loaders.Mix([dataset, other], [2, 1], steps=MIX_STEPS)
    if way.new_weights:
        dataset.set_weights(way.new_weights)
    return dataset


def loader_of(way, dest, run, rank=0, workers=0, **changed):
    loader = loaders.Loader(make(way, dest, run, rank, **changed), num_workers=workers)
    loader.set_epoch(run["epoch"])
    return loader


def examples_of(step):
    """Each one's key and draw."""
    return [
        (key, int(start))
        for batch in step
        for key, start, filler in zip(batch["__key__"], batch["start"], batch["__filler__"], strict=True)
        if not filler
    ]


def assert_each_comes_as_often_as_it_should(way, run, steps):
    batches = [batch for step in steps for batch in step]
    if way.is_mix:  # each dataset gives its own steps in their order, which the other lines hold to the promise
        assert len(steps) == MIX_STEPS and all(
            len({int(each["__source__"][0]) for each in step}) == 1 for step in steps
        )
        return
    assert len(set(keys(batches))) == len(keys(batches))
    seen = Counter(clips.real_numbers(batches))
    for number in range(60):
        is_chosen = number < run["count"] and ("where" not in way.options or number % 3 == 0)
        times = is_chosen * (clips.weight(number) if "weights" in way.options else 1)
        assert math.floor(times) <= seen[number] <= math.ceil(times)


@pytest.mark.parametrize("way", ORDERS.values(), ids=ORDERS)
@settings(max_examples=8)
@given(run=RUNS)
def test_an_order_keeps_the_five_promises(whole, damaged, way, run):
    world_size, last_rank = run["world_size"], run["world_size"] - 1
    ranks = [loader_of(way, whole, run, rank) for rank in range(world_size)]
    steps, states = [], [clips.saved(ranks[0])]
    for step in zip(*ranks, strict=True):
        steps.append(step)
        states.append(clips.saved(ranks[0]))
        assert all(clips.saved(loader) == states[-1] for loader in ranks)
    own = [step[last_rank] for step in steps]

    # One order
    same_batches(loader_of(way, whole, run, last_rank, run["workers"]), own)
    alone = {"world_size": 1}
    if way.ranks_share_a_step:
        alone["batch_size"] = run["options"]["batch_size"] * world_size
    on_one_rank = [examples_of([batch]) for batch in loader_of(way, whole, run, **alone)]
    if way.ranks_share_a_step:
        assert on_one_rank == list(map(examples_of, steps))
    assert Counter(each for step in on_one_rank for each in step) == Counter(examples_of(sum(steps, ())))

    # Exactly once, and no hang
    assert all(len(loader) == len(steps) for loader in ranks)
    assert_each_comes_as_often_as_it_should(way, run, steps)

    # Resume anywhere
    following = list(ranks[last_rank])
    resumed = loaders.Loader(make(way, whole, run, last_rank))
    for done, state in enumerate(states):
        resumed.load_state_dict(state)
        same_batches([*resumed, next(iter(resumed))], [*own[done:], following[0]])

    # A batch is yours: these have been held through all of the above.
    for batch in sum(steps, ()):
        clips.assert_right_bytes(batch)

    # Right bytes or an error. With skip_bad, everything else is as it would have been.
    for rank in range(world_size):
        batches = [step[rank] for step in steps]
        if any(0 in clips.numbers(batch) for batch in batches):
            with pytest.raises(wds_tools.DataError, match="0__000000"):
                list(loader_of(way, damaged, run, rank))
            if run["count"] > 3:
                with pytest.warns(UserWarning, match="Skipped 0__000000"):
                    mended = list(loader_of(way, damaged, run, rank, skip_bad=20))
                for got, want in zip(mended, batches, strict=True):
                    clips.assert_right_bytes(got)
                    assert examples_of([got]) == [each for each in examples_of([want]) if each[0][:3] != "0__"]
