"""Pruning at once, with no training."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from prunery.pruning.budget import check_sparsity, default_floor, keep_masks, warn_of_empty_layers
from prunery.pruning.filter_masks import FilterMaskPruner
from prunery.pruning.filters import FilterChoice, choose_filters
from prunery.pruning.scope import prunable_weights
from prunery_runtime.errors import PruneryError


@torch.no_grad()
def prune_weights(
    model: nn.Module, sparsity: float, *, exclude: Sequence[str] = (), floor: int | None = None
) -> nn.Module:
    """Zero the smallest convolution and linear weights, in place, under one global threshold.

    Every layer keeps its `floor` largest, by default as many as in a run, and every class one.
    """
    weights = prunable_weights(model, exclude)
    check_sparsity(sparsity, weights)
    floor = default_floor(weights, sparsity) if floor is None else floor
    if not isinstance(floor, int) or floor < 0:
        raise PruneryError(f"`floor` is a number of weights, or None, not {floor!r}.")
    check_sparsity(sparsity, weights, floor)
    scores = [weight.abs().contiguous() for weight in weights.values()]
    if floor:
        # A class with no weight left could never be told from the others.
        rows = scores[-1].view(len(scores[-1]), -1)
        rows.scatter_(1, rows.argmax(1, keepdim=True), torch.finfo(rows.dtype).max)
    masks = dict(zip(weights, keep_masks(scores, sparsity, floor), strict=True))
    for name, weight in weights.items():
        weight.masked_fill_(~masks[name], 0)
    warn_of_empty_layers(masks, set(), "give a `floor`")
    return model


def prune_filters(
    model: nn.Module,
    example: Tensor,
    keep: float = 0.7,
    *,
    round_to: int = 8,
    exclude: Sequence[str] = (),
) -> FilterChoice:
    """Zero whole coupled channels, in place. `compact` then removes them."""
    choice = choose_filters(model, example, keep, round_to=round_to, exclude=exclude)
    FilterMaskPruner(model, choice.masks).enforce()
    return choice
