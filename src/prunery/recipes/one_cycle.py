"""What prunery's own recipes share: one phase of SGD, with a cosine rate and distillation."""

from __future__ import annotations

from abc import abstractmethod
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING, Any

from prunery.recipes.recipe import Distilling
from prunery.training.phase import Optimisation, Phase

if TYPE_CHECKING:
    from prunery.pruning import Pruner
    from prunery.recipes.context import Context


# Less weight decay measured better on short runs; long ones keep the published value.
_SHORT_RUN = 20


@dataclass(frozen=True)
class OneCycle(Distilling):
    @abstractmethod
    def pruner(self, context: Context, steps: int) -> Pruner: ...

    def defaults(self) -> dict[str, Any]:
        epochs, batch_size = self.epochs or 20, self.batch_size or 128
        rate = 0.1 * min(1.0, batch_size / 128)
        return super().defaults() | {
            "epochs": epochs,
            "dense_epochs": 0 if self.starts_trained else epochs,
            "batch_size": batch_size,
            "lr": rate,
            "dense_lr": rate / 5 if self.pretrained or self.starts_trained else rate,
            "ramp": "geometric",
            "ramp_end": 0.7,
            "decay": 1e-4 if epochs <= _SHORT_RUN else 5e-4,
            "mask_interval": 4,
            "distill": 0.5,
            "rescale": True,
        }

    def phases(self, context: Context) -> list[Phase]:
        sgd = Optimisation(self.lr, self.decay, "sgd", self.momentum, "cosine", warmup=0.03)
        objective, pruner = partial(self.supervised, context), partial(self.pruner, context)
        images = self.augmentation(self.augment)
        return [Phase("prune", self.epochs, sgd, images, objective, pruner)]
