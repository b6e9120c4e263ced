"""Whether zeros in a layer's weight reach the model file."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor, nn

from prunery.importers.capture.capture import capture
from prunery.importers.models.surgery import weighted_layers
from prunery.importers.models.working_copy import copy_of
from prunery.pruning.scope import IDLE, prunable_weights
from prunery_runtime.errors import UnsupportedModelError, name_some
from prunery_runtime.graph.graph import Graph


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
            setattr(model.get_submodule(name), IDLE, True)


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
