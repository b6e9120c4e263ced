"""What the model's author called a node's layer, from the traces that exporters leave."""

import re

import onnx

_KERAS_KERNEL = re.compile(r"/(Conv2D|MatMul|depthwise|convolution)\d*$")


def layer_name(node: onnx.NodeProto, weighted: bool) -> str:
    """Dotted, as in torch. A node without weights is named by its layer and its operation."""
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
