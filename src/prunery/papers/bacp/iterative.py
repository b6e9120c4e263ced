"""The baseline of the BaCP paper."""

from dataclasses import dataclass
from typing import Any

from prunery.papers.bacp.arm import PaperArm
from prunery.train.recipes.recipe import Distilling


@dataclass(frozen=True)
class Iterative(PaperArm, Distilling):
    name = "iterative"
    about = "the BaCP paper's baseline: gradual pruning, then fine-tuning"
    is_baseline = True

    def defaults(self) -> dict[str, Any]:
        rate = 0.1 if "mobilenet" in self.arch else 0.01
        return super().defaults() | {"lr": self.rate_for_batch(rate), "distill": 0.0}
