"""Ordinary training, with soft filter pruning if it is asked for."""

from torch import Tensor, nn

from prunery.data.augment import Augmentation
from prunery.objectives import CrossEntropy
from prunery.pruning import Pruner, SoftFilterPruner
from prunery.pruning.filters import convolution_filters
from prunery.runs.settings.train import TrainSettings
from prunery.train.phase import Optimisation, Phase


def training_phase(name: str, settings: TrainSettings, model: nn.Module, example: Tensor) -> Phase:
    def pruner(_steps: int) -> Pruner:
        if settings.prune == "none":
            return Pruner()
        filters = convolution_filters(
            model, example, shortcuts=not settings.skip_downsample, exclude=settings.exclude
        )
        return SoftFilterPruner(
            model,
            filters,
            rate=settings.pruning_rate,
            epochs=settings.epochs,
            fixed_from=settings.fixed_from,
            start=settings.prune_start_epoch,
            period=settings.epoch_prune,
        )

    optimisation = Optimisation(
        settings.lr,
        settings.decay,
        kind=settings.optimizer,
        momentum=settings.momentum,
        schedule=settings.schedule,
        warmup=settings.warmup,
        milestones=settings.milestones,
        gamma=settings.gamma,
        clip=settings.clip,
        by_size=settings.fine_tunes,
    )
    images = Augmentation(
        settings.augment, 0, settings.cutout_holes, settings.length_cutout, settings.fine_tunes
    )
    return Phase(
        name,
        settings.epochs,
        optimisation,
        images,
        lambda: CrossEntropy(
            mixup_alpha=settings.mixup_alpha, label_smoothing=settings.label_smoothing
        ),
        pruner,
        settings.keep_epoch,
        settings.patience,
    )
