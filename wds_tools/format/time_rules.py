"""What a user says of each tensor's time, in `--time-axis`, and the time axes that this gives a clip."""

import math
import re
from collections.abc import Mapping, Sequence
from fractions import Fraction
from typing import Any, NamedTuple

from wds_tools.errors import DataError
from wds_tools.format.timing import TimeAxis

TimeOption = Sequence[str] | Mapping[str, int | str]

_RULE = re.compile(r"(?P<name>.+?)=(?P<axis>-?\d+)(?::causal(?P<causal>[1-9]\d*))?(?::rate=(?P<rate>.+))?")
_NUMBER = re.compile(r"[-+]?\d{1,20}(\.\d{0,20})?(/\d{1,20})?")
_FINEST_RATE = 10_000  # so that the float 29.97002997 is 30000/1001
_HIGHEST_RATE = 10_000_000


class TimeRule(NamedTuple):
    name: str
    axis: int
    causal: int  # how many frames a step has, apart from the first; 0 if it is not causal
    rate: str  # items or frames a second, as a number or as the name of a column; empty if it has none


def time_texts(option: TimeOption) -> tuple[str, ...]:
    if isinstance(option, Mapping):
        return tuple(f"{name}={axis}" for name, axis in option.items())
    return (option,) if isinstance(option, str) else tuple(option)


def parse_rule(text: str) -> TimeRule:
    match = _RULE.fullmatch(text)
    if not match:
        raise ValueError(f"Time axis {text!r} should look like video=1, actions=0:causal4 or audio=0:rate=25.")
    rule = TimeRule(match["name"], int(match["axis"]), int(match["causal"] or 0), match["rate"] or "")
    if _NUMBER.fullmatch(rule.rate) and not _as_rate(rule.rate):
        raise ValueError(f"The rate in {text!r} must be above 0 and at most {_HIGHEST_RATE:,}.")
    return rule


def parse_time_rules(option: TimeOption) -> tuple[TimeRule, ...]:
    rules = tuple(map(parse_rule, time_texts(option)))
    if len({rule.name for rule in rules}) < len(rules):
        raise ValueError("A tensor has one time axis, but one is named twice.")
    for rule in rules[1:]:
        if rule.rate and rule.causal:
            raise ValueError(f"Only the main tensor can be causal and have a rate. Give {rule.name} one or the other.")
        if rule.rate and not rules[0].rate:
            raise ValueError(f"{rule.name} has a rate, so the main tensor, {rules[0].name}, needs rate= too.")
    return rules


def _as_rate(value: Any) -> Fraction | None:
    if isinstance(value, bool) or not _NUMBER.fullmatch(str(value)) or re.search(r"/0+$", str(value)):
        return None
    numerator, _, denominator = str(value).partition("/")
    rate = (Fraction(numerator) / int(denominator or 1)).limit_denominator(_FINEST_RATE)
    return rate if 0 < rate <= _HIGHEST_RATE else None


def rate_of(rule: TimeRule, meta: Mapping[str, Any]) -> Fraction:
    """For the clip with this metadata."""
    value = rule.rate if _NUMBER.fullmatch(rule.rate) else meta.get(rule.rate)
    rate = _as_rate(value)
    if rate is None:
        raise DataError(f"its {rule.rate} is {value!r:.60}, but must be the rate of {rule.name}: a number above 0")
    return rate


def resolve_time(
    rules: Sequence[TimeRule], shapes: Mapping[str, tuple[int, ...]], meta: Mapping[str, Any]
) -> tuple[TimeAxis, ...]:
    """The time axes of a clip with these tensors and this metadata. It has none if it lacks every tensor named."""
    present = [rule for rule in rules if rule.name in shapes]
    if not present:
        return ()
    main, *others = present
    if main is not rules[0]:
        raise DataError(f"it has {main.name} but not the main tensor, {rules[0].name}. Check --time-axis")

    main_axis, steps = _axis_and_length(main, shapes)
    if not steps:
        raise DataError(f"the main tensor, {main.name}, is empty along its time axis")
    words = [f"causal{main.causal}"] if main.causal else []
    if main.rate:
        rate_of(main, meta)  # refuses a clip without one
        words.append(f"rate={main.rate}")

    axes = [TimeAxis(main.name, main_axis, rule=":".join(words))]
    for rule in others:
        axis, length = _axis_and_length(rule, shapes)
        if rule.rate:
            axes.append(_at_its_rate(rule, axis, length, main, steps, meta))
        elif rule.causal:
            axes.append(_causal(rule, axis, length, steps))
        else:
            axes.append(_in_proportion(rule, axis, length, main, steps))
    return tuple(axes)


def _axis_and_length(rule: TimeRule, shapes: Mapping[str, tuple[int, ...]]) -> tuple[int, int]:
    shape = shapes[rule.name]
    if not -len(shape) <= rule.axis < len(shape):
        raise DataError(f"{rule.name} has shape {list(shape)}, so no axis {rule.axis}. Check --time-axis")
    return rule.axis % len(shape), shape[rule.axis]


def _in_proportion(rule: TimeRule, axis: int, length: int, main: TimeRule, steps: int) -> TimeAxis:
    if main.causal and length != steps:
        raise DataError(
            f"{rule.name} has {length} items beside {steps} steps of {main.name}, which is causal, so its steps are "
            f"not equally long. Give both their rate=, or make {rule.name} causal too"
        )
    common = math.gcd(length, steps)
    return TimeAxis(rule.name, axis, length // common, 0, steps // common)


def _causal(rule: TimeRule, axis: int, length: int, steps: int) -> TimeAxis:
    """It may lack its last item, as actions between frames do."""
    needed = rule.causal * (steps - 1) + 1
    if length not in (needed, needed - 1):
        raise DataError(f"{rule.name} has {length} items, but causal{rule.causal} needs {needed} beside {steps} steps")
    return TimeAxis(rule.name, axis, rule.causal, 1 - rule.causal, 1, length - needed)


def _at_its_rate(
    rule: TimeRule, axis: int, length: int, main: TimeRule, steps: int, meta: Mapping[str, Any]
) -> TimeAxis:
    items_a_frame = rate_of(rule, meta) / rate_of(main, meta)
    frames_a_step = main.causal or 1
    items, frames = items_a_frame.as_integer_ratio()
    pace = TimeAxis(rule.name, axis, items * frames_a_step, items * (1 - frames_a_step), frames)
    surplus = length - pace.at(steps)
    if abs(surplus) > math.ceil(items_a_frame * frames_a_step) or pace.a * steps >= 1 << 62:
        raise DataError(
            f"{rule.name} has {length} items, but its rate gives {pace.at(steps)} beside {steps} steps of "
            f"{main.name}, and they may differ by one step at most. Check rate= in --time-axis"
        )
    return pace._replace(surplus=surplus, rule=f"rate={rule.rate}")
