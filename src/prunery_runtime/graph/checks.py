"""The limits of a value, and checks of the fields of a node that may come from any file."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from prunery_runtime.graph.tensors import SparseTensor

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


def finite(value: Any, what: str) -> None:
    require(type(value) in (int, float) and abs(value) <= -LOWEST, f"{what} must be finite")


def kind_among(attrs: Fields, known: Iterable[str]) -> str:
    require(attrs["kind"] in tuple(known), "its kind is unknown")
    return str(attrs["kind"])


def floats(tensor: Any, *shape: int | None) -> tuple[int, ...]:
    values = tensor.values if isinstance(tensor, SparseTensor) else tensor
    fits = len(tensor.shape) == len(shape) and min(tensor.shape) > 0
    fits = fits and all(want in (None, n) for want, n in zip(shape, tensor.shape, strict=True))
    require(fits and values.dtype == np.float32, "a tensor has the wrong shape or type")
    require(np.isfinite(values).all(), "it holds a NaN or an infinity")
    return tuple(tensor.shape)


def indices(tensor: np.ndarray, size: int) -> int:
    right = tensor.dtype == np.int32 and tensor.ndim == 1 and len(tensor) > 0
    require(right and tensor.min() >= -1 and tensor.max() < size, "an index is out of range")
    return len(tensor)


def window_size(attrs: Fields, size: Sequence[int], kernel: Any, dilation: Any) -> tuple[int, int]:
    kernel = whole_numbers(kernel, 2, 1, MAX_REACH, "the kernel")
    dilation = whole_numbers(dilation, 2, 1, MAX_REACH, "the dilation")
    stride = whole_numbers(attrs["stride"], 2, 1, MAX_REACH, "the stride")
    padding = whole_numbers(attrs["padding"], 4, 0, MAX_REACH, "the padding")
    height, width = (
        (size[a] + padding[a] + padding[a + 2] - dilation[a] * (kernel[a] - 1) - 1) // stride[a] + 1
        for a in (0, 1)
    )
    return height, width


def groups_of(attrs: Fields, channels: int, name: str = "groups") -> int:
    (groups,) = whole_numbers([attrs[name]], 1, 1, channels, name)
    require(channels % groups == 0, f"its {name} do not divide its channels")
    return groups
