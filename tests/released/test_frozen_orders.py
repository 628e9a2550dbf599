"""A state of each order, with the batches that follow it. Never change a run that tests/frozen/orders.json has."""

import json
from itertools import islice

import numpy as np
import orders
import pytest
from judges import REPOSITORY
from test_frozen_runs import BUCKETS, OWN, assert_holds, mix_of, of, ranks_of, two_epochs

import loaders
from loaders.order.lanes import make_lanes
from loaders.order.weighted import ByWeight

FROZEN = REPOSITORY / "tests/frozen/orders.json"
VIDEO = loaders.Windows(2, tensors=["video"])


def reweighted(**ranks):
    mix = mix_of([OWN, BUCKETS], [3, 1], 7)(**ranks)
    mix.set_weights([0.2, 0.7])
    return mix


RUNS = {
    "plain": of(loaders.Windows(2, tensors=["label"]), batch_size=2, even=True),
    "a size for each bucket": of(VIDEO, bucket=True, batch_size=lambda shape: 5 - shape[-1]),
    "packed": of(loaders.Windows(patch=(1, 2, 2)), batch_size=8, pack=True, max_tokens=48),
    "weights": of(VIDEO, weights="prompt"),
    "weights in buckets": of(VIDEO, batch_size=2, bucket=True, weights="prompt"),
    "mix with new weights": reweighted,
    "blocks": of(loaders.Windows(2, tensors=["label"]), shuffle="blocks", lanes=3),
}


def large_orders():
    """Paths that a small dataset does not take: many lengths to a class, and weights that are not whole."""
    spread = np.arange(200_000) * 2654435761 % 100_003
    by_weight = ByWeight(weights=spread / 70_000, seed=7, is_shuffled=True, always_rounds=True)
    both = [
        orders.packed(spread // 25 + 1, 16_000, 64, 7, world_size=8),
        orders.plain(len(spread), 4, 7, by_weight, world_size=8),
    ]
    return [[order.steps.left(0), orders.batch(order, 1000, 5, 2).numbers.tolist()] for order in both]


def large_block_orders():
    """Lanes that mix several blocks, that have one open, and that go a slice at a time. Some blocks are cut again."""
    sizes = np.arange(200_000) * 2654435761 % 30_011 + np.arange(200_000) // 150_000 * 50_000
    bytes_before = np.append(0, sizes.cumsum())
    three = [orders.in_blocks(make_lanes(bytes_before, lanes, 7), 6, 7, world_size=8) for lanes in (8, 64, 200)]
    return [orders.batch(order, 1000, 5, 2).numbers.tolist() for order in three]


def resumed_batches(name, state):
    ranks = ranks_of(RUNS[name], 3)
    for loader in ranks:
        loader.load_state_dict(state)
    return two_epochs(ranks)


@pytest.mark.parametrize("name", RUNS)
def test_an_order_gives_its_frozen_batches_and_resumes_its_frozen_state(name):
    want = json.loads(FROZEN.read_text())[name]
    assert_holds(two_epochs(ranks_of(RUNS[name], 3)), want["batches"])
    assert_holds(resumed_batches(name, want["state"]), want["resumed"])


def test_large_orders_hold():
    assert large_orders() == json.loads(FROZEN.read_text())["large orders"]
    assert large_block_orders() == json.loads(FROZEN.read_text())["large block orders"]


def frozen_run(name):
    stopped = ranks_of(RUNS[name], 3)[0]
    stopped.set_epoch(4)
    list(islice(stopped, 1))
    state = stopped.state_dict()
    return {"batches": two_epochs(ranks_of(RUNS[name], 3)), "state": state, "resumed": resumed_batches(name, state)}


if __name__ == "__main__":  # adds the runs that are new
    runs = {name: frozen_run(name) for name in RUNS}
    runs |= {"large orders": large_orders(), "large block orders": large_block_orders()}
    FROZEN.write_text(json.dumps(runs | (json.loads(FROZEN.read_text()) if FROZEN.exists() else {}), indent=1) + "\n")
