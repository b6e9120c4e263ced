"""What a recipe builds its phases from."""

from dataclasses import dataclass

from torch import nn

from prunery.data.augment import Augmentation
from prunery.settings.run import RunSettings
from prunery.training.feed import Feed


@dataclass(frozen=True)
class Context:
    """`model` trains. `dense` and `pretrained` are other modules, which never change."""

    model: nn.Module
    feed: Feed
    dense: nn.Module
    pretrained: nn.Module | None = None


def augmentation(settings: RunSettings, crop_and_flip: bool, simclr_views: int = 0) -> Augmentation:
    holes = settings.n_holes_cutout if "cutout" in settings.regularize else 0
    return Augmentation(crop_and_flip, simclr_views, holes, settings.length_cutout)


def mixup_alpha(settings: RunSettings) -> float | None:
    return settings.alpha_mixup if "mixup" in settings.regularize else None
