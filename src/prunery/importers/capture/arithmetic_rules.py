"""Rules for torch's activations, arithmetic and reductions, on tensors of any arrangement."""

import math
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from prunery.importers.capture.recorder import Arguments, Recorder, Rule
from prunery.importers.capture.shadow import IMAGES, Layout, Untraceable
from prunery_runtime.graph.checks import LOWEST
from prunery_runtime.graph.graph import Graph, Node


def _elementwise(build: Callable[[Graph, int, Arguments], int]) -> Rule:
    def rule(recorder: Recorder, call: Arguments) -> Tensor:
        shadows = recorder.shadows
        codes = shadows.read(call.x)
        layout = shadows.layout(codes)
        node = build(recorder.graph, shadows.node(layout.to_image(codes)), call)
        return layout.from_image(shadows.codes(node))

    return rule


def _activation(kind: str, *arguments: str) -> Rule:
    return _elementwise(lambda g, x, c: g.activation(x, kind, *(vars(c)[a] for a in arguments)))


def _clip(graph: Graph, source: int, call: Arguments) -> int:
    low, high = (vars(call).get(end, vars(call).get(f"{end}_val")) for end in ("min", "max"))
    if isinstance(low, Tensor) or isinstance(high, Tensor):
        raise Untraceable("its bounds are tensors")
    low = LOWEST if low is None else max(low, LOWEST)
    return graph.activation(source, "clip", low, -LOWEST if high is None else min(high, -LOWEST))


def _elu(graph: Graph, source: int, call: Arguments) -> int:
    if call.input_scale != 1:
        raise Untraceable("it scales its input")
    node = graph.activation(source, "elu", call.alpha)
    return node if call.scale == 1 else graph.affine(node, call.scale, 0)


def _power(recorder: Recorder, call: Arguments) -> Tensor:
    if isinstance(call.exponent, Tensor) or call.exponent != 0.5:
        raise Untraceable("it is no square root")
    return _activation("sqrt")(recorder, call)


def _prelu(recorder: Recorder, call: Arguments) -> Tensor:
    graph, slope = recorder.graph, recorder.stored(call.weight)
    source = recorder.image(call.x)
    positive = graph.affine(graph.activation(source, "relu"), 1 - slope, 0)
    return recorder.shadows.codes(graph.binary("add", positive, graph.affine(source, slope, 0)))


def _binary(kind: str, recorder: Recorder, call: Arguments, *, swap: bool = False) -> Tensor:
    if getattr(call, "rounding_mode", None):
        raise Untraceable("rounding_mode is not supported")
    shadows, graph = recorder.shadows, recorder.graph
    if shadows.holds_heads(call.x) and not torch.as_tensor(call.other).ndim:
        apart = call.x.unflatten(0, (IMAGES, -1))
        call = Arguments(**{**vars(call), "x": apart, "result": apart})
    operands = (call.other, call.x) if swap else (call.x, call.other)
    computed = [shadows.read(each) for each in operands if shadows.follows(each)]
    layout = replace(shadows.layout(*computed), shape=tuple(call.result.shape))
    left, right = (_operand(recorder, layout, each) for each in operands)
    if (alpha := getattr(call, "alpha", 1)) != 1:
        right = graph.affine(right, alpha, 0) if isinstance(right, int) else right * alpha
    if isinstance(left, int) and isinstance(right, int):
        node = graph.binary(kind, left, right)
    elif isinstance(left, int):
        node = _with_stored(graph, kind, left, right, stored_first=False)
    else:
        node = _with_stored(graph, kind, right, left, stored_first=True)
    return layout.from_image(shadows.codes(node).expand(IMAGES, -1, *layout.size))


def _operand(recorder: Recorder, layout: Layout, operand: Any) -> Any:
    """A node, or a stored CHW array. Either has one pixel if all its pixels are the same."""
    follows = recorder.shadows.follows(operand)
    tensor = recorder.shadows.read(operand) if follows else torch.as_tensor(operand).cpu().float()
    image = layout.to_image(tensor.detach())
    if torch.equal(image, image[:, :, :1, :1].expand_as(image)):
        image = image[:, :, :1, :1]
    if follows:
        return recorder.shadows.node(image)
    if not torch.equal(image[0], image[1]):
        raise Untraceable("it treats the images of a batch differently")
    return recorder.stored(image[0])


def _with_stored(graph: Graph, kind: str, node: int, stored: np.ndarray, stored_first: bool) -> int:
    if stored.shape[1:] == (1, 1) and kind != "max" and not (kind == "div" and stored_first):
        values = stored.ravel()
        if kind in ("mul", "div"):
            return graph.affine(node, values if kind == "mul" else 1 / values, 0)
        if kind == "sub" and stored_first:
            return graph.affine(node, -1, values)
        return graph.affine(node, 1, -values if kind == "sub" else values)
    constant = graph.constant(stored)
    left, right = (constant, node) if stored_first else (node, constant)
    return graph.binary(kind, left, right)


def _reduce(kind: str, recorder: Recorder, call: Arguments) -> Tensor:
    shadows, graph = recorder.shadows, recorder.graph
    codes = shadows.read(call.x)
    layout = shadows.layout(codes)
    dims = getattr(call, "dim", None)
    axes = {axis % codes.ndim for axis in ([dims] if isinstance(dims, int) else dims or ())}
    if not axes or layout.batch in axes:
        raise Untraceable("it mixes the images of a batch")
    across = [axis for axis in layout.channels if axis in axes]
    layout = replace(layout, channels=(*across, *(a for a in layout.channels if a not in axes)))
    node = shadows.node(layout.to_image(codes))
    height, width = layout.size
    if len(layout.space) == 2:
        size = [1 if axis in axes else layout.shape[axis] for axis in layout.space]
    else:
        size = [1, 1] if axes & set(layout.space) else [height, width]
    if size != [height, width]:
        node = graph.add(
            Node("resize", (node,), {"kind": "max" if kind == "max" else "avg", "size": size})
        )
    count = math.prod(layout.shape[axis] for axis in across)
    node = _combine_channels(graph, node, count, "max" if kind == "max" else "add")
    factor = {"mean": 1 / count, "sum": height * width / math.prod(size), "max": 1}[kind]
    node = node if factor == 1 else graph.affine(node, factor, 0)
    shape = tuple(1 if axis in axes else length for axis, length in enumerate(layout.shape))
    return layout.from_image(shadows.codes(node), shape)


def _combine_channels(graph: Graph, node: int, count: int, kind: str) -> int:
    """Combine `count` equal runs of channels into one, halving their number each time."""
    run = graph.nodes[node].shape[0] // count
    while count > 1:
        half = count // 2 * run
        halves = (graph.gather([node], start + np.arange(half)) for start in (0, half))
        combined = graph.binary(kind, *halves)
        odd_one = 3 * half + np.arange(count % 2 * run)
        node = graph.gather([combined, node], np.concatenate([np.arange(half), odd_one]))
        count -= count // 2
    return node


def _max(recorder: Recorder, call: Arguments) -> Tensor:
    rule = _binary if hasattr(call, "other") else _reduce
    return rule("max", recorder, call)


def _softmax(kind: str, recorder: Recorder, call: Arguments) -> Tensor:
    codes = recorder.shadows.read(call.x)
    axis = call.dim % codes.ndim
    layout = recorder.shadows.layout(codes)
    if axis not in layout.channels:
        raise Untraceable("a softmax is supported over channels only")
    layout = replace(layout, channels=(*(a for a in layout.channels if a != axis), axis))
    image = layout.to_image(codes)
    attrs = {"kind": kind, "groups": image.shape[1] // codes.shape[axis]}
    return layout.from_image(recorder.emit(Node("softmax", (recorder.shadows.node(image),), attrs)))


_PLAIN = "relu sigmoid silu hardsigmoid hardswish tanh mish exp log sqrt reciprocal abs".split()

ARITHMETIC_RULES: dict[str, Rule] = {
    **{kind: _activation(kind) for kind in _PLAIN},
    **dict.fromkeys(("hardtanh", "clamp", "clamp_min", "clamp_max"), _elementwise(_clip)),
    **{kind: partial(_binary, kind) for kind in ("add", "sub", "mul", "div")},
    "leaky_relu": _activation("leaky_relu", "negative_slope"),
    "gelu": _elementwise(
        lambda g, x, c: g.activation(x, "gelu_tanh" if c.approximate == "tanh" else "gelu")
    ),
    "rsqrt": _elementwise(lambda g, x, _: g.activation(g.activation(x, "sqrt"), "reciprocal")),
    "neg": _elementwise(lambda g, x, _: g.affine(x, -1, 0)),
    "elu": _elementwise(_elu),
    "pow": _power,
    "prelu": _prelu,
    "rsub": partial(_binary, "sub", swap=True),
    "maximum": partial(_binary, "max"),
    "max": _max,
    "amax": partial(_reduce, "max"),
    "mean": partial(_reduce, "mean"),
    "sum": partial(_reduce, "sum"),
    "softmax": partial(_softmax, "plain"),
    "log_softmax": partial(_softmax, "log"),
}
