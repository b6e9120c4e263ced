"""One descent to the cheapest model within an accuracy budget.

It goes in legs. Each removes more from the last, and ends at a low rate, so that what is judged
is a finished model and not a guess at one. The first scouts, the second is long and does most of
the work, and the rest adjust: short trainings do not add up to the long one that a deep cut needs.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

from prunery.compress.search.course import Course
from prunery.importers.models.weights import restore_state
from prunery.pruning.cost_budget import Limit
from prunery.runs.report.accuracy import fits_budget
from prunery.runs.result import Point
from prunery.train.recipes.straight_through import DESCENT_EPOCHS

_MOST_LEGS, _SHORT_SHARE = 5, 1 / 7
# A later leg that sees fewer images has no time to recover from its cut, so such legs are joined.
_LEAST_IMAGES = 12_800
# Of the cost: what the first leg keeps, and what a later one keeps of its start.
_FIRST, _LONG, _BOLD, _WARY = 0.2, 1 / 3, 0.45, 0.65
_LEAST = 0.001
_LEAST_RATE_SHARE = 0.3
# Two models whose costs are this close are not worth a leg between them.
_CLOSE = 0.87
_SAME = 1.01
# Points over the budget that more training will not win back.
_HOPELESS = 8.0
# Of the start's cost: what is kept by the untrained cuts that are tried if no leg fits.
_TRIMS = (0.5, 0.7, 0.85, 0.95)


class Leg(NamedTuple):
    """`kept` is the share of the dense cost that it aims for, from the leg named `start`."""

    kept: float
    start: str | None


def leg_epochs(epochs: int, images: int) -> list[int]:
    total = max(2, math.floor(DESCENT_EPOCHS * epochs))
    short = max(1, round(_SHORT_SHARE * total))
    later = short * (min(total, _MOST_LEGS) - 2)
    legs = min(later // short, max(1, later * images // _LEAST_IMAGES))
    return [short, total - short - later, *((later + each) // legs for each in range(legs))]


def rate_share(kept_of_start: float) -> float:
    """A leg that cuts little would undo more at the full rate than it has time to mend."""
    return min(1.0, max(_LEAST_RATE_SHARE, math.log(kept_of_start, _LONG)))


def descend(course: Course) -> tuple[list[Point], list[str]]:
    """Every leg's model, and the legs that led to the chosen one, where the model is left."""
    settings, trainer, meter = course.settings, course.trainer, course.meter
    points: list[Point] = []
    paths: dict[str | None, list[str]] = {None: []}
    plan, top = leg_epochs(settings.epochs, len(meter.data.train)), meter.cost_kept()

    def go_back_to(name: str | None) -> None:
        if name is None:
            restore_state(trainer.model, course.context.dense.state_dict())
        else:
            trainer.run_stage(name, [])

    def limits(kept: float) -> list[Limit]:
        return [Limit(meter.goal, kept * meter.goal.of_dense(trainer.weights))]

    def judge(name: str) -> None:
        points.append(point := meter.measure(name, settled=True))
        point["fits"] = fits_budget(point, settings.max_drop, settings.max_class_drop)
        course.announce(point)

    for number, epochs in enumerate(plan, 1):
        leg = next_leg(points, settings.max_drop, top, len(plan) - number)
        if leg is None:
            break
        name = f"leg-{number}"
        paths[name] = [*paths[leg.start], name]
        go_back_to(leg.start)
        share = rate_share(leg.kept / meter.cost_kept())
        course.train(name, name, epochs, 1 - leg.kept, limits(leg.kept), rate_share=share)
        judge(name)
    for number, kept in enumerate(_TRIMS, 1):
        if best_fit(points):
            break
        name = f"trim-{number}"
        paths[name] = [name]
        go_back_to(None)
        course.cut(limits(kept * top), name)
        judge(name)
    best = best_fit(points)
    chosen = best["name"] if best else None
    go_back_to(chosen)
    return points, paths[chosen]


def best_fit(points: Sequence[Point]) -> Point | None:
    """The cheapest that fits. A leg that was only trained again costs the same, to rounding."""
    fitting = [point for point in points if point["fits"]]
    least = min(map(_cost, fitting), default=0)
    cheapest = (point for point in fitting if _cost(point) <= _SAME * least)
    return min(cheapest, key=lambda point: point["drop"], default=None)


def next_leg(points: Sequence[Point], max_drop: float | None, top: float, spare: int) -> Leg | None:
    """From the judged points so far. The start costs `top`, and `spare` legs follow this one."""
    if not points:
        return Leg(_FIRST * top, None)
    budget = math.inf if max_drop is None else max_drop
    *earlier, last = points
    may_fit = last["fits"] or 0 < _excess(last, budget) < last["drop_error"]
    if may_fit and spare and not earlier:
        return Leg(_LONG * _cost(last), last["name"])
    if all(_cost(last) < _CLOSE * _cost(point) for point in earlier):
        if last["fits"]:
            kept = _cost(last) * (_BOLD if last["drop"] <= budget / 2 else _WARY)
            return Leg(kept, last["name"]) if kept >= _LEAST else None
        if spare and _may_recover(last, earlier, budget):
            return Leg(_BOLD * _cost(last), last["name"])
    return _second_try(points, budget, top)


def _may_recover(last: Point, earlier: Sequence[Point], budget: float) -> bool:
    """A loss that does not grow on the way down is noise, or a want of training, which the next
    leg adds. It is no reason to turn back."""
    if not 0 < _excess(last, budget) < _HOPELESS:
        return False
    least = min((point["drop"] for point in earlier), default=math.inf)
    return last["drop"] <= max(least, budget) + last["drop_error"] / 2


def _second_try(points: Sequence[Point], budget: float, top: float) -> Leg | None:
    """Between the cheapest model that fits, or else the start, and those that do not."""
    best = best_fit(points)
    high, start = (_cost(best), best["name"]) if best else (top, None)
    beyond = [point for point in points if _cost(point) < high]
    if not beyond:
        return Leg(_WARY * high, start) if _WARY * high >= _LEAST else None
    nearest, closest = max(beyond, key=_cost), min(beyond, key=lambda point: point["drop"])
    deeper_is_better = _cost(closest) < _CLOSE * _cost(nearest)
    if deeper_is_better or 0 < _excess(closest, budget) < closest["drop_error"] / 2:
        return Leg(_cost(closest), closest["name"])
    if _cost(nearest) > _CLOSE * high:
        return None
    slack, excess = budget - (best["drop"] if best else 0), _excess(nearest, budget)
    way = min(0.7, max(0.3, slack / (slack + excess))) if excess > 0 else 0.5
    return Leg(high * (_cost(nearest) / high) ** way, start)


def _excess(point: Point, budget: float) -> float:
    return point["drop"] - budget


def _cost(point: Point) -> float:
    return point["cost_kept"]
