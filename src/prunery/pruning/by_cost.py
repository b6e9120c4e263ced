"""Pruning to a time or a size: the budget, and the pruner that ranks weights by their cost."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from prunery.pruning.budget import LARGEST_DEFAULT_FLOOR, Layers
from prunery.pruning.costs import Costs
from prunery.pruning.schedule import Schedule
from prunery.pruning.straight_through import StraightThroughPruner

# Scores are counted by their leading bits: 2,048 bins to an octave, over the top 20 octaves.
_DROPPED_BITS, _BINS = 12, 20 * 2048
_SHARE_FOR_FLOORS = 0.25
# Given a stop's number, it measures the model and corrects the limits.
OnStop = Callable[[int], None]
_STOPS_ON_THE_RAMP = (0.3, 0.5, 0.75, 1.0)


@dataclass
class CostLimit:
    """`most` is what the weights may add to a model that has none. `scale` is what they were
    last measured to add, over what the formula gave."""

    costs: Costs
    most: float
    scale: float = 1.0

    @property
    def room(self) -> float:
        """What the formula may give for the weights."""
        return max(self.most / self.scale, 1e-12)


class CostBudget:
    """One threshold, the lowest that keeps every limit.

    Fractions are of the `goal`'s cost. The limits hold in full once `planned` is removed, and
    until then each is approached geometrically.
    """

    def __init__(
        self, goal: Costs, limits: Sequence[CostLimit], planned: float, floor: int | None = None
    ) -> None:
        self.goal, self.limits, self.planned, self.floor = goal, limits, planned, floor

    def check(self, weights: Layers, removed: float) -> None:
        """Only the model that is measured at the end can show that a limit is out of reach."""

    def removed(self, masks: Layers) -> float:
        return max(0.0, 1 - self.goal.of_weights(masks) / self.goal.of_dense(masks))

    def masks(self, scores: Layers, removed: float) -> list[Tensor]:
        progress = math.log1p(-removed) / math.log1p(-self.planned) if self.planned else 1.0
        bins = _binned(scores)
        totals, floors = np.zeros((len(self.limits), _BINS + 1)), []
        for name, layer in bins.items():
            weights = _at_least(layer.permute(_by_stride(layer)).flatten())
            channels = _at_least(layer.amax(tuple(range(1, layer.dim()))))
            floor = min(self._floor(name), layer.numel())
            floors.append(max(1, int(np.count_nonzero(weights >= floor)) - 1))
            weights[floors[-1] :], channels[floors[-1] :] = (
                weights[floors[-1]],
                channels[floors[-1]],
            )
            for total, limit in zip(totals, self.limits, strict=True):
                price = limit.costs.prices[name]
                total += price.weight * weights + price.channel * channels
        allowed = [
            limit.costs.of_dense(scores) ** (1 - progress) * limit.room**progress
            for limit in self.limits
        ]
        lowest = int(np.count_nonzero((totals > np.array(allowed)[:, None] * (1 + 1e-9)).any(0)))
        return [layer >= min(lowest, f) for layer, f in zip(bins.values(), floors, strict=True)]

    def _floor(self, layer: str) -> int:
        """A layer of dear weights keeps fewer, so that the floors leave most of the budget."""
        if self.floor is not None:
            return self.floor
        affordable = min(
            _SHARE_FOR_FLOORS * each.room / len(each.costs.prices) / sum(each.costs.prices[layer])
            for each in self.limits
        )
        return max(1, int(min(LARGEST_DEFAULT_FLOOR, affordable)))


def _binned(scores: Layers) -> dict[str, Tensor]:
    """Floats that are not negative sort as their bits do."""
    bits = {
        name: score.float().nan_to_num(0.0).view(torch.int32).bitwise_right_shift_(_DROPPED_BITS)
        for name, score in scores.items()
    }
    lowest = max(0, int(torch.stack([each.max() for each in bits.values()]).max()) - _BINS + 1)
    return {name: each.sub_(lowest).clamp_(min=0) for name, each in bits.items()}


def _by_stride(tensor: Tensor) -> list[int]:
    """The order of axes in which flattening copies nothing."""
    return sorted(range(tensor.dim()), key=tensor.stride, reverse=True)


def _at_least(bins: Tensor) -> np.ndarray:
    """For each bin, and for one above the top, how many values are in it or higher."""
    return bins.bincount(minlength=_BINS + 1).cpu().numpy()[::-1].cumsum()[::-1]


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

    def sizes(self, layer: str) -> Tensor:
        if layer not in self.costs.paired:
            return super().sizes(layer)
        squares = self.dense[layer].square()
        return ((squares[:, ::2] + squares[:, 1::2]) / 2).sqrt_().repeat_interleave(2, 1)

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
