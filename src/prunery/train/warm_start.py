"""Preparing a trained model for its optimiser, with no change in its answers."""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor, nn

from prunery.data.augment import Augmentation
from prunery.importers.models.surgery import evaluating
from prunery.importers.models.weights import restore_state
from prunery.importers.models.working_copy import copy_of
from prunery.pruning.rescale import rescale_for_sgd
from prunery.train.feed import Feed
from prunery.train.recipes.recipe import Recipe
from prunery.train.recipes.training import TrainSettings

_IMAGES, _MOMENTUM = 256, 0.1


def prepare_for_optimizer(
    model: nn.Module, feed: Feed, settings: TrainSettings | Recipe, images: Augmentation
) -> None:
    if settings.rescale:
        # The device and the layout decide the order of a sum, and so the bits.
        start = copy_of(model).to("cpu", memory_format=torch.contiguous_format)  # type: ignore[call-overload]
        rescale_for_sgd(start, torch.zeros(1, *feed.data.shape))
        restore_state(model, start.state_dict())
    if settings.optimizer == "adamw":
        adopt_statistics(model, feed.views(images, _IMAGES))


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
