"""The soft filter paper's count of work, beside that of the network really delivered."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import nn

from prunery.convert.capture import capture
from prunery.errors import PruneryError, suggestion
from prunery.graph.graph import Graph
from prunery.graph.shrink import shrink
from prunery.models import resnet
from prunery.models.build import build_model
from prunery.pruning import SoftFilterPruner
from prunery.pruning.filters import convolution_filters

_SHAPE = (3, 32, 32)


def flops_table(archs: Sequence[str], rates: Sequence[float]) -> list[dict[str, Any]]:
    """For 32x32 images and ten classes. As in the paper, three-stage models count convolutions
    only; four-stage ones add the classifier."""
    rows = []
    for arch in archs:
        if arch not in resnet.NAMES:
            raise PruneryError(
                f"flops knows the built-in ResNets, not {arch!r}.{suggestion(arch, resnet.NAMES)}"
            )
        with torch.random.fork_rng([]):
            torch.manual_seed(0)
            model, example = build_model(arch, 10, _SHAPE), torch.zeros(1, *_SHAPE)
        dense = capture(model, example)
        filters = convolution_filters(model, example, shortcuts=False)
        with_classifier = hasattr(model, "layer4")
        # Each rate's weakest filters include those of the rate above, so one model serves.
        for rate in sorted({1.0, *rates}, reverse=True):
            graph = dense if rate == 1 else _pruned(model, example, filters, rate)
            true = sum(_layer_macs(graph, with_classifier).values())
            paper = sum(
                m * rate ** _exponent(n) for n, m in _layer_macs(dense, with_classifier).items()
            )
            rows.append({"arch": arch, "rate": rate, "paper_macs": round(paper), "true_macs": true})
    return rows


def _pruned(
    model: nn.Module, example: torch.Tensor, filters: dict[str, list[str]], rate: float
) -> Graph:
    SoftFilterPruner(model, filters, rate=rate, epochs=1, fixed_from=0).end_epoch(0)
    return shrink(capture(model, example))


def _layer_macs(graph: Graph, with_classifier: bool) -> dict[str, int]:
    return {
        node.name: node.tensors["weight"].size * node.shape[1] * node.shape[2]
        for node in graph.nodes
        if node.op == "conv" and (with_classifier or node.name != "fc")
    }


def _exponent(layer: str) -> int:
    """How many of a layer's two sides the paper takes to be pruned."""
    if layer == "fc" or "downsample" in layer:
        return 0
    return 1 if layer.endswith("conv1") and layer != "layer1.0.conv1" else 2
