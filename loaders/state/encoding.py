"""States. They are small, JSON-safe, and refused by any other run.

torch.distributed.checkpoint loads only the keys that a fresh state has, and needs each of those in the checkpoint. So
every state has exactly the keys of the second release, and whatever else it holds is JSON text under `steps`.
"""

import base64
import json
import zlib
from collections import Counter
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from loaders.mix_schedule import MixSchedule
from loaders.order.cursor import Cursor, Mixture
from loaders.schedule import Schedule
from loaders.state.cursor_json import as_object, cursor_from, to_json
from loaders.state.description import describe, require_same
from loaders.state.saved import NOT_A_STATE, NextWeights, Saved, TrainerEpoch, as_count, as_list, as_weights, count_in
from loaders.state.version_2 import read_earlier_state

STATE_VERSION = 3
_DESCRIBING_KEYS = ("dataset", "split", "recipe", "where", "seed", "shuffle", "order")
_PLACE_KEYS = ("epoch", "consumed", "revision")
_LONGEST_PLAIN_TEXT = 1000  # longer text is compressed
_LONGEST_TEXT = 16 << 20


def make_state(schedule: Schedule, saved: Saved) -> dict[str, Any]:
    """The cursor must be settled."""
    cursor = saved.cursor
    description = describe(schedule, cursor)
    rest = {name: value for name, value in description.items() if name not in _DESCRIBING_KEYS and value is not None}
    rest["cursor"] = to_json(replace(cursor, epoch=0, consumed=0, revision=0))
    if saved.next_weights:
        rest["next_weights"] = [list(saved.next_weights.weights), saved.next_weights.wait]
    if saved.trainer_epoch:
        rest["trainer_epoch"] = list(saved.trainer_epoch)
    return {
        "version": STATE_VERSION,
        **{name: description[name] for name in _DESCRIBING_KEYS},
        "steps": _as_text(rest),
        "epoch": cursor.epoch,
        "consumed": cursor.consumed,
        "revision": cursor.revision or 1,  # a mix has none of its own
    }


def _as_text(values: Mapping[str, Any]) -> str:
    text = json.dumps(values, separators=(",", ":"))
    return text if len(text) <= _LONGEST_PLAIN_TEXT else base64.b64encode(zlib.compress(text.encode(), 9)).decode()


def _from_text(text: Any) -> Mapping[str, Any]:
    try:
        if not text.startswith("{"):
            text = zlib.decompressobj().decompress(base64.b64decode(text), _LONGEST_TEXT)
        return as_object(json.loads(text))
    except (AttributeError, ValueError, RecursionError, zlib.error):
        raise ValueError(NOT_A_STATE) from None


def read_state(state: Any, schedule: Schedule) -> Saved:
    """What `state` says, if it belongs to the schedule's run. Its cursor is not settled."""
    version = as_count(as_object(state).get("version"), 1)
    if version > STATE_VERSION:
        raise ValueError(f"The state has version {version}, but this release reads {STATE_VERSION}. Upgrade wds-tools.")
    read = read_earlier_state if version < STATE_VERSION else _read_current_state
    saved = read(state, schedule)
    if isinstance(schedule, MixSchedule) and len(saved.cursor.anchors) < len(schedule.parts):
        return Saved(_with_further_datasets(saved.cursor, schedule), None, saved.trainer_epoch)
    return saved


def _read_current_state(state: Mapping[str, Any], schedule: Schedule) -> Saved:
    rest = _from_text(state.get("steps"))
    cursor = cursor_from({**as_object(rest.get("cursor")), **{name: count_in(state, name) for name in _PLACE_KEYS}})
    if cursor.anchors:
        cursor = replace(cursor, revision=0)
    _require_same_form(schedule, cursor, may_gain=True)
    description = describe(schedule, cursor)
    if isinstance(schedule, MixSchedule) and len(cursor.anchors) < len(schedule.parts):
        del description["mix weights"]
    require_same({**state, **rest}, description)

    next_weights = trainer_epoch = None
    if "next_weights" in rest:
        weights, wait = as_list(rest["next_weights"], 2)
        next_weights = NextWeights(as_weights(weights, len(cursor.anchors)), bool(wait))
    if "trainer_epoch" in rest:
        trainer_epoch = TrainerEpoch(*map(as_count, as_list(rest["trainer_epoch"], 2)))
    return Saved(cursor, next_weights, trainer_epoch)


def _require_same_form(schedule: Schedule, cursor: Cursor, *, may_gain: bool) -> None:
    parts = schedule.parts if isinstance(schedule, MixSchedule) else []
    has_gained = may_gain and 0 < len(cursor.anchors) < len(parts)
    if len(cursor.anchors) != len(parts) and not has_gained:
        found, own = (f"a Mix of {count}" if count else "one dataset" for count in (len(cursor.anchors), len(parts)))
        raise ValueError(
            f"The state belongs to another run: it has {found} where this has {own}. A Mix may gain datasets at the "
            "end of its list. To leave one out, keep it there and give it a weight of 0 with set_weights()."
        )
    for part, anchor in zip(parts, cursor.anchors, strict=False):
        _require_same_form(part, anchor.cursor, may_gain=False)


def _with_further_datasets(cursor: Cursor, schedule: MixSchedule) -> Cursor:
    """They start now, and so do the weights that the mix was given."""
    known = len(cursor.anchors)
    turns_taken = (*(anchor.turns_taken for anchor in cursor.anchors), *[0] * (len(schedule.parts) - known))
    mixture = Mixture(schedule.turns.first_weights, schedule.turns.step_of(cursor), turns_taken)
    return replace(cursor, mixture=mixture, anchors=cursor.anchors + schedule.first_cursor(Counter()).anchors[known:])
