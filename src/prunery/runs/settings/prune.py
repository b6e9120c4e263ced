"""The settings that every recipe of `prune` takes. A None here is filled in by the recipe."""

import math
from dataclasses import dataclass
from typing import Any, Literal

from prunery.runs.settings.run import RunSettings, unless
from prunery.runs.settings.schema import setting
from prunery.runs.settings.train import TrainSettings

ADAMW_CLIP = 1.0


def removed_count(total: int, fraction: float) -> int:
    """floor(total * fraction) as on paper: in binary, 10 * (1 - 0.9) falls just short of 1."""
    return math.floor(round(total * fraction, 6))


@dataclass(frozen=True)
class PruneSettings(RunSettings):
    command = "prune"

    recipe: str = setting(None, "how to prune")
    max_drop: float | None = setting(None, "points of accuracy that may be lost", "[0, 100]")
    max_class_drop: float | None = setting(None, "the same, for the worst class", "[0, 100]")
    epochs: int = setting(
        None, "epochs of pruning and fine-tuning (default: by recipe)", "[1, inf)"
    )
    dense_epochs: int = setting(
        None, "epochs of dense training first (default: by --epochs; 0 with --weights)", "[0, inf)"
    )
    batch_size: int = setting(
        None, "images in a step, over all ranks (default: by recipe)", "[1, inf)"
    )
    optimizer: Literal["sgd", "adamw"] = setting(
        None, "while pruning (default: by the recipe and the model's layers)"
    )
    dense_optimizer: Literal["sgd", "adamw"] = setting(
        None, "of dense training (default: a given --optimizer, or adamw for a trained start)"
    )
    lr: float = setting(None, "learning rate while pruning (default: by recipe)", "(0, inf)")
    dense_lr: float = setting(None, "learning rate of dense training", "(0, inf)")
    decay: float = setting(None, "weight decay while pruning", "[0, inf)")
    dense_decay: float = setting(5e-4, "weight decay of dense training", "[0, inf)")
    augment: bool = setting(True, "crop and flip")
    ramp: Literal["geometric", "cubic"] = setting(None, "how sparsity rises")
    ramp_end: float = setting(
        None, "fraction of the pruning steps at which the target is reached", "(0, 1]"
    )
    mask_interval: int = setting(None, "most steps between mask updates", "[1, inf)")

    @property
    def searches(self) -> bool:
        return self.max_drop is not None or self.max_class_drop is not None

    def unused(self) -> dict[str, str]:
        dense = "dense_lr", "dense_decay", "dense_optimizer"
        by_sgd = "sgd" in (self.optimizer, self.dense_epochs and self.dense_optimizer)
        return (
            super().unused()
            | unless(self.dense_epochs, "without --dense-epochs", *dense)
            | unless(by_sgd, "with --optimizer adamw", "momentum")
        )

    def dense_protocol(self) -> dict[str, Any]:
        """The settings of `train` that the dense stage takes from the recipe."""
        if self.dense_optimizer == "adamw" and self.starts_learnt:
            return {}
        clip = {"clip": ADAMW_CLIP} if self.dense_optimizer == "adamw" else {}
        return {"schedule": "cosine", "warmup": 0.03} | clip

    def dense_stage(self) -> TrainSettings:
        """The `train` run that gives this run its dense start."""
        values = {name: getattr(self, name) for name in RunSettings.declared()}
        values |= {"epochs": self.dense_epochs, "lr": self.dense_lr, "decay": self.dense_decay}
        values |= {"batch_size": self.batch_size, "augment": self.augment, "exclude": ()}
        values |= {"optimizer": self.dense_optimizer, "quantize": "none"}
        values["rescale"] = self.rescale and self.dense_optimizer == "sgd"
        return TrainSettings.resolve(
            values | self.dense_protocol(), start=self.start, stage_of=self
        )
