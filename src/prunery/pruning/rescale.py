"""Bringing weights to the size that SGD's learning rates were chosen for.

Before a BatchNorm a layer's scale changes nothing but how fast it learns, which goes as one
over the scale squared. Checkpoints trained with Adam or LAMB, such as timm's, have filters
several times longer than SGD leaves them, and barely move at the usual rates.
"""

import math
from collections import Counter

import torch
from torch import Tensor, nn

from prunery.importers.capture.capture import capture
from prunery.importers.logit_error import TOLERANCE, logit_error
from prunery.importers.models.answers import answers, probe_images
from prunery.pruning.filters import filters_of

_KAIMING_FILTER_NORM = math.sqrt(2)


@torch.no_grad()
def rescale_for_sgd(model: nn.Module, example: Tensor) -> None:
    """Shrink each oversized convolution, and its BatchNorm's statistics with it, in place.

    If that changes the answers on the example or on noise, the model is put back as it was.
    """
    tensors = [*model.parameters(), *model.buffers()]
    before, images = [each.clone() for each in tensors], probe_images(example)
    expected = answers(model, images)
    _shrink_filters(model, example)
    if logit_error(answers(model, images), expected) > TOLERANCE:
        for tensor, value in zip(tensors, before, strict=True):
            tensor.copy_(value)


def _shrink_filters(model: nn.Module, example: Tensor) -> None:
    graph = capture(model, example)
    runs = Counter(name for node in graph.nodes for name in node.parameters)
    for name, behind in filters_of(model, graph, shortcuts=True).items():
        # A layer that runs twice has two sets of statistics to answer to, or serves two layers.
        if any(runs[each] > 1 for each in (name, *behind)):
            continue
        norm = model.get_submodule(behind[-1].rpartition(".")[0]) if behind else None
        if (
            not isinstance(norm, nn.BatchNorm2d)
            or norm.running_mean is None
            or norm.running_var is None
        ):
            continue
        weight = model.get_parameter(name)
        length = float(weight.square().sum() / len(weight)) ** 0.5
        if length <= _KAIMING_FILTER_NORM:
            continue
        factor = _KAIMING_FILTER_NORM / length
        for parameter in model.get_submodule(name.rpartition(".")[0]).parameters():
            parameter.mul_(factor)
        spread = factor * (norm.running_var + norm.eps).sqrt()
        norm.running_mean.mul_(factor)
        norm.running_var.mul_(factor**2)
        # Epsilon does not shrink, so the gain makes up for it and the outputs stay the same.
        norm.weight.mul_((norm.running_var + norm.eps).sqrt() / spread)
