"""Making a run's model fit to train, and proving before the first epoch that it is still itself."""

import torch
from torch import Tensor, nn

from prunery.importers.capture.capture import capture
from prunery.importers.capture.reference import checked_shrink
from prunery.importers.logit_error import TOLERANCE, logit_error
from prunery.importers.models.answers import answers, running
from prunery.importers.models.outputs import as_classifier
from prunery.importers.models.surgery import weighted_layers
from prunery.importers.models.working_copy import copy_of, free_weight
from prunery.pruning.scope import (
    excluded_layers,
    mark_idle_layers,
    prunable_weights,
    require_lasting_zeros,
)
from prunery.runs.settings.run import RunSettings
from prunery.train.recipes.recipe import Unstructured
from prunery_runtime.errors import PruneryError, UnsupportedModelError
from prunery_runtime.graph.graph import Graph


def checked_model(
    model: nn.Module, images: Tensor, classes: int, settings: RunSettings
) -> tuple[nn.Module, Graph]:
    """The model, changed in place and perhaps wrapped, with a score for each class."""
    original = answers(model, images, classes)
    _check_outputs(original.shape[1], classes)
    excluded = excluded_layers(model, settings.exclude)
    for name, layer in weighted_layers(model).items():
        if name not in excluded:
            free_weight(layer)
    prunable_weights(model, settings.exclude)
    model = classifier(model, images, classes)
    graph = capture(model, images)
    checked_shrink(model, graph, images, served=True)
    found = answers(model, images)
    # A single score has become the second of two logits.
    readings = [found] if original.shape[1] > 1 else [found[:, 1], found[:, 1].sigmoid()]
    if min(logit_error(each, original) for each in readings) > 2 * TOLERANCE:
        raise UnsupportedModelError(
            "The model's answers change when its scores are read as one row of logits for each "
            "image. Have it return the logits themselves, and the same ones at every call."
        )
    mark_idle_layers(model, graph, images)
    if isinstance(settings, Unstructured):
        require_lasting_zeros(model, graph, settings.exclude)
    return model, graph


def classifier(model: nn.Module, images: Tensor, classes: int) -> nn.Module:
    with running(model, list(images.shape[1:])):
        adapted = as_classifier(model, copy_of(model), images, classes)
    adapted.training = model.training
    return adapted


def _check_outputs(outputs: int, classes: int) -> None:
    if outputs != classes and (outputs, classes) != (1, 2):
        raise PruneryError(
            f"The model gives {outputs} outputs for an image, but the dataset has {classes} "
            "classes. If the model knows more classes than the dataset has, name them all, in its "
            "order, with --classes."
        )


def training_layout(model: nn.Module, images: Tensor) -> torch.memory_format:
    """Channels-last is faster, but a model that flattens with `view` cannot run in it."""
    for layout in (torch.channels_last, torch.contiguous_format):
        trial = copy_of(model).train().requires_grad_().to(memory_format=layout)  # type: ignore[call-overload]
        try:
            trial(images[:2].clone(memory_format=layout)).sum().backward()
        except RuntimeError as error:
            failure = str(error).rstrip(".")
            continue
        return layout
    raise PruneryError(f"The model cannot be trained: {failure}.")
