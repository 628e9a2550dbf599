from collections import Counter

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from loaders.hashing import Draws, key_of, shuffled
from loaders.order import GroupedOrder, PlainOrder, make_groups


@pytest.mark.parametrize("count", [0, 1, 2, 1023, 1024, 1025, 2048, 4097, 65_536, 65_537])
def test_a_shuffle_visits_each_example_once(count):
    order = shuffled(count, key_of(7, 0), 0, count)
    assert np.array_equal(np.sort(order), np.arange(count))
    assert np.array_equal(shuffled(count, key_of(7, 0), count // 3, count // 2), order[count // 3 : count // 2])


def test_a_shuffle_mixes_a_sorted_source():
    order = shuffled(100_000, key_of(1), 0, 100_000)
    assert (
        abs(np.corrcoef(order, np.arange(100_000))[0, 1]) < 0.02
        and abs(np.corrcoef(order[1:], order[:-1])[0, 1]) < 0.02
    )
    orders = Counter(tuple(shuffled(3, key_of(seed), 0, 3)) for seed in range(1200))
    assert len(orders) == 6 and min(orders.values()) > 150


def test_draws_are_uniform_and_unrelated():
    clips, starts = np.repeat(np.arange(200), 100), np.tile(np.arange(100), 200)
    values = [
        Draws(*key, clips, starts, {}).uniform(name) for key, name in [((0, 1), "a"), ((1, 0), "a"), ((0, 1), "b")]
    ]
    assert np.histogram(values[0], 10, (0, 1))[0] == pytest.approx(2000, rel=0.1)
    assert abs(np.corrcoef(values) - np.eye(3)).max() < 0.03


def steps_of(order, consumed=0, epoch=0):
    ranks = range(order.world_size)
    return [[order.batch(epoch, consumed, step, rank) for rank in ranks] for step in range(order.steps_after(consumed))]


def real(steps):
    return [int(each) for step in steps for examples, filler in step if not filler for each in examples]


SHAPES = st.fixed_dictionaries({"batch_size": st.integers(1, 9), "world_size": st.integers(1, 9)})


@given(count=st.integers(1, 1500), before=SHAPES, after=SHAPES, cut=st.floats(0, 1), drop_last=st.booleans())
def test_any_cut_on_any_ranks_gives_the_one_order(count, before, after, cut, drop_last):
    first, second = (PlainOrder(count=count, seed=3, drop_last=drop_last, **each) for each in (before, after))
    done = steps_of(first)[: round(cut * first.steps_after(0))]
    rest = steps_of(second, first.advance(0, len(done)))
    whole = PlainOrder(count=count, seed=3, drop_last=False, batch_size=count, world_size=1)
    seen, want = real(done + rest), real(steps_of(whole))
    assert seen == want[: len(seen)] and sorted(want) == list(range(count))
    assert count - len(seen) < (second.batch_size * second.world_size if drop_last else 1)
    assert all(len(examples) == second.batch_size for step in rest[: None if drop_last else -1] for examples, _ in step)
    assert all(len(examples) == 1 if filler else len(examples) for step in rest for examples, filler in step)


@given(
    examples=st.lists(st.tuples(st.integers(0, 3), st.integers(1, 400)), min_size=1, max_size=200),
    shape=SHAPES,
    max_tokens=st.none() | st.integers(1, 1000),
)
def test_buckets_and_budgets_hold_in_every_step(examples, shape, max_tokens):
    buckets, lengths = np.array(examples).T
    groups = make_groups(len(examples), [buckets], lengths if max_tokens else None)
    order = GroupedOrder.over(PlainOrder(count=len(examples), seed=0, drop_last=False, **shape), groups, max_tokens)
    steps = steps_of(order)
    assert sorted(real(steps)) == list(range(len(examples))) and real(steps_of(order, 1)) == real(steps[1:])
    for step in steps:
        assert len({buckets[each] for batch, _ in step for each in batch}) == 1
        for batch, _ in step:
            assert 1 <= len(batch) <= order.batch_size
            assert len(batch) == 1 or not max_tokens or len(batch) * lengths[batch].max() <= max_tokens


def test_a_token_budget_wastes_little_and_makes_new_batches_each_epoch():
    lengths = np.random.default_rng(0).integers(50, 2000, 20_000)
    plain = PlainOrder(count=len(lengths), seed=0, drop_last=False, batch_size=256, world_size=4)
    order = GroupedOrder.over(plain, make_groups(len(lengths), [], lengths), 16_000)
    first, second = ([batch for step in steps_of(order, epoch=epoch) for batch, _ in step] for epoch in (0, 1))
    assert lengths.sum() / (len(first) * 16_000) > 0.9
    assert len(set(map(frozenset, first)) & set(map(frozenset, second))) < 5
    assert abs(np.corrcoef(list(map(len, first)), np.arange(len(first)))[0, 1]) < 0.2
