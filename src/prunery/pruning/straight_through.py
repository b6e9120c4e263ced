"""Pruning with dense weights underneath, so that a pruned weight can come back."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from prunery.pruning.budget import Budget, WeightBudget, default_floor
from prunery.pruning.criteria import IdleFirst, layer_scales
from prunery.pruning.schedule import Schedule
from prunery.pruning.scope import prunable_weights
from prunery.pruning.weight_masks import ScheduledPruner

# A kept weight at or under the threshold shrinks to a hundredth and not to zero, so that
# the count of surviving weights is exact between mask updates too.
_LEAST_CUBE = 1e-6
HALVE_GRADIENT_ABOVE = 0.95
FILTER_CLIP = 0.1
# A filter that starts at zero must still be able to move.
_LEAST_FILTER_LENGTH = 1e-3


def shrunk(weight: Tensor, threshold: Tensor, size: Tensor | None = None) -> Tensor:
    """sign(w) (|w|^3 - t^3)^(1/3), so that a weight which crosses the threshold makes no jump.

    This form cannot underflow. `size` may stand in for |w|.
    """
    ratio = threshold / (weight.abs() if size is None else size).clamp_(min=1e-30)
    return (1 - ratio.pow_(3)).clamp_(min=_LEAST_CUBE).pow_(1 / 3).mul_(weight)


def layer_thresholds(scores: Mapping[str, Tensor], masks: Mapping[str, Tensor]) -> list[Tensor]:
    """The highest score that was removed anywhere. A layer that keeps lower ones, by a floor or
    because its weights are cheap, takes the highest of its own."""
    removed = {name: (score * ~masks[name]).max() for name, score in scores.items()}
    overall = torch.stack(list(removed.values())).max()
    return [
        torch.where(((score < overall) & masks[name]).any(), removed[name], overall)
        for name, score in scores.items()
    ]


def clip_filters(gradient: Tensor, weight: Tensor, ratio: float) -> None:
    """Shorten each filter's gradient to at most `ratio` times the filter's length.

    BatchNorm divides by the spread of a filter's output. Pruning takes that towards zero, and the
    gradient then grows until the dense weights underneath are thrown far out.
    """
    filter_axes = tuple(range(1, weight.dim()))
    length = torch.linalg.vector_norm(weight, dim=filter_axes, keepdim=True)
    steepness = torch.linalg.vector_norm(gradient, dim=filter_axes, keepdim=True)
    gradient.mul_((ratio * length.clamp_(min=_LEAST_FILTER_LENGTH) / steepness).clamp_(max=1))


class StraightThroughPruner(ScheduledPruner):
    """The model holds the thresholded weights; the dense ones visit it for each optimiser step."""

    def __init__(
        self,
        model: nn.Module,
        schedule: Schedule,
        *,
        exclude: Sequence[str] = (),
        floor: int | None = None,
        filter_clip: float = FILTER_CLIP,
        idle_first: bool = True,
        by_layer: bool = False,
        budget: Budget | None = None,
    ) -> None:
        """With `by_layer`, a weight is ranked by its share of its layer, and not by its size.

        A `budget` takes the place of the count of weights, and of its `floor`.
        """
        if floor is None:
            floor = default_floor(prunable_weights(model, exclude), schedule.sparsity)
        super().__init__(model, schedule, exclude, budget or WeightBudget(floor))
        self.dense = {name: weight.detach().clone() for name, weight in self.weights.items()}
        self.thresholds = {name: weight.new_zeros(()) for name, weight in self.dense.items()}
        self.filter_clip = filter_clip
        self.scales = layer_scales(model, self.weights) if by_layer else {}
        self.score = IdleFirst(self.weights, enabled=idle_first)

    @torch.no_grad()
    def before_step(self) -> None:
        for name, weight in self.weights.items():
            weight.copy_(self.dense[name])
            if weight.grad is None:
                continue
            self.score.observe(name, weight.grad)
            if self.filter_clip and weight.dim() > 2:
                clip_filters(weight.grad, weight, self.filter_clip)
            if self.schedule.sparsity > HALVE_GRADIENT_ABOVE:
                weight.grad.mul_(torch.where(self.masks[name], 1.0, 0.5))

    @torch.no_grad()
    def enforce(self) -> None:
        for name, weight in self.weights.items():
            self.dense[name].copy_(weight)
        self._write_weights()

    @torch.no_grad()
    def advance(self) -> None:
        self.step += 1
        if not self.schedule.is_update(self.step):
            return
        handicaps = {name: self.handicap(name) for name in self.dense}
        scores = {n: self.score(n, self.sizes(n)).div_(handicaps[n]) for n in self.dense}
        self._choose_masks(scores)
        for name, threshold in zip(scores, layer_thresholds(scores, self.masks), strict=True):
            self.thresholds[name].copy_(threshold * handicaps[name])
        self._write_weights()

    def sizes(self, layer: str) -> Tensor:
        """What the layer's weights are ranked by."""
        return self.dense[layer].abs()

    def handicap(self, layer: str) -> Tensor | float:
        """What the layer's scores are divided by: one figure, or one for each filter."""
        return self.scales.get(layer, 1.0)

    def _write_weights(self) -> None:
        for name, weight in self.weights.items():
            kept = shrunk(self.dense[name], self.thresholds[name], self.sizes(name))
            torch.mul(kept, self.masks[name], out=weight)

    def state_dict(self) -> dict[str, Any]:
        own = {"dense": self.dense, "thresholds": self.thresholds, "idle": self.score.idle}
        return super().state_dict() | own

    def load_state_dict(self, state: dict[str, Any]) -> None:
        super().load_state_dict(state)
        for name in self.weights:
            self.dense[name].copy_(state["dense"][name])
            self.thresholds[name].copy_(state["thresholds"][name])
            self.score.idle[name].copy_(state["idle"][name])
