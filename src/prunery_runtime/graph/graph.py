"""The graph: a list of nodes, from the input (first) to the output (last)."""

import math
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from prunery_runtime.graph.checks import GraphError, require
from prunery_runtime.graph.operations import OPERATIONS, output_shape
from prunery_runtime.graph.record import Operation, Shape


@dataclass(frozen=True)
class Node:
    op: str
    inputs: tuple[int, ...] = ()
    attrs: Mapping[str, Any] = field(default_factory=dict)
    tensors: Mapping[str, Any] = field(default_factory=dict)
    name: str = ""
    # After capture only: the torch parameters that have one row for each of this node's channels.
    parameters: tuple[str, ...] = ()
    shape: Shape = (0, 0, 0)

    @property
    def operation(self) -> Operation:
        return OPERATIONS[self.op](self.attrs, self.tensors, self.shape[0])


class Graph:
    """With `flat_output`, the model returns (batch, features) and not NCHW."""

    def __init__(self, input_shape: Sequence[int], flat_output: bool = True) -> None:
        self.nodes: list[Node] = []
        self.flat_output = flat_output
        # After capture only: the shape of one image's scores, as the model returns them.
        self.returned_shape: tuple[int, ...] = ()
        self.add(Node("input", attrs={"shape": input_shape}))

    @property
    def input_shape(self) -> Shape:
        return self.nodes[0].shape

    @property
    def output_shape(self) -> Shape:
        return self.nodes[-1].shape

    def add(self, node: Node, **changes: Any) -> int:
        """Check a node, append it with its shape, and return its number."""
        node = replace(node, **changes)
        number = len(self.nodes)
        try:
            require((node.op == "input") == (number == 0), "only the first node is the input")
            require(all(type(i) is int and 0 <= i < number for i in node.inputs), "bad inputs")
            shapes = [self.nodes[source].shape for source in node.inputs]
            shape = output_shape(node.op, node.attrs, node.tensors, shapes)
        except GraphError as error:
            raise GraphError(f"node {number} ({node.name or node.op}): {error}") from None
        self.nodes.append(replace(node, shape=shape))
        return number

    def constant(self, value: np.ndarray) -> int:
        return self.add(Node("constant", tensors={"value": value}))

    def gather(self, inputs: Sequence[int], index: np.ndarray) -> int:
        channels = self.nodes[inputs[0]].shape[0]
        if np.array_equal(index, np.arange(channels)):
            return inputs[0]
        return self.add(Node("gather", tuple(inputs), tensors={"index": index.astype(np.int32)}))

    def affine(self, source: int, scale: Any, shift: Any, **changes: Any) -> int:
        ones = np.ones(self.nodes[source].shape[0], np.float32)
        tensors = {"scale": ones * np.float32(scale), "shift": ones * np.float32(shift)}
        return self.add(Node("affine", (source,), tensors=tensors), **changes)

    def activation(self, source: int, kind: str, *parameters: float) -> int:
        attrs = {"kind": kind, "parameters": [float(each) for each in parameters]}
        return self.add(Node("activation", (source,), attrs))

    def binary(self, kind: str, left: int, right: int) -> int:
        return self.add(Node("binary", (left, right), {"kind": kind}))

    def is_linear(self, conv: Node) -> bool:
        """Whether a convolution is a plain matrix product on a single pixel."""
        pixel = self.nodes[conv.inputs[0]].shape[1:] == conv.tensors["weight"].shape[2:] == (1, 1)
        return pixel and conv.attrs["groups"] == 1 and not any(conv.attrs["padding"])

    def uses(self) -> Counter[int]:
        return Counter(source for node in self.nodes for source in node.inputs)

    def follows_input(self) -> list[bool]:
        """For each node, whether the image reaches it."""
        follows: list[bool] = []
        for node in self.nodes:
            follows.append(node.op == "input" or any(follows[source] for source in node.inputs))
        return follows

    def ancestors(self, number: int) -> set[int]:
        found = {number}
        for earlier in range(number, 0, -1):
            if earlier in found:
                found.update(self.nodes[earlier].inputs)
        return found

    def ending_at(self, output: int) -> "Graph":
        """Only what `output` needs."""
        graph, new = self.blank(), {0: 0}
        for number in sorted(self.ancestors(output) - {0}):
            node = self.nodes[number]
            new[number] = len(graph.nodes)
            graph.nodes.append(replace(node, inputs=tuple(new[i] for i in node.inputs)))
        return graph

    def blank(self) -> "Graph":
        return Graph(self.input_shape, self.flat_output)

    def macs(self) -> int:
        """Multiply-accumulates of convolutions and linear layers for one image, zeros included."""
        return sum(
            node.operation.macs(*(self.nodes[n].shape for n in node.inputs))
            * math.prod(node.shape[1:])
            for node, follows in zip(self.nodes, self.follows_input(), strict=True)
            if follows
        )


def padding_of(index: np.ndarray, size: int) -> tuple[int, int] | None:
    """How many -1s stand before and after, if `index` is 0..size-1 between them."""
    before = int(np.argmax(index >= 0))
    after = len(index) - size - before
    if after < 0:
        return None
    padded = np.pad(np.arange(size), (before, after), constant_values=-1)
    return (before, after) if np.array_equal(index, padded) else None


def sample_padding(graph: Graph, node: Node) -> list[int] | None:
    """Top, left, bottom and right, if a `sample` node only pads."""
    _, height, width = graph.nodes[node.inputs[0]].shape
    rows = padding_of(node.tensors["rows"], height)
    columns = padding_of(node.tensors["columns"], width)
    return [rows[0], columns[0], rows[1], columns[1]] if rows and columns else None
