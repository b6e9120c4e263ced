"""Putting back the BatchNorm that exporters fold into each convolution.

Without it SGD's usual rates diverge, and a weight's size says more about the scale of its layer's
input than about its worth.
"""

import math
from collections.abc import Iterable
from contextlib import ExitStack
from functools import partial
from itertools import pairwise

import torch
from torch import Tensor, nn
from torch.nn import functional

from prunery.importers.models.surgery import evaluating
from prunery.importers.onnx.module import OnnxModel

_KAIMING_FILTER_NORM = math.sqrt(2)
# A filter that does next to nothing must not become so short that any gradient swamps it.
_LEAST_SHARE = 0.1


class FoldedNorm(nn.BatchNorm2d):
    """A scale and a shift for each channel. It takes no statistics until it is `calibrated`."""

    running_mean: Tensor
    running_var: Tensor
    num_batches_tracked: Tensor

    def __init__(self, channels: int) -> None:
        super().__init__(channels)
        self.running_var -= self.eps
        self.calibrated = False
        self.register_load_state_dict_post_hook(_follow_loaded_statistics)

    def forward(self, x: Tensor) -> Tensor:
        if self.calibrated:
            return super().forward(x)
        statistics = self.running_mean, self.running_var
        return functional.batch_norm(x, *statistics, self.weight, self.bias, eps=self.eps)


class RestoredNorm(FoldedNorm):
    """One that follows a convolution, and holds its bias."""


def _follow_loaded_statistics(norm: FoldedNorm, _keys: object) -> None:
    norm.calibrated = bool(norm.num_batches_tracked)


@torch.no_grad()
def restore_batch_norm(model: nn.Module, batches: Iterable[Tensor]) -> None:
    """Give each restored norm of an imported model these images' statistics. No answer changes."""
    convolutions: dict[FoldedNorm, nn.Module] = {}
    for imported in (each for each in model.modules() if isinstance(each, OnnxModel)):
        layers = [imported.get_submodule(step.layer) for step in imported.steps]
        for conv, norm in pairwise(layers):
            if isinstance(norm, RestoredNorm) and not norm.calibrated:
                convolutions[norm] = conv
    if not convolutions:
        return
    moments: dict[FoldedNorm, list[Tensor]] = {norm: [] for norm in convolutions}
    with evaluating(model), ExitStack() as hooks:
        for norm, seen in moments.items():
            hooks.enter_context(norm.register_forward_pre_hook(partial(_note_moments, seen)))
        for images in batches:
            model(images)
    for norm, seen in moments.items():
        if seen:
            count, total, squares = torch.stack(seen).sum(0)
            variance = (squares / count - (total / count) ** 2).clamp(min=0)
            _calibrate(convolutions[norm].get_parameter("weight"), norm, total / count, variance)


def _note_moments(seen: list[Tensor], _norm: nn.Module, inputs: tuple[Tensor]) -> None:
    variance, mean = (each.double() for each in torch.var_mean(inputs[0], (0, 2, 3), correction=0))
    seen.append(len(inputs[0]) * torch.stack([torch.ones_like(mean), mean, variance + mean**2]))


def _calibrate(weight: Tensor, norm: FoldedNorm, mean: Tensor, variance: Tensor) -> None:
    """Under weight decay, a filter's length settles in proportion to the root of its gain."""
    gain = norm.weight / (norm.running_var + norm.eps).sqrt()
    spread = (gain.abs() * variance.sqrt()).clamp(min=1e-12).sqrt()
    share = (spread / spread.square().mean().sqrt()).clamp(min=_LEAST_SHARE)
    length = weight.flatten(1).double().norm(dim=1)
    factor = torch.where(length > 0, _KAIMING_FILTER_NORM * share / length, 1)
    weight.copy_(weight * factor[:, None, None, None])
    norm.bias.add_(gain * (mean - norm.running_mean))
    norm.running_mean.copy_(mean * factor)
    norm.running_var.copy_(variance * factor**2)
    norm.weight.copy_(gain * (norm.running_var + norm.eps).sqrt() / factor)
    norm.num_batches_tracked += 1
    norm.calibrated = True
