"""Putting together again what exporters write as several nodes.

The parts give the same answers, but train more slowly and are far slower in the engine.
"""

import math
from collections import Counter
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from prunery.importers.onnx.arithmetic_rules import ELEMENTWISE_RULES
from prunery.importers.onnx.call import Call
from prunery.importers.onnx.network import Network, Node, needed
from prunery_runtime.graph.functions import resize_matrix

_FAR = torch.logspace(1, 6, 11)
_POINTS = torch.cat([-_FAR, torch.linspace(-8, 8, 257), _FAR])
_ACTIVATIONS: list[tuple[str, dict[str, Any], Callable[[Tensor], Tensor]]] = [
    ("Gelu", {}, functional.gelu),
    ("Gelu", {"approximate": "tanh"}, partial(functional.gelu, approximate="tanh")),
    ("Swish", {}, functional.silu),
    ("Mish", {}, functional.mish),
    ("HardSwish", {}, functional.hardswish),
    ("HardSigmoid", {"alpha": 1 / 6}, functional.hardsigmoid),
]


def fuse(network: Network) -> None:
    fuser = _Fuser(network)
    patterns = [fuser.activation, fuser.bias, fuser.layer_norm, fuser.group_norm]
    patterns += [fuser.resize, fuser.room_for_tokens, fuser.nan_guard]
    nodes = []
    for node in network.nodes:
        fused = next(filter(None, (match(node) for match in patterns)), [node])
        fuser.makers |= {name: each for each in fused for name in each.outputs}
        nodes += fused
    network.nodes = needed(nodes, network.outputs)


class _Fuser:
    """Each pattern looks back from its last node, and gives the nodes that replace it."""

    def __init__(self, network: Network) -> None:
        self.network, self.stored, self.shapes = network, network.stored, network.shapes
        self.makers: dict[str, Node] = {}
        self.readers = Counter([*network.outputs, *(n for e in network.nodes for n in e.inputs)])
        # For a value, what it is at `_POINTS` of each earlier value that it is a function of.
        self.curves: dict[str, dict[str, Tensor]] = {}

    def made_by(self, name: str, *ops: str) -> Node | None:
        node = self.makers.get(name)
        return node if node and node.op in ops else None

    def number(self, name: str) -> float | None:
        value = self.stored.get(name)
        return float(value.item()) if value is not None and value.size == 1 else None

    def activation(self, node: Node) -> list[Node] | None:
        """By its values, since every exporter and every version spells these its own way."""
        computed = [name for name in node.inputs if name in self.shapes]
        shape = self.shapes.get(node.outputs[0])
        if (
            node.op not in ELEMENTWISE_RULES
            or any(self.number(name) is None for name in node.inputs if name in self.stored)
            or any(self.shapes[name] != shape for name in computed)
        ):
            return None
        (layer,) = Call(node, self.network, self.shapes).layers(ELEMENTWISE_RULES[node.op])
        known = [{name: _POINTS} | self.curves.get(name, {}) for name in computed]
        roots = [root for root in known[0] if all(root in each for each in known)]
        curves = {root: layer.module(*(each[root] for each in known)) for root in roots}
        self.curves[node.outputs[0]] = curves
        for root, curve in curves.items():
            for op, attrs, function in _ACTIVATIONS:
                if torch.allclose(curve, function(_POINTS), rtol=1e-5, atol=1e-5):
                    return [replace(node, op=op, inputs=(root,), attrs=attrs)]
        return None

    def bias(self, node: Node) -> list[Node] | None:
        """A stored row added to a product or a convolution, or a gain or bias after LayerNorm."""
        if node.op not in ("Add", "Mul"):
            return None
        source, added = sorted(node.inputs, key=self.stored.__contains__)
        layer = self.made_by(source, "MatMul", "Conv", "LayerNormalization")
        if not layer or added not in self.stored or self.readers[source] > 1:
            return None
        shape, value = self.shapes[source], self.stored[added]
        sides = (1,) * (len(shape) - value.ndim) + value.shape
        axis = 1 if layer.op == "Conv" else -1
        fits = len(sides) == len(shape) and sides[axis] == shape[axis] == value.size
        if not fits or len(layer.inputs) != (2 if node.op == "Add" else 1):
            return None
        if layer.op == "MatMul" and np.ndim(self.stored.get(layer.inputs[1], 0)) != 2:
            return None
        if layer.op == "LayerNormalization" and layer.attrs.get("axis", -1) != -1:
            return None
        self.stored[row := f"{node.outputs[0]} (row)"] = value.ravel()
        return [replace(layer, inputs=(*layer.inputs, row), outputs=node.outputs)]

    def mean_of(self, name: str) -> tuple[str, int] | None:
        """The value and the one axis that this is the mean of."""
        if not (mean := self.made_by(name, "ReduceMean")):
            return None
        before, after = self.shapes[mean.inputs[0]], self.shapes[name]
        axes = [axis for axis, (a, b) in enumerate(zip(before, after, strict=False)) if a != b]
        return (mean.inputs[0], axes[0]) if len(before) == len(after) and len(axes) == 1 else None

    def centred(self, name: str) -> tuple[str, int] | None:
        minus = self.made_by(name, "Sub")
        mean = minus and self.mean_of(minus.inputs[1])
        return mean if minus and mean and mean[0] == minus.inputs[0] else None

    def layer_norm(self, node: Node) -> list[Node] | None:
        """(x - mean) / sqrt(variance + eps), as it is written before opset 17."""
        if node.op != "Div" or not (centred := self.centred(node.inputs[0])):
            return None
        root = self.made_by(node.inputs[1], "Sqrt")
        if not (plus := root and self.made_by(root.inputs[0], "Add")):
            return None
        (source, axis), variance = centred, self.mean_of(plus.inputs[0])
        square = variance and variance[1] == axis and self.made_by(variance[0], "Pow", "Mul")
        if not square or (eps := self.number(plus.inputs[1])) is None:
            return None
        base, other = square.inputs
        squares = other == base if square.op == "Mul" else self.number(other) == 2
        if not squares or self.centred(base) != centred:
            return None
        name, shape = node.name.removesuffix(".Div"), self.shapes[source]
        norm = Node("LayerNormalization", name, (source,), node.outputs, {"epsilon": eps})
        if axis == len(shape) - 1:
            return [norm]
        order = [*(each for each in range(len(shape)) if each != axis), axis]
        last, done = (f"{node.outputs[0]} ({stage})" for stage in ("last", "normalised"))
        self.shapes[last] = self.shapes[done] = tuple(shape[each] for each in order)
        back = {"perm": np.argsort(order).tolist()}
        return [
            Node("Transpose", node.name, (source,), (last,), {"perm": order}),
            replace(norm, inputs=(last,), outputs=(done,)),
            Node("Transpose", node.name, (done,), node.outputs, back),
        ]

    def group_norm(self, node: Node) -> list[Node] | None:
        """Instance norm of a value with a row for each group."""
        rows = node.op == "InstanceNormalization" and self.made_by(node.inputs[0], "Reshape")
        if not rows:
            return None
        shape, grouped = self.shapes[rows.inputs[0]], self.shapes[node.inputs[0]]
        if len(shape) != 4 or shape[0] != grouped[0] or shape[1] % grouped[1]:
            return None
        self.shapes[whole := f"{node.outputs[0]} (whole)"] = shape
        inputs, attrs = (rows.inputs[0], *node.inputs[1:]), node.attrs | {"num_groups": grouped[1]}
        norm = Node("GroupNormalization", node.name, inputs, (whole,), attrs)
        return [norm, Node("Reshape", rows.name, (whole,), node.outputs, {})]

    def resize(self, node: Node) -> list[Node] | None:
        """prunery writes a resize as a matrix on each side of the image."""
        first = node.op == "MatMul" and self.made_by(node.inputs[0], "MatMul")
        if not first or not {first.inputs[0], node.inputs[1]} <= self.stored.keys():
            return None
        matrices = self.stored[first.inputs[0]], self.stored[node.inputs[1]].T
        if len(self.shapes[first.inputs[1]]) != 4 or math.prod(m.ndim for m in matrices) != 4:
            return None
        for kind in ("avg", "bilinear", "bilinear_corners"):
            if all(np.allclose(m, resize_matrix(kind, *m.shape[::-1])) for m in matrices):
                source = first.inputs[1:2]
                return [replace(node, op="prunery.Resize", inputs=source, attrs={"kind": kind})]
        return None

    def room_for_tokens(self, node: Node) -> list[Node] | None:
        """prunery pads a row of patches for the class token, where capture expects a Concat."""
        if node.op != "Pad" or node.attrs or not self.made_by(node.inputs[0], "Reshape"):
            return None
        source, shape = node.inputs[0], self.shapes[node.inputs[0]]
        pads, *rest = (self.stored.get(name, np.ones(1)).ravel() for name in node.inputs[1:])
        is_row = len(shape) == 4 and shape[2] == 1 and len(pads) == 8 and pads.min() >= 0
        if not is_row or pads.sum() != pads[3::4].sum() or len(rest) > 1 or np.any(rest):
            return None
        before, after = (f"{node.outputs[0]} ({end})" for end in ("before", "after"))
        for name, width in zip((before, after), pads[3::4], strict=True):
            self.stored[name] = np.zeros((*shape[:3], width), np.float32)
        parts = [name for name in (before, source, after) if np.size(self.stored.get(name, 1))]
        return [replace(node, op="Concat", inputs=tuple(parts), attrs={"axis": 3})]

    def nan_guard(self, node: Node) -> list[Node] | None:
        """torch replaces the softmax of a wholly masked row, which a classifier never has."""
        guard = node.op == "Where" and self.made_by(node.inputs[0], "IsNaN")
        if guard and guard.inputs[0] == node.inputs[2] and self.made_by(node.inputs[2], "Softmax"):
            return [replace(node, op="Identity", inputs=node.inputs[2:])]
        return None
