"""A run goes on, each example once, through any changes of ranks, sizes and data."""

import json
import math
import shutil
import tempfile
from collections import Counter
from itertools import islice
from pathlib import Path

import pytest
import varied_clips as clips
from hypothesis import given, settings
from hypothesis import strategies as st
from judges import keys, same_batches

import loaders
import wds_tools

COUNT = 40
# Text is padded and its shapes are free, so this recipe's examples fit any batch.
TEXT = loaders.Windows(2, stride=3, random_start=False, tensors=["text"], pad={"text": 4})
WHOLE = loaders.Windows(tensors=["video"], patch=(1, 2, 2))
WAYS = {
    "any order": (
        TEXT,
        [{}, {"bucket": True}, {"shuffle": "blocks"}, {"shuffle": "blocks", "lanes": 12, "bucket": True}],
    ),
    "by shape": (
        WHOLE,
        [
            {"bucket": True},
            {"bucket": True, "batch_size": lambda shape: 5 - shape[-1]},
            {"bucket": True, "max_tokens": 45},
            {"bucket": True, "max_tokens": 80},
            {"pack": True, "max_tokens": 50},
            {"pack": True, "max_tokens": 70},
        ],
    ),
}
EDITS = st.none() | st.sampled_from(["drop", "append", "split", "revert"])
LEGS = st.lists(
    st.tuples(st.integers(1, 4), st.integers(2, 4), st.integers(0, 5), st.integers(0, 3), EDITS), max_size=5
)


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    return clips.write(tmp_path_factory.mktemp("legs") / "clips", COUNT)


def edit(dest, kind):
    dataset = wds_tools.open_dataset(dest)
    if kind == "append":
        with wds_tools.DatasetWriter(dest, append=True) as writer:
            for number in range(100 * dataset.revision, 100 * dataset.revision + 5):
                meta = {"number": number, "weight": float(clips.weight(number)), "shape": number % 3}
                writer.write(number, {"video": clips.video(number), "text": clips.text(number)}, meta)
        return
    with wds_tools.edit(dest, progress=False) as change:
        if kind == "drop":
            change.drop(clips=dataset.clips()["clip"].to_pylist()[dataset.revision :: 9])
        elif kind == "split":
            change.split({"val": 0.1}, seed=dataset.revision)
        elif dataset.revision > 1:
            change.revert(dataset.revision - 1)


def run(make, world_size, state, steps=None, **options):
    """The batches of all ranks, and the state after them."""
    ranks = [loaders.Loader(make(rank=rank, world_size=world_size), **options) for rank in range(world_size)]
    for loader in ranks if state else ():
        loader.load_state_dict(state)
    lengths = {len(loader) for loader in ranks}
    batches = [batch for step in zip(*[list(islice(each, steps)) for each in ranks], strict=True) for batch in step]
    (text,) = {json.dumps(loader.state_dict()) for loader in ranks}
    assert len(text) < 4096 and len(lengths) == 1 and len(batches) <= world_size * lengths.pop()
    return batches, json.loads(text)


def of(dest, recipe, **options):
    return lambda **ranks: loaders.ShardDataset(dest, recipe, **options, **ranks)


@pytest.mark.parametrize("revision", [None, "newest"])
@pytest.mark.parametrize("way, weights", [("any order", None), ("by shape", None), ("by shape", "weight")])
@settings(max_examples=20)
@given(legs=LEGS, last=st.tuples(st.integers(1, 4), st.integers(0, 5)))
def test_an_epoch_has_each_example_once_through_any_legs_and_edits(original, way, weights, revision, legs, last):
    recipe, choices = WAYS[way]
    with tempfile.TemporaryDirectory() as folder:
        dest = shutil.copytree(original, Path(folder, "d"))

        def make(choice, batch_size):
            options = {"batch_size": batch_size} | choices[choice % len(choices)]
            return of(dest, recipe, weights=weights, revision=revision, **options)

        def examples_now():
            return set(loaders.ShardDataset(dest, recipe).examples()["key"].to_pylist())

        seen, state, due = [], None, examples_now()
        for world_size, batch_size, choice, steps, kind in legs:
            if revision or not seen:
                due = examples_now()
            batches, after = run(make(choice, batch_size), world_size, state, steps)
            if after["epoch"] or len(run(make(choice, batch_size), world_size, after, 1)[0]) == 0:
                break  # the epoch would be over
            assert {key.partition("#")[0] for key in keys(batches)} <= due
            seen, state = seen + keys(batches), after
            if kind:
                edit(dest, kind)
        if revision or not seen:
            due = examples_now()
        rest = keys(run(make(last[1], 3), last[0], state)[0])

    assert len(set(seen + rest)) == len(seen + rest) and {key.partition("#")[0] for key in rest} <= due
    counts = Counter(key.partition("#")[0] for key in seen + rest)
    for key in due:
        times = clips.weight(int(key.partition("__")[0])) if weights else 1
        assert math.floor(times) <= counts[key] <= math.ceil(times)


def test_a_later_leg_is_the_same_with_workers_and_from_any_of_its_steps(original):
    _, state = run(of(original, WHOLE, batch_size=2, bucket=True), 2, None, 3)
    make = of(original, WHOLE, batch_size=9, pack=True, max_tokens=60)
    rest, _ = run(make, 3, state)
    same_batches(run(make, 3, state, num_workers=2)[0], rest)
    same_batches(run(make, 3, run(make, 3, state, 1)[1])[0], rest[3:])
    loader = loaders.Loader(make(rank=0, world_size=3))
    loader.load_state_dict(state)
    assert len(loader) == 3 + len(rest) // 3
    list(loader)
    assert len(loader) == len(make(rank=0, world_size=3))


def test_a_state_with_many_legs_stays_small(tmp_path):
    dest = clips.write(tmp_path / "d", 400)
    seen, state = [], None
    for leg in range(80):
        batches, state = run(of(dest, WHOLE, batch_size=1 + leg % 2, bucket=True), 1, state, 1)
        seen += keys(batches)
    assert len(set(seen)) == len(seen) and len(json.dumps(state)) < 1500


def test_an_error_about_a_clip_that_was_dropped_since_names_the_way_out(original, tmp_path):
    dest = clips.damaged_copy(original, tmp_path / "d", [30])
    _, state = run(of(dest, None, shuffle=False), 1, None, 30)
    with wds_tools.edit(dest) as change:
        change.drop(clips=["30"])
    with pytest.raises(wds_tools.DataError, match='30__.*revision="newest"'):
        run(of(dest, None, shuffle=False), 1, state)
    rest, _ = run(of(dest, None, shuffle=False, revision="newest"), 1, state)
    assert clips.real_numbers(rest) == list(range(31, COUNT))


def mix_of(dest, count, batch_size):
    def make(**ranks):
        parts = [of(dest, WHOLE, batch_size=batch_size, bucket=True)(**ranks) for _ in range(count)]
        return loaders.Mix(parts, [1] * count, steps=7)

    return make


@settings(max_examples=15)
@given(legs=st.lists(st.tuples(st.integers(1, 3), st.integers(1, 4), st.integers(1, 8), st.booleans()), max_size=8))
def test_each_dataset_of_a_mix_goes_through_whole_epochs_on_any_ranks_and_more_may_join(original, legs):
    batches, state, count = [], None, 2
    for world_size, batch_size, steps, gains in [*legs, *[(3, 4, 8, False)] * 3]:
        count += gains
        some, state = run(mix_of(original, count, batch_size), world_size, state, steps)
        batches += some
    orders = [clips.real_numbers(each for each in batches if each["__source__"][0] == part) for part in range(count)]
    for order in orders:
        for start in range(0, len(order), COUNT):
            assert max(Counter(order[start : start + COUNT]).values()) == 1
    assert orders[0][:8] != orders[1][:8]


def test_a_mix_that_has_lost_a_dataset_is_refused(original):
    _, state = run(mix_of(original, 3, 2), 1, None, 2)
    with pytest.raises(ValueError, match="a Mix of 3 where this has a Mix of 2"):
        run(mix_of(original, 2, 2), 1, state)
