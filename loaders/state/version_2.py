"""Migrating states of versions 1 and 2. They hold a text that describes their batching, and not the batching itself.

So each batching that the text suggests is described as those releases did, until one gives the very same text.
"""

import itertools
import math
import re
from collections.abc import Iterator, Mapping
from dataclasses import replace
from fractions import Fraction
from typing import Any

import xxhash

from loaders.examples.catalog import Catalog
from loaders.examples.ordering import Grouped, order_name
from loaders.mix_schedule import MixSchedule
from loaders.order.cursor import Anchor, Batching, Cursor, Mixture
from loaders.schedule import Schedule
from loaders.split_schedule import SplitSchedule
from loaders.state.description import MIX_ORDER, describe_mix, describe_split, first_shares, require_same
from loaders.state.saved import NOT_A_STATE, NextWeights, Saved, TrainerEpoch, as_count, as_list, as_weights, count_in
from loaders.state.version_1 import text_in_version_1
from wds_tools.units import some

_LIKELY_WORLD_SIZES = (*range(1, 65), *range(72, 2049, 8))


def read_earlier_state(state: Mapping[str, Any], schedule: Schedule) -> Saved:
    cursor = Cursor(count_in(state, "epoch"), count_in(state, "consumed"), count_in(state, "revision"))
    next_weights = trainer_epoch = None
    if isinstance(schedule, MixSchedule):
        mix = _as_it_was(schedule, str(state.get("steps")))
        cursor = _mix_cursor(state, mix, replace(cursor, revision=0))
        if "next_weights" in state:
            weights = as_weights(state["next_weights"], len(mix.parts))
            next_weights = NextWeights(weights, bool(state.get("next_weights_wait")))
    else:
        assert isinstance(schedule, SplitSchedule)
        cursor = _split_cursor(state, schedule, cursor)
    if "trainer_epoch" in state:
        trainer_epoch = TrainerEpoch(count_in(state, "trainer_epoch"), count_in(state, "epoch_at_trainer_epoch"))
    return Saved(cursor, next_weights, trainer_epoch)


def _describe(schedule: Schedule, state: Mapping[str, Any]) -> dict[str, Any]:
    if isinstance(schedule, MixSchedule):
        return describe_mix(schedule, [_describe(part, state) for part in schedule.parts])
    assert isinstance(schedule, SplitSchedule)
    description = describe_split(schedule, _revision_in(state, schedule))
    if state["version"] == 1:
        settings = schedule.settings
        description |= {"recipe": text_in_version_1(settings.recipe), "where": text_in_version_1(settings.where or [])}
    return description


def _revision_in(state: Mapping[str, Any], schedule: SplitSchedule) -> int:
    """The state of a mix has only the fingerprints of its datasets."""
    if not str(state.get("dataset")).startswith("["):
        return min(count_in(state, "revision"), schedule.revision) or schedule.revision
    revisions = range(schedule.revision, 0, -1)
    return next((each for each in revisions if schedule.fingerprint(each) in state["dataset"]), schedule.revision)


def _steps_text(catalog: Catalog, batching: Batching) -> str:
    if batching.lanes:
        text = f"lanes={batching.lanes}"
    elif batching.pack:
        text = f"pack=True, max_tokens {batching.max_tokens}, batch_size {batching.batch_size}"
    else:
        text = _grouped_text(catalog, batching) if batching.is_grouped else "any"
    return text if catalog.settings.weights is None else f"{text}, weights={catalog.settings.weights!r}"


def _grouped_text(catalog: Catalog, batching: Batching) -> str:
    text = f"bucket={batching.bucket}, drop_last={batching.drop_last}"
    if isinstance(batching.batch_size, tuple):
        grouping = catalog.grouping(batching)
        assert isinstance(grouping, Grouped)
        sizes = (grouping.batch_sizes * batching.world_size).tolist()
        digest = xxhash.xxh3_64_hexdigest(f"{sizes} {grouping.groups.edges.tolist()}".encode())
        text += f", batch_size gives global batches of {some(sizes)} ({digest})"
    else:
        text += f", global batch {batching.batch_size * batching.world_size}"
    if batching.max_tokens:
        text += f", max_tokens {batching.max_tokens}, world_size {batching.world_size}"
    return text


def _own_batching(catalog: Catalog, world_size: int) -> Batching:
    """Today's settings, as those releases took them."""
    return replace(catalog.batching(1), world_size=world_size, rounds_weights=catalog.settings.weights is not None)


def _suggested(text: str, own: Batching) -> Iterator[Batching]:
    def number(name: str) -> int | None:
        found = re.search(rf"{name}[ =]([1-9]\d{{0,17}})\b", text.partition(", weights=")[0])
        return int(found[1]) if found else None

    yield own
    parsed = replace(
        own,
        max_tokens=number("max_tokens"),
        lanes=number("lanes"),
        bucket=text.startswith("bucket=True"),
        pack=text.startswith("pack=True"),
        drop_last="drop_last=True" in text if text.startswith("bucket=") else own.drop_last,
    )
    if "batch_size gives" in text:
        yield from (replace(parsed, world_size=world_size) for world_size in _LIKELY_WORLD_SIZES)
    elif global_batch := number("global batch"):
        world_size = number("world_size") or 1
        yield replace(parsed, world_size=world_size, batch_size=max(global_batch // world_size, 1))
    else:
        size = number("batch_size") or (own.batch_size if isinstance(own.batch_size, int) else 1)
        yield replace(parsed, batch_size=size)


def _split_cursor(state: Mapping[str, Any], schedule: SplitSchedule, cursor: Cursor) -> Cursor:
    require_same(state, _describe(schedule, state))
    revision = _revision_in(state, schedule)
    catalog = schedule.catalog(revision)
    own = _own_batching(catalog, schedule.world_size())
    text = str(state.get("steps"))
    batching = next((each for each in _suggested(text, own) if _steps_text(catalog, each) == text), own)

    description = {"steps": _steps_text(catalog, batching)}
    if state["version"] > 1:
        description["order"] = order_name(batching, is_weighted=catalog.settings.weights is not None)
    require_same(state, description)
    return replace(cursor, revision=revision, batching=batching)


def _as_it_was(schedule: MixSchedule, text: str) -> MixSchedule:
    """Without the datasets that it has gained."""
    found = re.match(r"\d+ with weights \[([\d/, ]{1,400})\]", text)
    shares = found[1].split(", ") if found else []
    if not 0 < len(shares) < len(schedule.parts):
        return schedule
    try:
        exact = list(map(Fraction, shares))
    except (ValueError, ZeroDivisionError):
        raise ValueError(NOT_A_STATE) from None
    whole = math.lcm(*(share.denominator for share in exact))
    weights = as_weights([float(share * whole) for share in exact], len(shares))
    return MixSchedule(schedule.parts[: len(shares)], replace(schedule.turns, first_weights=weights))


class _EarlierMix:
    """A mix's datasets as those releases ran them on some number of ranks."""

    def __init__(self, state: Mapping[str, Any], mix: MixSchedule, world_size: int) -> None:
        self._catalogs = {source: source.catalog(_revision_in(state, source)) for source in mix.sources()}
        self._world_size = world_size

    def _of(self, part: Schedule) -> tuple[Catalog, Batching]:
        assert isinstance(part, SplitSchedule)
        return self._catalogs[part], _own_batching(self._catalogs[part], self._world_size)

    def _sizes(self, part: Schedule) -> tuple[int, int]:
        """The progress that one step makes, and the steps of an epoch."""
        if isinstance(part, MixSchedule):
            return 1, part.turns.epoch_steps
        catalog, batching = self._of(part)
        steps = catalog.order(batching).steps
        return steps.advance(0, 1), steps.left(0)

    def steps_text(self, part: Schedule) -> str:
        if not isinstance(part, MixSchedule):
            return _steps_text(*self._of(part))
        digest = xxhash.xxh3_64_hexdigest(text_in_version_1(list(map(self.steps_text, part.parts))).encode())
        sizes = text_in_version_1(list(map(self._sizes, part.parts)))
        return (
            f"{part.turns.epoch_steps} with weights {first_shares(part)}; global batches and lengths {sizes}; {digest}"
        )

    def anchored(self, mix: MixSchedule, cursor: Cursor) -> Cursor:
        anchors = []
        for part, turns_taken in zip(mix.parts, mix.turns.turns_taken(cursor), strict=True):
            epoch, steps = divmod(turns_taken, self._sizes(part)[1])
            if isinstance(part, MixSchedule):
                own = self.anchored(part, Cursor(epoch, steps))
            else:
                catalog, batching = self._of(part)
                own = Cursor(epoch, catalog.order(batching).steps.advance(0, steps), catalog.revision, batching)
            anchors.append(Anchor(turns_taken, own))
        return replace(cursor, anchors=tuple(anchors))


def _mix_cursor(state: Mapping[str, Any], mix: MixSchedule, cursor: Cursor) -> Cursor:
    require_same(state, _describe(mix, state) | ({"order": MIX_ORDER} if state["version"] > 1 else {}))
    if "weights" in state:
        turns_taken = tuple(map(as_count, as_list(state.get("had"), len(mix.parts))))
        mixture = Mixture(as_weights(state["weights"], len(mix.parts)), count_in(state, "weights_since"), turns_taken)
        cursor = replace(cursor, mixture=mixture)

    here = _EarlierMix(state, mix, mix.world_size())
    has_the_same_turns = str(state.get("steps")).partition(";")[0] == here.steps_text(mix).partition(";")[0]
    others = (_EarlierMix(state, mix, world_size) for world_size in _LIKELY_WORLD_SIZES if has_the_same_turns)
    fitting = (each for each in itertools.chain([here], others) if each.steps_text(mix) == state.get("steps"))
    earlier = next(fitting, here)
    require_same(state, {"steps": earlier.steps_text(mix)})
    return earlier.anchored(mix, cursor)
