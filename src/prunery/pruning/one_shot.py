"""Pruning single weights at once, with no training."""

import warnings
from collections.abc import Mapping, Sequence

import torch
from torch import Tensor, nn

from prunery.errors import PruneryError, PruneryWarning, name_some
from prunery.pruning.scope import prunable_weights
from prunery.pruning.threshold import (
    check_sparsity,
    default_floor,
    keep_masks,
    warn_of_empty_layers,
)

_CURE = "give a `floor` (None takes the one that runs have), or exclude the layer"


@torch.no_grad()
def prune_weights(
    model: nn.Module, sparsity: float, *, exclude: Sequence[str] = (), floor: int | None = 0
) -> nn.Module:
    """Zero the smallest convolution and linear weights, in place, under one global threshold.

    Every layer keeps its `floor` largest. None takes the floor that runs have.
    """
    weights = prunable_weights(model, exclude)
    check_sparsity(sparsity, weights)
    usual = default_floor(weights, sparsity)
    floor = usual if floor is None else floor
    if not isinstance(floor, int) or floor < 0:
        raise PruneryError(f"`floor` is a number of weights, or None, not {floor!r}.")
    check_sparsity(sparsity, weights, floor)
    chosen = keep_masks([weight.abs() for weight in weights.values()], sparsity, floor)
    masks = dict(zip(weights, chosen, strict=True))
    for name, weight in weights.items():
        weight.masked_fill_(~masks[name], 0)
    warn_of_empty_layers(masks, set(), _CURE)
    if starved := _starved(masks, 1 - sparsity, usual):
        warnings.warn(
            f"Pruning has starved {name_some(starved)}, which can cost most of the accuracy: "
            f"lower the sparsity, or {_CURE}.",
            PruneryWarning,
            stacklevel=2,
        )
    return model


def _starved(masks: Mapping[str, Tensor], density: float, floor: int) -> list[str]:
    """Layers left under the floor and under half their share, and a classifier in which a class
    has no weight."""
    starved = []
    for name, mask in masks.items():
        kept = int(mask.count_nonzero())
        classifies = name == list(masks)[-1] and mask[0].numel() == mask.shape[1]
        lost_a_class = classifies and not mask.flatten(1).any(1).all()
        if kept and (kept < min(floor, density * mask.numel() / 2) or lost_a_class):
            starved.append(f"{name} ({kept:,} of {mask.numel():,} weights left)")
    return starved
