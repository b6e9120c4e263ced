"""What prunery's own recipes share: one phase, with a cosine rate and distillation."""

from __future__ import annotations

from abc import abstractmethod
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import TYPE_CHECKING, Any

from prunery.runs.settings.run import FINE_TUNING_BATCH
from prunery.train.phase import Optimisation, Phase
from prunery.train.recipes.recipe import ADAMW_CLIP, Context, Distilling

if TYPE_CHECKING:
    from prunery.data.augment import Augmentation
    from prunery.pruning import Pruner


# Less weight decay measured better on short runs; long ones keep the published value.
_SHORT_RUN = 20
# Rebuilding after a deep cut takes so many times the rate of fine-tuning.
_REBUILDING = 3


@dataclass(frozen=True)
class OneCycle(Distilling):
    @abstractmethod
    def pruner(self, context: Context, steps: int) -> Pruner: ...

    def length(self) -> tuple[int, int]:
        """The epochs and the batch size, given or not."""
        return self.epochs or 20, self.batch_size or self.usual_batch(128)

    def usual_batch(self, with_sgd: int) -> int:
        dense, pruning = self.optimizers()
        only_prunes = self.starts_trained and not self.given.get("dense_epochs")
        stages = {pruning} if only_prunes else {dense, pruning}
        return FINE_TUNING_BATCH if "adamw" in stages else with_sgd

    def optimizers(self) -> tuple[str, str]:
        """Of the dense stage and of pruning, given or not."""
        dense = self.optimizer_for(self.dense_lr, self.starts_learnt)
        pruning = self.optimizer_for(self.lr, not self.start.prunes_well_with_sgd)
        return self.dense_optimizer or self.optimizer or dense, self.optimizer or pruning

    @property
    def full_rate(self) -> float:
        batch_size = self.length()[1]
        if self.optimizers()[1] == "adamw":
            return _REBUILDING * self.adamw_rate(batch_size, learnt=True)
        return _sgd_rate(batch_size)

    def defaults(self) -> dict[str, Any]:
        (epochs, batch_size), (dense_optimizer, optimizer) = self.length(), self.optimizers()
        dense_rate = _sgd_rate(batch_size) / (5 if self.starts_learnt else 1)
        if dense_optimizer == "adamw":
            dense_rate = self.adamw_rate(batch_size, self.starts_learnt)
        return super().defaults() | {
            "optimizer": optimizer,
            "dense_optimizer": dense_optimizer,
            "epochs": epochs,
            "dense_epochs": 0 if self.starts_trained else epochs,
            "batch_size": batch_size,
            "lr": self.full_rate,
            "dense_lr": dense_rate,
            "ramp": "geometric",
            "ramp_end": 0.7,
            "decay": 1e-4 if epochs <= _SHORT_RUN else 5e-4,
            "mask_interval": 4,
            "distill": 0.5,
            "rescale": optimizer == "sgd",
        }

    def phases(self, context: Context) -> list[Phase]:
        return [self.phase("prune", context, self.epochs, self.lr, partial(self.pruner, context))]

    def phase(
        self, name: str, context: Context, epochs: int, rate: float, pruner: Callable[[int], Pruner]
    ) -> Phase:
        how = Optimisation(rate, self.decay, "sgd", self.momentum, "cosine", 0.03)
        if self.optimizer == "adamw":
            how = replace(how, kind="adamw", warmup=0.1, clip=ADAMW_CLIP, by_size=True)
        images = self.augmentation(self.augment)
        return Phase(name, epochs, how, images, partial(self.supervised, context), pruner)

    def augmentation(self, crop_and_flip: bool, simclr_views: int = 0) -> Augmentation:
        return replace(super().augmentation(crop_and_flip), zooms=self.starts_learnt)


def _sgd_rate(batch_size: int) -> float:
    return 0.1 * min(1.0, batch_size / 128)
