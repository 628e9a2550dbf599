"""States that the second release saved in edited datasets and in mixes, with the batches that it gave after them.

tests/frozen/states-2.json was written by that release. Never change it.
"""

import json

import pytest
import varied_clips as clips
from judges import REPOSITORY, keys

import loaders
import wds_tools

FROZEN = REPOSITORY / "tests/frozen/states-2.json"
WINDOWS = loaders.Windows(2, tensors=["video"])
TEXT = loaders.Windows(2, tensors=["text"], pad={"text": 4})
WHOLE = loaders.Windows(patch=(1, 2, 2))


def edited(dest):
    clips.write(dest, 47)
    with wds_tools.edit(dest, progress=False) as change:
        change.drop(clips=["3", "11"])
    return dest


def of(recipe, **options):
    return lambda dest, **ranks: loaders.ShardDataset(dest, recipe, seed=9, **options, **ranks)


def mix_of(*makers, weights=None):
    def make(dest, **ranks):
        mix = loaders.Mix([each(dest, **ranks) for each in makers], range(1, len(makers) + 1), steps=13, seed=4)
        if weights:
            mix.set_weights(weights)
        return mix

    return make


PLAIN = of(TEXT, batch_size=2)
BUCKETS = of(WINDOWS, batch_size=2, bucket=True)
PACKS = of(WHOLE, batch_size=6, pack=True, max_tokens=40)
RUNS = {
    "plain": PLAIN,
    "in order": of(TEXT, batch_size=2, shuffle=False, drop_last=True),
    "blocks": of(TEXT, batch_size=2, shuffle="blocks", lanes=6),
    "buckets": BUCKETS,
    "sized buckets": of(WINDOWS, bucket=True, batch_size=lambda shape: 5 - shape[-1]),
    "budget": of(WHOLE, batch_size=6, bucket=True, max_tokens=30, drop_last=True),
    "packs": PACKS,
    "weights": of(TEXT, batch_size=2, weights="weight"),
    "weights in small buckets": of(WHOLE, bucket=True, weights="weight"),
    "mix": mix_of(PLAIN, BUCKETS, PACKS),
    "mix with new weights": mix_of(PLAIN, PACKS, weights=[5, 2]),
    "one dataset twice in a mix of a mix": mix_of(mix_of(BUCKETS, PACKS), BUCKETS),
}


def ranks_of(name, dest, world_size, state=None):
    ranks = [loaders.Loader(RUNS[name](dest, rank=rank, world_size=world_size)) for rank in range(world_size)]
    for loader in ranks if state else ():
        loader.load_state_dict(state)
    return ranks


def shown(batches):
    return [f"{' '.join(batch['clip'])} from {batch['start'].tolist()}" for batch in batches]


@pytest.fixture(scope="module")
def frozen():
    return json.loads(FROZEN.read_text())


@pytest.mark.parametrize("name", RUNS)
def test_a_state_gives_the_rest_of_its_epoch_as_it_did(frozen, tmp_path, name):
    ranks = ranks_of(name, edited(tmp_path / "d"), 2, frozen[name]["state"])
    assert [shown(loader) for loader in ranks] == frozen[name]["rest"]


@pytest.mark.parametrize("name", [name for name in RUNS if "mix" not in name])
def test_it_also_resumes_on_other_ranks_after_an_edit(frozen, tmp_path, name):
    dest = edited(tmp_path / "d")
    with wds_tools.edit(dest, progress=False) as change:
        change.drop(clips=["20"])
    state = frozen[name]["state"]
    on_two, on_three = (
        [key for loader in ranks_of(name, dest, world_size, state) for key in keys(loader)] for world_size in (2, 3)
    )
    if name in ("in order", "budget"):  # each number of ranks drops other examples
        assert len(set(on_three)) == len(on_three) and not set(on_three) & set(frozen[name]["seen"])
    else:
        assert sorted(on_three) == sorted(on_two)


def test_a_mix_resumes_on_other_ranks_after_an_edit(frozen, tmp_path):
    dest = edited(tmp_path / "d")
    state = frozen["mix"]["state"]

    def first_of_plain(world_size):
        steps = zip(*ranks_of("mix", dest, world_size, state), strict=True)
        return keys(batch for step in steps for batch in step if batch["__source__"][0] == 0)[:4]

    want = first_of_plain(2)
    with wds_tools.edit(dest, progress=False) as change:
        change.drop(clips=["20"])
    assert want and first_of_plain(3) == want
