"""A run's model: making it fit to train, checking it, and reading what its defaults depend on."""

import torch
from torch import Tensor, nn

from prunery.importers.capture.capture import capture
from prunery.importers.capture.reference import checked_shrink
from prunery.importers.logit_error import TOLERANCE, logit_error
from prunery.importers.models.answers import answers, running
from prunery.importers.models.outputs import as_classifier
from prunery.importers.models.surgery import weighted_layers
from prunery.importers.models.working_copy import copy_of, free_weight
from prunery.pruning.criteria import is_depthwise
from prunery.pruning.scope import (
    excluded_layers,
    mark_idle_layers,
    prunable_weights,
    require_lasting_zeros,
)
from prunery.runs.settings.run import RunSettings, Start
from prunery.train.recipes.recipe import Unstructured
from prunery_runtime.errors import PruneryError, UnsupportedModelError
from prunery_runtime.graph.graph import Graph

_SMALL_LAYER = 0.05
_NORMS = nn.BatchNorm1d | nn.BatchNorm2d | nn.LayerNorm | nn.GroupNorm
# Training gives weights heavy tails. Drawn ones have a kurtosis of 3 at most.
_LEARNT_KURTOSIS, _ENOUGH_WEIGHTS = 3.5, 4096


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


def start_facts(model: nn.Module, graph: Graph, *, trained: bool, train_images: int) -> Start:
    has_attention = any(node.op == "attention" for node in graph.nodes)
    return Start(
        learnt=has_learnt(model),
        trained=trained,
        has_attention=has_attention,
        has_depthwise=any(map(is_depthwise, model.modules())),
        has_batch_norm=any(isinstance(each, nn.BatchNorm2d) for each in model.modules()),
        patch_embedding=_small_first_layer(model, graph) if has_attention else None,
        train_images=train_images,
    )


@torch.no_grad()
def has_learnt(model: nn.Module) -> bool:
    """A module or a factory may bring pretrained weights, and no setting says so."""
    shifts = [
        each.bias for each in model.modules() if isinstance(each, _NORMS) and each.bias is not None
    ]
    if shifts:
        return any(shift.min() != shift.max() for shift in shifts)
    large = [p for p in model.parameters() if p.ndim > 1 and p.numel() >= _ENOUGH_WEIGHTS]
    heavy = [p.pow(4).mean() > _LEARNT_KURTOSIS * p.square().mean() ** 2 for p in large]
    return sum(map(int, heavy)) > len(heavy) / 2


def _small_first_layer(model: nn.Module, graph: Graph) -> str | None:
    sizes = {node.name: node.tensors["weight"].size for node in graph.nodes if node.op == "conv"}
    first = next((name for name in sizes if name in weighted_layers(model)), None)
    return first if first and sizes[first] <= _SMALL_LAYER * sum(sizes.values()) else None
