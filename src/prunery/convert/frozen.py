"""Teachers and anchors, made cheap to run."""

import torch
from torch import Tensor, nn

from prunery.convert.capture import capture
from prunery.convert.to_torch import to_torch
from prunery.graph.fold import fold


def frozen_copy(model: nn.Module, example: Tensor) -> nn.Module:
    """The model in eval mode with BatchNorm folded, on the example's device."""
    copy = to_torch(fold(capture(model, example))).requires_grad_(False)
    return copy.to(example.device, memory_format=torch.channels_last)  # type: ignore[call-overload]
