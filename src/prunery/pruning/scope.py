"""Which weights are prunable: those not excluded, whose zeros reach the model file."""

from collections.abc import Iterable, Sequence
from fnmatch import fnmatchcase

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.utils import parametrizations, parametrize

from prunery.importers.capture.capture import capture
from prunery.importers.models.surgery import weight_name, weighted_layers
from prunery.importers.models.working_copy import copy_of
from prunery_runtime.errors import PruneryError, UnsupportedModelError, name_some, suggestion
from prunery_runtime.graph.graph import Graph

# Set on a layer that the scores do not depend on, such as a side classifier, which no file holds.
_IDLE = "_prunery_idle"


def excluded_layers(model: nn.Module, patterns: Sequence[str]) -> set[str]:
    """A pattern matches a layer's name, its weight's name, or the name of a module around it."""
    names = weighted_layers(model)
    excluded: set[str] = set()
    for pattern in [patterns] if isinstance(patterns, str) else patterns:
        matched = {
            name
            for name, layer in names.items()
            if fnmatchcase(name, pattern)
            or fnmatchcase(f"{name}.{weight_name(layer)}", pattern)
            or fnmatchcase(name, f"{pattern}.*")
        }
        if not matched:
            raise PruneryError(
                f"The pattern {pattern!r} matches no convolution or linear layer. "
                f"The layers are {name_some(names)}.{suggestion(pattern, names)}"
            )
        excluded |= matched
    return excluded


def prunable_weights(model: nn.Module, exclude: Sequence[str] = ()) -> dict[str, Tensor]:
    """Convolution and linear weights by layer name. A tied weight appears once."""
    layers = weighted_layers(model)
    excluded = excluded_layers(model, exclude)
    seen = {id(_stored_weight(layers[name])) for name in excluded}
    weights: dict[str, Tensor] = {}
    for name, layer in layers.items():
        if name in excluded or getattr(layer, _IDLE, False):
            continue
        if (weight := _stored_weight(layer)) is None:
            raise PruneryError(
                f"The weight of {name} is computed by a parametrisation or another pruning tool. "
                "Make it permanent first, with torch's remove_parametrizations, remove_weight_norm "
                f"or prune.remove, or exclude {name!r}."
            )
        if id(weight) not in seen:
            seen.add(id(weight))
            weights[name] = weight
    if not weights:
        raise PruneryError("There is no convolution or linear layer left to prune.")
    return weights


def _stored_weight(layer: nn.Module) -> Tensor | None:
    """The parameter whose zeros are the weight's: under spectral norm, the one that it divides."""
    if parametrize.is_parametrized(layer, "weight"):
        steps = layer.get_submodule("parametrizations.weight")
        spectral = [*map(type, steps.children())] == [parametrizations._SpectralNorm]
        return steps.get_parameter("original") if spectral else None
    masks = hasattr(layer, "weight_mask") and not layer.get_buffer("weight_mask").all()
    weight = getattr(layer, "weight_orig", getattr(layer, weight_name(layer)))
    return weight if isinstance(weight, nn.Parameter) and not masks else None


def count_weights(weights: Iterable[Tensor]) -> tuple[int, int]:
    """How many weights there are, and how many of them are not zero."""
    counts = [(weight.numel(), int(weight.count_nonzero())) for weight in weights]
    return sum(total for total, _ in counts), sum(nonzero for _, nonzero in counts)


def sparsity_of(weights: Iterable[Tensor]) -> float:
    total, nonzero = count_weights(weights)
    return 1 - nonzero / total


def mark_idle_layers(model: nn.Module, graph: Graph, images: Tensor) -> None:
    """Keep layers that no score depends on out of the pruning, and so out of its figures."""
    absent = weighted_layers(model).keys() - {node.name for node in graph.nodes}
    if not absent:
        return
    trial = copy_of(model).eval().requires_grad_()
    trial.zero_grad()
    with torch.enable_grad():
        trial(images[:2].clone()).sum().backward()
    for name in absent:
        if all(each.grad is None for each in trial.get_submodule(name).parameters()):
            setattr(model.get_submodule(name), _IDLE, True)


@torch.no_grad()
def require_lasting_zeros(model: nn.Module, graph: Graph, exclude: Sequence[str]) -> None:
    """Refuse layers that fill their zeros in again as they run, as standardised ones do."""
    computed = {node.name for node in graph.nodes if node.op == "conv" and not node.parameters}
    computed &= prunable_weights(model, exclude).keys()
    if not computed:
        return
    trial, generator = copy_of(model), torch.Generator().manual_seed(0)
    for weight in prunable_weights(trial, exclude).values():
        values = torch.randn(weight.shape, generator=generator)
        weight.copy_(values * (torch.arange(weight.numel()).view(weight.shape) % 2))
    nodes = capture(trial, torch.zeros(1, *graph.input_shape)).nodes
    refilled = {
        node.name: None
        for node in nodes
        if node.name in computed and np.mean(node.tensors["weight"] == 0) < 0.25
    }
    if refilled:
        raise UnsupportedModelError(
            f"The weights of {name_some(refilled)} are standardised or otherwise recomputed as the "
            "model runs, which fills their zeros in again. Exclude those layers, or prune "
            "prunery.compact(model, example), which has the same outputs from plain layers."
        )
