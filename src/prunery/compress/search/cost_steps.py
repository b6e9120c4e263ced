"""The two ways to bring a model down to a cost: a step of training, and a cut with none."""

from collections.abc import Sequence
from dataclasses import dataclass

from prunery.compress.search.measurements import Measurements
from prunery.pruning.by_cost import CostPruner, OnStop
from prunery.pruning.cost_budget import CostBudget, CostLimit
from prunery.train.phase import Phase
from prunery.train.recipes.recipe import Context
from prunery.train.recipes.straight_through import StraightThrough


@dataclass(frozen=True)
class CostSteps:
    settings: StraightThrough
    context: Context
    measurements: Measurements

    def phases(
        self,
        name: str,
        epochs: int,
        removed: float,
        limits: Sequence[CostLimit],
        on_stop: OnStop | None = None,
        rate_share: float = 1.0,
    ) -> list[Phase]:
        """With no `limits`, `removed` counts weights."""

        def pruner(steps: int) -> CostPruner:
            return self._pruner(steps, removed, limits, on_stop)

        rate = self.settings.rate(1 - removed, rate_share)
        return [self.settings.phase(name, self.context, epochs, rate, pruner)]

    def cut(self, limits: Sequence[CostLimit]) -> None:
        """Zero the weights that the limits have no room for, and leave the others as they are."""
        pruner = self._pruner(1, 0.0, limits)
        scores = {name: w.abs() / pruner.handicap(name) for name, w in pruner.dense.items()}
        masks = pruner.budget.masks(scores, 0)
        for weight, mask in zip(pruner.weights.values(), masks, strict=True):
            weight.detach().mul_(mask)

    def _pruner(
        self, steps: int, removed: float, limits: Sequence[CostLimit], on_stop: OnStop | None = None
    ) -> CostPruner:
        settings, costs = self.settings, self.measurements.goal_costs
        return CostPruner(
            self.context.model,
            settings.schedule(removed, steps),
            costs,
            settings.cost_exponent,
            limits,
            on_stop,
            budget=CostBudget(costs, limits, removed, settings.layer_floor) if limits else None,
            **settings.pruner_options(),
        )
