"""Pruning whole filters during training."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, distributed, nn

from prunery.pruning.base import MaskPruner
from prunery.pruning.filters import FilterChoice
from prunery.pruning.schedule import Schedule
from prunery.runs.settings.run import removed_count

# Scores average over about twenty steps.
_MEMORY = 0.95
# Against the mean of the layer's other filters. On ResNet-20 at a rate of 0.1, no zeroed filter
# passes its layer's shortest at 10, and nearly all do at 100.
_MOST_REGROWTH_GRADIENT = 30


class FilterMaskPruner(MaskPruner):
    """Holds rows at zero. `masks` gives the rows to keep, by parameter name."""

    def __init__(self, model: nn.Module, masks: Mapping[str, Tensor]) -> None:
        self.parameters = {name: model.get_parameter(name) for name in masks}
        self.masks = {n: masks[n].to(p.device, copy=True) for n, p in self.parameters.items()}
        self.enforce()

    @torch.no_grad()
    def enforce(self) -> None:
        for name, parameter in self.parameters.items():
            parameter.mul_(self.masks[name].view(-1, *[1] * (parameter.ndim - 1)))


class SoftFilterPruner(FilterMaskPruner):
    """Zeroes each convolution's weakest filters between epochs, and lets them grow back.

    `filters` maps each weight's name to the names of the bias and BatchNorm parameters behind
    it. From `fixed_from` completed epochs on, all of these stay at zero.
    """

    def __init__(
        self,
        model: nn.Module,
        filters: Mapping[str, Sequence[str]],
        *,
        rate: float,
        epochs: int,
        fixed_from: int,
        start: int = 1,
        period: int = 1,
    ) -> None:
        names = [name for weight, behind in filters.items() for name in (weight, *behind)]
        rows = {name: len(model.get_parameter(name)) for name in names}
        super().__init__(model, {n: torch.ones(size, dtype=torch.bool) for n, size in rows.items()})
        self.filters, self.rate, self.epochs = filters, rate, epochs
        self.fixed_from, self.start, self.period = fixed_from, start, period
        self.completed = 0
        owners = {name: model.get_submodule(name.rpartition(".")[0]) for name in names}
        self.normalised = {
            weight: (owners[weight], norm)
            for weight, behind in filters.items()
            if behind and isinstance(norm := owners[behind[-1]], nn.BatchNorm2d)
        }
        self.regrowing: dict[str, tuple[Tensor, Tensor]] = {}

    @property
    def at_target(self) -> bool:
        return self.completed >= self.fixed_from

    @torch.no_grad()
    def before_step(self) -> None:
        """BatchNorm multiplies a zeroed filter's gradient some hundredfold. Uncapped, one step
        would make it its layer's longest, and the next pruning would take a good one."""
        for name, (zeroed, others) in self.regrowing.items():
            if (gradient := self.parameters[name].grad) is not None:
                lengths = torch.linalg.vector_norm(gradient, dim=(1, 2, 3), keepdim=True)
                most = _MOST_REGROWTH_GRADIENT * lengths[others].mean()
                gradient[zeroed] *= torch.where(lengths > most, most / lengths, 1)[zeroed]

    def end_epoch(self, completed: int) -> None:
        self.completed = completed
        due = completed >= self.start and (completed - self.start) % self.period == 0
        if completed == self.fixed_from or (due and completed < self.fixed_from):
            self._zero_weakest()
        self._find_regrowing()

    @torch.no_grad()
    def _zero_weakest(self) -> None:
        for name, behind in self.filters.items():
            weight = self.parameters[name]
            order = weight.flatten(1).norm(dim=1).argsort(stable=True)
            weakest = order[: removed_count(len(weight), 1 - self.rate)]
            weight[weakest] = 0
            if name in self.normalised:
                _centre(*self.normalised[name], weakest)
            # With no epoch left to adapt in, BatchNorm's constant must stay as it is.
            if self.completed == self.fixed_from < self.epochs:
                for each in (name, *behind):
                    self.masks[each][weakest] = False
        self.enforce()

    def _find_regrowing(self) -> None:
        """From the weights, so that a checkpoint need not hold it."""
        self.regrowing = {}
        for name in () if self.at_target else self.normalised:
            alive = self.parameters[name].flatten(1).any(1)
            if alive.any() and not alive.all():
                self.regrowing[name] = (~alive).nonzero()[:, 0], alive.nonzero()[:, 0]

    def state_dict(self) -> dict[str, Any]:
        return super().state_dict() | {"completed": self.completed}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        super().load_state_dict(state)
        self.completed = state["completed"]
        self._find_regrowing()


def _centre(conv: nn.Module, norm: nn.BatchNorm2d, zeroed: Tensor) -> None:
    """Make zeroed filters emit BatchNorm's shift in validation, as they do in training."""
    if norm.running_mean is not None:
        bias = getattr(conv, "bias", None)
        norm.running_mean[zeroed] = 0 if bias is None else bias[zeroed]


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
