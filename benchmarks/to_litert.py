"""From prunery's graph of a convolutional net to a float32 LiteRT file, with channels last.

It writes the operations that TensorFlow's converter would, without needing TensorFlow.
"""

from typing import Any

import flatbuffers
import numpy as np
from ai_edge_litert import schema_py_generated as schema

from prunery_runtime.graph.graph import Graph, Node

SIGNATURE = "serving_default"
FUSED = schema.ActivationFunctionType


def to_litert(graph: Graph) -> bytes:
    """A tensor's name starts with its node's number, as `n12/`."""
    writer = Writer(graph)
    for writer.number, node in enumerate(graph.nodes):
        writer.values.append(writer.write(node, *(writer.values[n] for n in node.inputs)))
    first, last = writer.values[0], writer.values[-1]
    ends = [schema.TensorMapT("images", first)], [schema.TensorMapT("logits", last)]
    model = schema.ModelT(
        version=3,
        operatorCodes=[schema.OperatorCodeT(min(c, 127), builtinCode=c) for c in writer.codes],
        subgraphs=[schema.SubGraphT(writer.tensors, [first], [last], writer.operators, "main")],
        buffers=writer.buffers,
        signatureDefs=[schema.SignatureDefT(*ends, SIGNATURE)],
    )
    builder = flatbuffers.Builder()
    builder.Finish(model.Pack(builder), b"TFL3")
    return bytes(builder.Output())


def clamp_of(node: Node) -> int:
    """The activations that LiteRT applies inside the operation before them."""
    named = (node.attrs.get("kind"), *node.attrs.get("parameters", ()))
    return {("relu",): FUSED.RELU, ("clip", 0, 6): FUSED.RELU6}.get(named, FUSED.NONE)


class Writer:
    def __init__(self, graph: Graph) -> None:
        self.graph, self.uses, self.number = graph, graph.uses(), 0
        self.values: list[int] = []
        self.codes: list[int] = []
        self.tensors: list[schema.TensorT] = []
        self.operators: list[schema.OperatorT] = []
        self.buffers = [schema.BufferT()]
        self.options_of: dict[int, Any] = {}

    def tensor(self, shape: tuple[int, ...], kind: int = 0, buffer: int = 0) -> int:
        name = f"n{self.number}/{len(self.tensors)}"
        self.tensors.append(schema.TensorT(list(shape), kind, buffer, name))
        return len(self.tensors) - 1

    def stored(self, value: Any) -> int:
        whole = np.asarray(value).dtype.kind == "i"
        array = np.ascontiguousarray(value, np.int32 if whole else np.float32)
        self.buffers.append(schema.BufferT(array.ravel().view(np.uint8)))
        kind = schema.TensorType.INT32 if whole else schema.TensorType.FLOAT32
        return self.tensor(array.shape, kind, len(self.buffers) - 1)

    def emit(self, op: str, shape: tuple[int, ...], *inputs: Any, options: Any = None) -> int:
        """`inputs` are tensors' numbers, or arrays to store."""
        code = getattr(schema.BuiltinOperator, op)
        if code not in self.codes:
            self.codes.append(code)
        numbers = [each if isinstance(each, int) else self.stored(each) for each in inputs]
        output = self.tensor(shape)
        kind = getattr(schema.BuiltinOptions, type(options).__name__[:-1]) if options else 0
        self.operators.append(
            schema.OperatorT(self.codes.index(code), numbers, [output], kind, options)
        )
        self.options_of[output] = options
        return output

    def write(self, node: Node, *inputs: int) -> int:
        shape = (1, *node.shape[1:], node.shape[0])
        match node.op, node.attrs.get("kind"):
            case "input", _:
                return self.tensor(shape)
            case "conv", _:
                return self.conv(node, shape, *inputs)
            case "activation", _:
                return self.activation(node, shape, *inputs)
            case "binary", "add":
                return self.emit("ADD", shape, *inputs, options=schema.AddOptionsT())
            case "binary", "mul":
                return self.emit("MUL", shape, *inputs, options=schema.MulOptionsT())
            case "resize", "avg" if node.shape[1:] == (1, 1):
                options = schema.ReducerOptionsT(keepDims=True)
                return self.emit("MEAN", shape, *inputs, [1, 2], options=options)
        raise NotImplementedError(f"{node.op} {node.attrs}")

    def conv(self, node: Node, shape: tuple[int, ...], x: int) -> int:
        weight, bias, attrs = np.asarray(node.tensors["weight"]), node.tensors["bias"], node.attrs
        if self.graph.is_linear(node):
            options = schema.FullyConnectedOptionsT(keepNumDims=True)
            return self.emit("FULLY_CONNECTED", shape, x, weight[:, :, 0, 0], bias, options=options)
        channels, height, width = self.graph.nodes[node.inputs[0]].shape
        top, left, bottom, right = attrs["padding"]
        kept = (-(-height // attrs["stride"][0]), -(-width // attrs["stride"][1])) == node.shape[1:]
        same = kept and attrs["stride"] == [1, 1] and (top, left) == (bottom, right)
        if not same and any(attrs["padding"]):
            # XNNPACK folds this into the convolution.
            padded = (1, top + height + bottom, left + width + right, channels)
            sides = [[0, 0], [top, bottom], [left, right], [0, 0]]
            x = self.emit("PAD", padded, x, sides, options=schema.PadOptionsT())
        window = {"padding": schema.Padding.SAME if same else schema.Padding.VALID}
        window["strideH"], window["strideW"] = attrs["stride"]
        window["dilationHFactor"], window["dilationWFactor"] = attrs["dilation"]
        if attrs["groups"] == channels > 1:
            options = schema.DepthwiseConv2DOptionsT(
                depthMultiplier=len(weight) // channels, **window
            )
            weight = weight.transpose(1, 2, 3, 0)
            return self.emit("DEPTHWISE_CONV_2D", shape, x, weight, bias, options=options)
        options = schema.Conv2DOptionsT(**window)
        return self.emit("CONV_2D", shape, x, weight.transpose(0, 2, 3, 1), bias, options=options)

    def activation(self, node: Node, shape: tuple[int, ...], x: int) -> int:
        if clamp := clamp_of(node):
            before = self.options_of.get(x)
            free = getattr(before, "fusedActivationFunction", None) == FUSED.NONE
            if free and self.uses[node.inputs[0]] == 1:
                before.fusedActivationFunction = clamp
                return x
            return self.emit("RELU" if clamp == FUSED.RELU else "RELU6", shape, x)
        match node.attrs["kind"]:
            case "hardswish":
                return self.emit("HARD_SWISH", shape, x)
            case "hardsigmoid":
                raised = self.emit("ADD", shape, x, [3.0], options=schema.AddOptionsT(FUSED.RELU6))
                return self.emit("MUL", shape, raised, [1 / 6], options=schema.MulOptionsT())
            case "sigmoid":
                return self.emit("LOGISTIC", shape, x)
            case "silu":
                gate = self.emit("LOGISTIC", shape, x)
                return self.emit("MUL", shape, x, gate, options=schema.MulOptionsT())
        raise NotImplementedError(f"{node.op} {node.attrs}")
