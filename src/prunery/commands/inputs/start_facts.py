"""Reading from a model what its defaults depend on."""

import torch
from torch import nn

from prunery.importers.models.surgery import weighted_layers
from prunery.pruning.criteria import is_depthwise
from prunery.runs.settings.run import Start
from prunery_runtime.graph.graph import Graph

_SMALL_LAYER = 0.05
_NORMS = nn.BatchNorm1d | nn.BatchNorm2d | nn.LayerNorm | nn.GroupNorm
# Training gives weights heavy tails. Drawn ones have a kurtosis of 3 at most.
_LEARNT_KURTOSIS, _ENOUGH_WEIGHTS = 3.5, 4096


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
