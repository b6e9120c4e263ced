"""How many weights may stay: a budget turns scores into masks, under one exact threshold."""

import warnings
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Protocol

import numpy as np
import torch
from torch import Tensor

from prunery.pruning.scope import sparsity_of
from prunery.runs.settings.run import removed_count
from prunery_runtime.errors import PruneryError, PruneryWarning, name_some

LARGEST_DEFAULT_FLOOR = 100
Layers = Mapping[str, Tensor]


def default_floor(weights: Mapping[str, Tensor], sparsity: float) -> int:
    """An empty layer cuts off the gradients that would bring weights back. The floors take at
    most half of the weights that survive."""
    kept = sum(weight.numel() for weight in weights.values()) * (1 - sparsity)
    return min(LARGEST_DEFAULT_FLOOR, int(kept / (2 * len(weights))))


def check_sparsity(sparsity: float, weights: Mapping[str, Tensor], floor: int = 0) -> None:
    if not 0 <= sparsity < 1:
        hint = f" For {sparsity:g}%, write {sparsity / 100:g}." if 1 < sparsity < 100 else ""
        raise PruneryError(f"Sparsity is a fraction, at least 0 and below 1, not {sparsity}.{hint}")
    total = sum(weight.numel() for weight in weights.values())
    kept = total - removed_count(total, sparsity)
    if sum(min(floor, weight.numel()) for weight in weights.values()) > kept:
        raise PruneryError(f"A floor of {floor} a layer is more than the {kept} weights to keep.")


def keep_masks(scores: Sequence[Tensor], sparsity: float, floor: int = 0) -> list[Tensor]:
    """Masks without the floor(N * sparsity) lowest scores. Of equal scores the earliest go.

    Each layer keeps its `floor` highest scores that are not negative.
    """
    sizes = [score.numel() for score in scores]
    flat = torch.cat([score.flatten().float() for score in scores]).nan_to_num_(0.0)
    for layer in flat.split(sizes) if floor else ():
        best, where = layer.topk(min(floor, len(layer)))
        layer[where] = torch.where(best < 0, best, torch.inf)
    remove = removed_count(len(flat), sparsity)
    if remove == 0:
        return [torch.ones_like(score, dtype=torch.bool) for score in scores]
    threshold = _kth_smallest(flat, remove)
    keep = flat > threshold
    short = len(flat) - remove - int(keep.count_nonzero())
    if short:
        keep[(flat == threshold).nonzero()[-short:, 0]] = True
    return [mask.view(score.shape) for mask, score in zip(keep.split(sizes), scores, strict=True)]


def _kth_smallest(values: Tensor, k: int) -> float:
    # torch.kthvalue is several times slower than either of these.
    if values.device.type == "cpu":
        return float(np.partition(values.numpy(), k - 1)[k - 1])
    return float(values.topk(len(values) - k + 1, sorted=False).values.min())


def warn_of_empty_layers(
    masks: Mapping[str, Tensor], already_named: set[str], cure: str = "set --layer-floor"
) -> None:
    alive = torch.stack([mask.any() for mask in masks.values()]).tolist()
    empty = [n for n, a in zip(masks, alive, strict=True) if not a and n not in already_named]
    if empty:
        already_named.update(empty)
        warnings.warn(
            f"Pruning has emptied {name_some(empty)}. Unless a shortcut goes round, every image "
            f"now gets the same answer: lower the sparsity, or {cure}.",
            PruneryWarning,
            stacklevel=2,
        )


class Budget(Protocol):
    """Counts a cost, such as weights, time or bytes. A schedule says what fraction is removed."""

    def check(self, weights: Layers, removed: float) -> None:
        """Refuse a fraction that cannot be met."""

    def removed(self, masks: Layers) -> float:
        """The fraction of the cost that these masks remove."""

    def masks(self, scores: Layers, removed: float) -> list[Tensor]:
        """For each layer, the weights to keep. A negative score is a weight that must not be."""


@dataclass(frozen=True)
class WeightBudget:
    """Every weight costs the same, and every layer keeps its `floor` best."""

    floor: int = 0

    def check(self, weights: Layers, removed: float) -> None:
        check_sparsity(removed, weights, self.floor)

    def removed(self, masks: Layers) -> float:
        return sparsity_of(masks.values())

    def masks(self, scores: Layers, removed: float) -> list[Tensor]:
        return keep_masks(list(scores.values()), removed, self.floor)
