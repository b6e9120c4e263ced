"""Rules for ONNX's activations, arithmetic, reductions and attention."""

import functools
import math
import operator
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from prunery.importers.onnx.call import Call, Layer, Rule, aligned
from prunery.importers.onnx.module import Operation, Stored

_SELU = {"alpha": 1.6732632423543772, "gamma": 1.0507009873554805}


def _activation(function: Callable[..., Tensor], **defaults: float) -> Rule:
    def rule(call: Call) -> list[Layer]:
        operation = Operation(function, *(call.take(*each) for each in defaults.items()))
        return [Layer(operation, call.elementwise_view)]

    return rule


def _hard_sigmoid(x: Tensor, alpha: float, beta: float) -> Tensor:
    usual = math.isclose(alpha, 1 / 6, rel_tol=1e-6) and beta == 0.5
    return functional.hardsigmoid(x) if usual else (x * alpha + beta).clamp(0, 1)


def _selu(x: Tensor, alpha: float, gamma: float) -> Tensor:
    return functional.elu(x, alpha) * gamma


def _swish(x: Tensor, alpha: float) -> Tensor:
    return functional.silu(x) if alpha == 1 else x * (x * alpha).sigmoid()


def _gelu(x: Tensor, approximate: str) -> Tensor:
    return functional.gelu(x, approximate=approximate)


def _clip(call: Call) -> list[Layer]:
    low, high = (None if (end := call.stored(place)) is None else end.item() for place in (1, 2))
    clamp = Operation(torch.clamp, -math.inf if low is None else low, high)
    return [Layer(clamp, call.elementwise_view)]


def _prelu(call: Call) -> list[Layer]:
    slope = call.operand(1, trains=True)
    if slope is ...:
        call.refuse("computes its slope from the image")
    sides = slope.value.shape
    if len(sides) > 2 and sides.numel() == sides[2]:
        flat = Stored(slope.value.flatten(), slope.trains)
        return [Layer(Operation(functional.prelu, flat), "images")]
    return [Layer(Operation(_leaky, slope))]


def _leaky(x: Tensor, slope: Tensor) -> Tensor:
    return x.relu() - (-x).relu() * slope


def _combined(function: Callable[..., Tensor], *operands: Any) -> Tensor:
    values = aligned(*operands)
    if any(isinstance(x, Tensor) and (x.ndim != 5 or x.shape[1] != 1) for x in values):
        return functools.reduce(function, values)
    # With four axes, capture knows a feature map for one however it was put together.
    maps = (x.squeeze(1) if isinstance(x, Tensor) else x for x in values)
    return functools.reduce(function, maps)[:, None]


def _larger(left: Any, right: Any) -> Tensor:
    left, right = (left, right) if isinstance(left, Tensor) else (right, left)
    return left.maximum(right) if isinstance(right, Tensor) else left.clamp(min=right)


def _smaller(left: Any, right: Any) -> Tensor:
    left, right = (left, right) if isinstance(left, Tensor) else (right, left)
    return left.minimum(right) if isinstance(right, Tensor) else left.clamp(max=right)


def _operands(call: Call, trains: bool = False) -> list[Any]:
    """A lone number stays a number, unless it gives the result more axes."""
    operands = [call.operand(place, trains) for place in range(len(call.node.inputs))]
    plain = len(call.result) == len(call.shape)
    return [
        each.value.item()
        if plain and each is not ... and each.value.numel() == 1 and each.value.is_floating_point()
        else each
        for each in operands
    ]


def _combining(function: Callable[..., Tensor], trains: bool = False) -> Rule:
    return lambda call: [Layer(Operation(_combined, function, *_operands(call, trains)))]


def _mean(call: Call) -> list[Layer]:
    share = Operation(operator.truediv, len(call.node.inputs))
    return [*_combining(operator.add)(call), Layer(share, suffix="_share")]


def _where(*operands: Any) -> Tensor:
    return torch.where(*aligned(*operands))


def _reducing(function: Callable[..., Tensor], call: Call) -> list[Layer]:
    axes, keep = call.take("axes", [], place=1), bool(call.take("keepdims", 1))
    if call.take("noop_with_empty_axes", 0) and not axes:
        # Each element is reduced alone.
        return [Layer(Operation(torch.abs) if function is _length else nn.Identity())]
    axes = [call.axis(axis) for axis in axes or range(len(call.shape))]
    return [Layer(Operation(function, axes, keep))]


def _length(x: Tensor, axes: list[int], keep: bool, order: int = 2) -> Tensor:
    return torch.linalg.vector_norm(x, order, axes, keep)


def _unit_length(x: Tensor, axis: int, order: int) -> Tensor:
    return x / _length(x, [axis], True, order).clamp(min=1e-30)


def _lp_normalization(call: Call) -> list[Layer]:
    return [Layer(Operation(_unit_length, call.axis(call.take("axis", -1)), call.take("p", 2)))]


def _softmax(function: Callable[..., Tensor], call: Call) -> list[Layer]:
    """Before opset 13 it runs over its axis and all later ones together."""
    old = call.network.opset < 13
    axis = call.axis(call.take("axis", 1 if old else -1))
    if old and math.prod(call.shape[axis:]) > 1:
        return [Layer(Operation(_over_the_rest, function, axis))]
    return [Layer(Operation(function, axis))]


def _over_the_rest(x: Tensor, function: Callable[..., Tensor], axis: int) -> Tensor:
    return function(x.flatten(axis), axis).view(x.shape)


def _attention(call: Call) -> list[Layer]:
    mask = call.stored(3)
    hides = mask is not None and (~mask if mask.dtype == bool else mask).any()
    if hides or len(call.computed) != 3 or any(call.node.inputs[4:]):
        call.refuse("has a mask, a cache or stored keys")
    for name in ("is_causal", "softcap"):
        call.choice(name, 0)
    for name in ("left_window_size", "right_window_size"):
        call.choice(name, -1)
    call.pass_over("softmax_precision", "qk_matmul_output_mode")
    heads = call.take("q_num_heads", call.shape[1])
    call.choice("kv_num_heads", heads)
    return [Layer(Operation(_attend, heads, call.take("scale")))]


def _attend(query: Tensor, key: Tensor, value: Tensor, heads: int, scale: float | None) -> Tensor:
    parts = [each.flatten(0, 1) for each in (query, key, value)]
    packed = parts[0].ndim == 3
    parts = [x.unflatten(2, (heads, -1)).transpose(1, 2) for x in parts] if packed else parts
    x = functional.scaled_dot_product_attention(parts[0], parts[1], parts[2], scale=scale)
    return (x.transpose(1, 2).flatten(2) if packed else x).unflatten(0, query.shape[:2])


_PLAIN = "Relu Sigmoid Tanh Erf Exp Log Sqrt Reciprocal Abs Neg Sign".split()

# Each element of the result follows from the same element of the inputs.
ELEMENTWISE_RULES: dict[str, Rule] = {
    **{op: _activation(getattr(torch, op.lower())) for op in _PLAIN},
    "Softplus": _activation(functional.softplus),
    "Softsign": _activation(functional.softsign),
    "HardSwish": _activation(functional.hardswish),
    "Mish": _activation(functional.mish),
    "LeakyRelu": _activation(functional.leaky_relu, alpha=0.01),
    "Elu": _activation(functional.elu, alpha=1.0),
    "Celu": _activation(functional.celu, alpha=1.0),
    "Selu": _activation(_selu, **_SELU),
    "Swish": _activation(_swish, alpha=1.0),
    "HardSigmoid": _activation(_hard_sigmoid, alpha=0.2, beta=0.5),
    "Gelu": lambda call: [Layer(Operation(_gelu, call.choice("approximate", "none", "tanh")))],
    "Clip": _clip,
    **dict.fromkeys(("Add", "Sum"), _combining(operator.add, trains=True)),
    "Sub": _combining(operator.sub, trains=True),
    "Mul": _combining(operator.mul, trains=True),
    "Div": _combining(operator.truediv),
    "Pow": _combining(operator.pow),
    "Max": _combining(_larger),
    "Min": _combining(_smaller),
}

ARITHMETIC_RULES: dict[str, Rule] = {
    **ELEMENTWISE_RULES,
    "PRelu": _prelu,
    "Mean": _mean,
    "Greater": _combining(operator.gt),
    "GreaterOrEqual": _combining(operator.ge),
    "Less": _combining(operator.lt),
    "LessOrEqual": _combining(operator.le),
    "IsNaN": _activation(torch.isnan),
    "Where": lambda call: [Layer(Operation(_where, *_operands(call)))],
    "ReduceMean": partial(_reducing, torch.mean),
    "ReduceSum": partial(_reducing, torch.sum),
    "ReduceMax": partial(_reducing, torch.amax),
    "ReduceMin": partial(_reducing, torch.amin),
    "ReduceL2": partial(_reducing, _length),
    "LpNormalization": _lp_normalization,
    "Softmax": partial(_softmax, torch.softmax),
    "LogSoftmax": partial(_softmax, torch.log_softmax),
    "Attention": _attention,
}
