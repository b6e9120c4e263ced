"""The control of the BaCP paper: its views and rate, and no anchors."""

from __future__ import annotations

import warnings
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any, Literal

from prunery.papers.bacp.arm import PaperArm
from prunery.runs.settings.schema import setting
from prunery_runtime.errors import PruneryError, PruneryWarning

if TYPE_CHECKING:
    from torch import Tensor, nn

    from prunery.train.phase import Phase
    from prunery.train.recipes.context import Context


@dataclass(frozen=True)
class CrossEntropyOnly(PaperArm):
    name = "ce-only"
    about = "the BaCP paper's control: SimCLR views, and cross-entropy alone"

    keep_epoch: Literal["least-loss", "last"] = setting(
        "least-loss", "which epoch of the pruning stage goes on"
    )

    def defaults(self) -> dict[str, Any]:
        rate = 0.05 if "vgg" in self.arch else 0.1
        return super().defaults() | {"lr": self.rate_for_batch(rate)}

    def check(self) -> None:
        super().check()
        if self.mixup_alpha:
            raise PruneryError(f"--recipe {self.name} does not take mixup.")

    def check_start(self, model: nn.Module, example: Tensor) -> None:
        super().check_start(model, example)
        if not self.augment:
            warnings.warn(
                "--no-augment leaves the SimCLR views on, since they are the method. To prune on "
                "plain images, choose another --recipe.",
                PruneryWarning,
                stacklevel=2,
            )

    def pruning_phase(self, context: Context, epochs: int) -> Phase:
        views = self.augmentation(False, simclr_views=1)
        plain = super().pruning_phase(context, epochs)
        return replace(plain, augmentation=views, keep_epoch=self.keep_epoch)
