"""Shrinking the kept weights, so that one which crosses the threshold makes no jump."""

from collections.abc import Mapping

import torch
from torch import Tensor

# A kept weight at or under the threshold shrinks to a hundredth and not to zero, so that
# the count of surviving weights is exact between mask updates too.
_LEAST_CUBE = 1e-6


def shrunk(weight: Tensor, threshold: Tensor) -> Tensor:
    """sign(w) (|w|^3 - t^3)^(1/3), in a form that cannot underflow."""
    ratio = threshold / weight.abs().clamp_(min=1e-30)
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
