"""Gathering a run's model and data, and finding every fault in them before any training."""

from collections.abc import Callable
from dataclasses import dataclass, replace

import torch
from torch import Tensor, nn

from prunery.commands.inputs.class_order import in_the_models_order
from prunery.commands.inputs.images import Given, load_data
from prunery.commands.inputs.model import checked_model, start_facts, training_layout
from prunery.commands.inputs.onnx_file import make_trainable, onnx_start
from prunery.commands.inputs.published import published_start, read_card
from prunery.commands.inputs.teacher import require_teacher, teachers_classes
from prunery.data.augment import Normalise
from prunery.data.dataset import Data
from prunery.data.declared_classes import saved_names
from prunery.importers.models import build, inception
from prunery.importers.models.answers import answers, probe_images
from prunery.importers.models.surgery import input_channels
from prunery.importers.models.weights import (
    State,
    load_state,
    read_weights,
    saved_normalisation,
    state_digest,
)
from prunery.importers.models.working_copy import copy_of, working_copy
from prunery.importers.onnx.module import OnnxModel
from prunery.runs.settings.run import RunSettings, Start
from prunery.train.monitor import check_loggers
from prunery.train.recipes.recipe import Recipe
from prunery_runtime.errors import PruneryError
from prunery_runtime.images.preprocess import Preprocess
from prunery_runtime.paths import is_onnx

_REAL_IMAGES = 16


@dataclass(frozen=True)
class Inputs:
    model: nn.Module
    data: Data
    # The ImageNet backbone, if the run has one, and whether `model` has been trained on the task.
    pretrained: nn.Module | None
    trained: bool
    digests: dict[str, str | None]
    layout: torch.memory_format
    start: Start


def gather_inputs(
    settings: RunSettings,
    given: Given,
    check_size: Callable[[nn.Module, Data], None] = lambda *_: None,
) -> Inputs:
    """`settings` need not be resolved.

    `check_size` comes before the other checks, which are slow on just the models it refuses.
    """
    check_loggers(settings)
    if given.model is None:
        build.check_arch(settings.arch)
    start, beside = read_weights(settings.weights) if settings.weights else (None, {})
    scaled = settings.mean or settings.pixels
    if not scaled and (recorded := saved_normalisation(beside, settings.weights)):
        settings = replace(settings, mean=recorded.mean, std=recorded.std)
    imagenet = None
    if settings.pretrained:
        imagenet = build.pretrained_state(settings.arch, settings.pretrained_weights)
    if isinstance(given.model, OnnxModel) or (given.model is None and is_onnx(settings.arch)):
        imported, data = onnx_start(settings, given)
        given = replace(given, model=imported)
    elif settings.pixels:
        raise PruneryError("--pixels is for ONNX files. Give --mean and --std.")
    else:
        card = read_card(settings) if given.model is None else None
        channels = card.channels if card else _channels(settings, given)
        library, saved = _normalisation(settings, given), saved_names(beside)
        data = load_data(settings, given, channels, library, card, saved_classes=saved)
        if card and start is None and imagenet is None:
            start, imagenet = published_start(settings, card, data.classes)
    trained = start is not None or given.model is not None
    if trained and data.val_from_train and not (data.history and data.history.complete):
        data = replace(data, val_may_be_seen=True)
    if data.unlabelled:
        require_teacher(settings, trained)
    if not data.classes:
        blank = _model(settings, given, 2, data, imagenet)
        data = replace(data, classes=teachers_classes(blank, data.shape, start))
    torch.manual_seed(settings.seed)
    model = _model(settings, given, len(data.classes), data, imagenet)
    images, classes = _real_images(data), len(data.classes)
    probes = probe_images(images[::4])
    if any(map(nn.parameter.is_lazy, model.parameters())):
        answers(model, probes)
    pretrained = None if imagenet is None else copy_of(model)
    if pretrained is not None and imagenet is not None and given.model is not None:
        build.load_backbone(pretrained, imagenet)
    if start is not None:
        load_state(model, start, settings.weights or settings.arch)
        if given.model is None and settings.arch in inception.ARCHS:
            inception.infer_transform_input(model, images)
    digests = {
        "dataset": data.digest,
        "weights": state_digest(model.state_dict()) if trained else None,
        "pretrained_weights": None if imagenet is None else state_digest(imagenet),
    }
    check_size(model, data)
    make_trainable(model, data)
    model, graph = checked_model(model, probes, classes, settings)
    retrained = not isinstance(settings, Recipe) or settings.given.get("dense_epochs")
    if trained and not retrained and not data.unlabelled:
        data = in_the_models_order(model, data)
    layout = training_layout(model, probes)
    model.requires_grad_().to(memory_format=layout)  # type: ignore[call-overload]
    # A module that is to be trained first says nothing by being given.
    brought = trained and not (given.model is not None and settings.given.get("dense_epochs"))
    facts = start_facts(model, graph, trained=brought, train_images=len(data.train))
    facts = replace(facts, learnt=facts.learnt or imagenet is not None)
    return Inputs(model, data, pretrained, trained, digests, layout, facts)


def _model(
    settings: RunSettings, given: Given, classes: int, data: Data, imagenet: State | None
) -> nn.Module:
    if given.model is not None:
        return working_copy(given.model)
    return build.build_model(
        settings.arch, classes, data.shape, pretrained=imagenet, small_stem=settings.small_stem
    )


def _real_images(data: Data) -> Tensor:
    """Validation images from all over the split, as the model gets them."""
    spread = torch.linspace(0, len(data.val) - 1, _REAL_IMAGES).long().unique()
    with torch.random.fork_rng(devices=[]):
        return Normalise(data.preprocess)(data.val.images(spread))


def _normalisation(settings: RunSettings, given: Given) -> Preprocess | None:
    """What the model's library expects of colour images, if it has one."""
    if given.model is not None:
        return build.module_normalisation(given.model)
    if settings.pretrained or build.is_from_library(settings.arch):
        return build.library_normalisation(
            settings.arch, bool(settings.pretrained or settings.weights)
        )
    return None


def _channels(settings: RunSettings, given: Given) -> int | None:
    """How many channels the model takes; None if it will be built to suit the images."""
    if given.model is not None:
        return input_channels(given.model)
    if settings.pretrained or build.is_from_library(settings.arch):
        return 3
    if ":" in settings.arch:
        return input_channels(build.build_model(settings.arch, 2, (3, 1, 1)))
    return None
