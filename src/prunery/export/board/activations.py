"""Activations in integers. All but ReLU and its leaky kin read their input on a fixed scale."""

import numpy as np

from prunery.export.board.steps import Activation, Function, UnfitError
from prunery_runtime.graph.functions import ACTIVATIONS
from prunery_runtime.graph.graph import Node

# Curves and clips span -8 to 8. A value is shifted left to that scale, by at most 14 bits.
_SCALE, _MOST_WIDENED = 3, 14
_CURVE_POINTS = 129
_GATED = ("silu", "gelu", "gelu_tanh", "mish")
_BOUNDED = ("sigmoid", "hardsigmoid", "tanh")


def activation_of(node: Node) -> Activation:
    kind, parameters = node.attrs["kind"], node.attrs["parameters"]
    if kind == "relu":
        return Activation(Function.RELU)
    if kind == "hardswish":
        return Activation(Function.HARDSWISH)
    if kind == "clip" and max(map(abs, parameters)) < 2**_SCALE:
        low, high = _fraction(np.array(parameters) / 2**_SCALE).tolist()
        return Activation(Function.CLIP, low, high)
    if kind == "leaky_relu" and abs(parameters[0]) <= 1:
        return Activation(Function.LEAKY, int(_fraction(np.array(parameters))[0]))
    if kind not in _GATED + _BOUNDED:
        raise UnfitError(f"the function {kind}{tuple(parameters) or ''}")
    # Off zero by a hair, since a gate is the function over its input.
    x = np.linspace(-1, 1, _CURVE_POINTS) * 2**_SCALE + 1e-9
    curve = ACTIVATIONS[kind][1](x) / (x if kind in _GATED else 1)
    # The ends stand for all that lies beyond them.
    curve[[0, -1]] = np.rint(curve[[0, -1]])
    function = Function.GATED if kind in _GATED else Function.CURVE
    return Activation(function, curve=_fraction(curve).tobytes())


def exponents_before(activation: Activation, exponents: np.ndarray) -> np.ndarray:
    """Those at which it can read values that lie within `exponents`."""
    if not _has_a_scale(activation):
        return exponents
    if exponents.max() > _SCALE + _MOST_WIDENED:
        raise UnfitError(f"values of up to 2^{exponents.max()} before an activation")
    return np.maximum(exponents, _SCALE)


def exponents_after(activation: Activation, before: np.ndarray) -> np.ndarray:
    return 0 * before if activation.function == Function.CURVE else before


def widening(activation: Activation, before: np.ndarray) -> np.ndarray:
    return (before - _SCALE) * _has_a_scale(activation)


def _has_a_scale(activation: Activation) -> bool:
    return activation.function not in (Function.NONE, Function.RELU, Function.LEAKY)


def _fraction(values: np.ndarray) -> np.ndarray:
    return np.rint(values * 2**15).clip(-32768, 32767).astype("<i2")
