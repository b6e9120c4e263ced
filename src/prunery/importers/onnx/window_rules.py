"""Rules for ONNX's pooling and resizing, and the padding that all windows share."""

import math
import operator
from collections.abc import Callable
from functools import partial

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from prunery.importers.onnx.call import Call, Layer, Rule
from prunery.importers.onnx.module import Operation, Stored
from prunery.importers.onnx.movement_rules import picking
from prunery_runtime.graph.functions import resize_matrix

_PLACES = (
    "half_pixel half_pixel_symmetric pytorch_half_pixel align_corners asymmetric "
    "tf_half_pixel_for_nn"
).split()
_ROUNDINGS: dict[str, Callable[[np.ndarray], np.ndarray]] = {
    "round_prefer_floor": lambda x: np.ceil(x - 0.5),
    "round_prefer_ceil": lambda x: np.floor(x + 0.5),
    "floor": np.floor,
    "ceil": np.ceil,
}


def window(call: Call, kernel: list[int]) -> tuple[list[int], list[int], list[int], list[int]]:
    """Stride, dilation, and the padding before and after, for each axis."""
    count = len(kernel)
    stride, dilation = call.take("strides", [1] * count), call.take("dilations", [1] * count)
    pads = call.take("pads", [0] * 2 * count)
    mode = call.choice("auto_pad", "NOTSET", "VALID", "SAME_UPPER", "SAME_LOWER")
    if mode.startswith("SAME"):
        sides = zip(call.shape[2:], call.result[2:], kernel, stride, dilation, strict=True)
        total = [max(0, (new - 1) * s + d * (k - 1) + 1 - old) for old, new, k, s, d in sides]
        less, more = [each // 2 for each in total], [each - each // 2 for each in total]
        pads = less + more if mode == "SAME_UPPER" else more + less
    return stride, dilation, pads[:count], pads[count:]


def padding(before: list[int], after: list[int], fill: float = 0.0) -> Layer:
    widths = [width for ends in zip(before[::-1], after[::-1], strict=True) for width in ends]
    return Layer(Operation(functional.pad, widths, "constant", fill), "images", "_padding")


def _pool(largest: bool, call: Call) -> list[Layer]:
    kernel = call.take("kernel_shape")
    if len(kernel) != 2:
        return _line_pool(largest, call, kernel)
    stride, dilation, before, after = window(call, kernel)
    if any(gap > 1 and side > 1 for gap, side in zip(dilation, kernel, strict=True)):
        call.refuse(f"has dilations={dilation}")
    ceil, counts_padding = bool(call.take("ceil_mode", 0)), bool(call.take("count_include_pad", 0))
    call.pass_over("storage_order")
    if tuple(kernel) == call.shape[2:] and not any(before + after):
        return _global_pool(largest, call)

    def pool(pad: list[int], ceil: bool) -> nn.Module:
        size, step, margin = ((down, across) for down, across in (kernel, stride, pad))
        if largest:
            return nn.MaxPool2d(size, step, margin, ceil_mode=ceil)
        return nn.AvgPool2d(size, step, margin, ceil, counts_padding)

    old, new = call.shape[2:], call.result[2:]
    ones = torch.ones(1, 1, *old)
    if all(2 * pad <= side for pad, side in zip(before, kernel, strict=True)):
        if before == after:
            return [Layer(pool(before, ceil), "images")]
        # TensorFlow's extra row of padding is the overhang of torch's ceil_mode.
        fits = all(k <= side + 2 * p for k, side, p in zip(kernel, old, before, strict=True))
        if fits and not counts_padding and pool(before, True)(ones).shape[2:] == new:
            return [Layer(pool(before, True), "images")]
    # No window starts in the padding at the end, so what the last one does not reach is left off.
    ends = zip(after, old, new, before, kernel, stride, strict=True)
    after = [min(pad, max(0, (n - 1) * s + k - side - p)) for pad, side, n, p, k, s in ends]
    padded = padding(before, after, -math.inf if largest else 0.0)
    layers = [padded, Layer(pool([0, 0], ceil), "images")]
    if largest or counts_padding:
        return layers
    inside = Stored(pool([0, 0], ceil)(padded.module(ones)))
    return [*layers, Layer(Operation(operator.truediv, inside), "images", "_share")]


def _line_pool(largest: bool, call: Call, kernel: list[int]) -> list[Layer]:
    *_, before, after = window(call, kernel)
    if tuple(kernel) != call.shape[2:] or any(before + after):
        call.refuse(f"has a {len(kernel)}-D window")
    call.pass_over("ceil_mode", "count_include_pad")
    return _global_pool(largest, call)


def _global_pool(largest: bool, call: Call) -> list[Layer]:
    if len(call.shape) == 4:
        return [Layer(nn.AdaptiveMaxPool2d(1) if largest else nn.AdaptiveAvgPool2d(1), "images")]
    axes = [call.axis(axis) for axis in range(2, len(call.shape))]
    return [Layer(Operation(torch.amax if largest else torch.mean, axes, True))]


def _resize(call: Call) -> list[Layer]:
    mode, rank = call.choice("mode", "nearest", "linear"), len(call.shape)
    places = call.choice("coordinate_transformation_mode", *_PLACES)
    rounding = _ROUNDINGS[call.choice("nearest_mode", *_ROUNDINGS)]
    call.pass_over("cubic_coeff_a", "extrapolation_value", "exclude_outside")
    old, new = np.array(call.network.shapes[call.computed[0]]), np.array(call.result)
    scales = _scales(call, old, new)
    if call.take("antialias", 0) and mode == "linear" and scales.min() < 1:
        call.refuse("has antialias=1")
    # ONNX Runtime copies an input that keeps its size, whatever the scales.
    sources = {
        axis: _sources(places, old[axis], new[axis], scales[axis])
        for axis in range(rank)
        if scales[axis] != 1 and (old != new).any()
    }
    if mode == "nearest":
        lines = {axis: rounding(x).clip(0, old[axis] - 1) for axis, x in sources.items()}
        return [picking(call.axis(a), line) for a, line in lines.items()] or [Layer(nn.Identity())]
    lines = {axis: x.clip(0, old[axis] - 1) for axis, x in sources.items()}
    for kind in ("bilinear", "bilinear_corners") if rank == 4 and lines.keys() <= {2, 3} else ():
        if all(
            np.allclose(line, resize_matrix(kind, old[a], new[a]) @ np.arange(old[a]), atol=1e-4)
            for a, line in lines.items()
        ):
            return resized(kind, call.result[2:])
    return [_blending(call.axis(a), line) for a, line in lines.items()] or [Layer(nn.Identity())]


def _scales(call: Call, old: np.ndarray, new: np.ndarray) -> np.ndarray:
    scales, axes = new / old, list(call.take("axes", range(len(old))))
    policy = call.choice("keep_aspect_ratio_policy", "stretch", "not_larger", "not_smaller")
    given, sizes = call.take("scales", place=2), call.take("sizes", place=3)
    if given:
        scales[axes] = given
    elif policy != "stretch":
        scales[axes] = (min if policy == "not_larger" else max)(sizes / old[axes])
    return scales


def _sources(places: str, old: int, new: int, scale: float) -> np.ndarray:
    """Where in the input each element of the output lies, in ONNX Runtime's precision."""
    x, by = np.arange(new, dtype=np.float32), np.float32(scale)
    if places == "align_corners":
        return x * np.float32(old - 1) / np.float32(max(new - 1, 1))
    if places == "asymmetric" or (places == "pytorch_half_pixel" and new == 1):
        return x / by
    if places == "half_pixel_symmetric":
        return np.float32(old / 2 * (1 - new / (scale * old))) + (x + 0.5) / by - 0.5
    return (x + 0.5) / by - (0 if places == "tf_half_pixel_for_nn" else 0.5)


def _blending(axis: int, line: np.ndarray) -> Layer:
    """Along one of our axes, the values at these places between the elements."""
    low, high = (Stored(torch.from_numpy(f(line).astype(np.int64))) for f in (np.floor, np.ceil))
    share = Stored(torch.from_numpy(line % 1).float())
    return Layer(Operation(_blended, axis, low, high, share), suffix=f"_axis{axis - 1}")


def _blended(x: Tensor, axis: int, low: Tensor, high: Tensor, share: Tensor) -> Tensor:
    share = share.view(-1, *[1] * (x.ndim - axis - 1))
    return x.index_select(axis, low) * (1 - share) + x.index_select(axis, high) * share


def resized(kind: str, size: tuple[int, ...]) -> list[Layer]:
    """`kind` is one of the graph's."""
    if kind == "avg":
        return [Layer(nn.AdaptiveAvgPool2d((size[0], size[1])), "images")]
    corners = kind == "bilinear_corners"
    return [Layer(nn.Upsample(size, mode="bilinear", align_corners=corners), "images")]


WINDOW_RULES: dict[str, Rule] = {
    "MaxPool": partial(_pool, True),
    "AveragePool": partial(_pool, False),
    "GlobalMaxPool": partial(_global_pool, True),
    "GlobalAveragePool": partial(_global_pool, False),
    "Resize": _resize,
    "prunery.Resize": lambda call: resized(call.take("kind"), call.result[2:]),
}
