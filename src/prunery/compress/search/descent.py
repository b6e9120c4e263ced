"""Proposals for an accuracy budget: a bisection with any recipe, or a descent towards a goal."""

import math
from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from typing import NamedTuple

from torch import Tensor

from prunery.compress.search.building import CostSteps
from prunery.compress.search.loop import Proposal, pick
from prunery.pruning.by_cost import CostLimit
from prunery.runs.limits import Limits
from prunery.runs.result import STEP, Candidate
from prunery.train.recipes.recipe import Context, Recipe
from prunery.train.recipes.straight_through import DESCENT_EPOCHS

_MOST_STEPS, _SHORT_SHARE = 5, 1 / 7
# A later step that sees fewer images has no time to recover from its cut, so such are joined.
_LEAST_IMAGES = 12_800
# The share of its start's cost that each kind of step keeps.
_FIRST_STEP, _SECOND_STEP, _LARGE_STEP, _SMALL_STEP = 0.2, 1 / 3, 0.45, 0.65
_LEAST_KEPT = 0.001
_LEAST_RATE_SHARE = 0.3
# Two models whose costs are this close are not worth a step between them.
_CLOSE = 0.87
# Points over the budget that more training will not win back.
_UNRECOVERABLE = 8.0
# Of the start's cost: what is kept by the untrained cuts that are tried if no step fits.
_TRIMS = (0.5, 0.7, 0.85, 0.95)


def bisect(
    settings: Recipe, context: Context, weights: Mapping[str, Tensor], tried: Sequence[Candidate]
) -> Iterator[Proposal]:
    """Over the recipe's ladder of amounts. Each candidate is a whole run, from the dense model."""
    ladder = settings.search_amounts(weights)
    while ladder:
        middle = len(ladder) // 2
        amount = ladder[middle]
        name = f"{settings.amount_name}-{amount}"
        kept = amount if settings.removes_filters else 1 - amount
        facts = {"stage": name, "amount": amount, "cost_kept": kept}
        yield Proposal(name, phases=partial(settings.at(amount).phases, context), facts=facts)
        ladder = ladder[middle + 1 :] if tried[-1]["fits"] else ladder[:middle]


class Target(NamedTuple):
    """`kept` is the share of the dense cost that a step aims for, from the candidate `start`."""

    kept: float
    start: str | None


def descend(steps: CostSteps, limits: Limits, tried: Sequence[Candidate]) -> Iterator[Proposal]:
    """Each step removes more from the last, and ends at a low rate, so that what is judged is a
    finished model and not a guess at one.

    The first is a short trial, the second is long and does most of the work, and the rest adjust:
    short trainings do not add up to the long one that a deep cut needs.
    """
    measurements, costs = steps.measurements, steps.measurements.goal_costs
    plan = step_epochs(steps.settings.epochs, len(steps.context.feed.data.train))
    top, dense_cost = measurements.cost_kept(), costs.of_dense(measurements.masks())
    for number, epochs in enumerate(plan, 1):
        if not (target := next_target(tried, limits, top, len(plan) - number)):
            break
        name, kept = f"{STEP}{number}", target.kept
        before = next((_cost(each) for each in tried if each["name"] == target.start), top)
        allowed, share = [CostLimit(costs, kept * dense_cost)], _rate_share(kept / before)
        phases = partial(steps.phases, name, epochs, 1 - kept, allowed, rate_share=share)
        yield Proposal(name, target.start, phases)
    for number, kept in enumerate(_TRIMS, 1):
        if pick(tried, limits):
            break
        allowed = [CostLimit(costs, kept * top * dense_cost)]
        yield Proposal(f"trim-{number}", cut=partial(steps.trim, 1 - kept * top, allowed))


def step_epochs(epochs: int, images: int) -> list[int]:
    total = max(2, math.floor(DESCENT_EPOCHS * epochs))
    short = max(1, round(_SHORT_SHARE * total))
    later = short * (min(total, _MOST_STEPS) - 2)
    steps = min(later // short, max(1, later * images // _LEAST_IMAGES))
    return [short, total - short - later, *((later + each) // steps for each in range(steps))]


def _rate_share(kept_of_start: float) -> float:
    """A step that cuts little would undo more at the full rate than it has time to mend."""
    return min(1.0, max(_LEAST_RATE_SHARE, math.log(kept_of_start, _SECOND_STEP)))


def next_target(
    tried: Sequence[Candidate], limits: Limits, top: float, spare: int
) -> Target | None:
    """The dense model costs `top`, and `spare` steps follow this one."""
    if not tried:
        return Target(_FIRST_STEP * top, None)
    budget = math.inf if limits.max_drop is None else limits.max_drop
    *earlier, last = tried
    may_fit = last["fits"] or 0 < last["drop"] - budget < last["drop_error"]
    if may_fit and spare and not earlier:
        return Target(_SECOND_STEP * _cost(last), last["name"])
    if all(_cost(last) < _CLOSE * _cost(each) for each in earlier):
        if last["fits"]:
            kept = _cost(last) * (_LARGE_STEP if last["drop"] <= budget / 2 else _SMALL_STEP)
            return Target(kept, last["name"]) if kept >= _LEAST_KEPT else None
        if spare and _may_recover(last, earlier, budget):
            return Target(_LARGE_STEP * _cost(last), last["name"])
    return _second_try(tried, pick(tried, limits), budget, top)


def _may_recover(last: Candidate, earlier: Sequence[Candidate], budget: float) -> bool:
    """A loss that does not grow on the way down is noise, or a want of training, which the next
    step adds. It is no reason to turn back."""
    if not 0 < last["drop"] - budget < _UNRECOVERABLE:
        return False
    least = min((each["drop"] for each in earlier), default=math.inf)
    return last["drop"] <= max(least, budget) + last["drop_error"] / 2


def _second_try(
    tried: Sequence[Candidate], best: Candidate | None, budget: float, top: float
) -> Target | None:
    """Between the `best` model that fits, or else the dense one, and those that do not."""
    high, start = (_cost(best), best["name"]) if best else (top, None)
    cheaper = [each for each in tried if _cost(each) < high]
    if not cheaper:
        return Target(_SMALL_STEP * high, start) if _SMALL_STEP * high >= _LEAST_KEPT else None
    mildest, most_accurate = max(cheaper, key=_cost), min(cheaper, key=lambda each: each["drop"])
    deeper_is_better = _cost(most_accurate) < _CLOSE * _cost(mildest)
    if deeper_is_better or 0 < most_accurate["drop"] - budget < most_accurate["drop_error"] / 2:
        return Target(_cost(most_accurate), most_accurate["name"])
    if _cost(mildest) > _CLOSE * high:
        return None
    slack, excess = budget - (best["drop"] if best else 0), mildest["drop"] - budget
    way = min(0.7, max(0.3, slack / (slack + excess))) if excess > 0 else 0.5
    return Target(high * (_cost(mildest) / high) ** way, start)


def _cost(candidate: Candidate) -> float:
    return candidate["cost_kept"]
