"""Cross-entropy, with mixup and distillation."""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor, nn
from torch.nn import functional

from prunery.objectives.base import Batch, Objective


class CrossEntropy(Objective):
    """`distill` is the share of the loss that follows the `teacher`, which must be in eval mode."""

    concentration: Tensor

    def __init__(
        self,
        *,
        mixup_alpha: float | None = None,
        teacher: Callable[[Tensor], Tensor] | None = None,
        distill: float = 0.5,
        temperature: float = 2.0,
        label_smoothing: float = 0.0,
    ) -> None:
        super().__init__()
        self.mixes = mixup_alpha is not None
        self.register_buffer("concentration", torch.tensor(mixup_alpha or 1.0), persistent=False)
        self.teachers = () if teacher is None else (teacher,)
        self.temperature, self.label_smoothing = temperature, label_smoothing
        share = 0.0 if teacher is None else distill
        self.loss_weights = {"cross_entropy": 1 - share, "distillation": share}

    def forward(self, model: nn.Module, batch: Batch) -> dict[str, Tensor]:
        images, labels = batch.views[0], batch.labels
        if self.mixes:
            alpha = self.concentration
            mix = torch.distributions.Beta(alpha, alpha, validate_args=False).sample()
            partners = torch.rand(len(labels), device=labels.device).argsort()
            images = torch.lerp(images[partners], images, mix)
        logits = model(images).float()
        against = partial(functional.cross_entropy, logits, label_smoothing=self.label_smoothing)
        loss = against(labels)
        if self.mixes:
            loss = torch.lerp(against(labels[partners]), loss, mix)
        losses = {"cross_entropy": loss}
        for teacher in self.teachers:
            with torch.no_grad():
                answers = teacher(images)
            losses["distillation"] = distillation(logits, answers, self.temperature)
        return losses


def distillation(logits: Tensor, teachers: Tensor, temperature: float) -> Tensor:
    student, target = ((each.float() / temperature).log_softmax(1) for each in (logits, teachers))
    divergence = functional.kl_div(student, target, reduction="batchmean", log_target=True)
    return divergence * temperature**2
