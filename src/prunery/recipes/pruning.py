"""The recipes of `prune`. They differ only in data."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

from prunery import pruning
from prunery.convert.frozen import frozen_copy
from prunery.objectives import Contrastive, CrossEntropy, Objective
from prunery.pruning import criteria
from prunery.pruning.filters import choose_filters
from prunery.recipes.context import Context, augmentation, mixup_alpha
from prunery.settings.prune import PruneSettings
from prunery.training.phase import Optimisation, Phase

WANDA_BATCHES = 8
PAPER_CLIP = 10.0
# Resolved settings have a value in every optional field that their recipe reads.
Resolved = Any


def pruning_phases(settings: PruneSettings, context: Context) -> list[Phase]:
    if settings.recipe == "straight-through":
        return [_one_cycle(settings, context, partial(_straight_through, settings, context))]
    if settings.recipe == "filters":
        return [_one_cycle(settings, context, partial(_filters, settings, context))]
    return _paper_arm(settings, context)


def snapshot_epochs(settings: PruneSettings, epochs: int) -> list[int]:
    numbers = range(1, settings.snapshots + 1)
    if settings.snapshot_schedule == "early":
        return list(numbers)
    return [max(1, round(epochs * number / (settings.snapshots + 1))) for number in numbers]


def _one_cycle(
    settings: Resolved, context: Context, pruner: Callable[[int], pruning.Pruner]
) -> Phase:
    optimisation = Optimisation(
        settings.lr, settings.decay, momentum=settings.momentum, schedule="cosine", warmup=0.03
    )
    images = augmentation(settings, settings.augment)
    objective = partial(_supervised, settings, context)
    return Phase("prune", settings.epochs, optimisation, images, objective, pruner)


def _paper_arm(settings: Resolved, context: Context) -> list[Phase]:
    finetune_epochs = round(settings.epochs / 3)
    prune = Phase(
        "prune",
        settings.epochs - finetune_epochs,
        Optimisation(settings.lr, settings.decay, momentum=settings.momentum, clip=PAPER_CLIP),
        augmentation(settings, settings.augment),
        partial(_supervised, settings, context),
        partial(_gradual, settings, context),
    )
    finetune = replace(
        prune,
        name="finetune",
        epochs=finetune_epochs,
        optimisation=Optimisation(settings.finetune_lr, settings.decay, "adamw", clip=PAPER_CLIP),
        pruner=lambda _steps: pruning.FixedMaskPruner(context.model, exclude=settings.exclude),
        keep_epoch="best-validation",
    )
    if settings.recipe != "iterative":
        anchored = set(settings.loss_weights()) != {"cross_entropy"}
        views = augmentation(settings, False, simclr_views=2 if anchored else 1)
        prune = replace(prune, augmentation=views, keep_epoch=settings.keep_epoch)
        if anchored:
            prune = replace(prune, objective=partial(_contrastive, settings, context, prune.epochs))
    return [prune, finetune] if finetune_epochs else [prune]


def _supervised(settings: Resolved, context: Context) -> Objective:
    return CrossEntropy(
        mixup_alpha=mixup_alpha(settings),
        teacher=frozen_copy(context.dense, context.feed.example()) if settings.distill else None,
        distill=settings.distill,
        temperature=settings.distill_temperature,
    )


def _contrastive(settings: PruneSettings, context: Context, epochs: int) -> Objective:
    weights = settings.loss_weights()
    networks = {"pretrained": context.pretrained, "finetuned": context.dense}
    return Contrastive(
        context.model,
        context.feed.example(),
        {name: net for name, net in networks.items() if name in weights and net is not None},
        weights,
        snapshot_epochs=snapshot_epochs(settings, epochs),
        temperature=settings.temperature,
        head=settings.head,
        head_width=settings.head_width,
    )


def _schedule(settings: Resolved, steps: int) -> pruning.Schedule:
    kind = pruning.CubicSchedule if settings.ramp == "cubic" else pruning.GeometricSchedule
    removed = 1 - settings.keep if settings.recipe == "filters" else settings.sparsity
    return kind(removed, steps, settings.ramp_end, settings.mask_interval)


def _straight_through(settings: PruneSettings, context: Context, steps: int) -> pruning.Pruner:
    return pruning.StraightThroughPruner(
        context.model,
        _schedule(settings, steps),
        exclude=settings.exclude,
        floor=settings.layer_floor,
        filter_clip=settings.filter_clip,
        idle_first=settings.idle_first,
    )


def _gradual(settings: PruneSettings, context: Context, steps: int) -> pruning.Pruner:
    criterion: criteria.Criterion = criteria.magnitude
    if settings.criterion == "snip-it":
        criterion = criteria.snip
    elif settings.criterion == "wanda":
        batches = context.feed.calibration(WANDA_BATCHES, settings.seed)
        criterion = criteria.Wanda(context.dense, batches)
    return pruning.GradualPruner(
        context.model,
        _schedule(settings, steps),
        criterion,
        exclude=settings.exclude,
        floor=settings.layer_floor or 0,
    )


def _filters(settings: Resolved, context: Context, steps: int) -> pruning.Pruner:
    choice = choose_filters(
        context.dense,
        context.feed.example(),
        settings.keep,
        round_to=settings.round_to,
        exclude=settings.exclude,
    )
    return pruning.GradualFilterPruner(context.model, choice, _schedule(settings, steps))
