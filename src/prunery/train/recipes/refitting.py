"""A cut and its re-fit inside a run: on the run's images, and alike on every rank."""

from collections.abc import Sequence

import torch

from prunery.data.augment import Augmentation
from prunery.importers.models.weights import restore_state, state_copy
from prunery.pruning.budget import Budget
from prunery.pruning.refit import Ranking, by_harm, cut_and_refit, images_wanted
from prunery.pruning.scope import prunable_weights
from prunery.pruning.sensitivity import unfit_layers
from prunery.train.hardware import true_float32
from prunery.train.recipes.recipe import Context
from prunery.train.warm_start import adopt_statistics


class Refitter:
    def __init__(self, context: Context, exclude: Sequence[str], views: Augmentation) -> None:
        self.model, self.feed, self.views = context.model, context.feed, views
        self.weights = prunable_weights(self.model, exclude)

    def takes_model(self) -> bool:
        return not unfit_layers(self.model, self.weights, self.feed.example())

    @true_float32()
    def cut(self, budget: Budget, removed: float, ranking: Ranking = by_harm) -> None:
        model, hardware = self.model, self.feed.hardware
        batches = list(self.feed.views(self.views, images_wanted(self.feed.data.shape)))
        hardware.share_buffers(model)
        cut_and_refit(model, self.weights, torch.cat(batches), budget, removed, ranking)
        # The cut has changed what each BatchNorm reads, and training would normalise that away.
        adopt_statistics(model, batches)
        if hardware.ranks > 1:
            # Devices may round differently, and DDP shares only gradients.
            restore_state(model, hardware.from_leader(state_copy(model)))
