"""Soft filter pruning: `train --prune soft_filter`."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import TYPE_CHECKING, Literal

from prunery.runs.settings.run import unless
from prunery.runs.settings.schema import setting
from prunery.train.recipes.training import TrainSettings

if TYPE_CHECKING:
    from torch import Tensor, nn

    from prunery.pruning import Pruner


@dataclass(frozen=True)
class SoftFilter(TrainSettings):
    name = "soft_filter"

    pruning_rate: float = setting(0.9, "fraction of filters kept", "(0, 1]")
    epoch_prune: int = setting(1, "epochs between prunings", "[1, inf)")
    prune_start_epoch: int = setting(1, "completed epochs before the first pruning", "[0, inf)")
    skip_downsample: Literal[0, 1] = setting(1, "1 leaves projection shortcuts unpruned")
    # By default the rate drops at half time, and filters then grow back too little to compete.
    fixed_fraction: float = setting(
        0.5,
        "last part of the run, in which pruned filters stay at zero; not before the first pruning",
        "[0, 1]",
    )

    @property
    def fixed_from(self) -> int:
        """The completed epochs after which pruned filters stay at zero."""
        # Rounded first, since in binary 0.07 * 100 is just over 7.
        fixed_epochs = math.ceil(round(self.fixed_fraction * self.epochs, 6))
        return max(self.epochs - fixed_epochs, min(self.prune_start_epoch, self.epochs - 1))

    def unused(self) -> dict[str, str]:
        in_time = self.prune_start_epoch <= self.fixed_from
        reason = f"above {self.fixed_from}: the filters are cut once, after that many epochs"
        return super().unused() | unless(in_time, reason, "prune_start_epoch")

    def pruner(self, model: nn.Module, example: Tensor) -> Pruner:
        from prunery.pruning import SoftFilterPruner
        from prunery.pruning.filters import convolution_filters

        filters = convolution_filters(
            model, example, shortcuts=not self.skip_downsample, exclude=self.exclude
        )
        return SoftFilterPruner(
            model,
            filters,
            rate=self.pruning_rate,
            epochs=self.epochs,
            fixed_from=self.fixed_from,
            start=self.prune_start_epoch,
            period=self.epoch_prune,
        )
