"""What operations compute, in NumPy: for folding constants, and for back ends that lack one."""

import math
from collections.abc import Callable

import numpy as np

Function = Callable[..., np.ndarray]


def _sigmoid(x: np.ndarray) -> np.ndarray:
    return (1 + np.tanh(x / 2)) / 2


# Each activation, with how many parameters it takes after its input.
ACTIVATIONS: dict[str, tuple[int, Function]] = {
    "relu": (0, lambda x: np.maximum(x, 0)),
    "clip": (2, np.clip),
    "leaky_relu": (1, lambda x, slope: np.where(x > 0, x, x * slope)),
    "elu": (1, lambda x, alpha: np.where(x > 0, x, alpha * np.expm1(x))),
    "sigmoid": (0, _sigmoid),
    "silu": (0, lambda x: x * _sigmoid(x)),
    "hardsigmoid": (0, lambda x: np.clip(x / 6 + 0.5, 0, 1)),
    "hardswish": (0, lambda x: x * np.clip(x / 6 + 0.5, 0, 1)),
    "gelu": (0, lambda x: x * (1 + np.vectorize(math.erf)(x / math.sqrt(2))) / 2),
    "gelu_tanh": (0, lambda x: x * _sigmoid(math.sqrt(8 / math.pi) * (x + 0.044715 * x**3))),
    "tanh": (0, np.tanh),
    "mish": (0, lambda x: x * np.tanh(np.logaddexp(0, x))),
    "exp": (0, np.exp),
    "log": (0, np.log),
    "sqrt": (0, np.sqrt),
    "reciprocal": (0, lambda x: 1 / x),
    "abs": (0, np.abs),
}

BINARY: dict[str, Function] = {
    "add": np.add,
    "sub": np.subtract,
    "mul": np.multiply,
    "div": np.divide,
    "max": np.maximum,
}


def resize_matrix(kind: str, old: int, new: int) -> np.ndarray:
    """Row i holds the weights with which output i reads the `old` inputs, as torch does."""
    outputs, inputs = np.arange(new)[:, None], np.arange(old)
    if kind in ("avg", "max"):
        inside = (inputs >= outputs * old // new) & (inputs < -(-(outputs + 1) * old // new))
        return (inside / inside.sum(1, keepdims=True)).astype(np.float32)
    if kind == "bilinear":
        centres = np.clip((outputs + 0.5) * old / new - 0.5, 0, old - 1)
    else:
        centres = outputs * (old - 1) / max(new - 1, 1)
    return np.maximum(0, 1 - np.abs(centres - inputs)).astype(np.float32)
