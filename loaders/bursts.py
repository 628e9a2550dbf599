"""Planning steps in bursts. One pass of the recipe and the planner costs little more for many batches than for one."""

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Iterator
from contextlib import suppress

from loaders.planning.bounds import Bounds
from loaders.planning.planner import BatchPlan, plan_batch, plan_batches
from loaders.schedule import Step

_GROWTH = 8  # the first bursts are short, so that the first batch comes soon
_MOST_STEPS = 128
_ENOUGH_EXAMPLES = 4096


Planned = Iterator[tuple[Step, BatchPlan]]


def _together(steps: list[Step], stored_bytes_only: bool) -> list[BatchPlan]:
    """No plans if they cannot be made together. Any fault is met again, in the batch that it belongs to."""
    if len(steps) > 1 and steps[0].catalog.recipe.plans_by_example:
        with suppress(Exception):
            bounds = Bounds([len(step.selection.numbers) for step in steps])
            return plan_batches(steps[0].recipe_plan(*steps[1:]), bounds, stored_bytes_only=stored_bytes_only)
    return []


def _plan_burst(steps: list[Step], stored_bytes_only: bool) -> Planned:
    places_by_kind: dict[Hashable, list[int]] = defaultdict(list)
    for place, step in enumerate(steps):
        places_by_kind[step.kind].append(place)

    plans: dict[int, BatchPlan] = {}
    for places in places_by_kind.values():
        plans.update(zip(places, _together([steps[place] for place in places], stored_bytes_only), strict=False))

    for place, step in enumerate(steps):
        plan = plans.pop(place, None) or plan_batch(step.recipe_plan(), stored_bytes_only=stored_bytes_only)
        yield step, plan


def planned_steps(step_at: Callable[[int], Step], numbers: Iterable[int], stored_bytes_only: bool) -> Planned:
    """Each step with its plan. A fault in a plan is raised when its turn comes, after the steps before it."""
    burst: list[Step] = []
    examples = 0
    most_steps = 1
    for number in numbers:
        burst.append(step_at(number))
        examples += len(burst[-1].selection.numbers)
        if len(burst) >= most_steps or examples >= _ENOUGH_EXAMPLES:
            yield from _plan_burst(burst, stored_bytes_only)
            burst = []
            examples = 0
            most_steps = min(most_steps * _GROWTH, _MOST_STEPS)
    yield from _plan_burst(burst, stored_bytes_only)
