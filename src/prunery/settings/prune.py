"""The settings of `prune`, and the defaults that each recipe gives them."""

import dataclasses
import math
from dataclasses import dataclass
from typing import Any, Literal, Self

from prunery.errors import PruneryError
from prunery.settings.run import RunSettings
from prunery.settings.schema import flag, setting
from prunery.settings.train import TrainSettings

PAPER_ARMS = ("iterative", "bacp", "ce-only")
ANCHORS = ("pretrained", "finetuned", "snapshot")
# Less weight decay measured better on short runs; long ones keep the published value.
_SHORT_RUN = 20


def removed_count(total: int, fraction: float) -> int:
    """floor(total * fraction) as on paper: in binary, 10 * (1 - 0.9) falls just short of 1."""
    return math.floor(round(total * fraction, 6))


@dataclass(frozen=True)
class PruneSettings(RunSettings):
    recipe: Literal["straight-through", "filters", "iterative", "bacp", "ce-only"] = setting(
        "straight-through", "how to prune"
    )
    sparsity: float | None = setting(None, "fraction of weights removed (default: 0.9)", "[0, 1)")
    keep: float | None = setting(
        None, "for the filters recipe, the fraction of filters kept (default: 0.5)", "(0, 1]"
    )
    max_drop: float | None = setting(
        None, "find the sparsest model that loses at most this many points", "[0, 100]"
    )
    max_class_drop: float | None = setting(None, "the same, for the worst class", "[0, 100]")
    epochs: int | None = setting(
        None, "epochs of pruning and fine-tuning (default: 20; 75 in BaCP's arms)", "[1, inf)"
    )
    dense_epochs: int | None = setting(
        None, "epochs of dense training first (default: by --epochs; 0 with --weights)", "[0, inf)"
    )
    batch_size: int | None = setting(
        None, "images in a step, over all ranks (default: 128; 512 in BaCP's arms)", "[1, inf)"
    )
    lr: float | None = setting(None, "learning rate while pruning (default: by recipe)", "(0, inf)")
    dense_lr: float | None = setting(None, "learning rate of dense training", "(0, inf)")
    finetune_lr: float = setting(1e-4, "AdamW's rate in the last stage of BaCP's arms", "(0, inf)")
    decay: float | None = setting(
        None, "weight decay while pruning (default: by recipe)", "[0, inf)"
    )
    dense_decay: float = setting(5e-4, "weight decay of dense training", "[0, inf)")
    augment: bool = setting(True, "pad, crop and flip")
    criterion: Literal["magnitude", "snip-it", "wanda"] = setting(
        "magnitude", "how BaCP's arms rank weights"
    )
    ramp: Literal["geometric", "cubic"] | None = setting(
        None, "how sparsity rises (default: geometric; cubic in BaCP's arms)"
    )
    ramp_end: float | None = setting(
        None, "fraction of the pruning steps at which the target is reached", "(0, 1]"
    )
    mask_interval: int | None = setting(None, "most steps between mask updates", "[1, inf)")
    layer_floor: int | None = setting(
        None, "weights that every layer keeps (default: up to 100; 0 in BaCP's arms)", "[0, inf)"
    )
    filter_clip: float = setting(
        0.1, "default recipe: a filter's longest gradient, over its length (0: any)", "[0, inf)"
    )
    idle_first: bool = setting(True, "default recipe: first remove weights that get no gradient")
    round_to: int = setting(8, "the filters recipe rounds widths to a multiple of this", "[1, inf)")
    distill: float | None = setting(
        None, "share of the loss distilled from the dense model", "[0, 1]"
    )
    distill_temperature: float = setting(2.0, "temperature of distillation", "(0, inf)")
    pretrained_loss_weight: float | None = setting(None, "BaCP: the ImageNet anchor", "[0, inf)")
    finetuned_loss_weight: float | None = setting(None, "BaCP: the dense anchor", "[0, inf)")
    snapshot_loss_weight: float | None = setting(None, "BaCP: the snapshots", "[0, inf)")
    ce_loss_weight: float = setting(0.25, "BaCP: cross-entropy", "[0, inf)")
    temperature: float = setting(0.15, "BaCP: temperature of the contrastive loss", "(0, inf)")
    head: Literal["trained", "frozen", "absent"] = setting("trained", "BaCP: the student's head")
    head_width: int = setting(128, "BaCP: width of an embedding", "[1, 65536]")
    snapshots: int = setting(2, "BaCP: how many snapshots", "[0, 100]")
    snapshot_schedule: Literal["early", "even"] = setting(
        "early", "BaCP: after the first epochs, or spread evenly"
    )
    keep_epoch: Literal["least-loss", "last"] = setting(
        "least-loss", "BaCP: which epoch of the contrastive stage goes on"
    )

    @property
    def searches(self) -> bool:
        return self.max_drop is not None or self.max_class_drop is not None

    @property
    def amount_name(self) -> str:
        """The setting that says how much this recipe removes."""
        return "keep" if self.recipe == "filters" else "sparsity"

    def loss_weights(self) -> dict[str, float]:
        """BaCP's non-zero loss weights, renormalised to sum to 1."""
        given = {name: getattr(self, f"{name}_loss_weight") for name in ANCHORS}
        given["cross_entropy"] = self.ce_loss_weight
        return {name: weight / sum(given.values()) for name, weight in given.items() if weight}

    def resolved(self) -> Self:
        """These settings with every default filled in and every conflict refused."""
        in_paper = self.recipe in PAPER_ARMS
        settings = self._with_paper_defaults() if in_paper else self._with_own_defaults()
        anchor_weight = 0.25 if self.recipe == "bacp" else 0.0
        settings = settings.with_defaults(**{f"{a}_loss_weight": anchor_weight for a in ANCHORS})
        if not self.searches:
            default = 0.5 if self.recipe == "filters" else 0.9
            settings = settings.with_defaults(**{self.amount_name: default})
        settings._refuse_conflicts()
        return settings

    def dense_stage(self) -> TrainSettings:
        """The `train` run that gives this (resolved) run its dense start."""
        values: dict[str, Any] = {
            field.name: getattr(self, field.name) for field in dataclasses.fields(RunSettings)
        }
        values |= {"epochs": self.dense_epochs, "lr": self.dense_lr, "decay": self.dense_decay}
        values |= {"batch_size": self.batch_size, "augment": self.augment, "exclude": ()}
        if self.recipe in PAPER_ARMS:
            values |= {"schedule": "linear", "warmup": 0.1, "clip": 10.0}
            return TrainSettings(**values, keep_epoch="best-validation", patience=20)
        return TrainSettings(**values, schedule="cosine", warmup=0.03)

    def _with_own_defaults(self) -> Self:
        epochs = self.epochs or 20
        rate = 0.1 * min(1.0, (self.batch_size or 128) / 128)
        return self.with_defaults(
            epochs=epochs,
            dense_epochs=0 if self.weights else epochs,
            batch_size=128,
            lr=rate,
            dense_lr=rate / 5 if self.pretrained or self.weights else rate,
            ramp="geometric",
            ramp_end=0.7,
            decay=1e-4 if epochs <= _SHORT_RUN else 5e-4,
            mask_interval=4,
            distill=0.5,
            rescale=True,
        )

    def _with_paper_defaults(self) -> Self:
        epochs = self.epochs or 75
        if self.recipe == "iterative":
            rate = 0.1 if "mobilenet" in self.arch else 0.01
        else:
            rate = 0.05 if "vgg" in self.arch else 0.1
        return self.with_defaults(
            epochs=epochs,
            dense_epochs=0 if self.weights else round(epochs * 100 / 75),
            batch_size=512,
            lr=rate,
            dense_lr=0.01,
            ramp="cubic",
            ramp_end=0.8,
            decay=5e-4,
            mask_interval=100,
            distill=0.0,
            layer_floor=0,
            rescale=False,
        )

    def _refuse_conflicts(self) -> None:
        amount = flag(self.amount_name)
        other = "sparsity" if self.recipe == "filters" else "keep"
        if getattr(self, other) is not None:
            raise PruneryError(f"--recipe {self.recipe} takes {amount}, not {flag(other)}.")
        if self.searches and getattr(self, self.amount_name) is not None:
            raise PruneryError(f"Give {amount} or an accuracy budget such as --max-drop, not both.")
        if self.criterion != "magnitude" and self.recipe not in PAPER_ARMS:
            raise PruneryError(f"--criterion applies to the recipes {', '.join(PAPER_ARMS)}.")
        weights = self.loss_weights()
        if not weights or set(weights) == {"snapshot"}:
            raise PruneryError("Give a weight above 0 to cross-entropy or to a fixed anchor.")
        if self.recipe != "bacp" and set(weights) != {"cross_entropy"}:
            raise PruneryError("The anchors' loss weights apply to --recipe bacp.")
        if self.recipe in ("bacp", "ce-only") and (self.distill or "mixup" in self.regularize):
            raise PruneryError(f"--recipe {self.recipe} takes neither --distill nor mixup.")
        if "pretrained" in weights and not self.pretrained:
            raise PruneryError(
                "BaCP's pretrained anchor needs ImageNet weights. Give --pretrained or "
                "--pretrained-weights FILE, or run without it: --pretrained-loss-weight 0."
            )
