"""What a recipe is: its settings as fields, and what `prune` asks of it as methods."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any, ClassVar, Literal, Self

from prunery.runs.settings.run import RunSettings, removed_count, unless
from prunery.runs.settings.schema import flag, setting
from prunery.train.recipes.training import TrainSettings
from prunery_runtime.errors import PruneryError

if TYPE_CHECKING:
    from torch import Tensor, nn

    from prunery.data.augment import Augmentation
    from prunery.objectives import Objective
    from prunery.pruning import Schedule
    from prunery.runs.result import JobFacts
    from prunery.train.feed import Feed
    from prunery.train.phase import Phase

ADAMW_CLIP = 1.0
# Bisection over fifteen takes four trials.
_SPARSITIES: tuple[float, ...] = (0.3, 0.5, 0.7, 0.8, 0.85, 0.9, 0.93, 0.95, 0.97, 0.98, 0.99)
_SPARSITIES += (0.995, 0.998, 0.999, 0.9995)


@dataclass(frozen=True)
class Context:
    """What phases are built from. `model` trains; `dense` and `pretrained` never change."""

    model: nn.Module
    feed: Feed
    dense: nn.Module
    pretrained: nn.Module | None = None
    dense_at_chance: bool = False


@dataclass(frozen=True)
class Recipe(RunSettings, ABC):
    command = "prune"
    chosen_by = "recipe"
    about: ClassVar[str]
    # The setting that says how much is removed. It is None while a search chooses it.
    amount_name: ClassVar[str]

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

    @abstractmethod
    def phases(self, context: Context) -> list[Phase]: ...

    @abstractmethod
    def search_amounts(self, weights: Mapping[str, Tensor]) -> list[float]:
        """The amounts that a search may try, the mildest first."""

    @abstractmethod
    def check_start(self, model: nn.Module, example: Tensor) -> None:
        """Refuse a model before anything is trained or written."""

    def facts(self, context: Context) -> JobFacts:
        """What the result records of a model that this recipe has pruned."""
        return {}

    def method(self) -> JobFacts:
        """What the result calls the method."""
        return {"recipe": self.name, "criterion": "magnitude"}

    @property
    def amount(self) -> float:
        return getattr(self, self.amount_name)

    def at(self, amount: Any) -> Self:
        return replace(self, **{self.amount_name: amount})

    def defaults(self) -> dict[str, Any]:
        return super().defaults() | {"recipe": self.name}

    def check(self) -> None:
        if self.searches and self.amount is not None:
            raise PruneryError(
                f"Give {flag(self.amount_name)} or an accuracy budget such as --max-drop, not both."
            )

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
        return TrainSettings.request(values | self.dense_protocol()).resolve(self.start)

    def schedule(self, removed: float, steps: int) -> Schedule:
        from prunery.pruning import CubicSchedule, GeometricSchedule

        kind = CubicSchedule if self.ramp == "cubic" else GeometricSchedule
        return kind(removed, steps, self.ramp_end, self.mask_interval)

    def augmentation(self, crop_and_flip: bool, simclr_views: int = 0) -> Augmentation:
        from prunery.data.augment import Augmentation

        return Augmentation(crop_and_flip, simclr_views, self.cutout_holes, self.length_cutout)

    def supervised(self, context: Context) -> Objective:
        from prunery.objectives import CrossEntropy

        return CrossEntropy(mixup_alpha=self.mixup_alpha)


@dataclass(frozen=True)
class Distilling(Recipe):
    """A recipe that can learn from the dense model's answers."""

    distill: float = setting(
        None, "share of the loss distilled from the dense model", "[0, 1]", essential=True
    )
    distill_temperature: float = setting(2.0, "temperature of distillation", "(0, inf)")

    def unused(self) -> dict[str, str]:
        return super().unused() | unless(self.distill, "without --distill", "distill_temperature")

    def supervised(self, context: Context) -> Objective:
        from prunery.importers.capture.capture import frozen_copy
        from prunery.objectives import CrossEntropy

        if not self.distill or context.dense_at_chance:
            return super().supervised(context)
        return CrossEntropy(
            mixup_alpha=self.mixup_alpha,
            teacher=frozen_copy(context.dense, context.feed.example()),
            distill=self.distill,
            temperature=self.distill_temperature,
        )


@dataclass(frozen=True)
class Unstructured(Recipe):
    """A recipe that removes single weights."""

    amount_name = "sparsity"

    sparsity: float | None = setting(None, "fraction of weights removed (default: 0.9)", "[0, 1)")
    layer_floor: int | None = setting(
        None, "weights that every layer keeps (default: up to 100)", "[0, inf)"
    )

    def defaults(self) -> dict[str, Any]:
        return super().defaults() | ({} if self.searches else {"sparsity": 0.9})

    def search_amounts(self, weights: Mapping[str, Tensor]) -> list[float]:
        from prunery.pruning.scope import sparsity_of

        start, sizes = sparsity_of(weights.values()), [w.numel() for w in weights.values()]
        most = 1 - sum(min(self.layer_floor or 0, size) for size in sizes) / sum(sizes)
        return [sparsity for sparsity in _SPARSITIES if start < sparsity <= most]

    def check_start(self, model: nn.Module, example: Tensor) -> None:
        from prunery.pruning.budget import check_sparsity
        from prunery.pruning.scope import count_weights, prunable_weights

        if self.sparsity is None:
            return
        weights = prunable_weights(model, self.exclude)
        check_sparsity(self.sparsity, weights, self.layer_floor or 0)
        total, nonzero = count_weights(weights.values())
        if not self.dense_epochs and total - nonzero > removed_count(total, self.sparsity):
            raise PruneryError(
                f"The start is already {1 - nonzero / total:.2%} sparse, past --sparsity "
                f"{self.sparsity}. To package it as it is, use prunery.save."
            )
