"""What prunery's own recipes share: one phase, with a cosine rate and distillation."""

from __future__ import annotations

from abc import abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING, Any, Literal

from prunery.recipes.recipe import Distilling
from prunery.settings.run import ABOUT_OPTIMIZER, unless
from prunery.settings.schema import setting
from prunery.training.phase import Optimisation, Phase

if TYPE_CHECKING:
    from prunery.pruning import Pruner
    from prunery.recipes.context import Context


# Less weight decay measured better on short runs; long ones keep the published value.
_SHORT_RUN = 20
_ADAMW_RATE, _ADAMW_CLIP = 4e-4, 1.0


@dataclass(frozen=True)
class OneCycle(Distilling):
    optimizer: Literal["sgd", "adamw"] = setting(None, ABOUT_OPTIMIZER)

    @abstractmethod
    def pruner(self, context: Context, steps: int) -> Pruner: ...

    def length(self) -> tuple[int, int]:
        """The epochs and the batch size, given or not."""
        return self.epochs or 20, self.batch_size or 128

    @property
    def full_rate(self) -> float:
        share = min(1.0, self.length()[1] / 128)
        return _ADAMW_RATE * share**0.5 if self.optimizer == "adamw" else 0.1 * share

    def defaults(self) -> dict[str, Any]:
        epochs, batch_size = self.length()
        rate = self.full_rate
        dense_rate = rate / 5 if self.pretrained or self.starts_trained else rate
        if self.optimizer == "adamw":
            dense_rate = self.adamw_rate
        return super().defaults() | {
            "optimizer": "sgd",
            "epochs": epochs,
            "dense_epochs": 0 if self.starts_trained else epochs,
            "batch_size": batch_size,
            "lr": rate,
            "dense_lr": dense_rate,
            "ramp": "geometric",
            "ramp_end": 0.7,
            "decay": 1e-4 if epochs <= _SHORT_RUN else 5e-4,
            "mask_interval": 4,
            "distill": 0.5,
            "rescale": True,
        }

    @property
    def clip(self) -> float | None:
        return _ADAMW_CLIP if self.optimizer == "adamw" else None

    def unused(self) -> dict[str, str]:
        by_sgd = unless(self.optimizer == "sgd", "with --optimizer adamw", "momentum")
        return super().unused() | by_sgd

    def dense_protocol(self) -> dict[str, Any]:
        return super().dense_protocol() | {"optimizer": self.optimizer, "clip": self.clip}

    def phases(self, context: Context) -> list[Phase]:
        return [self.phase("prune", context, self.epochs, self.lr, partial(self.pruner, context))]

    def phase(
        self, name: str, context: Context, epochs: int, rate: float, pruner: Callable[[int], Pruner]
    ) -> Phase:
        how = Optimisation(
            rate, self.decay, self.optimizer, self.momentum, "cosine", 0.03, clip=self.clip
        )
        images = self.augmentation(self.augment)
        return Phase(name, epochs, how, images, partial(self.supervised, context), pruner)
