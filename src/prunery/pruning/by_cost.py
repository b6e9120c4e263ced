"""Straight-through pruning that ranks each weight by its worth for its cost."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from prunery.pruning.cost_budget import CostLimit
from prunery.pruning.costs import Costs
from prunery.pruning.schedule import Schedule
from prunery.pruning.straight_through import StraightThroughPruner

# Given a stop's number, it measures the model and corrects the limits.
OnStop = Callable[[int], None]
_STOPS_ON_THE_RAMP = (0.3, 0.5, 0.75, 1.0)


class CostPruner(StraightThroughPruner):
    """A weight's score is |w| / cost^exponent."""

    def __init__(
        self,
        model: nn.Module,
        schedule: Schedule,
        costs: Costs,
        exponent: float,
        limits: Sequence[CostLimit] = (),
        on_stop: OnStop | None = None,
        **options: Any,
    ) -> None:
        super().__init__(model, schedule, **options)
        self.costs, self.exponent, self.limits, self.on_stop = costs, exponent, limits, on_stop
        self.thresholds = {
            name: weight.new_zeros(len(weight), *[1] * (weight.dim() - 1))
            for name, weight in self.dense.items()
        }
        ramp = schedule.ramp_steps
        stops = {*(round(each * ramp) for each in _STOPS_ON_THE_RAMP), (ramp + schedule.steps) // 2}
        self.stops = sorted(stop for stop in stops if 0 < stop < schedule.steps)

    def handicap(self, layer: str) -> Tensor:
        cost = self.costs.shared(layer, self.masks[layer])
        return cost**self.exponent * super().handicap(layer)

    @torch.no_grad()
    def advance(self) -> None:
        super().advance()
        if self.on_stop and self.step in self.stops:
            self.on_stop(self.stops.index(self.step) + 1)

    def state_dict(self) -> dict[str, Any]:
        return super().state_dict() | {"scales": [limit.scale for limit in self.limits]}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        super().load_state_dict(state)
        for limit, scale in zip(self.limits, state["scales"], strict=True):
            limit.scale = scale
