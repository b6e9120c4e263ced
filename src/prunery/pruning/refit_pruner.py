"""Pruning in a few deep cuts, each of which is re-fitted, with fixed masks between them."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import nn

from prunery.pruning.budget import Budget, WeightBudget, default_floor, warn_of_empty_layers
from prunery.pruning.by_cost import CostLimit, OnStop
from prunery.pruning.refit import NotFiniteError
from prunery.pruning.schedule import Schedule
from prunery.pruning.scope import prunable_weights
from prunery.pruning.weight_masks import ScheduledPruner

_KEPT_IN_A_CUT, _MOST_CUTS = 1 / 3, 4
# No weight comes back, so the cost formulas must have been corrected before the last cut.
_LEAST_MEASURED_CUTS = 3


class RefitPruner(ScheduledPruner):
    """Each cut goes at once to where the ramp will be at the next. The first is `end_epoch(0)`."""

    def __init__(
        self,
        model: nn.Module,
        schedule: Schedule,
        cut: Callable[[Budget, float], None],
        *,
        exclude: Sequence[str] = (),
        floor: int | None = None,
        budget: Budget | None = None,
        limits: Sequence[CostLimit] = (),
        on_stop: OnStop | None = None,
    ) -> None:
        """`cut` leaves the model re-fitted, with that fraction removed. `on_stop` follows it."""
        if floor is None:
            floor = default_floor(prunable_weights(model, exclude), schedule.sparsity)
        super().__init__(model, schedule, exclude, budget or WeightBudget(floor))
        self.cut, self.limits, self.on_stop = cut, limits, on_stop
        depth = math.log((1 - schedule.sparsity) / (1 - self.start), _KEPT_IN_A_CUT)
        least = _LEAST_MEASURED_CUTS if limits and on_stop else 1
        count = min(_MOST_CUTS, max(least, math.ceil(depth)))
        self.cuts = sorted({schedule.ramp_steps * each // count for each in range(count)})

    @property
    def has_just_cut(self) -> bool:
        return self.step in self.cuts

    def end_epoch(self, completed: int) -> None:
        if completed == 0:
            self._cut(1)

    @torch.no_grad()
    def advance(self) -> None:
        self.step += 1
        if self.step not in self.cuts:
            return
        try:
            self._cut(self.cuts.index(self.step) + 1)
        except NotFiniteError:
            # Training has diverged. This makes sure that the loop sees it, and undoes the epoch.
            next(iter(self.weights.values())).fill_(math.nan)

    def _cut(self, number: int) -> None:
        until = [*self.cuts, self.schedule.ramp_steps][number]
        self.cut(self.budget, self.schedule.sparsity_at(until, self.start))
        for name, weight in self.weights.items():
            self.masks[name].copy_(weight != 0)
        warn_of_empty_layers(self.masks, self._emptied)
        if self.on_stop:
            self.on_stop(number)

    def state_dict(self) -> dict[str, Any]:
        return super().state_dict() | {"scales": [limit.scale for limit in self.limits]}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        super().load_state_dict(state)
        for limit, scale in zip(self.limits, state.get("scales", ()), strict=True):
            limit.scale = scale
