"""Each operation's rule: what makes it valid, and the shape that it gives.

A value is (channels, height, width) for each image. Every node passes through here, whether it
comes from torch or from an untrusted file, so nothing downstream checks again.
"""

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from prunery.graph.functions import ACTIVATIONS, BINARY
from prunery.graph.tensors import SparseTensor

Shape = tuple[int, int, int]
Fields = Mapping[str, Any]

MAX_SIDE = 4096
MAX_CHANNELS = 1 << 21
MAX_ELEMENTS = 1 << 28
MAX_REACH = 256
LOWEST = float(np.finfo(np.float32).min)


class GraphError(ValueError):
    pass


def require(condition: object, fault: str) -> None:
    if not condition:
        raise GraphError(fault)


def whole_numbers(values: Any, count: int, low: int, high: int, what: str) -> tuple[int, ...]:
    right = isinstance(values, list | tuple) and len(values) == count
    right = right and all(type(v) is int and low <= v <= high for v in values)
    require(right, f"{what} must be {count} whole number(s) from {low} to {high}")
    return tuple(values)


def _number(value: Any, what: str) -> None:
    require(type(value) in (int, float) and abs(value) <= -LOWEST, f"{what} must be finite")


def _kind(attrs: Fields, known: Iterable[str]) -> str:
    require(attrs["kind"] in tuple(known), "its kind is unknown")
    return str(attrs["kind"])


def _floats(tensor: Any, *shape: int | None) -> tuple[int, ...]:
    values = tensor.values if isinstance(tensor, SparseTensor) else tensor
    fits = len(tensor.shape) == len(shape) and min(tensor.shape) > 0
    fits = fits and all(want in (None, n) for want, n in zip(shape, tensor.shape, strict=True))
    require(fits and values.dtype == np.float32, "a tensor has the wrong shape or type")
    require(np.isfinite(values).all(), "it holds a NaN or an infinity")
    return tuple(tensor.shape)


def _indices(tensor: np.ndarray, size: int) -> int:
    right = tensor.dtype == np.int32 and tensor.ndim == 1 and len(tensor) > 0
    require(right and tensor.min() >= -1 and tensor.max() < size, "an index is out of range")
    return len(tensor)


def _window(attrs: Fields, size: Sequence[int], kernel: Any, dilation: Any) -> tuple[int, int]:
    kernel = whole_numbers(kernel, 2, 1, MAX_REACH, "the kernel")
    dilation = whole_numbers(dilation, 2, 1, MAX_REACH, "the dilation")
    stride = whole_numbers(attrs["stride"], 2, 1, MAX_REACH, "the stride")
    padding = whole_numbers(attrs["padding"], 4, 0, MAX_REACH, "the padding")
    height, width = (
        (size[a] + padding[a] + padding[a + 2] - dilation[a] * (kernel[a] - 1) - 1) // stride[a] + 1
        for a in (0, 1)
    )
    return height, width


def _groups(attrs: Fields, channels: int) -> int:
    (groups,) = whole_numbers([attrs["groups"]], 1, 1, channels, "groups")
    require(channels % groups == 0, "its groups do not divide its channels")
    return groups


def _input(attrs: Fields, _tensors: Fields) -> Sequence[int]:
    return whole_numbers(attrs["shape"], 3, 1, MAX_CHANNELS, "the shape")


def _constant(_attrs: Fields, tensors: Fields) -> Sequence[int]:
    return _floats(tensors["value"], None, None, None)


def _conv(attrs: Fields, tensors: Fields, x: Shape) -> Sequence[int]:
    """Padding is top, left, bottom, right. A linear layer is a 1x1 convolution."""
    groups = _groups(attrs, x[0])
    outputs, _, *kernel = _floats(tensors["weight"], None, x[0] // groups, None, None)
    _groups(attrs, outputs)
    _floats(tensors["bias"], outputs)
    return outputs, *_window(attrs, x[1:], kernel, attrs["dilation"])


def _affine(_attrs: Fields, tensors: Fields, x: Shape) -> Shape:
    _floats(tensors["scale"], x[0])
    _floats(tensors["shift"], x[0])
    return x


def _activation(attrs: Fields, _tensors: Fields, x: Shape) -> Shape:
    count, _ = ACTIVATIONS[_kind(attrs, ACTIVATIONS)]
    parameters = attrs["parameters"]
    require(isinstance(parameters, list | tuple) and len(parameters) == count, "bad parameters")
    for parameter in parameters:
        _number(parameter, "a parameter")
    return x


def _binary(attrs: Fields, _tensors: Fields, a: Shape, b: Shape) -> Shape:
    """An operand of one pixel serves every pixel of the other."""
    _kind(attrs, BINARY)
    require(a[0] == b[0] and (a == b or (1, 1) in (a[1:], b[1:])), "its operands differ in shape")
    return max(a, b)


def _pool(attrs: Fields, _tensors: Fields, x: Shape) -> Sequence[int]:
    """`max` and `avg` ignore padding; `avg_padded` counts it as zeros."""
    _kind(attrs, ("max", "avg", "avg_padded"))
    size = _window(attrs, x[1:], attrs["kernel"], (1, 1))
    inside = all(pad < attrs["kernel"][side % 2] for side, pad in enumerate(attrs["padding"]))
    require(inside, "a window lies wholly in the padding")
    return x[0], *size


def _resize(attrs: Fields, _tensors: Fields, x: Shape) -> Sequence[int]:
    """`avg` and `max` are adaptive pooling."""
    _kind(attrs, ("avg", "max", "bilinear", "bilinear_corners"))
    return x[0], *whole_numbers(attrs["size"], 2, 1, MAX_SIDE, "the size")


def _gather(_attrs: Fields, tensors: Fields, first: Shape, *others: Shape) -> Sequence[int]:
    """Channels of the concatenated inputs, by index; -1 is a channel of zeros."""
    require(all(other[1:] == first[1:] for other in others), "its inputs differ in size")
    return _indices(tensors["index"], first[0] + sum(other[0] for other in others)), *first[1:]


def _sample(attrs: Fields, tensors: Fields, x: Shape) -> Shape:
    """Rows and columns by index; -1 gives `fill`."""
    _number(attrs["fill"], "the fill")
    return x[0], _indices(tensors["rows"], x[1]), _indices(tensors["columns"], x[2])


def _flatten(_attrs: Fields, _tensors: Fields, x: Shape) -> Shape:
    return math.prod(x), 1, 1


def _norm(attrs: Fields, _tensors: Fields, x: Shape) -> Shape:
    """Standardise the channels of each pixel (`layer`), or each group over all pixels."""
    kind, groups = _kind(attrs, ("layer", "group")), _groups(attrs, x[0])
    require(kind == "group" or groups == 1, "a layer norm has one group")
    _number(attrs["eps"], "eps")
    return x


def _softmax(attrs: Fields, _tensors: Fields, x: Shape) -> Shape:
    """Within each group of neighbouring channels."""
    _kind(attrs, ("plain", "log"))
    _groups(attrs, x[0])
    return x


def _channel_conv(_attrs: Fields, tensors: Fields, x: Shape) -> Shape:
    """One zero-padded 1-D filter run along the channels of a single pixel."""
    (length,) = _floats(tensors["weight"], None)
    require(length % 2 and length <= MAX_REACH and x[1:] == (1, 1), "its filter does not fit")
    return x


RULES: dict[str, Callable[..., Sequence[int]]] = {
    rule.__name__[1:]: rule
    for rule in (
        *(_input, _constant, _conv, _affine, _activation, _binary, _pool, _resize),
        *(_gather, _sample, _flatten, _norm, _softmax, _channel_conv),
    )
}
_FIELDS = {
    "input": "shape",
    "constant": "value",
    "conv": "stride padding dilation groups weight bias",
    "affine": "scale shift",
    "activation": "kind parameters",
    "binary": "kind",
    "pool": "kind kernel stride padding",
    "resize": "kind size",
    "gather": "index",
    "sample": "fill rows columns",
    "flatten": "",
    "norm": "kind groups eps",
    "softmax": "kind groups",
    "channel_conv": "weight",
}
# Each output channel of these reads only the same channel of its inputs.
CHANNELWISE = frozenset({"affine", "activation", "binary", "pool", "resize", "sample"})


def output_shape(op: str, attrs: Fields, tensors: Fields, inputs: Sequence[Shape]) -> Shape:
    require(op in RULES, "the operation is unknown")
    try:
        channels, height, width = RULES[op](attrs, tensors, *inputs)
        require(sorted([*attrs, *tensors]) == sorted(_FIELDS[op].split()), "it has unknown fields")
    except KeyError as error:
        raise GraphError(f"it lacks {error}") from None
    except TypeError:
        raise GraphError("it has the wrong number or kind of inputs") from None
    whole_numbers([channels], 1, 1, MAX_CHANNELS, "the channels")
    whole_numbers([height, width], 2, 1, MAX_SIDE, "the height and width")
    require(channels * height * width <= MAX_ELEMENTS, f"it has over {MAX_ELEMENTS:,} values")
    return channels, height, width
