"""Rules for ONNX's convolutions, products and normalisations, which become torch's own layers."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from prunery.importers.onnx.batch_norm import FoldedNorm, RestoredNorm
from prunery.importers.onnx.call import Call, Layer, Rule, aligned
from prunery.importers.onnx.module import Operation
from prunery.importers.onnx.network import MATRICES, OWN_STATISTICS
from prunery.importers.onnx.window_rules import padding, window


def _holding(layer: Any, **tensors: Tensor | None) -> nn.Module:
    for name, value in tensors.items():
        if value is not None:
            value = value.clone(memory_format=torch.contiguous_format)
            is_parameter = name in ("weight", "bias")
            setattr(layer, name, nn.Parameter(value) if is_parameter else value)
    return layer


def _weighted(
    kind: Callable[..., nn.Module], weight: Tensor, bias: Tensor | None, *arguments: Any
) -> nn.Module:
    """On the meta device, so that importing draws no random numbers."""
    layer = kind(*arguments, bias=bias is not None, device="meta")
    return _holding(layer, weight=weight, bias=bias)


def _conv(call: Call) -> list[Layer]:
    weight, groups = call.tensor(1), call.take("group", 1)
    bias = None if call.stored(2) is None else call.tensor(2)
    filters, _, *kernel = weight.shape
    if len(kernel) > 2:
        call.refuse(f"is {len(kernel)}-D")
    call.choice("kernel_shape", kernel)
    stride, dilation, before, after = window(call, kernel)
    layers = [] if before == after else [padding(before, after)]
    sizes = call.shape[1], filters, kernel, stride, 0 if layers else before, dilation, groups
    kind = nn.Conv2d if len(kernel) == 2 else nn.Conv1d
    if not _may_have_lost_its_norm(call):
        return [*layers, Layer(_weighted(kind, weight, bias, *sizes), "images")]
    conv, norm = _weighted(kind, weight, None, *sizes), _holding(RestoredNorm(filters), bias=bias)
    return [*layers, Layer(conv, "images"), Layer(norm, "images", "_norm")]


def _may_have_lost_its_norm(call: Call) -> bool:
    """Not the classifier, a gate on pooled values, or a layer of a net with other norms."""
    nodes, output = call.network.nodes, call.node.outputs[0]
    last = next(node for node in reversed(nodes) if node.op in MATRICES)
    return (
        len(call.result) == 4
        and math.prod(call.result[2:]) > 1
        and call.node is not last
        and not any(node.op in OWN_STATISTICS for node in nodes)
        and not any(node.op == "BatchNormalization" and output in node.inputs for node in nodes)
    )


def _linear(weight: Tensor, bias: Tensor | None) -> Layer:
    return Layer(_weighted(nn.Linear, weight, bias, *weight.shape[::-1]), "rows")


def _gemm(call: Call) -> list[Layer]:
    weight = call.tensor(1) if call.take("transB", 0) else call.tensor(1).T
    weight, beta = weight * call.take("alpha", 1.0), call.take("beta", 1.0)
    bias = None if call.stored(2) is None else torch.atleast_2d(call.tensor(2)) * beta
    if bias is not None and not (bias == bias[:1]).all():
        call.refuse("adds another bias to each row")
    turned = [Layer(Operation(torch.transpose, 1, 2), suffix="_turn")] * call.take("transA", 0)
    return [*turned, _linear(weight, None if bias is None else bias[0].expand(len(weight)))]


def _matmul(call: Call) -> list[Layer]:
    """A third input is the bias that the file adds next."""
    stored = [call.network.stored.get(name) for name in call.node.inputs[:2]]
    if stored[1] is not None and stored[1].ndim == 2:
        return [_linear(call.tensor(1).T, None if call.stored(2) is None else call.tensor(2))]
    ranks = [len(call.shapes[name]) for name in call.computed]
    if min(ranks + [each.ndim for each in stored if each is not None]) < 2:
        call.refuse("multiplies by a vector")
    return [Layer(Operation(_product, call.operand(0, True), call.operand(1, True)))]


def _product(left: Tensor, right: Tensor) -> Tensor:
    return torch.matmul(*aligned(left, right))


def _batch_norm(call: Call) -> list[Layer]:
    if call.take("training_mode", 0) or any(call.node.outputs[1:]):
        call.refuse("is in training mode (call model.eval() before exporting)")
    if not 2 <= len(call.shape) <= 4:
        call.refuse(f"has an input of {len(call.shape)} axes")
    weight, bias, mean, variance = (call.tensor(place) for place in range(1, 5))
    # Keras's momentum suits runs of many more steps. It has no bearing on the answers.
    call.take("momentum")
    eps = call.take("epsilon", 1e-5)
    if not mean.any() and (variance == 1).all():
        # These are no statistics of any images: it is a scale and a shift.
        scale = weight / math.sqrt(1 + eps)
        return [Layer(_holding(FoldedNorm(len(mean)), weight=scale, bias=bias), "images")]
    kind = nn.BatchNorm2d if len(call.shape) == 4 else nn.BatchNorm1d
    statistics = {"running_mean": mean, "running_var": variance}
    return [Layer(_holding(kind(len(mean), eps), weight=weight, bias=bias, **statistics), "images")]


def _layer_norm(call: Call) -> list[Layer]:
    sides = call.shape[call.axis(call.take("axis", -1)) - 1 :]
    call.pass_over("stash_type")
    weight, bias = call.tensor(1, torch.ones(())), call.tensor(2, torch.zeros(()))
    if max(weight.ndim, bias.ndim) > len(sides):
        call.refuse("has a gain for axes that it does not normalise")
    norm = nn.LayerNorm(list(sides), call.take("epsilon", 1e-5))
    _holding(norm, weight=weight.expand(sides), bias=bias.expand(sides))
    return [Layer(norm, "rows" if len(sides) == 1 else "whole")]


def _group_norm(call: Call) -> list[Layer]:
    """Instance norm has a group for each channel. Gains are for each channel or each group."""
    channels = call.shape[1]
    call.pass_over("stash_type")
    norm = nn.GroupNorm(call.take("num_groups", channels), channels, call.take("epsilon", 1e-5))
    weight, bias = (x.repeat_interleave(channels // len(x)) for x in map(call.tensor, (1, 2)))
    return [Layer(_holding(norm, weight=weight, bias=bias), "images")]


def _local_response(call: Call) -> list[Layer]:
    defaults = {"size": None, "alpha": 1e-4, "beta": 0.75, "bias": 1.0}
    return [Layer(nn.LocalResponseNorm(*(call.take(*each) for each in defaults.items())), "images")]


LAYER_RULES: dict[str, Rule] = {
    "Conv": _conv,
    "Gemm": _gemm,
    "MatMul": _matmul,
    "BatchNormalization": _batch_norm,
    "LayerNormalization": _layer_norm,
    **dict.fromkeys(("InstanceNormalization", "GroupNormalization"), _group_norm),
    "LRN": _local_response,
}
