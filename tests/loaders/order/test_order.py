from collections import Counter

import numpy as np
import orders
import pytest
from hypothesis import given
from hypothesis import strategies as st

from loaders.order import draws
from loaders.order.draws import Draws, repeat_numbers
from loaders.order.hashing import key_of, shuffled
from loaders.order.lanes import make_lanes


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


@given(rows=st.lists(st.tuples(st.integers(0, 4), st.integers(0, 2)), max_size=12), is_sorted=st.booleans())
def test_repeats_are_numbered_in_their_order(rows, is_sorted):
    rows = sorted(rows) if is_sorted else rows
    want = [rows[:place].count(row) for place, row in enumerate(rows)]
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(draws, "_CHUNK", 2)
        got = repeat_numbers(list(np.array(rows, int).reshape(-1, 2).T))
    assert got.tolist() == want if any(want) else got is None


def steps_of(order, world_size, **place):
    return list(zip(*(orders.batches(order, rank, **place) for rank in range(world_size)), strict=True))


def real(steps):
    return [number for step in steps for batch in step for number in batch.numbers[~batch.filler].tolist()]


def plain(count, batch_size, **options):
    return orders.plain(count, batch_size, 3, **options)


SHAPES = st.fixed_dictionaries(
    {"batch_size": st.integers(1, 9), "world_size": st.integers(1, 9), "even": st.booleans()}
)


@given(count=st.integers(1, 1500), before=SHAPES, after=SHAPES, cut=st.floats(0, 1), drop_last=st.booleans())
def test_any_cut_on_any_ranks_gives_the_one_order(count, before, after, cut, drop_last):
    first, second = (plain(count, drop_last=drop_last, **each) for each in (before, after))
    done = steps_of(first, before["world_size"])[: round(cut * first.steps.left(0))]
    rest = steps_of(second, after["world_size"], consumed=first.steps.advance(0, len(done)))
    whole = plain(count, batch_size=count, world_size=1)
    seen, want = real(done + rest), real(steps_of(whole, 1))
    assert seen == want[: len(seen)] and sorted(want) == list(range(count))
    assert count - len(seen) < (after["batch_size"] * after["world_size"] if drop_last else 1)
    complete = rest if drop_last or after["even"] else rest[:-1]
    assert all(len(batch.numbers) == after["batch_size"] for step in complete for batch in step)
    for batch in (batch for step in rest for batch in step):
        assert len(batch.numbers) == len(batch.filler) > 0
        assert after["even"] or not batch.filler.any() or len(batch.filler) == 1


@given(
    examples=st.lists(st.tuples(st.integers(0, 3), st.integers(1, 400)), min_size=1, max_size=200),
    shape=SHAPES,
    max_tokens=st.none() | st.integers(1, 1000),
)
def test_buckets_and_budgets_hold_in_every_step(examples, shape, max_tokens):
    buckets, lengths = np.array(examples).T
    tokens = lengths if max_tokens else None
    dealing = {"world_size": shape["world_size"], "even": shape["even"]}
    order = orders.grouped(buckets, np.full(4, shape["batch_size"]), tokens, max_tokens, 0, **dealing)
    steps, rest = steps_of(order, shape["world_size"]), steps_of(order, shape["world_size"], consumed=1)
    assert sorted(real(steps)) == list(range(len(examples))) and real(rest) == real(steps[1:])
    for step in steps:
        batches = [batch.numbers for batch in step]
        assert len(set(buckets[np.concatenate(batches)])) == 1
        assert not shape["even"] or len(set(map(len, batches))) == 1
        for batch in batches:
            assert 1 <= len(batch) <= shape["batch_size"]
            assert len(batch) == 1 or not max_tokens or len(batch) * lengths[batch].max() <= max_tokens


def test_a_token_budget_wastes_little_and_makes_new_batches_each_epoch():
    lengths = np.random.default_rng(0).integers(50, 2000, 20_000)
    order = orders.grouped(np.zeros(len(lengths), np.int8), np.array([256]), lengths, 16_000, 0, world_size=4)
    first, second = ([batch.numbers for step in steps_of(order, 4, epoch=epoch) for batch in step] for epoch in (0, 1))
    assert lengths.sum() / (len(first) * 16_000) > 0.9
    assert len(set(map(frozenset, first)) & set(map(frozenset, second))) < 5
    assert abs(np.corrcoef(list(map(len, first)), np.arange(len(first)))[0, 1]) < 0.2


@pytest.mark.parametrize("kind", ["plain", "grouped", "packed", "blocks"])
def test_an_order_knows_what_it_has_delivered_without_making_the_steps(kind):
    lengths = np.random.default_rng(0).integers(50, 2000, 40_000)
    order = {
        "plain": lambda: orders.plain(len(lengths), 50, 1, world_size=3),
        "grouped": lambda: orders.grouped(lengths % 3, np.array([9, 30, 99]), lengths, 40_000, 1, world_size=3),
        "packed": lambda: orders.packed(lengths, 40_000, 99, 1, world_size=3),
        "blocks": lambda: orders.in_blocks(make_lanes(np.append(0, lengths.cumsum()), 6, 1), 50, 1, world_size=3),
    }[kind]()
    steps = steps_of(order, 3, epoch=4)
    for done in (0, 1, len(steps) * 2 // 3, len(steps)):
        delivered = order.items(4, order.is_delivered(4, order.steps.advance(0, done)))
        assert sorted(delivered.numbers.tolist()) == sorted(real(steps[:done]))
