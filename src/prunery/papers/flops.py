"""The soft filter paper's count of work, beside that of a network with whole filters removed."""

from collections.abc import Sequence
from typing import Any

import torch

from prunery.importers.capture.capture import capture
from prunery.importers.models import resnet
from prunery.importers.models.build import build_model
from prunery.runs.settings.run import removed_count
from prunery_runtime.errors import PruneryError, suggestion
from prunery_runtime.graph.graph import Node

_SHAPE = (3, 32, 32)
# The dense model, and the paper's shares of filters kept.
_RATES = (1.0, 0.9, 0.8, 0.7)


def flops_table(archs: Sequence[str] | None) -> list[dict[str, Any]]:
    """For 32x32 images and ten classes. As in the paper, three-stage models count convolutions
    only; four-stage ones add the classifier."""
    archs = archs or [f"resnet{depth}" for depth in resnet.DEPTHS]
    if unknown := [arch for arch in archs if arch not in resnet.NAMES]:
        hint = suggestion(unknown[0], resnet.NAMES)
        raise PruneryError(f"flops knows the built-in ResNets, not {unknown[0]!r}.{hint}")
    rows = []
    for arch in archs:
        model = build_model(arch, 10, _SHAPE)
        layers = [
            node for node in capture(model, torch.zeros(1, *_SHAPE)).nodes if node.op == "conv"
        ]
        layers = layers if hasattr(model, "layer4") else layers[:-1]
        for rate in _RATES:
            paper, true = (
                sum(count(layer, rate) for layer in layers) for count in (_paper_macs, _true_macs)
            )
            rows.append({"arch": arch, "rate": rate, "paper_macs": round(paper), "true_macs": true})
    return rows


def _pruned_sides(layer: Node) -> int:
    """Outputs first, then inputs. The residual stream keeps its width, so a block's first
    convolution reads all of it."""
    if layer.name == "fc" or "downsample" in layer.name:
        return 0
    return 1 if layer.name.endswith("conv1") else 2


def _macs(layer: Node) -> int:
    return int(layer.tensors["weight"].size) * layer.shape[1] * layer.shape[2]


def _paper_macs(layer: Node, rate: float) -> float:
    sides = 2 if layer.name == "layer1.0.conv1" else _pruned_sides(layer)
    return _macs(layer) * rate**sides


def _true_macs(layer: Node, rate: float) -> int:
    macs = _macs(layer)
    for width in layer.tensors["weight"].shape[: _pruned_sides(layer)]:
        macs = macs // width * (width - removed_count(width, 1 - rate))
    return macs
