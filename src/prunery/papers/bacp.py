"""The three arms of the BaCP paper: its baseline, its control and BaCP itself.

Each prunes gradually and for good, and then fine-tunes with AdamW.
"""

from __future__ import annotations

import warnings
from dataclasses import dataclass, replace
from functools import partial
from typing import TYPE_CHECKING, Any, Literal

from prunery.runs.settings.run import unless
from prunery.runs.settings.schema import setting
from prunery.train.phase import Optimisation, Phase
from prunery.train.recipes.recipe import Context, Distilling, Unstructured
from prunery_runtime.errors import PruneryError, PruneryWarning

if TYPE_CHECKING:
    from torch import Tensor, nn

    from prunery.objectives import Objective
    from prunery.pruning import Pruner
    from prunery.runs.result import JobFacts

WANDA_BATCHES = 8
PAPER_CLIP = 10.0
PAPER_BATCH = 512
_anchor = partial(setting, 0.25, within="[0, inf)", essential=True)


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
        asked = self.batch_size or PAPER_BATCH
        batch_size = min(asked, self.start.train_images or asked)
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


@dataclass(frozen=True)
class Iterative(PaperArm, Distilling):
    name = "iterative"
    about = "the BaCP paper's baseline: gradual pruning, then fine-tuning"

    def defaults(self) -> dict[str, Any]:
        rate = 0.1 if "mobilenet" in self.arch else 0.01
        return super().defaults() | {"lr": self.rate_for_batch(rate), "distill": 0.0}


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


@dataclass(frozen=True)
class Bacp(CrossEntropyOnly):
    name = "bacp"
    about = "contrastive pruning against the ImageNet model, the dense one and snapshots"

    pretrained_loss_weight: float = _anchor("weight of the ImageNet anchor")
    finetuned_loss_weight: float = _anchor("weight of the dense anchor")
    snapshot_loss_weight: float = _anchor("weight of the snapshots")
    ce_loss_weight: float = setting(0.25, "weight of cross-entropy", "[0, inf)")
    temperature: float = setting(0.15, "temperature of the contrastive loss", "(0, inf)")
    head: Literal["trained", "frozen", "absent"] = setting("trained", "the student's head")
    head_width: int = setting(128, "width of an embedding", "[1, 65536]")
    snapshots: int = setting(2, "how many snapshots", "[0, 100]")
    snapshot_schedule: Literal["early", "even"] = setting(
        "early", "after the first epochs, or spread evenly"
    )

    def loss_weights(self) -> dict[str, float]:
        """Those above 0, renormalised to sum to 1."""
        given = {
            "pretrained": self.pretrained_loss_weight,
            "finetuned": self.finetuned_loss_weight,
            "snapshot": self.snapshot_loss_weight,
            "cross_entropy": self.ce_loss_weight,
        }
        return {name: weight / sum(given.values()) for name, weight in given.items() if weight}

    @property
    def anchored(self) -> bool:
        return set(self.loss_weights()) != {"cross_entropy"}

    def snapshot_epochs(self, epochs: int) -> list[int]:
        numbers = range(1, self.snapshots + 1)
        if self.snapshot_schedule == "early":
            return list(numbers)
        return [max(1, round(epochs * number / (self.snapshots + 1))) for number in numbers]

    def check(self) -> None:
        super().check()
        if set(self.loss_weights()) <= {"snapshot"}:
            raise PruneryError("Give a weight above 0 to cross-entropy or to a fixed anchor.")
        if self.pretrained_loss_weight and not self.pretrained:
            raise PruneryError(
                "BaCP's pretrained anchor needs ImageNet weights. Give --pretrained or "
                "--pretrained-weights FILE, or run without it: --pretrained-loss-weight 0."
            )

    def unused(self) -> dict[str, str]:
        snapshots = "snapshots", "snapshot_schedule"
        return (
            super().unused()
            | unless(self.snapshot_loss_weight, "with --snapshot-loss-weight 0", *snapshots)
            | unless(self.head != "absent", "with --head absent", "head_width")
            | unless(self.anchored, "without an anchor", "temperature", "head", "head_width")
        )

    def pruning_phase(self, context: Context, epochs: int) -> Phase:
        phase = super().pruning_phase(context, epochs)
        if not self.anchored:
            return phase
        views = replace(phase.augmentation, simclr_views=2)
        objective = partial(self._contrastive, context, epochs)
        return replace(phase, augmentation=views, objective=objective)

    def _contrastive(self, context: Context, epochs: int) -> Objective:
        from prunery.objectives import Contrastive

        weights = self.loss_weights()
        networks = {"pretrained": context.pretrained, "finetuned": context.dense}
        return Contrastive(
            context.model,
            context.feed.example(),
            {name: net for name, net in networks.items() if name in weights and net is not None},
            weights,
            snapshot_epochs=self.snapshot_epochs(epochs),
            temperature=self.temperature,
            head=self.head,
            head_width=self.head_width,
        )
