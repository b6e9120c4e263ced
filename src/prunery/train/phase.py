"""A stretch of training, described as data."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Literal

if TYPE_CHECKING:
    from prunery.data.augment import Augmentation
    from prunery.objectives import Objective
    from prunery.pruning import Pruner


@dataclass(frozen=True)
class Optimisation:
    lr: float
    decay: float
    kind: Literal["sgd", "adamw"] = "sgd"
    momentum: float = 0.9
    schedule: Literal["step", "cosine", "linear", "constant"] = "constant"
    warmup: float = 0.0
    milestones: tuple[float, ...] = ()
    gamma: float = 0.1
    clip: float | None = None
    # Then `lr` is for weights of the usual size, and each tensor's rate follows its own size.
    by_size: bool = False

    def rate_at(self, step: int, steps: int) -> float:
        warm = math.ceil(self.warmup * steps)
        if step < warm:
            return self.lr * (step + 1) / warm
        progress = (step - warm) / (steps - warm)
        factors = {
            "step": self.gamma ** sum(step >= round(each * steps) for each in self.milestones),
            "cosine": (1 + math.cos(math.pi * progress)) / 2,
            "linear": 1 - progress,
            "constant": 1.0,
        }
        return self.lr * factors[self.schedule]


@dataclass(frozen=True)
class Phase:
    """The objective and the pruner are made as the phase starts, from the model as it is then.

    `pruner` is given the phase's number of steps.
    """

    name: str
    epochs: int
    optimisation: Optimisation
    augmentation: Augmentation
    objective: Callable[[], Objective]
    pruner: Callable[[int], Pruner]
    keep_epoch: Literal["last", "best-validation", "least-loss"] = "last"
    patience: int | None = None
    # In validation, for a phase that is to build on it. Losing much of it counts as diverging.
    start_accuracy: float = 0.0
    # It takes fewer epochs if they would last longer.
    seconds: float = math.inf
