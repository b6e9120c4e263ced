"""Teachers and anchors, made cheap to run."""

import copy

import torch
from torch import Tensor, nn

from prunery.convert.capture import capture
from prunery.convert.to_torch import to_torch
from prunery.graph.fold import fold
from prunery.models.outputs import Classifier


def frozen_copy(model: nn.Module, example: Tensor) -> nn.Module:
    """The model's logits in eval mode with BatchNorm folded, on the example's device."""
    if isinstance(model, Classifier):
        model = copy.copy(model)
        model.keeps_ending = False
    frozen = to_torch(fold(capture(model, example))).requires_grad_(False)
    return frozen.to(example.device, memory_format=torch.channels_last)  # type: ignore[call-overload]
