"""From prunery's graph of a convolutional net to ncnn's two files.

It fuses what pnnx and ncnn2int8 would. The second of those is in no wheel.
"""

from collections.abc import Mapping
from typing import Any

import numpy as np

from prunery_runtime.graph.graph import Graph, Node

# What precedes a layer's weights in the file.
FLOAT32_TAG, INT8_TAG = np.uint32(0), np.uint32(0x000D4B38)
# A convolution's `activation_type`, with the parameters that the graph leaves implicit.
FUSED = {"relu": (1, ()), "clip": (3, ()), "sigmoid": (4, ()), "hardswish": (6, (1 / 6, 0.5))}
ACTIVATIONS = {
    "relu": ("ReLU", ()),
    "clip": ("Clip", ()),
    "sigmoid": ("Sigmoid", ()),
    "silu": ("Swish", ()),
    "hardsigmoid": ("HardSigmoid", (1 / 6, 0.5)),
    "hardswish": ("HardSwish", (1 / 6, 0.5)),
}
Fields = dict[int, Any]


def to_ncnn(graph: Graph, limits: Mapping[int, float]) -> tuple[str, bytes]:
    """The text of .param and the bytes of .bin. Node 12's value is the blob `n12`.

    `limits` has the convolutions to run in int8, each with the largest input that it can take.
    """
    readers: dict[int, list[int]] = {number: [] for number in range(len(graph.nodes))}
    for number, node in enumerate(graph.nodes):
        for source in node.inputs:
            readers[source].append(number)
    sole_reader = {number: each[0] for number, each in readers.items() if len(each) == 1}
    lines: list[str] = []
    arrays: list[Any] = []
    unread: dict[int, list[str]] = {}

    def emit(layer: str, inputs: list[str], outputs: list[str], fields: Fields) -> None:
        words = [layer, f"layer{len(lines)}", len(inputs), len(outputs), *inputs, *outputs]
        lines.append(" ".join(map(str, [*words, *map(field_text, fields.items())])))

    for number, node in enumerate(graph.nodes):
        if number in unread:
            continue
        last = number
        if node.op == "conv":
            layer, fields = conv_fields(graph, node)
            after = graph.nodes[sole_reader.get(number, 0)]
            if after.op == "activation" and after.attrs["kind"] in FUSED:
                last = sole_reader[number]
                fields[9], implicit = FUSED[after.attrs["kind"]]
                fields[10] = [*implicit, *after.attrs["parameters"]]
            weight, bias = np.asarray(node.tensors["weight"]), node.tensors["bias"]
            if number in limits:
                fields[8] = 1
                arrays += int8_arrays(weight, bias, limits[number])
                # From one int8 convolution to the next, values stay in int8.
                if (reader := sole_reader.get(last)) in limits and layer != "InnerProduct":
                    fields[8] += 100
                    arrays.append(np.float32(127 / limits[reader]))
            else:
                arrays += [FLOAT32_TAG, weight, bias]
        else:
            layer, fields = weightless_fields(node)
        emit(layer, [unread[source].pop() for source in node.inputs], [f"n{last}"], fields)
        unread[last] = [f"n{last}"]
        if len(readers[last]) > 1:
            unread[last] = [f"n{last}_{copy}" for copy in range(len(readers[last]))]
            emit("Split", [f"n{last}"], unread[last], {})
    blobs = sum(int(line.split()[3]) for line in lines)
    text = "\n".join(["7767517", f"{len(lines)} {blobs}", *lines, ""])
    return text, b"".join(each.tobytes() for each in arrays)


def field_text(field: tuple[int, Any]) -> str:
    key, value = field
    if isinstance(value, list):
        return f"{-23300 - key}=" + ",".join([str(len(value)), *(f"{each:e}" for each in value)])
    return f"{key}={value:e}" if isinstance(value, float) else f"{key}={value}"


def conv_fields(graph: Graph, node: Node) -> tuple[str, Fields]:
    weight, attrs = np.asarray(node.tensors["weight"]), node.attrs
    if graph.is_linear(node):
        return "InnerProduct", {0: len(weight), 1: 1, 2: weight.size}
    fields: Fields = {0: len(weight), 5: 1, 6: weight.size}
    fields[11], fields[1] = weight.shape[2:]
    fields[12], fields[2] = attrs["dilation"]
    fields[13], fields[3] = attrs["stride"]
    fields[14], fields[4], fields[16], fields[15] = attrs["padding"]
    if attrs["groups"] == 1:
        return "Convolution", fields
    if attrs["groups"] != len(weight):
        raise NotImplementedError(f"{node.op} {node.attrs}")
    return "ConvolutionDepthWise", fields | {7: attrs["groups"]}


def int8_arrays(weight: np.ndarray, bias: np.ndarray, limit: float) -> list[Any]:
    scales = (127 / np.abs(weight).max((1, 2, 3)).clip(1e-12)).astype(np.float32)
    whole = np.rint(weight * scales[:, None, None, None]).astype(np.int8)
    alignment = np.zeros(-whole.size % 4, np.int8)
    return [INT8_TAG, whole, alignment, bias, scales, np.float32(127 / limit)]


def weightless_fields(node: Node) -> tuple[str, Fields]:
    match node.op, node.attrs.get("kind"):
        case "input", _:
            return "Input", dict(enumerate(node.shape[::-1]))
        case "activation", kind if kind in ACTIVATIONS:
            layer, implicit = ACTIVATIONS[kind]
            return layer, dict(enumerate(map(float, [*implicit, *node.attrs["parameters"]])))
        case "binary", "add" | "mul" as kind:
            return "BinaryOp", {0: 0 if kind == "add" else 2}
        case "resize", "avg" if node.shape[1:] == (1, 1):
            return "Pooling", {0: 1, 4: 1}
    raise NotImplementedError(f"{node.op} {node.attrs}")
