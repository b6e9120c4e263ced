"""From each of the graph's operations to the engine's few kinds of step."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from prunery_runtime.engine.lowering.emitter import Emitter, Planes, Value
from prunery_runtime.engine.lowering.geometry import FLOAT32, Geometry
from prunery_runtime.engine.lowering.integers import (
    choose_numbers,
    fused_activations,
    is_mean,
    is_sum,
    summed_apart,
    with_scales,
)
from prunery_runtime.engine.lowering.simplify import simplify
from prunery_runtime.engine.lowering.steps import (
    ZERO,
    Attention,
    Input,
    Lowered,
    Mean,
    Regrid,
    Resample,
    Sums,
)
from prunery_runtime.engine.lowering.windows import lower_conv, lower_pool
from prunery_runtime.engine.target import LINE
from prunery_runtime.graph.functions import resize_matrix
from prunery_runtime.graph.graph import Graph, Node
from prunery_runtime.graph.ranges import Ranges


def lower(graph: Graph, ranges: Ranges | None = None) -> Lowered:
    e, uses, fused = Emitter(graph), graph.uses(), fused_activations(graph)
    numbers = choose_numbers(graph, ranges, fused)
    values: list[Value] = []
    wanted = []
    e.apart = summed_apart(graph, ranges.exponents) - ranges.in_float32 if ranges else set()
    for number, node in enumerate(graph.nodes):
        e.name = node.name or node.attrs.get("kind", node.op)
        e.geometry = e.geometries[node.shape[1:]].of(numbers[number])
        e.exponents = ranges.exponents.get(number) if ranges else None
        e.takes_bytes, e.fused = bool(ranges and number in ranges.byte_inputs), number in fused
        value = LOWERINGS[node.op](e, node, *(values[source] for source in node.inputs))
        values.append(value if uses[number] == 1 and number not in e.apart else e.planes(value))
        if isinstance(value, Planes) and e.exponents is not None:
            wanted.append((value.ids, e.exponents))
        if ranges and not number:
            poison = _nan_or_zero(e, e.planes(value))
    result, e.name, e.exponents = e.planes(values[-1]), "output", None
    if ranges:
        result = e.elementwise("add", result, poison.take(0 * result.ids), number=FLOAT32)
    _copied(e, result, _packed(result.geometry))
    lowered = simplify(e.lowered)
    return with_scales(lowered, wanted, e.spend) if ranges else lowered


def _nan_or_zero(e: Emitter, image: Planes) -> Planes:
    """Integers have no NaN, so one in the image reaches the output by a route of its own."""
    means, each = e.moved(Mean, image, e.geometries[1, 1], 0), np.arange(len(image.ids))
    return e.planes(e.mix(means, 1, 0 * each, each, 0))


def _packed(geometry: Geometry) -> Geometry:
    return Geometry(geometry.height, geometry.width, geometry.width, packed=True)


def _copied(e: Emitter, x: Planes, geometry: Geometry) -> Planes:
    return e.sampled(x, geometry, np.arange(geometry.height), np.arange(geometry.width))


def _input(e: Emitter, node: Node) -> Value:
    given = e.emit(Input("input", _packed(e.geometry), np.arange(node.shape[0])))
    geometry = e.geometry
    if geometry.pitch == geometry.width and not geometry.margin and not geometry.extent % LINE:
        return replace(given, geometry=geometry)
    return _copied(e, given, geometry)


def _activation(e: Emitter, node: Node, x: Value) -> Value:
    kind, parameters = node.attrs["kind"], node.attrs["parameters"]
    if e.fused:
        return e.planes(replace(e.open_sums(x), function=kind))
    if kind not in ("relu", "clip"):
        return e.elementwise(kind, e.planes(x), parameters=parameters)
    low, high = parameters or (0.0, np.inf)
    return e.planes(replace(e.open_sums(x), low=low, high=high))


def _binary(e: Emitter, node: Node, left: Value, right: Value) -> Value:
    if is_sum(e.graph, node):
        if node.inputs[0] in e.apart:
            # Of two finished planes, the first is the residual, and keeps its scale.
            left, right = right, left
        return e.added(*(e.converted(each, e.geometry.number) for each in (left, right)))
    return e.elementwise(node.attrs["kind"], e.planes(left), e.planes(right))


def _resize(e: Emitter, node: Node, value: Value) -> Value:
    if is_mean(node):
        return e.moved(Mean, e.planes(value), e.geometry, 0)
    x, kind = e.planes(value), node.attrs["kind"]
    rows = resize_matrix(kind, x.geometry.height, node.shape[1])
    columns = resize_matrix(kind, x.geometry.width, node.shape[2])
    return e.resampled(x, e.geometry, rows, columns, kind == "max")


def _gather(e: Emitter, node: Node, *values: Value) -> Value:
    index = node.tensors["index"]
    distinct = np.bincount(index[index >= 0], minlength=1).max() <= 1
    if len(values) == 1 and isinstance(values[0], Sums) and distinct:
        return values[0].select(index)
    parts = [e.planes_of(value) for value in values]
    e.spend(sum(len(part.ids) for part in parts))
    ids = np.concatenate([*(part.ids for part in parts), [ZERO]])[index]
    return Planes(ids, e.geometry, all(part.non_negative for part in parts))


def _sample(e: Emitter, node: Node, x: Value) -> Value:
    rows, columns = node.tensors["rows"], node.tensors["columns"]
    return e.sampled(e.planes_of(x), e.geometry, rows, columns, node.attrs["fill"])


def _flatten(e: Emitter, _node: Node, value: Value) -> Value:
    x, one = e.planes(value), np.ones((1, 1))
    pixels = x.geometry.positions()
    each = x.take(np.arange(len(x.ids)).repeat(len(pixels)))
    return e.moved(Resample, each, e.geometry, np.tile(pixels, len(x.ids)), one, one)


def _channel_conv(e: Emitter, node: Node, value: Value) -> Value:
    weight, count = node.tensors["weight"], node.shape[0]
    e.spend(count * len(weight))
    rows, taps = np.divmod(np.arange(count * len(weight)), len(weight))
    columns = rows + taps - len(weight) // 2
    inside = (columns >= 0) & (columns < count)
    return e.mix(e.planes(value), count, rows[inside], columns[inside], weight[taps[inside]])


def _norm(e: Emitter, node: Node, value: Value) -> Value:
    each, group = _channel_groups(node)
    groups, apply = node.attrs["groups"], partial(e.elementwise, number=FLOAT32)

    def mean(x: Planes, plus: Any = 0.0) -> Planes:
        x = e.moved(Mean, x, e.geometries[1, 1], 0) if node.attrs["kind"] == "group" else x
        sums = e.mix(x, groups, group, each, groups / len(each))
        return e.planes(replace(sums, bias=sums.bias + np.float32(plus)))

    x = e.planes_of(value, FLOAT32)
    centred = apply("sub", x, mean(x).take(group))
    variance = mean(apply("mul", centred, centred), node.attrs["eps"])
    return e.elementwise("mul", centred, apply("reciprocal", apply("sqrt", variance)).take(group))


def _softmax(e: Emitter, node: Node, value: Value) -> Value:
    each, group = _channel_groups(node)
    groups, apply = node.attrs["groups"], partial(e.elementwise, number=FLOAT32)
    largest = x = e.planes(value)
    while len(largest.ids) > groups:
        by_group = np.arange(len(largest.ids)).reshape(groups, -1)
        half = (by_group.shape[1] + 1) // 2
        ends = by_group[:, :half].ravel(), by_group[:, -half:].ravel()
        largest = apply("max", *(largest.take(end) for end in ends))
    shifted = apply("sub", x, largest.take(group))
    powers = apply("exp", shifted)
    total = e.planes(e.mix(powers, groups, group, each, 1))
    if node.attrs["kind"] == "log":
        return e.elementwise("sub", shifted, apply("log", total).take(group))
    return e.elementwise("div", powers, total.take(group))


def _regridded(e: Emitter, x: Planes, geometry: Geometry) -> Planes:
    return x if x.geometry == geometry else e.moved(Regrid, x, geometry, 0)


def _attention(e: Emitter, node: Node, *values: Value) -> Value:
    _, height, width = node.shape
    line = e.geometry if height == 1 else Geometry(1, height * width, height * width)
    query, key, value = (_regridded(e, e.planes_of(each), line).ids for each in values)
    step = Attention(
        e.name, line, value, query, key, value, node.attrs["heads"], node.attrs["scale"]
    )
    return _regridded(e, e.emit(step), e.geometry)


def _channel_groups(node: Node) -> tuple[np.ndarray, np.ndarray]:
    each = np.arange(node.shape[0])
    return each, each // (len(each) // node.attrs["groups"])


LOWERINGS: dict[str, Callable[..., Value]] = {
    "input": _input,
    "constant": lambda e, node: e.constant(node.tensors["value"]),
    "conv": lower_conv,
    "affine": lambda e, node, x: e.scaled(x, node.tensors["scale"], node.tensors["shift"]),
    "activation": _activation,
    "binary": _binary,
    "pool": lower_pool,
    "resize": _resize,
    "gather": _gather,
    "sample": _sample,
    "flatten": _flatten,
    "norm": _norm,
    "softmax": _softmax,
    "channel_conv": _channel_conv,
    "regrid": lambda e, _node, x: _regridded(e, e.planes(x), e.geometry),
    "attention": _attention,
}
