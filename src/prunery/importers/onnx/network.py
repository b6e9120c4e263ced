"""A file's graph at one image size: the nodes that read pixels, and the value of all the rest."""

import os
import re
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx
from onnx import helper, numpy_helper

from prunery.importers.onnx.reading import OnnxFile, opset_of
from prunery_runtime.errors import ModelFileError, UnsupportedModelError, name_some

Shape = tuple[int, ...]
MATRICES = ("Conv", "Gemm", "MatMul")
OWN_STATISTICS = ("LayerNormalization", "InstanceNormalization", "GroupNormalization")
WEIGHTED = (*MATRICES, "BatchNormalization", *OWN_STATISTICS)
# These have no one value, or may read pixels that are not among their inputs.
_NEVER_STORED = (
    "If Loop Scan SequenceMap Bernoulli Multinomial "
    "RandomNormal RandomNormalLike RandomUniform RandomUniformLike"
).split()
_KERAS_KERNEL = re.compile(r"/(Conv2D|MatMul|depthwise|convolution)\d*$")
_FLOATS = (onnx.TensorProto.FLOAT, onnx.TensorProto.FLOAT16, onnx.TensorProto.DOUBLE)
Values = dict[str, np.ndarray]
_SHAPE = "prunery: shape of "


@dataclass(frozen=True)
class Node:
    op: str
    name: str
    inputs: tuple[str, ...]
    outputs: tuple[str, ...]
    attrs: dict[str, Any]


@dataclass
class Network:
    """`shapes` are those of the computed values, at the file's own `batch`."""

    file: OnnxFile
    nodes: list[Node]
    outputs: list[str]
    stored: Values
    shapes: dict[str, Shape]

    @property
    def batch(self) -> int:
        return self.file.image.batch

    @property
    def opset(self) -> int:
        return opset_of(self.file.proto)


def resolve(
    file: OnnxFile, batches: list[np.ndarray], operations: Collection[str]
) -> tuple[Network, list[Values]]:
    """With ONNX Runtime's outputs for each batch, and what the classifier read to give them.

    Shape arithmetic needs no rules: it does not depend on the pixels, so ONNX Runtime does it.
    """
    graph = file.proto.graph
    _take_settled_branches(file, batches[0])
    computed = _computed(file)
    floats = [each.name for each in graph.output if each.type.tensor_type.elem_type in _FLOATS]
    outputs = [name for name in floats if name in computed]
    if not outputs:
        raise UnsupportedModelError(
            f"No output of {file.path} ({name_some(each.name for each in graph.output)}) holds "
            "class scores that follow from the image. Export it without its ArgMax or TopK ending."
        )
    every = [_node(n, computed) for n in graph.node if computed.intersection(n.output)]
    nodes = needed(every, outputs)
    _refuse_unknown(file, [node for node in nodes if node.op not in operations])
    read = {name for node in nodes for name in node.inputs if name}
    initializers = {each.name: each for each in graph.initializer if each.name in read}
    worked_out = sorted(read - computed - initializers.keys())
    features = [n.inputs[0] for n in nodes if n.op in MATRICES and n.inputs[0] in computed][-1:]
    values = [file.image.name, *(name for node in nodes for name in node.outputs if name)]
    found, shapes = run_file(file, batches, [*outputs, *features, *worked_out], values)
    stored = {name: numpy_helper.to_array(each) for name, each in initializers.items()}
    stored |= {name: found[0][name] for name in worked_out}
    answers = [{name: each[name] for name in (*features, *outputs)} for each in found]
    return Network(file, nodes, outputs, stored, shapes), answers


def needed(nodes: list[Node], outputs: Iterable[str]) -> list[Node]:
    wanted, kept = set(outputs), []
    for node in reversed(nodes):
        if wanted.intersection(node.outputs):
            wanted.update(filter(None, node.inputs))
            kept.append(node)
    return kept[::-1]


def _computed(file: OnnxFile) -> set[str]:
    """The values that depend on the pixels, and not only on how many there are."""
    computed = {file.image.name}
    for node in file.proto.graph.node:
        reads = {"Shape": [], "Size": [], "CastLike": node.input[:1]}.get(node.op_type, node.input)
        if node.op_type in _NEVER_STORED or computed.intersection(reads):
            computed.update(filter(None, node.output))
    return computed


def _take_settled_branches(file: OnnxFile, images: np.ndarray) -> None:
    """torch's `squeeze` becomes an If on a shape."""
    graph = file.proto.graph
    while True:
        computed = _computed(file)
        settled = [n.input[0] for n in graph.node if n.op_type == "If" and n.input]
        if not (settled := [name for name in settled if name not in computed]):
            return
        (conditions,), _ = run_file(file, [images], settled)
        nodes = []
        for node in graph.node:
            if node.op_type != "If" or node.input[0] not in conditions:
                nodes.append(node)
                continue
            side = "then_branch" if conditions[node.input[0]].item() else "else_branch"
            branch = helper.get_node_attr_value(node, side)
            graph.initializer.extend(branch.initializer)
            ends = zip(branch.output, node.output, strict=True)
            nodes += [*branch.node, *(helper.make_node("Identity", [a.name], [b]) for a, b in ends)]
        taken = onnx.GraphProto(node=nodes)
        del graph.node[:]
        graph.node.extend(taken.node)


def _node(node: onnx.NodeProto, computed: set[str]) -> Node:
    attrs = {each.name: helper.get_attribute_value(each) for each in node.attribute if each.type}
    attrs = {n: v.decode(errors="replace") if isinstance(v, bytes) else v for n, v in attrs.items()}
    op = node.op_type if node.domain in ("", "ai.onnx") else f"{node.domain}.{node.op_type}"
    weighted = op in WEIGHTED and not computed.intersection(node.input[1:])
    inputs = node.input[:1] if op == "CastLike" else node.input
    return Node(op, _layer_name(node, weighted), tuple(inputs), tuple(node.output), attrs)


def _refuse_unknown(file: OnnxFile, unknown: list[Node]) -> None:
    if not unknown:
        return
    first = {node.op: node.name for node in reversed(unknown)}
    listed = name_some((f"{op} (at {first[op]})" for op in dict.fromkeys(n.op for n in unknown)), 8)
    advice = "Export the classifier without it, or give prunery the model in PyTorch."
    if any(op.startswith("com.microsoft") for op in first):
        advice = "Give the file as it was before ONNX Runtime optimised it."
    raise UnsupportedModelError(f"{file.path} uses {listed}, which prunery cannot import. {advice}")


def _layer_name(node: onnx.NodeProto, weighted: bool) -> str:
    """What the model's author called the layer, from the traces that exporters leave.

    Dotted, as in torch. A node without weights is named by its layer and its operation.
    """
    if weighted and len(node.input) > 1 and node.input[1].endswith(".weight"):
        return node.input[1].removesuffix(".weight")
    if scope := _torch_scope(node) or _path_scope(node.name):
        return scope if weighted else f"{scope}.{node.op_type}"
    return node.name.strip("/") or next(iter(node.output), node.op_type)


def _torch_scope(node: onnx.NodeProto) -> str:
    """torch.export notes the modules around a node, and then the node itself."""
    noted = {each.key: each.value for each in node.metadata_props}
    scopes = re.findall(r"'([^']*)'", noted.get("pkg.torch.onnx.name_scopes", ""))
    return scopes[-2] if len(scopes) > 1 else ""


def _path_scope(name: str) -> str:
    """From /layer1/layer1.0/conv1/Conv, or from the paths that TensorFlow joins with `;`."""
    paths = name.split(";")
    path = next(filter(_KERAS_KERNEL.search, reversed(paths)), paths[0])
    parts = [part for part in path.split("/")[:-1] if part]
    following = [*parts[1:], ""]
    return ".".join(a for a, b in zip(parts, following, strict=False) if not b.startswith(f"{a}."))


def run_file(
    file: OnnxFile, batches: Sequence[np.ndarray], values: Sequence[str], shapes: Sequence[str] = ()
) -> tuple[list[Values], dict[str, tuple[int, ...]]]:
    """The named `values` for each NCHW batch, and the shapes of those named in `shapes`."""
    os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
    import onnxruntime

    proto = onnx.ModelProto()
    proto.CopyFrom(file.proto)
    proto.graph.node.extend(helper.make_node("Shape", [name], [_SHAPE + name]) for name in shapes)
    wanted = list(dict.fromkeys([*values, *(_SHAPE + name for name in shapes)]))
    del proto.graph.output[:]
    proto.graph.output.extend(onnx.ValueInfoProto(name=name) for name in wanted)
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 4
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    try:
        session = onnxruntime.InferenceSession(
            proto.SerializeToString(), options, ["CPUExecutionProvider"]
        )
        results = [session.run(wanted, file.image.feed(images)) for images in batches]
    except MemoryError:
        raise
    except Exception as error:  # ONNX Runtime's errors share no type.
        size = "x".join(map(str, batches[0].shape[2:]))
        free = f" at {size} (--image-size sets that)" if None in file.image.sides else ""
        raise ModelFileError(
            f"ONNX Runtime cannot run {file.path}{free}, so there is nothing to check an import "
            f"against. It says: {_plainly(error)}"
        ) from None
    found = [dict(zip(wanted, each, strict=True)) for each in results]
    return found, {name: tuple(found[0][_SHAPE + name].tolist()) for name in shapes}


def _plainly(error: Exception) -> str:
    """Without its status code, and the places in ONNX Runtime's own source."""
    text = re.sub(r"^\[ONNXRuntimeError\] : \d+ : \w+ : ", "", " ".join(str(error).split()))
    return re.sub(r"\S+\.(cc|h):\d+ (\S+ ){0,2}?\S*::\S+?\(.*?\) (const )?", "", text)[:500]
