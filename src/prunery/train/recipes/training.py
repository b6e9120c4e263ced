"""Ordinary training. The defaults fine-tune a start that has learnt anything."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Literal

from prunery.runs.settings.run import FINE_TUNING_BATCH, RunSettings, unless
from prunery.runs.settings.schema import setting
from prunery.train.phase import Optimisation, Phase

if TYPE_CHECKING:
    from torch import Tensor, nn

    from prunery.pruning import Pruner

# A small dataset takes more epochs, until the model has seen so many images.
_FINE_TUNING_EPOCHS, _MOST_EPOCHS, _LEAST_IMAGES_SEEN = 6, 30, 2400


@dataclass(frozen=True)
class TrainSettings(RunSettings):
    command = "train"
    chosen_by = "prune"
    name = "none"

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

    @property
    def removes_filters(self) -> bool:
        return self.prune != "none"

    @property
    def fine_tunes(self) -> bool:
        return self.starts_learnt and self.optimizer == "adamw"

    def defaults(self) -> dict[str, Any]:
        builds_on_start = self.starts_learnt and not self.removes_filters
        optimizer = self.optimizer or self.optimizer_for(self.lr, builds_on_start)
        values = super().defaults() | {"rescale": False, "optimizer": optimizer}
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
        return (
            super().unused()
            | unless(self.optimizer == "sgd", "with --optimizer adamw", "momentum")
            | unless(self.schedule == "step", "without --schedule step", "milestones", "gamma")
            | unless(self.keep_epoch != "last", "without --keep-epoch best-validation", "patience")
            | unless(self.starts_trained or self.pretrained, "on a new model", "rescale")
        )

    def pruner(self, model: nn.Module, example: Tensor) -> Pruner:
        from prunery.pruning import Pruner

        return Pruner()

    def phase(self, name: str, model: nn.Module, example: Tensor) -> Phase:
        from prunery.data.augment import Augmentation
        from prunery.objectives import CrossEntropy

        optimisation = Optimisation(
            self.lr,
            self.decay,
            kind=self.optimizer,
            momentum=self.momentum,
            schedule=self.schedule,
            warmup=self.warmup,
            milestones=self.milestones,
            gamma=self.gamma,
            clip=self.clip,
            by_size=self.fine_tunes,
        )
        return Phase(
            name,
            self.epochs,
            optimisation,
            Augmentation(self.augment, 0, self.cutout_holes, self.length_cutout, self.fine_tunes),
            lambda: CrossEntropy(
                mixup_alpha=self.mixup_alpha, label_smoothing=self.label_smoothing
            ),
            lambda _steps: self.pruner(model, example),
            self.keep_epoch,
            self.patience,
        )
