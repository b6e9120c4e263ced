"""The settings of `train`. The defaults fine-tune a start that has learnt anything, and are the
soft filter paper's otherwise."""

import math
from dataclasses import dataclass, field
from typing import Any, Literal

from prunery.runs.settings.run import FINE_TUNING_BATCH, RunSettings, unless
from prunery.runs.settings.schema import setting

# A small dataset takes more epochs, until the model has seen so many images.
_FINE_TUNING_EPOCHS, _MOST_EPOCHS, _LEAST_IMAGES_SEEN = 6, 30, 2400


@dataclass(frozen=True)
class TrainSettings(RunSettings):
    command = "train"

    # The pruning run whose dense stage this is. A sweep plans both before it sees the model.
    stage_of: RunSettings | None = field(default=None, compare=False, repr=False)

    epochs: int = setting(
        None, "passes over the training images (default: 200; from 6 to fine-tune)", "[1, inf)"
    )
    batch_size: int = setting(
        None, "images in a step, over all ranks (default: 128; 32 to fine-tune)", "[1, inf)"
    )
    optimizer: Literal["sgd", "adamw"] = setting(
        None, "by default adamw for a trained start or a transformer, and sgd for others"
    )
    lr: float = setting(None, "peak learning rate (default: by the optimiser)", "(0, inf)")
    decay: float = setting(1e-4, "weight decay", "[0, inf)")
    label_smoothing: float = setting(None, "share of a label spread over all classes", "[0, 1)")
    augment: bool = setting(None, "crop and flip (default: only to fine-tune)")
    schedule: Literal["step", "cosine", "linear", "constant"] = setting(
        None, "how the learning rate falls (default: step; cosine to fine-tune)"
    )
    milestones: tuple[float, ...] = setting(
        (0.5, 0.75), "where the step schedule falls, as fractions of --epochs", "[0, 1]"
    )
    gamma: float = setting(0.1, "the factor at each milestone", "(0, inf)")
    warmup: float = setting(None, "fraction of the steps spent warming up", "[0, 1)")
    clip: float | None = setting(None, "largest gradient norm", "(0, inf)")
    keep_epoch: Literal["last", "best-validation"] = setting("last", "which epoch is delivered")
    patience: int | None = setting(
        None, "with best-validation, stop after this many epochs without a gain", "[1, inf)"
    )
    linear_check: bool = setting(
        None, "stop if a trained start ends far below a linear head on it", binding=False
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

    @property
    def fine_tunes(self) -> bool:
        return self.starts_learnt and self.optimizer == "adamw"

    def defaults(self) -> dict[str, Any]:
        builds_on_start = self.starts_learnt and not self.removes_filters
        optimizer = self.optimizer or self.optimizer_for(self.lr, builds_on_start)
        values = {"rescale": False, "optimizer": optimizer}
        # Pruning filters costs accuracy, and how much is the experiment.
        values["linear_check"] = not self.removes_filters
        if optimizer == "adamw" and self.starts_learnt:
            batch_size = self.batch_size or FINE_TUNING_BATCH
            enough = math.ceil(_LEAST_IMAGES_SEEN / (self.start.train_images or math.inf))
            return values | {
                "epochs": min(_MOST_EPOCHS, max(_FINE_TUNING_EPOCHS, enough)),
                "batch_size": batch_size,
                "lr": self.adamw_rate(batch_size, learnt=True),
                "label_smoothing": 0.1,
                "augment": True,
                "schedule": "cosine",
                "warmup": 0.15,
            }
        sgd_rate = 0.01 if builds_on_start else 0.1
        return values | {
            "epochs": 200,
            "batch_size": 128,
            "lr": sgd_rate if optimizer == "sgd" else self.adamw_rate(128, learnt=False),
            "label_smoothing": 0.0,
            "augment": False,
            "schedule": "step",
            "warmup": 0.0,
        }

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
