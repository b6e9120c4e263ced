"""Rules for torch's convolutions, linear layers, normalisations and pooling."""

import math
from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from prunery.importers.capture.attention_rules import first_product
from prunery.importers.capture.recorder import Arguments, Recorder, Rule
from prunery.importers.capture.shadow import IMAGES, Layout, Untraceable, Windowed
from prunery.importers.models.surgery import layer_name
from prunery_runtime.graph.checks import LOWEST
from prunery_runtime.graph.graph import Node


def _pair(values: Sequence[int]) -> list[int]:
    return [values[0], values[-1]]


def _window(call: Arguments, axes: Sequence[int]) -> dict[str, Any]:
    """The attributes of a convolution that runs along these of the rows (0) and columns (1)."""
    stride, padding, dilation = [1, 1], [0] * 4, [1, 1]
    # torch gives one number for each axis, or one for all.
    for place, axis in zip((0, -1), axes, strict=False):
        stride[axis], dilation[axis] = call.stride[place], call.dilation[place]
        if call.padding == "same":
            span = dilation[axis] * (call.weight.shape[2:][place] - 1)
            padding[axis::2] = span // 2, span - span // 2
        elif call.padding != "valid":
            padding[axis::2] = [call.padding[place]] * 2
    groups = getattr(call, "groups", 1)
    return {"stride": stride, "padding": padding, "dilation": dilation, "groups": groups}


def _weighted(
    recorder: Recorder, source: int, call: Arguments, weight: np.ndarray, axes: Sequence[int] = ()
) -> Tensor:
    parameters = recorder.parameters(call.weight, call.bias)
    tensors = {"weight": weight, "bias": recorder.stored(call.bias, np.zeros(len(weight)))}
    name = layer_name(parameters[0]) if parameters else recorder.origin(call.weight)
    return recorder.emit(Node("conv", (source,), _window(call, axes), tensors, name, parameters))


def _conv2d(recorder: Recorder, call: Arguments) -> Tensor:
    if getattr(call, "transposed", False) or call.weight.ndim != 4:
        raise Untraceable("only plain 2-D convolutions are supported")
    weight = recorder.stored(call.weight)
    return _weighted(recorder, recorder.image(call.x), call, weight, (0, 1))


def _conv1d(recorder: Recorder, call: Arguments) -> Tensor:
    length = call.weight.shape[2]
    window = (
        *call.stride,
        *call.dilation,
        length // 2 if call.padding == "same" else call.padding[0],
    )
    if call.weight.numel() != length or window != (1, 1, length // 2):
        return _conv_along_pixels(recorder, call)
    source = recorder.image(call.x[:, 0])
    weight = recorder.stored(call.weight).ravel()
    node = recorder.graph.add(Node("channel_conv", (source,), tensors={"weight": weight}))
    if call.bias is not None:
        node = recorder.graph.affine(node, 1, recorder.stored(call.bias))
    return recorder.shadows.codes(node)


def _conv_along_pixels(recorder: Recorder, call: Arguments) -> Tensor:
    """A 1-D convolution of one row or one column, or a pointwise one of flattened pixels."""
    codes = recorder.shadows.read(call.x)
    layout = recorder.shadows.layout(codes)
    pointwise = call.weight.shape[2] == 1 and call.result.shape[2] == codes.shape[2]
    if math.prod(layout.size) != codes.shape[2] or not (pointwise or 1 in layout.size):
        raise Untraceable(
            "it runs along neither a row nor a column, nor is it one filter of channels"
        )
    axis = int(layout.size[0] == 1)
    weight = np.expand_dims(recorder.stored(call.weight), 3 - axis)
    return _weighted(recorder, recorder.shadows.node(layout.to_image(codes)), call, weight, [axis])


def _channels_last(recorder: Recorder, tensor: Tensor) -> tuple[int, Layout]:
    codes = recorder.shadows.read(tensor)
    if codes.ndim == 2 and len(codes) > IMAGES and len(codes) % IMAGES == 0:
        # One row for each token of each image, as in nn.MultiheadAttention.
        in_turn = recorder.shadows.role(codes[:2, 0])[0] == "batch"
        codes = codes.unflatten(0, (-1, IMAGES) if in_turn else (IMAGES, -1))
    if codes.ndim == 4 and len(codes) != IMAGES:
        raise Windowed
    if codes.ndim == 4:
        layout = Layout(tuple(codes.shape), 0, (3,), (1, 2), (codes.shape[1], codes.shape[2]))
    else:
        layout = recorder.shadows.layout(codes)
    if math.prod(codes.shape[axis] for axis in layout.channels) != codes.shape[-1]:
        raise Untraceable("its last axis is not the channels")
    return recorder.shadows.node(layout.to_image(codes)), layout


def _linear(recorder: Recorder, call: Arguments) -> Tensor:
    weight = recorder.stored(call.weight)[:, :, None, None]
    source, layout = _channels_last(recorder, call.x)
    codes = _weighted(recorder, source, call, weight)
    return layout.from_image(codes, (*layout.shape[:-1], len(weight)))


def _matmul(recorder: Recorder, call: Arguments) -> Tensor:
    if recorder.shadows.follows(call.other) or call.other.ndim != 2:
        return first_product(recorder, call)
    return _linear(recorder, Arguments(x=call.x, weight=call.other.T, bias=None))


def _batch_norm(recorder: Recorder, call: Arguments) -> Tensor:
    if call.training:
        raise Untraceable("it normalises by the statistics of the batch")
    scale = recorder.stored(call.weight, 1) / np.sqrt(recorder.stored(call.running_var) + call.eps)
    shift = recorder.stored(call.bias) - recorder.stored(call.running_mean) * scale
    parameters = recorder.parameters(call.weight, call.bias)
    codes = recorder.shadows.read(call.x)
    if codes.ndim == 3 and (layout := recorder.shadows.layout(codes)).space == (2,):
        source = recorder.shadows.node(layout.to_image(codes))
    else:
        source = recorder.image(call.x)
    node = recorder.graph.affine(source, scale, shift, parameters=parameters)
    return recorder.shadows.codes(node)


def _normalised(recorder: Recorder, source: int, call: Arguments, kind: str, groups: int) -> Tensor:
    node = recorder.graph.add(
        Node("norm", (source,), {"kind": kind, "groups": groups, "eps": call.eps})
    )
    node = recorder.graph.affine(node, recorder.stored(call.weight, 1), recorder.stored(call.bias))
    return recorder.shadows.codes(node)


def _layer_norm(recorder: Recorder, call: Arguments) -> Tensor:
    if len(call.normalized_shape) != 1:
        raise Untraceable("LayerNorm is supported over the channels only")
    if call.x.ndim == 4 and recorder.shadows.are_channels(call.x, 1, 3):
        raise Untraceable("it normalises each head apart")
    source, layout = _channels_last(recorder, call.x)
    return layout.from_image(_normalised(recorder, source, call, "layer", 1))


def _group_norm(recorder: Recorder, call: Arguments) -> Tensor:
    return _normalised(recorder, recorder.image(call.x), call, "group", call.num_groups)


def _instance_norm(recorder: Recorder, call: Arguments) -> Tensor:
    if not call.use_input_stats:
        return _batch_norm(recorder, Arguments(**vars(call), training=False))
    return _normalised(recorder, recorder.image(call.x), call, "group", call.x.shape[1])


def _pool(kind: str, recorder: Recorder, call: Arguments) -> Tensor:
    if max(getattr(call, "dilation", [1])) > 1 or getattr(call, "divisor_override", None):
        raise Untraceable("pooling with a dilation or its own divisor is not supported")
    source = recorder.image(call.x)
    kernel, before = _pair(call.kernel_size), _pair(call.padding)
    stride = _pair(call.stride or kernel)
    # With ceil_mode the last window may hang over the padding; that part never counts.
    sides = zip(call.x.shape[2:], call.result.shape[2:], kernel, stride, before, strict=True)
    over = [max(0, (new - 1) * step + size - old - 2 * pad) for old, new, size, step, pad in sides]
    padding = [*before, before[0] + over[0], before[1] + over[1]]
    if kind == "avg" and call.count_include_pad and any(before):
        if any(over):
            source, padding = _padded(recorder, source, before * 2, 0.0), [0, 0, *over]
        else:
            kind = "avg_padded"
    attrs = {"kind": kind, "kernel": kernel, "stride": stride, "padding": padding}
    return recorder.emit(Node("pool", (source,), attrs))


def _padded(recorder: Recorder, source: int, padding: list[int], fill: float) -> int:
    rows, columns = (
        np.pad(np.arange(size), padding[axis::2], constant_values=-1)
        for axis, size in enumerate(recorder.graph.nodes[source].shape[1:])
    )
    return recorder.shadows.sample(source, rows, columns, fill)


def _constant_pad(recorder: Recorder, call: Arguments) -> Tensor:
    if not call.value:
        return torch.constant_pad_nd(recorder.shadows.read(call.x), call.pad)
    if call.x.ndim != 4 or len(call.pad) != 4 or min(call.pad) < 0:
        raise Untraceable("only rows and columns can be padded with a value other than zero")
    left, right, top, bottom = call.pad
    fill = max(float(call.value), LOWEST)
    node = _padded(recorder, recorder.image(call.x), [top, left, bottom, right], fill)
    return recorder.shadows.codes(node)


def _resize(kind: str, recorder: Recorder, call: Arguments) -> Tensor:
    source, size = recorder.image(call.x), list(call.result.shape[2:])
    if size == list(call.x.shape[2:]):
        return recorder.shadows.codes(source)
    return recorder.emit(Node("resize", (source,), {"kind": kind, "size": size}))


def _bilinear(recorder: Recorder, call: Arguments) -> Tensor:
    scales = getattr(call, "scale_factors", None) or ()
    sizes = zip(scales, call.x.shape[2:], call.result.shape[2:], strict=False)
    if not call.align_corners and any(scale * old != new for scale, old, new in sizes):
        raise Untraceable("its scale factor does not give a whole size")
    return _resize("bilinear_corners" if call.align_corners else "bilinear", recorder, call)


def _antialiased(recorder: Recorder, call: Arguments) -> Tensor:
    """What torchvision's Resize calls. It smooths only where it shrinks."""
    if any(new < old for new, old in zip(call.result.shape, call.x.shape, strict=True)):
        raise Untraceable("it shrinks with antialiasing; pass antialias=False")
    return _bilinear(recorder, call)


LAYER_RULES: dict[str, Rule] = {
    "conv2d": _conv2d,
    "convolution": _conv2d,
    "conv1d": _conv1d,
    "linear": _linear,
    "matmul": _matmul,
    "batch_norm": _batch_norm,
    "layer_norm": _layer_norm,
    "group_norm": _group_norm,
    "instance_norm": _instance_norm,
    "max_pool2d": partial(_pool, "max"),
    "avg_pool2d": partial(_pool, "avg"),
    "constant_pad_nd": _constant_pad,
    "adaptive_avg_pool2d": partial(_resize, "avg"),
    "adaptive_max_pool2d": partial(_resize, "max"),
    "upsample_bilinear2d": _bilinear,
    "_upsample_bilinear2d_aa": _antialiased,
}
