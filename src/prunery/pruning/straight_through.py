"""Pruning with dense weights underneath, so that a pruned weight can come back."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from prunery.pruning.schedule import Schedule
from prunery.pruning.scope import prunable_weights
from prunery.pruning.threshold import default_floor
from prunery.pruning.weight_masks import ScheduledPruner

HALVE_GRADIENT_ABOVE = 0.95
FILTER_CLIP = 0.1
# Idle weights keep their order, for when there is room for some of them.
_IDLE_DISCOUNT = 0.01
# A filter that starts at zero must still be able to move.
_LEAST_FILTER_LENGTH = 1e-3
# A kept weight at or under the threshold shrinks to a hundredth and not to zero, so that
# the count of surviving weights is exact between mask updates too.
_LEAST_CUBE = 1e-6


def shrunk(weight: Tensor, threshold: Tensor) -> Tensor:
    """sign(w) (|w|^3 - t^3)^(1/3), in a form that cannot underflow."""
    ratio = threshold / weight.abs().clamp_(min=1e-30)
    return (1 - ratio.pow_(3)).clamp_(min=_LEAST_CUBE).pow_(1 / 3).mul_(weight)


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
    ) -> None:
        if floor is None:
            floor = default_floor(prunable_weights(model, exclude), schedule.sparsity)
        super().__init__(model, schedule, exclude, floor)
        self.dense = {name: weight.detach().clone() for name, weight in self.weights.items()}
        self.thresholds = {name: weight.new_zeros(()) for name, weight in self.dense.items()}
        self.filter_clip = filter_clip
        self.idle_first = idle_first
        # Weights whose gradient has been exactly zero at every step since the last threshold.
        self.idle = {name: torch.ones_like(mask) for name, mask in self.masks.items()}

    @torch.no_grad()
    def before_step(self) -> None:
        for name, weight in self.weights.items():
            weight.copy_(self.dense[name])
            if weight.grad is None:
                continue
            if self.idle_first:
                self.idle[name].logical_and_(weight.grad.logical_not())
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
        sizes = {name: self._take_scores(name) for name in self.weights}
        self._choose_masks(list(sizes.values()))
        removed = {name: (size * ~self.masks[name]).max() for name, size in sizes.items()}
        overall = torch.stack(list(removed.values())).max()
        for name, size in sizes.items():
            # A layer that only the floor keeps alive needs a threshold below its own weights.
            on_floor = ((size < overall) & self.masks[name]).any() if self.floor else None
            own = overall if on_floor is None else torch.where(on_floor, removed[name], overall)
            self.thresholds[name].copy_(own)
        self._write_weights()

    def _take_scores(self, name: str) -> Tensor:
        scores = self.dense[name].abs()
        if self.idle_first and self.weights[name].requires_grad:
            scores.mul_(torch.where(self.idle[name], _IDLE_DISCOUNT, 1.0))
            self.idle[name].fill_(True)
        return scores

    def _write_weights(self) -> None:
        for name, weight in self.weights.items():
            torch.mul(shrunk(self.dense[name], self.thresholds[name]), self.masks[name], out=weight)

    def state_dict(self) -> dict[str, Any]:
        own = {"dense": self.dense, "thresholds": self.thresholds, "idle": self.idle}
        return super().state_dict() | own

    def load_state_dict(self, state: dict[str, Any]) -> None:
        super().load_state_dict(state)
        for name in self.weights:
            self.dense[name].copy_(state["dense"][name])
            self.thresholds[name].copy_(state["thresholds"][name])
            self.idle[name].copy_(state["idle"][name])
