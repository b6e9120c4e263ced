"""From the graph's operations to the engine's five kinds of step."""

from dataclasses import replace
from typing import Any

import numpy as np

from prunery.engine.geometry import Geometry, choose_geometries, window_axes
from prunery.engine.lower_windows import lower_conv, lower_pool
from prunery.engine.simplify import simplify
from prunery.engine.steps import ZERO, Mean, Plan, Resample, Step, Sums
from prunery.engine.values import Emitter, Planes, Value
from prunery.graph.graph import Graph, Node
from prunery.graph.resampling import resize_matrix


def lower(graph: Graph) -> Plan:
    lowering, uses = _Lowering(graph), graph.uses()
    values: list[Value] = []
    for number, node in enumerate(graph.nodes):
        lowering.emitter.name = node.name or node.attrs.get("kind", node.op)
        lowering.geometry = lowering.geometries[node.shape[1:]]
        value = getattr(lowering, node.op)(node, *(values[source] for source in node.inputs))
        values.append(value if uses[number] == 1 else lowering.emitter.planes(value))
    lowering.output(lowering.emitter.planes(values[-1]))
    return simplify(lowering.emitter.plan)


class _Lowering:
    """One method for each operation of the graph."""

    def __init__(self, graph: Graph) -> None:
        self.graph, self.emitter = graph, Emitter()
        self.geometries = choose_geometries(graph)
        self.pixel = self.geometries.get((1, 1), Geometry(1, 1, 1))
        self.geometry = self.pixel
        self.planes = self.emitter.planes

    def input(self, node: Node) -> Value:
        channels, height, width = node.shape
        packed = Planes(
            self.emitter.new_planes(channels), Geometry(height, width, width, packed=True)
        )
        self.emitter.plan.inputs = Step("input", packed.geometry, packed.ids)
        return self.emitter.sampled(packed, self.geometry, np.arange(height), np.arange(width))

    def output(self, x: Planes) -> None:
        height, width = x.geometry.height, x.geometry.width
        self.emitter.name = "output"
        packed = Geometry(height, width, width, packed=True)
        self.emitter.sampled(x, packed, np.arange(height), np.arange(width))

    def constant(self, node: Node) -> Value:
        return self.emitter.constant(node.tensors["value"], self.geometry)

    def conv(self, node: Node, x: Value) -> Value:
        return lower_conv(
            self.emitter, node, self.planes(x), window_axes(self.graph, node), self.geometry
        )

    def pool(self, node: Node, x: Value) -> Value:
        return lower_pool(
            self.emitter, node, self.planes(x), window_axes(self.graph, node), self.geometry
        )

    def affine(self, node: Node, x: Value) -> Value:
        return self.emitter.scaled(x, node.tensors["scale"], node.tensors["shift"])

    def activation(self, node: Node, x: Value) -> Value:
        kind, parameters = node.attrs["kind"], node.attrs["parameters"]
        if kind not in ("relu", "clip"):
            return self.emitter.elementwise(kind, self.planes(x), parameters=parameters)
        low, high = parameters or (0.0, np.inf)
        return self.planes(replace(self.emitter.open_sums(x), low=low, high=high))

    def binary(self, node: Node, left: Value, right: Value) -> Value:
        if node.attrs["kind"] == "add" and left.geometry == right.geometry:
            return self.emitter.added(left, right)
        return self.emitter.elementwise(node.attrs["kind"], self.planes(left), self.planes(right))

    def resize(self, node: Node, value: Value) -> Value:
        x, kind = self.planes(value), node.attrs["kind"]
        if kind == "avg" and node.shape[1:] == (1, 1):
            return self.emitter.moved(Mean, x, self.geometry, 0)
        rows = resize_matrix(kind, x.geometry.height, node.shape[1])
        columns = resize_matrix(kind, x.geometry.width, node.shape[2])
        return self.emitter.resampled(x, self.geometry, rows, columns, kind == "max")

    def gather(self, node: Node, *values: Value) -> Value:
        index = node.tensors["index"]
        distinct = np.bincount(index[index >= 0], minlength=1).max() <= 1
        if len(values) == 1 and isinstance(values[0], Sums) and distinct:
            return values[0].select(index)
        parts = [self.planes(value) for value in values]
        ids = np.concatenate([*(part.ids for part in parts), [ZERO]])[index]
        return Planes(ids, self.geometry, all(part.non_negative for part in parts))

    def sample(self, node: Node, x: Value) -> Value:
        rows, columns = node.tensors["rows"], node.tensors["columns"]
        return self.emitter.sampled(
            self.planes(x), self.geometry, rows, columns, node.attrs["fill"]
        )

    def flatten(self, _node: Node, value: Value) -> Value:
        x, one = self.planes(value), np.ones((1, 1))
        pixels = x.geometry.positions()
        each = x.take(np.arange(len(x.ids)).repeat(len(pixels)))
        return self.emitter.moved(
            Resample, each, self.geometry, np.tile(pixels, len(x.ids)), one, one
        )

    def channel_conv(self, node: Node, value: Value) -> Value:
        weight, count = node.tensors["weight"], node.shape[0]
        self.emitter.spend(count * len(weight))
        rows, taps = np.divmod(np.arange(count * len(weight)), len(weight))
        columns = rows + taps - len(weight) // 2
        inside = (columns >= 0) & (columns < count)
        return self.emitter.mix(
            self.planes(value), count, rows[inside], columns[inside], weight[taps[inside]]
        )

    def norm(self, node: Node, value: Value) -> Value:
        each, group = _channel_groups(node)
        groups, apply = node.attrs["groups"], self.emitter.elementwise

        def mean(x: Planes, plus: Any = 0.0) -> Planes:
            x = self.emitter.moved(Mean, x, self.pixel, 0) if node.attrs["kind"] == "group" else x
            sums = self.emitter.mix(x, groups, group, each, groups / len(each))
            return self.planes(replace(sums, bias=sums.bias + np.float32(plus)))

        x = self.planes(value)
        centred = apply("sub", x, mean(x).take(group))
        variance = mean(apply("mul", centred, centred), node.attrs["eps"])
        return apply("mul", centred, apply("reciprocal", apply("sqrt", variance)).take(group))

    def softmax(self, node: Node, value: Value) -> Value:
        each, group = _channel_groups(node)
        groups, apply = node.attrs["groups"], self.emitter.elementwise
        largest = x = self.planes(value)
        while len(largest.ids) > groups:
            by_group = np.arange(len(largest.ids)).reshape(groups, -1)
            half = (by_group.shape[1] + 1) // 2
            ends = by_group[:, :half].ravel(), by_group[:, -half:].ravel()
            largest = apply("max", *(largest.take(end) for end in ends))
        shifted = apply("sub", x, largest.take(group))
        powers = apply("exp", shifted)
        total = self.planes(self.emitter.mix(powers, groups, group, each, 1))
        if node.attrs["kind"] == "log":
            return apply("sub", shifted, apply("log", total).take(group))
        return apply("div", powers, total.take(group))


def _channel_groups(node: Node) -> tuple[np.ndarray, np.ndarray]:
    each = np.arange(node.shape[0])
    return each, each // (len(each) // node.attrs["groups"])
