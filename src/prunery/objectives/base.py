"""The seam between the loop and any loss."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import torch
from torch import Tensor, nn


class Batch(NamedTuple):
    """One or more normalised views of the same images."""

    views: Sequence[Tensor]
    labels: Tensor


class Objective(nn.Module):
    """`objective(model, batch)` gives named losses, and `total` weighs them into one.

    Its own parameters train with the model's. Frozen networks are kept out of its module
    tree, so that DDP, the optimiser and `.train()` never see them.
    """

    loss_weights: Mapping[str, float]

    def forward(self, model: nn.Module, batch: Batch) -> dict[str, Tensor]:
        raise NotImplementedError

    def total(self, losses: Mapping[str, Tensor]) -> Tensor:
        return torch.stack([self.loss_weights[name] * loss for name, loss in losses.items()]).sum()

    def end_epoch(self, model: nn.Module, completed: int) -> None:
        """Act after `completed` epochs."""
