import json
import traceback
from collections import deque
from dataclasses import dataclass
from itertools import islice
from types import SimpleNamespace

import builders
import numpy as np
import pyarrow as pa
import pytest
import torch
from judges import convert, keys, same_batches
from torchdata.stateful_dataloader import StatefulDataLoader

import loaders


def dataset(made, **options):
    return loaders.ShardDataset(made.dest, **{"batch_size": 4, **options})


def saved(loader):
    return json.loads(json.dumps(loader.state_dict(), allow_nan=False))


def resumed(opened, state, **options):
    loader = loaders.Loader(opened, **options)
    loader.load_state_dict(state)
    return loader


@pytest.mark.parametrize("options", [{}, {"bucket": True}, {"drop_last": True}, {"shuffle": False}])
def test_a_state_from_any_step_gives_the_rest_and_then_a_whole_epoch(stream, options):
    loader, batches, states = loaders.Loader(dataset(stream, **options), num_workers=2), [], []
    for batch in loader:
        batches.append(batch)
        states.append(saved(loader))
    between, following = saved(loader), list(loader)
    for done, state in enumerate(states, 1):
        again = resumed(dataset(stream, **options), state)
        again.set_epoch(0)  # as a training loop does
        assert saved(again) == state and state.keys() == between.keys()
        same_batches([*again, *again], batches[done:] + following)
    same_batches(resumed(dataset(stream, **options), between), following)


def test_a_state_carries_over_to_other_ranks_and_batch_sizes(rows):
    before = loaders.Loader(dataset(rows, batch_size=5))
    seen = keys(islice(before, 1))
    after = [
        list(resumed(dataset(rows, batch_size=1, rank=r, world_size=3), saved(before), num_workers=r)) for r in range(3)
    ]
    assert seen + keys(batch for step in zip(*after, strict=True) for batch in step) == keys(dataset(rows))


def test_seek_is_immediate_at_any_depth(rows):
    loader, far = loaders.Loader(dataset(rows)), dataset(rows)
    loader.seek(10**15 * len(loader) + 2)
    far.set_epoch(10**15)
    assert keys(loader) == keys(far)[8:]


def drop_r3(batch):
    return None if batch["clip"] == ["r3"] else batch


@pytest.mark.parametrize("workers", [0, 2])
def test_the_position_holds_through_stages_even_one_that_drops(rows, workers):
    def staged():
        inner = dataset(rows, batch_size=1, shuffle=False).map(drop_r3).rename(name="clip")
        loader = loaders.Loader(inner, num_workers=workers)
        return loader, loader.to_tuple("name").map_tuple(lambda names: names[0])

    (loader, outer), (_, again) = staged(), staged()
    seen = list(islice(outer, 6))
    assert saved(outer) == saved(loader)
    again.load_state_dict(saved(outer))
    assert seen + list(again) == [(f"r{i}",) for i in range(21) if i != 3]


@pytest.mark.parametrize("stage, arguments", [("shuffle", [5]), ("select", [bool]), ("slice", [2]), ("repeat", [2])])
def test_after_any_other_stage_there_is_no_state(rows, stage, arguments):
    for loader in (
        loaders.Loader(getattr(dataset(rows), stage)(*arguments)),
        getattr(loaders.Loader(dataset(rows)), stage)(*arguments),
    ):
        assert list(loader)
        with pytest.raises(ValueError, match=f"stage {stage}"):
            loader.state_dict()


@pytest.mark.parametrize(
    "before, after, message",
    [
        ({"seed": 11}, {"seed": 22}, "seed is 11 in the state but 22 here"),
        ({}, {"recipe": loaders.TensorRows(9)}, r"TensorRows\(\) in the state but TensorRows\(text_length=9\)"),
        ({}, {"where": [("fps", "=", 24)]}, "where"),
        ({}, {"shuffle": False}, "shuffle"),
        ({}, {"weights": "fps"}, "weights is None in the state but fps here"),
    ],
)
def test_a_state_of_another_run_is_refused(rows, before, after, message):
    with pytest.raises(ValueError, match=message):
        resumed(dataset(rows, **after), saved(loaders.Loader(dataset(rows, **before))))


def test_after_an_append_the_epoch_finishes_on_its_own_revision(tmp_path):
    made = builders.rows(tmp_path, 9)
    made.dest = convert(made)
    want, loader = keys(dataset(made)), loaders.Loader(dataset(made))
    seen = keys(islice(loader, 1))
    convert(builders.rows(tmp_path, 3, first=9), append=True)
    loader = resumed(dataset(made), saved(loader), num_workers=2)
    assert seen + keys(loader) == want and len(set(keys(loader))) == 12
    with pytest.raises(ValueError, match="dataset is"):
        resumed(dataset(made, revision=1), saved(loader))


@pytest.mark.parametrize("workers", [0, 1, 2])
def test_torchdata_resumes_the_dataset(rows, workers):
    def stateful():
        opened = dataset(rows, batch_size=2)
        opened.set_epoch(3)
        return opened, StatefulDataLoader(opened, batch_size=None, num_workers=workers)

    seen, state = [], None
    for count in (3, 2, 99):
        opened, loader = stateful()
        if state:
            loader.load_state_dict(state)
        seen += keys(islice(loader, count))
        state = loader.state_dict()
    assert seen == keys(stateful()[0])
    opened.set_epoch(4)
    assert sorted(keys(loader)) == sorted(seen)


def test_a_dataset_read_in_workers_does_not_pretend_to_know_its_position(rows):
    opened = dataset(rows)
    next(iter(StatefulDataLoader(opened, batch_size=None, num_workers=1)))
    with pytest.raises(ValueError, match="loaders.Loader"):
        opened.state_dict()


@dataclass(frozen=True)
class Carrying(loaders.TensorRows):
    load: object = None
    _token: str = "secret"


LONG = np.arange(5000)
CHANGED = np.where(LONG == 2500, -1, LONG)
NAMES, OTHER_NAMES = LONG.astype(str), CHANGED.astype(str)


class Holder:
    def __init__(self, held):
        self.held, self.itself = held, self


def carrying(load):
    return {"recipe": Carrying(load=load)}


def without(names):
    return {"where": [("clip", "not in", names)]}


@pytest.mark.parametrize(
    "before, after",
    [
        (carrying(LONG), carrying(LONG.tolist())),
        (carrying(LONG), carrying(torch.arange(5000.0))),
        (carrying(np.eye(2)), carrying([(1, 0), (0, 1)])),
        (carrying({"a": 1, "b": np.float32(2)}), carrying({"b": 2, "a": 1})),
        ({"recipe": Carrying(_token="one")}, {"recipe": Carrying(_token="two")}),
        (without(NAMES), without(NAMES.tolist()[::-1])),
        (without(pa.array(["r1", "r2"])), without({"r2", "r1"})),
        ({"where": [("fps", "==", 24), ("steps", ">", 0)]}, {"where": [("steps", ">", 0), ("fps", "=", 24.0)]}),
        ({}, {"even": True}),
        (carrying(Holder(LONG)), carrying(Holder(LONG.copy()))),
    ],
)
def test_settings_with_equal_values_are_one_run_however_they_are_written(rows, before, after):
    loader = loaders.Loader(dataset(rows, **before))
    seen = keys(islice(loader, 1))
    assert seen + keys(resumed(dataset(rows, **after), saved(loader))) == keys(dataset(rows, **before))
    assert len(json.dumps(saved(loader))) < 1000 and "_token" not in json.dumps(saved(loader))


@pytest.mark.parametrize("mixed", [False, True])
@pytest.mark.parametrize(
    "before, after",
    [
        (carrying(LONG), carrying(CHANGED)),
        (carrying(torch.tensor(LONG).view(50, 100)), carrying(torch.tensor(CHANGED).view(50, 100))),
        (carrying({"deep": [SimpleNamespace(array=LONG)]}), carrying({"deep": [SimpleNamespace(array=CHANGED)]})),
        (carrying(np.array([0.1234567891])), carrying(np.array([0.1234567892]))),
        (carrying(LONG + (1 << 60)), carrying(CHANGED + (1 << 60))),
        (carrying(["a, b"]), carrying(["a", "b"])),
        (carrying("1"), carrying(1)),
        (carrying(Holder(deque([LONG]))), carrying(Holder(deque([CHANGED])))),
        (carrying(torch.eye(2).to_sparse()), carrying(torch.ones(2, 2).to_sparse())),
        (without(NAMES), without(OTHER_NAMES)),
    ],
)
def test_a_change_that_printing_would_hide_is_refused(rows, before, after, mixed):
    def make(options):
        return loaders.Mix([dataset(rows, **options)], [1], steps=3) if mixed else dataset(rows, **options)

    with pytest.raises(ValueError, match="(recipe|where) is"):
        resumed(make(after), saved(loaders.Loader(make(before))))


def test_a_state_names_its_order(rows):
    state = saved(loaders.Loader(dataset(rows)))
    with pytest.raises(ValueError, match="order is plain 2 in the state but plain 1 here"):
        resumed(dataset(rows), state | {"order": "plain 2"})


def test_a_loaded_position_is_kept_only_while_every_set_epoch_names_its_epoch(rows):
    for epochs, left in [((1, 1), 17), ((0, 1), 21)]:
        loader = loaders.Loader(opened := dataset(rows))
        loader.seek(len(loader) + 1)
        for epoch in epochs:
            opened.set_epoch(epoch)
        assert len(keys(loader)) == left


def test_the_sampler_sets_any_epoch(rows):
    loader, other = loaders.Loader(dataset(rows)), loaders.Loader(dataset(rows))
    for epoch in (3, 1, 1):
        loader.sampler.set_epoch(epoch)
        other.set_epoch(epoch)
        assert keys(loader) == keys(other)


def test_torchdata_with_workers_refuses_batches_that_have_changed(rows):
    def stateful(**options):
        return StatefulDataLoader(dataset(rows, **options), batch_size=None, num_workers=2)

    stopped, changed = stateful(batch_size=7), stateful(batch_size=7, bucket=True)
    next(iter(stopped))
    changed.load_state_dict(stopped.state_dict())
    with pytest.raises(ValueError, match="only with the same batches") as refusal:
        list(changed)
    # Left to the garbage collector, each worker of the iterator that failed would be awaited for seconds.
    for frame, _ in traceback.walk_tb(refusal.tb):
        if hasattr(frame.f_locals.get("self"), "_shutdown_workers"):
            frame.f_locals["self"]._shutdown_workers()


@pytest.mark.parametrize("steps", ["", "{", "[]", "eJw=", None, '{"cursor":{"batching":{"batch_size":0}}}', "[" * 9999])
def test_a_state_whose_text_is_damaged_is_refused(rows, steps):
    with pytest.raises(ValueError, match="not a loader's state"):
        resumed(dataset(rows), saved(loaders.Loader(dataset(rows))) | {"steps": steps})
