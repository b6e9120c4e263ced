"""Removing coupled channels a few at a time, by what the loss would feel least."""

from typing import Any

import numpy as np
import torch
from torch import distributed, nn

from prunery.pruning.filter_masks import FilterMaskPruner
from prunery.pruning.filters import FilterChoice
from prunery.pruning.schedule import Schedule

# Scores average over about twenty steps.
_MEMORY = 0.95


class GradualFilterPruner(FilterMaskPruner):
    """Ends on the widths of `choice`, at the pace of `schedule`, and picks the channels itself.

    A unit's score is the mean square of sum(parameter * gradient) over its rows: to first order,
    how much the loss changes when they are zeroed.
    """

    def __init__(self, model: nn.Module, choice: FilterChoice, schedule: Schedule) -> None:
        super().__init__(model, {name: torch.ones_like(m) for name, m in choice.masks.items()})
        self.choice, self.schedule, self.step = choice, schedule, 0
        device = next(model.parameters()).device
        self.units = {n: torch.tensor(choice.quotas.rows[n], device=device) for n in self.masks}
        self.scores = torch.zeros(len(choice.scores), device=device)
        self.kept = torch.ones(len(choice.scores), dtype=torch.bool)

    @property
    def at_target(self) -> bool:
        return self.step >= self.schedule.ramp_steps

    @torch.no_grad()
    def before_step(self) -> None:
        if self.at_target:
            return
        change = torch.zeros_like(self.scores)
        for name, parameter in self.parameters.items():
            if parameter.grad is not None:
                product = parameter * parameter.grad
                by_row = (
                    product.sum(tuple(range(1, product.dim()))) if product.dim() > 1 else product
                )
                change.index_add_(0, self.units[name], by_row.to(change.dtype))
        self.scores.mul_(_MEMORY).addcmul_(change, change)

    def advance(self) -> None:
        self.step += 1
        if not self.schedule.is_ramp_update(self.step):
            return
        if distributed.is_available() and distributed.is_initialized():
            # Gradients agree across ranks, but a GPU adds them up in no fixed order.
            distributed.broadcast(self.scores, 0)
        # Removed units stay last, and the weights' sizes order those that get no gradient.
        order = np.lexsort((self.choice.scores, self.scores.cpu().numpy(), self.kept.numpy()))
        progress = self.schedule.sparsity_at(self.step) / (self.schedule.sparsity or 1)
        self.kept = torch.from_numpy(self.choice.quotas.kept(order.argsort(), progress))
        kept = self.kept.to(self.scores.device)
        for name, mask in self.masks.items():
            mask.copy_(kept[self.units[name]])
        self.enforce()

    def state_dict(self) -> dict[str, Any]:
        return super().state_dict() | {"step": self.step, "scores": self.scores, "kept": self.kept}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        super().load_state_dict(state)
        self.step = state["step"]
        self.scores.copy_(state["scores"])
        self.kept.copy_(state["kept"])
