"""Hard pruning of single weights: what is removed stays removed."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import nn

from prunery.pruning.base import MaskPruner
from prunery.pruning.budget import Budget, Layers, WeightBudget, warn_of_empty_layers
from prunery.pruning.criteria import Criterion, magnitude
from prunery.pruning.schedule import Schedule
from prunery.pruning.scope import prunable_weights


class FixedMaskPruner(MaskPruner):
    """Holds at zero the weights that are zero now."""

    def __init__(self, model: nn.Module, *, exclude: Sequence[str] = ()) -> None:
        self.weights = prunable_weights(model, exclude)
        self.masks = {name: weight != 0 for name, weight in self.weights.items()}

    @torch.no_grad()
    def enforce(self) -> None:
        for name, weight in self.weights.items():
            weight.mul_(self.masks[name])


class ScheduledPruner(FixedMaskPruner):
    """What the pruners that follow a schedule share. The ramp starts at the model's sparsity."""

    def __init__(
        self, model: nn.Module, schedule: Schedule, exclude: Sequence[str], budget: Budget
    ) -> None:
        super().__init__(model, exclude=exclude)
        budget.check(self.weights, schedule.sparsity)
        self.schedule, self.budget = schedule, budget
        self.start = min(budget.removed(self.masks), schedule.sparsity)
        self.step = 0
        self._emptied: set[str] = set()

    @property
    def at_target(self) -> bool:
        return self.step >= self.schedule.ramp_steps

    def _choose_masks(self, scores: Layers) -> None:
        chosen = self.budget.masks(scores, self.schedule.sparsity_at(self.step, self.start))
        for mask, new in zip(self.masks.values(), chosen, strict=True):
            mask.copy_(new)
        warn_of_empty_layers(self.masks, self._emptied)

    def state_dict(self) -> dict[str, Any]:
        return super().state_dict() | {"step": self.step, "start": self.start}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        super().load_state_dict(state)
        self.step, self.start = state["step"], state["start"]


class GradualPruner(ScheduledPruner):
    def __init__(
        self,
        model: nn.Module,
        schedule: Schedule,
        criterion: Criterion = magnitude,
        *,
        exclude: Sequence[str] = (),
        floor: int = 0,
    ) -> None:
        super().__init__(model, schedule, exclude, WeightBudget(floor))
        self.criterion = criterion

    @torch.no_grad()
    def advance(self) -> None:
        self.step += 1
        if self.schedule.is_ramp_update(self.step):
            # Removed weights rank below every score, so none can tie its way back in.
            scores = {
                name: torch.where(self.masks[name], self.criterion(name, weight), -1.0)
                for name, weight in self.weights.items()
            }
            self._choose_masks(scores)
            self.enforce()
