"""A budget in time or in bytes, or in both."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from prunery.pruning.budget import Layers
from prunery.pruning.costs import Costs
from prunery.pruning.threshold import LARGEST_DEFAULT_FLOOR

# Scores are counted by their leading bits: 2,048 bins to an octave, over the top 20 octaves.
_DROPPED_BITS, _BINS = 12, 20 * 2048
_SHARE_FOR_FLOORS = 0.25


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
