"""What the arms of the BaCP paper share: gradual hard pruning, then fine-tuning with AdamW."""

from __future__ import annotations

from dataclasses import dataclass, replace
from functools import partial
from typing import TYPE_CHECKING, Any, Literal

from prunery.runs.settings.run import unless
from prunery.runs.settings.schema import setting
from prunery.train.phase import Optimisation, Phase
from prunery.train.recipes.recipe import Unstructured

if TYPE_CHECKING:
    from prunery.pruning import Pruner
    from prunery.runs.result import JobFacts
    from prunery.train.recipes.context import Context


WANDA_BATCHES = 8
PAPER_CLIP = 10.0
PAPER_BATCH = 512


@dataclass(frozen=True)
class PaperArm(Unstructured):
    criterion: Literal["magnitude", "snip-it", "wanda"] = setting(
        "magnitude", "how weights are ranked", essential=True
    )
    finetune_lr: float = setting(1e-4, "AdamW's rate in the last stage", "(0, inf)")

    def defaults(self) -> dict[str, Any]:
        epochs = self.epochs or 75
        return super().defaults() | {
            "epochs": epochs,
            "dense_epochs": 0 if self.starts_trained else round(epochs * 100 / 75),
            "batch_size": PAPER_BATCH,
            "optimizer": self._optimizer,
            "dense_optimizer": self._optimizer,
            "dense_lr": self.rate_for_batch(0.01),
            "ramp": "cubic",
            "ramp_end": 0.8,
            "decay": 5e-4,
            "mask_interval": 100,
            "layer_floor": 0,
            "rescale": False,
        }

    def rate_for_batch(self, papers: float) -> float:
        """SGD's rate for each image stays the paper's."""
        batch_size = self.batch_size or PAPER_BATCH
        if self._optimizer == "adamw":
            return self.adamw_rate(batch_size, learnt=True)
        return papers * batch_size / PAPER_BATCH

    @property
    def _optimizer(self) -> str:
        """The paper has no transformer, and its SGD would undo what one knows."""
        return self.optimizer or self.optimizer_for(self.lr, adamw=False)

    def unused(self) -> dict[str, str]:
        return super().unused() | unless(self.epochs > 1, "in a single epoch", "finetune_lr")

    def method(self) -> JobFacts:
        return super().method() | {"criterion": self.criterion}

    def dense_protocol(self) -> dict[str, Any]:
        rates = {"schedule": "linear", "warmup": 0.1, "clip": PAPER_CLIP}
        return rates | {"keep_epoch": "best-validation", "patience": 20, "linear_check": False}

    def phases(self, context: Context) -> list[Phase]:
        from prunery.pruning import FixedMaskPruner

        finetune = Phase(
            "finetune",
            round(self.epochs / 3),
            Optimisation(self.finetune_lr, self.decay, "adamw", clip=PAPER_CLIP),
            self.augmentation(self.augment),
            partial(self.supervised, context),
            lambda _steps: FixedMaskPruner(context.model, exclude=self.exclude),
            "best-validation",
        )
        prune = self.pruning_phase(context, self.epochs - finetune.epochs)
        return [prune, finetune] if finetune.epochs else [prune]

    def pruning_phase(self, context: Context, epochs: int) -> Phase:
        how = Optimisation(self.lr, self.decay, self.optimizer, self.momentum, clip=PAPER_CLIP)
        how = replace(how, by_size=self.optimizer == "adamw")
        objective, pruner = partial(self.supervised, context), partial(self._pruner, context)
        return Phase("prune", epochs, how, self.augmentation(self.augment), objective, pruner)

    def _pruner(self, context: Context, steps: int) -> Pruner:
        from prunery.pruning import GradualPruner, criteria

        score: criteria.Criterion = criteria.magnitude
        if self.criterion == "snip-it":
            score = criteria.snip
        elif self.criterion == "wanda":
            batches = context.feed.calibration(WANDA_BATCHES, self.seed)
            score = criteria.Wanda(context.dense, batches)
        schedule, floor = self.schedule(self.amount, steps), self.layer_floor or 0
        return GradualPruner(context.model, schedule, score, exclude=self.exclude, floor=floor)
