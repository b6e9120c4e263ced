"""Learning from the labels, and from the answers and features of the model before it was cut."""

import torch
from torch import Tensor, nn
from torch.nn import functional

from prunery.importers.models.surgery import logits_and_features
from prunery.objectives.base import Batch, Objective
from prunery.objectives.supervised import distillation

_TEMPERATURE = 2.0


class Imitation(Objective):
    """The `teacher` must be in eval mode. Its features say far more of a photo than its answer
    does, which on a training photo is little more than the label."""

    def __init__(self, teacher: nn.Module, label_smoothing: float) -> None:
        super().__init__()
        self.teachers, self.label_smoothing = (teacher,), label_smoothing
        self.loss_weights = {"cross_entropy": 0.5, "distillation": 0.5, "features": 3.0}

    def forward(self, model: nn.Module, batch: Batch) -> dict[str, Tensor]:
        logits, features = (each.float() for each in logits_and_features(model, batch.views[0]))
        with torch.no_grad():
            answers, wanted = logits_and_features(*self.teachers, batch.views[0])
        spread = wanted.float().var(0).mean().clamp(min=1e-6)
        return {
            "cross_entropy": functional.cross_entropy(
                logits, batch.labels, label_smoothing=self.label_smoothing
            ),
            "distillation": distillation(logits, answers, _TEMPERATURE),
            "features": (features - wanted).square().mean() / spread,
        }
