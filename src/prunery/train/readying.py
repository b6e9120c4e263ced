"""Readying a trained model for its optimiser, with no change in its answers."""

import torch
from torch import nn

from prunery.data.augment import Augmentation
from prunery.importers.models.weights import restore_state
from prunery.importers.models.working_copy import copy_of
from prunery.pruning.rescale import rescale_for_sgd
from prunery.runs.settings.prune import PruneSettings
from prunery.runs.settings.train import TrainSettings
from prunery.train.feed import Feed
from prunery.train.statistics import adopt_statistics

_IMAGES = 256


def ready_for_optimizer(
    model: nn.Module, feed: Feed, settings: TrainSettings | PruneSettings, images: Augmentation
) -> None:
    if settings.rescale:
        # The device and the layout decide the order of a sum, and so the bits.
        start = copy_of(model).to("cpu", memory_format=torch.contiguous_format)  # type: ignore[call-overload]
        rescale_for_sgd(start, torch.zeros(1, *feed.data.shape))
        restore_state(model, start.state_dict())
    if settings.optimizer == "adamw":
        adopt_statistics(model, feed.views(images, _IMAGES))
