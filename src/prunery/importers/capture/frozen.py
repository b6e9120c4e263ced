"""Teachers and anchors, made cheap to run."""

import copy

import torch
from torch import Tensor, nn

from prunery.export.to_torch import to_torch
from prunery.importers.capture.capture import capture
from prunery.importers.models.outputs import Classifier
from prunery_runtime.graph.fold import fold


def frozen_copy(model: nn.Module, example: Tensor) -> nn.Module:
    """The model's logits in eval mode with BatchNorm folded, on the example's device."""
    if isinstance(model, Classifier):
        model = copy.copy(model)
        model.keeps_ending = False
    frozen = to_torch(fold(capture(model, example))).requires_grad_(False)
    return frozen.to(example.device, memory_format=torch.channels_last)  # type: ignore[call-overload]
