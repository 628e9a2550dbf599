"""The description of a run: what must be equal in two runs for one to take over from the other."""

from collections.abc import Mapping, Sequence
from typing import Any

from loaders.examples.ordering import order_name
from loaders.mix_schedule import MixSchedule
from loaders.order.cursor import Cursor
from loaders.order.turns import shares
from loaders.schedule import Schedule
from loaders.split_schedule import SplitSchedule
from loaders.state.canonical import LONGEST_TEXT
from loaders.state.version_1 import text_in_version_1 as listed

MIX_ORDER = "mixed 1"


def describe(schedule: Schedule, cursor: Cursor) -> dict[str, Any]:
    """A mix is described as far as the cursor knows its datasets, since it may have gained more."""
    if isinstance(schedule, SplitSchedule):
        weights = schedule.settings.weights
        order = order_name(cursor.batching, is_weighted=weights is not None) if cursor.batching else None
        return describe_split(schedule, cursor.revision) | {"order": order, "weights": weights}

    assert isinstance(schedule, MixSchedule)
    parts = [describe(part, anchor.cursor) for part, anchor in zip(schedule.parts, cursor.anchors, strict=False)]
    own = {
        "order": MIX_ORDER,
        "weights": listed([[part["weights"], part.get("mix steps"), part.get("mix weights")] for part in parts]),
        "mix steps": schedule.turns.epoch_steps,
        "mix weights": first_shares(schedule),
    }
    return describe_mix(schedule, parts) | own


def describe_split(schedule: SplitSchedule, revision: int) -> dict[str, Any]:
    """A revision that the dataset lacks is compared with its newest, so that a message shows both."""
    return {
        "dataset": schedule.fingerprint(min(revision, schedule.revision)),
        "split": schedule.settings.split,
        **schedule.as_texts,
        "seed": schedule.settings.seed,
        "shuffle": schedule.is_shuffled,
    }


def describe_mix(schedule: MixSchedule, parts: Sequence[Mapping[str, Any]]) -> dict[str, Any]:
    names = ("dataset", "split", "recipe", "where", "seed", "shuffle")
    joined = {name: listed([part[name] for part in parts]) for name in names}
    return joined | {"seed": f"{schedule.turns.seed} over {joined['seed']}"}


def first_shares(schedule: MixSchedule) -> str:
    return listed(list(map(str, shares(schedule.turns.first_weights))))


def require_same(state: Mapping[str, Any], description: Mapping[str, Any]) -> None:
    differences = []
    for name, value in description.items():
        if state.get(name) != value:
            differences.append(f"{name} is {state.get(name)!s:.{LONGEST_TEXT}} in the state but {value} here")
    if differences:
        raise ValueError(
            f"The state belongs to another run: {'; '.join(differences)}. "
            "Use the saved run's settings, or start afresh with set_epoch()."
        )
