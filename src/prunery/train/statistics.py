"""Moving BatchNorm to a run's own images, without changing the model's answers."""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor, nn

from prunery.importers.models.surgery import evaluating

_MOMENTUM = 0.1


@torch.no_grad()
def adopt_statistics(model: nn.Module, batches: Iterable[Tensor]) -> None:
    """Each BatchNorm takes the statistics of `batches`, and its scale and shift make up for that.

    Training normalises by the batch. On other images than the model was trained on, that alone
    would shift every feature at the first step, and undo much of what the model knows.
    """
    moments: dict[nn.Module, list[Tensor]] = {
        layer: []
        for layer in model.modules()
        if isinstance(layer, nn.BatchNorm1d | nn.BatchNorm2d)
        and layer.affine
        and layer.running_var is not None
    }
    if not moments:
        return

    def note(layer: nn.Module, inputs: tuple[Tensor, ...]) -> None:
        values = inputs[0].transpose(1, -1).flatten(0, -2)
        mean = values.mean(0)
        moments[layer].append(torch.stack([mean, (values - mean).square_().mean(0)]))

    hooks = [layer.register_forward_pre_hook(note) for layer in moments]
    try:
        with evaluating(model):
            for images in batches:
                model(images)
    finally:
        for hook in hooks:
            hook.remove()
    for layer, seen in moments.items():
        if seen:
            means, variances = torch.stack(seen, 1)
            _adopt(layer, means.mean(0), variances.mean(0) + means.var(0, correction=0))


def _adopt(norm: Any, mean: Tensor, variance: Tensor) -> None:
    gain = norm.weight / (norm.running_var + norm.eps).sqrt()
    norm.bias += gain * (mean - norm.running_mean)
    norm.weight.copy_(gain * (variance + norm.eps).sqrt())
    norm.running_mean.copy_(mean)
    norm.running_var.copy_(variance)
    # Some libraries' statistics would take thousands of steps to follow, and some only one.
    norm.momentum = _MOMENTUM
