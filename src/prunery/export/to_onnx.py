"""From the graph to ONNX, with a free batch size. Imports no torch."""

import json
import math
from collections.abc import Callable
from typing import Any

import numpy as np
import onnx
from onnx import helper, numpy_helper

from prunery.export.facts import facts, fitting_words, output_words
from prunery_runtime.graph.functions import resize_matrix
from prunery_runtime.graph.graph import Graph, Node, padding_of, sample_padding
from prunery_runtime.graph.model_file import ModelFile

OPSET = 17
_IR_VERSION = 8
# Where a value has its channels.
_FIRST, _LAST = 1, 3


def to_onnx(model: ModelFile) -> onnx.ModelProto:
    graph = model.graph
    writer = _Writer(graph)
    for node, writer.axis in zip(graph.nodes, _channel_axes(graph), strict=True):
        inputs = (writer.value(source, writer.axis) for source in node.inputs)
        writer.values.append({writer.axis: WRITERS[node.op](writer, node, *inputs)})
    output = writer.value(-1, _FIRST)
    last = "Flatten" if graph.flat_output else "Identity"
    writer.nodes.append(helper.make_node(last, [output], ["logits"]))
    output_shape = graph.output_shape[:1] if graph.flat_output else graph.output_shape
    ends = [
        [helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, ["batch", *shape])]
        for name, shape in (("images", graph.input_shape), ("logits", output_shape))
    ]
    proto = helper.make_model(
        helper.make_graph(writer.nodes, "prunery", ends[0], ends[1], writer.initializers),
        opset_imports=[helper.make_opsetid("", OPSET)],
        ir_version=_IR_VERSION,
        producer_name="prunery",
        doc_string=f"{fitting_words(model)} {output_words(model)}",
    )
    helper.set_model_props(proto, {name: json.dumps(fact) for name, fact in facts(model).items()})
    return proto


def layer_nodes(graph: Graph, proto: onnx.ModelProto) -> dict[int, str]:
    """The name of each convolution's node in what `to_onnx` made, by its number in the graph."""
    numbers = [n for n, node in enumerate(graph.nodes) if node.op in ("conv", "channel_conv")]
    names = [node.name for node in proto.graph.node if node.op_type in ("Conv", "Gemm")]
    return dict(zip(numbers, names, strict=True))


def _channel_axes(graph: Graph) -> list[int]:
    """A transformer's tokens have their channels last: runtimes are tuned for that form."""
    is_transformer = any(node.op == "attention" for node in graph.nodes)
    axes: list[int] = []
    for node in graph.nodes:
        if node.op in ("activation", "affine", "binary", "gather"):
            last = any(axes[source] == _LAST for source in node.inputs)
        elif node.op == "conv":
            pointwise = node.tensors["weight"].shape[2:] == (1, 1) and node.attrs["groups"] == 1
            plain = max(node.attrs["stride"]) == 1 and not any(node.attrs["padding"])
            last = pointwise and plain and not graph.is_linear(node)
        else:
            last = node.op == "attention" or (node.op == "norm" and node.attrs["kind"] == "layer")
        axes.append(_LAST if last and is_transformer else _FIRST)
    return axes


class _Writer:
    def __init__(self, graph: Graph) -> None:
        self.graph = graph
        # The channel axis of the node being written, and each earlier one's names by that axis.
        self.axis = _FIRST
        self.values: list[dict[int, str]] = []
        uses = graph.uses()
        self.sole_affine = {
            id(graph.nodes[n.inputs[0]]): n
            for n in graph.nodes
            if n.op == "affine" and uses[n.inputs[0]] == 1
        }
        self.pooled = {id(graph.nodes[n.inputs[0]]) for n in graph.nodes if n.op == "pool"}
        self.nodes: list[onnx.NodeProto] = []
        self.initializers: list[onnx.TensorProto] = []

    def value(self, number: int, axis: int) -> str:
        names = self.values[number]
        if axis not in names:
            order = [0, 2, 3, 1] if axis == _LAST else [0, 3, 1, 2]
            names[axis] = self.emit("Transpose", *names.values(), perm=order)
        return names[axis]

    def emit(self, op: str, *inputs: Any, **attributes: Any) -> str:
        names = [each if isinstance(each, str) else self.store(each) for each in inputs]
        output = f"{op}_{len(self.nodes)}"
        # ONNX Runtime names what it fuses after the nodes, and refuses two of one name.
        self.nodes.append(helper.make_node(op, names, [output], output, **attributes))
        return output

    def store(self, value: Any) -> str:
        array = np.asarray(value)
        array = array.astype(np.float32 if array.dtype.kind == "f" else np.int64, copy=False)
        self.initializers.append(numpy_helper.from_array(array, f"stored_{len(self.initializers)}"))
        return self.initializers[-1].name


def _conv(w: _Writer, node: Node, x: str) -> str:
    weight, bias, attrs = np.asarray(node.tensors["weight"]), node.tensors["bias"], node.attrs
    if w.axis == _LAST:
        rows = w.emit("Reshape", x, [-1, weight.shape[1]])
        product = w.emit("Gemm", rows, weight[:, :, 0, 0], bias, transB=1)
        return w.emit("Reshape", product, [-1, *node.shape[1:], node.shape[0]])
    if w.graph.is_linear(node) and w.graph.nodes[node.inputs[0]].op != "constant":
        product = w.emit("Gemm", w.emit("Flatten", x), weight[:, :, 0, 0], bias, transB=1)
        return w.emit("Reshape", product, [0, -1, 1, 1])
    window = {
        "strides": attrs["stride"],
        "pads": attrs["padding"],
        "dilations": attrs["dilation"],
    }
    return w.emit(
        "Conv", x, weight, bias, group=attrs["groups"], kernel_shape=weight.shape[2:], **window
    )


def _affine(w: _Writer, node: Node, x: str) -> str:
    scale, shift = node.tensors["scale"], node.tensors["shift"]
    if w.axis == _LAST:
        source = w.graph.nodes[node.inputs[0]]
        in_its_norm = source.op == "norm" and id(source) in w.sole_affine
        return x if in_its_norm else w.emit("Add", w.emit("Mul", x, scale), shift)
    return w.emit("BatchNormalization", x, scale, shift, 0 * shift, 1 + 0 * shift, epsilon=0.0)


def _activation(w: _Writer, node: Node, x: str) -> str:
    emit, kind = w.emit, node.attrs["kind"]
    parameters = [float(each) for each in node.attrs["parameters"]]
    match kind:
        case "clip":
            return emit("Clip", x, *parameters)
        case "leaky_relu" | "elu":
            return emit("Elu" if kind == "elu" else "LeakyRelu", x, alpha=parameters[0])
        case "hardsigmoid":
            return emit("HardSigmoid", x, alpha=1 / 6, beta=0.5)
        case "hardswish":
            return emit("HardSwish", x)
        case "silu":
            return emit("Mul", x, emit("Sigmoid", x))
        case "mish":
            return emit("Mul", x, emit("Tanh", emit("Softplus", x)))
        case "gelu" | "gelu_tanh":
            if kind == "gelu":
                curve = emit("Erf", emit("Div", x, math.sqrt(2)))
            else:
                inner = emit("Add", x, emit("Mul", emit("Pow", x, 3.0), 0.044715))
                curve = emit("Tanh", emit("Mul", inner, math.sqrt(2 / math.pi)))
            return emit("Mul", emit("Mul", x, emit("Add", curve, 1.0)), 0.5)
    return emit(kind.capitalize(), x)


def _binary(w: _Writer, node: Node, left: str, right: str) -> str:
    return w.emit(node.attrs["kind"].capitalize(), left, right)


def _pool(w: _Writer, node: Node, x: str) -> str:
    attrs = node.attrs
    window = {
        "kernel_shape": attrs["kernel"],
        "strides": attrs["stride"],
        "pads": attrs["padding"],
    }
    if attrs["kind"] == "max":
        return w.emit("MaxPool", x, **window)
    return w.emit("AveragePool", x, count_include_pad=int(attrs["kind"] != "avg"), **window)


def _resize(w: _Writer, node: Node, x: str) -> str:
    kind = node.attrs["kind"]
    if node.shape[1:] == (1, 1) and kind in ("avg", "max"):
        return w.emit("GlobalAveragePool" if kind == "avg" else "GlobalMaxPool", x)
    rows, columns = (
        resize_matrix(kind, w.graph.nodes[node.inputs[0]].shape[a], node.shape[a]) for a in (1, 2)
    )
    if kind != "max":
        return w.emit("MatMul", w.emit("MatMul", rows, x), columns.T)
    for axis, matrix in ((2, rows), (3, columns)):
        windows = [np.flatnonzero(row) for row in matrix]
        index = [np.resize(window, max(map(len, windows))) for window in windows]
        x = w.emit("ReduceMax", w.emit("Gather", x, index, axis=axis), axes=[axis + 1], keepdims=0)
    return x


def _gather(w: _Writer, node: Node, *inputs: str) -> str:
    x = inputs[0] if len(inputs) == 1 else w.emit("Concat", *inputs, axis=w.axis)
    index = node.tensors["index"]
    channels = sum(w.graph.nodes[source].shape[0] for source in node.inputs)
    if padding := padding_of(index, channels):
        return _more_channels(w, x, *padding) if any(padding) else x
    return _pick(w, _more_channels(w, x, 0, 1) if index.min() < 0 else x, index, w.axis)


def _more_channels(w: _Writer, x: str, before: int, after: int) -> str:
    pads = np.zeros((2, 4), int)
    pads[:, w.axis] = before, after
    return w.emit("Pad", x, pads.ravel())


def _sample(w: _Writer, node: Node, x: str) -> str:
    rows, columns, fill = (
        node.tensors["rows"],
        node.tensors["columns"],
        float(node.attrs["fill"]),
    )
    # ONNX Runtime up to 1.30 fuses a Pad of zeros into a pool that follows it, whose own
    # padding does not count as zeros. Picking rows and columns keeps the two apart.
    pooled = fill == 0 and id(node) in w.pooled
    if not pooled and (padding := sample_padding(w.graph, node)):
        return w.emit("Pad", x, [0, 0, *padding[:2], 0, 0, *padding[2:]], fill)
    if min(rows.min(), columns.min()) < 0:
        x = w.emit("Pad", x, [0, 0, 0, 0, 0, 0, 1, 1], fill)
    return _pick(w, _pick(w, x, rows, 2), columns, 3)


def _pick(w: _Writer, x: str, index: np.ndarray, axis: int) -> str:
    steps = np.unique(np.diff(index))
    if index.min() >= 0 and len(steps) == 1 and steps[0] > 0:
        return w.emit("Slice", x, index[:1], index[-1:] + 1, [axis], steps)
    return w.emit("Gather", x, index, axis=axis)


def _flatten(w: _Writer, _node: Node, x: str) -> str:
    return w.emit("Reshape", x, [0, -1, 1, 1])


def _norm(w: _Writer, node: Node, x: str) -> str:
    groups, eps = node.attrs["groups"], float(node.attrs["eps"])
    if w.axis == _LAST:
        affine = w.sole_affine.get(id(node))
        ends = [affine.tensors[role] for role in ("scale", "shift")] if affine else []
        return w.emit("LayerNormalization", x, *(ends or [np.ones(node.shape[0])]), epsilon=eps)
    if node.attrs["kind"] == "layer":
        last = w.emit("Transpose", x, perm=[0, 2, 3, 1])
        last = w.emit("LayerNormalization", last, np.ones(node.shape[0]), epsilon=eps)
        return w.emit("Transpose", last, perm=[0, 3, 1, 2])
    x = w.emit("Reshape", x, [0, groups, -1])
    x = w.emit("InstanceNormalization", x, np.ones(groups), np.zeros(groups), epsilon=eps)
    return w.emit("Reshape", x, [0, *node.shape])


def _softmax(w: _Writer, node: Node, x: str) -> str:
    x = w.emit("Reshape", x, [0, node.attrs["groups"], -1, math.prod(node.shape[1:])])
    x = w.emit("LogSoftmax" if node.attrs["kind"] == "log" else "Softmax", x, axis=2)
    return w.emit("Reshape", x, [0, *node.shape])


def _channel_conv(w: _Writer, node: Node, x: str) -> str:
    weight = node.tensors["weight"]
    x = w.emit("Reshape", x, [0, 1, -1])
    x = w.emit("Conv", x, weight[None, None], pads=[len(weight) // 2] * 2)
    return w.emit("Reshape", x, [0, -1, 1, 1])


def _attention(w: _Writer, node: Node, *inputs: str) -> str:
    by_head = [0, math.prod(node.shape[1:]), node.attrs["heads"], -1]
    query, key, value = (
        w.emit("Transpose", w.emit("Reshape", x, by_head), perm=order)
        for x, order in zip(inputs, ([0, 2, 1, 3], [0, 2, 3, 1], [0, 2, 1, 3]), strict=True)
    )
    scores = w.emit("Mul", w.emit("MatMul", query, key), float(node.attrs["scale"]))
    attended = w.emit("MatMul", w.emit("Softmax", scores, axis=3), value)
    by_token = w.emit("Transpose", attended, perm=[0, 2, 1, 3])
    return w.emit("Reshape", by_token, [0, *node.shape[1:], node.shape[0]])


WRITERS: dict[str, Callable[..., str]] = {
    "input": lambda _w, _node: "images",
    "constant": lambda w, node: w.store(node.tensors["value"][None]),
    "conv": _conv,
    "affine": _affine,
    "activation": _activation,
    "binary": _binary,
    "pool": _pool,
    "resize": _resize,
    "gather": _gather,
    "sample": _sample,
    "flatten": _flatten,
    "norm": _norm,
    "softmax": _softmax,
    "channel_conv": _channel_conv,
    "regrid": lambda w, node, x: w.emit("Reshape", x, [0, *node.shape]),
    "attention": _attention,
}
