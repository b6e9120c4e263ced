"""The settings of `train`. The defaults are the soft filter paper's."""

import math
from dataclasses import dataclass
from typing import Any, Literal

from prunery.settings.run import ABOUT_OPTIMIZER, RunSettings, unless
from prunery.settings.schema import setting


@dataclass(frozen=True)
class TrainSettings(RunSettings):
    command = "train"

    epochs: int = setting(200, "passes over the training images", "[1, inf)")
    batch_size: int = setting(128, "images in a step, over all ranks", "[1, inf)")
    optimizer: Literal["sgd", "adamw"] = setting(None, ABOUT_OPTIMIZER)
    lr: float = setting(None, "peak learning rate (default: 0.1 with sgd)", "(0, inf)")
    decay: float = setting(1e-4, "weight decay", "[0, inf)")
    augment: bool = setting(False, "pad, crop and flip")
    schedule: Literal["step", "cosine", "linear", "constant"] = setting(
        "step", "how the learning rate falls"
    )
    milestones: tuple[float, ...] = setting(
        (0.5, 0.75), "where the step schedule falls, as fractions of --epochs", "[0, 1]"
    )
    gamma: float = setting(0.1, "the factor at each milestone", "(0, inf)")
    warmup: float = setting(0.0, "fraction of the steps spent warming up", "[0, 1)")
    clip: float | None = setting(None, "largest gradient norm", "(0, inf)")
    keep_epoch: Literal["last", "best-validation"] = setting("last", "which epoch is delivered")
    patience: int | None = setting(
        None, "with best-validation, stop after this many epochs without a gain", "[1, inf)"
    )
    prune: Literal["none", "soft_filter"] = setting("none", "soft filter pruning")
    pruning_rate: float = setting(0.9, "fraction of filters kept", "(0, 1]")
    epoch_prune: int = setting(1, "epochs between prunings", "[1, inf)")
    prune_start_epoch: int = setting(1, "completed epochs before the first pruning", "[0, inf)")
    skip_downsample: Literal[0, 1] = setting(1, "1 leaves projection shortcuts unpruned")
    fixed_fraction: float = setting(
        0.25, "last part of the run, in which pruned filters stay at zero", "[0, 1]"
    )

    @property
    def removes_filters(self) -> bool:
        return self.prune != "none"

    @property
    def fixed_from(self) -> int:
        """The completed epochs after which pruned filters stay at zero."""
        # Rounded first, since in binary 0.07 * 100 is just over 7.
        return self.epochs - math.ceil(round(self.fixed_fraction * self.epochs, 6))

    def defaults(self) -> dict[str, Any]:
        rate = self.adamw_rate if self.optimizer == "adamw" else 0.1
        return {"rescale": False, "optimizer": "sgd", "lr": rate}

    def unused(self) -> dict[str, str]:
        soft = "pruning_rate epoch_prune prune_start_epoch skip_downsample fixed_fraction".split()
        return (
            super().unused()
            | unless(self.optimizer == "sgd", "with --optimizer adamw", "momentum")
            | unless(self.removes_filters, "without --prune soft_filter", *soft)
            | unless(self.schedule == "step", "without --schedule step", "milestones", "gamma")
            | unless(self.keep_epoch != "last", "without --keep-epoch best-validation", "patience")
            | unless(self.starts_trained or self.pretrained, "on a new model", "rescale")
        )
