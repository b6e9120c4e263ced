"""The most accurate model within a time, a size or a sparsity: one run, steered by measurements."""

from prunery.compress.search.course import Course
from prunery.importers.models.weights import restore_state
from prunery.pruning.cost_budget import Limit
from prunery.runs.report.budgets import LIMIT_FLAGS, limit_text
from prunery.runs.result import WHOLE, Point
from prunery_runtime.errors import PruneryError

# The share of a limit that is aimed for. A time wanders from one measurement to the next.
_AIM = {"speed": 0.95, "size": 0.995}
# Cutting more than this from a trained model needs training again.
_TRIM = 1.04
# Each cut that falls short aims lower by this share more.
_MOST_CUTS, _FIRMER = 5, 0.02


class _Limits:
    """The limits that were given, by goal, and how far measurements have corrected each formula."""

    def __init__(self, course: Course) -> None:
        self.course, settings = course, course.settings
        given = {"speed": settings.max_ms, "size": settings.max_size}
        self.most = {goal: most for goal, most in given.items() if most is not None}
        self.all: list[Limit] = []
        self.least: dict[str, float] = {}

    def plan(self) -> float | None:
        """The share of the cost to remove, from untrained trials. None if the start fits."""
        meter = self.course.meter
        least = self._trial("least", [Limit(meter.goal, 0.0)])
        self._refuse_if_over(least)
        for goal, most in self.most.items():
            self.least[goal] = _measured(least, goal)
            self.all.append(Limit(meter.costs[goal], _AIM[goal] * (most - self.least[goal])))
        whole = meter.cost_kept()
        for name in ("trial-1", "trial-2"):
            point = self._trial(name, self.all)
            uncut = point["cost_kept"] >= whole and self.excess(point) <= 1
            # A trial is quantised in haste, and the delivered file may have wider layers.
            if uncut and self.excess(self.measure(WHOLE, settled=True)) <= 1:
                return None
        return 1 - min(point["cost_kept"], 0.99 * whole)

    def excess(self, point: Point) -> float:
        """Above 1, the model does not fit."""
        shares = (_measured(point, g) / most for g, most in self.most.items())
        return max(shares, default=0.0)

    def measure(self, name: str, *, settled: bool) -> Point:
        """And scale the formulas, so that they give what was measured."""
        point = self.course.meter.measure(name, settled=settled)
        masks = {layer: weight != 0 for layer, weight in self.course.trainer.weights.items()}
        for (goal, least), limit in zip(self.least.items(), self.all, strict=True):
            # A difference within the noise says nothing.
            if (added := _measured(point, goal) - least) > (1 - _AIM[goal]) * least:
                limit.scale = added / limit.costs.of_weights(masks)
        return point

    def _trial(self, name: str, limits: list[Limit]) -> Point:
        self.course.cut(limits)
        point = self.measure(name, settled=False)
        restore_state(self.course.trainer.model, self.course.context.dense.state_dict())
        return point

    def _refuse_if_over(self, least: Point) -> None:
        dense = self.course.trainer.folder.stage_weights("dense")
        for goal, most in self.most.items():
            if (measured := _measured(least, goal)) >= most:
                also = " or --image-size" if goal == "speed" else ""
                raise PruneryError(
                    f"No model fits {LIMIT_FLAGS[goal]} {limit_text(goal, most)}: with next to no "
                    f"weights left, this one still takes {limit_text(goal, measured)}. "
                    f"Raise {LIMIT_FLAGS[goal]}, or choose a smaller --arch{also}."
                    + (f" --weights {dense} reuses the dense model." if dense.exists() else "")
                )


def fit_limits(course: Course) -> tuple[list[Point], list[str]]:
    """The models passed, and the stages that led to the last, where the model is left."""
    settings, limits = course.settings, _Limits(course)
    removed = limits.plan() if settings.limited else settings.sparsity
    if removed is None:
        return course.meter.recorded(WHOLE), []

    def gauge(stop: int) -> None:
        limits.measure(f"stop-{stop}", settled=False)

    stages = ["pruned"]
    course.train("pruned", "prune", settings.epochs, removed, limits.all, gauge)
    points = [limits.measure("pruned", settled=True)]
    while (excess := limits.excess(points[-1])) > 1 and len(stages) <= _MOST_CUTS:
        course.announce(points[-1])
        if "fault" in points[-1]:
            break
        for limit in limits.all:
            limit.most *= 1 - _FIRMER * (len(stages) - 1)
        stages.append(name := f"cut-{len(stages)}")
        if excess > _TRIM and len(stages) <= 3:
            removed = 1 - points[-1]["cost_kept"] / excess
            course.train(name, name, max(1, settings.epochs // 4), removed, limits.all)
        else:
            course.cut(limits.all, name)
        points.append(limits.measure(name, settled=True))
    return course.meter.recorded("stop-") + points, stages


def _measured(point: Point, goal: str) -> float:
    return point["latency_ms"] if goal == "speed" else point["file_bytes"]
