"""How many weights may stay: a budget turns scores into masks."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Protocol

from torch import Tensor

from prunery.pruning.scope import sparsity_of
from prunery.pruning.threshold import check_sparsity, keep_masks

Layers = Mapping[str, Tensor]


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
