"""From the graph to a torch module of ordinary layers, or to a `torch.export` program."""

import io
import json
import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from prunery.export.facts import facts
from prunery_runtime.graph.graph import Graph, Node
from prunery_runtime.graph.model_file import ModelFile

_ACTIVATIONS: dict[str, Callable[..., Tensor]] = {
    "clip": torch.clamp,
    "gelu_tanh": partial(functional.gelu, approximate="tanh"),
}


class GraphModule(nn.Module):
    """Runs a graph: `layers[n]` reads the outputs of the layers `sources[n]`."""

    def __init__(self, graph: Graph) -> None:
        super().__init__()
        self.layers = nn.ModuleList(LAYERS[node.op](graph, node) for node in graph.nodes)
        self.sources = [node.inputs for node in graph.nodes]
        self.last_reader = {s: n for n, sources in enumerate(self.sources) for s in sources}
        # For one image. It is empty where a model gives its single score no axis of its own.
        self.output_shape: Sequence[int] = graph.output_shape[: 1 if graph.flat_output else 3]
        uses = graph.uses()
        for node, layer in zip(graph.nodes, self.layers, strict=True):
            if isinstance(layer, nn.ReLU) and uses[node.inputs[0]] == 1:
                before = graph.nodes[node.inputs[0]]
                layer.inplace = before.op == "conv" or before.attrs.get("kind") == "add"

    def forward(self, images: Tensor) -> Tensor:
        values = {0: images}
        for number, (layer, sources) in enumerate(zip(self.layers, self.sources, strict=True)):
            if number:
                values[number] = layer(*[values[source] for source in sources])
            for source in set(sources):
                if self.last_reader[source] == number:
                    del values[source]
        output = values[len(self.sources) - 1]
        return output.reshape(-1, *self.output_shape)


def to_torch(graph: Graph) -> GraphModule:
    return GraphModule(graph).eval()


def exported_program(model: ModelFile) -> bytes:
    """What `torch.export.load` reads, with a free batch size."""
    # A batch of one would be taken for a constant.
    example = torch.zeros(2, *model.graph.input_shape)
    shapes = ({0: torch.export.Dim.DYNAMIC},)
    program = torch.export.export(to_torch(model.graph), (example,), dynamic_shapes=shapes)
    buffer = io.BytesIO()
    torch.export.save(program, buffer, extra_files={"facts.json": json.dumps(facts(model))})
    return buffer.getvalue()


@torch.no_grad()
def node_outputs(graph: Graph, images: Tensor) -> list[Tensor]:
    outputs = [images]
    for node in graph.nodes[1:]:
        outputs.append(LAYERS[node.op](graph, node)(*(outputs[source] for source in node.inputs)))
    return outputs


class _Linear(nn.Linear):
    def forward(self, input: Tensor) -> Tensor:
        return super().forward(input.flatten(1))[:, :, None, None]


class _Operation(nn.Module):
    """A function, called with a node's inputs and, by name, its fields and these flags."""

    def __init__(self, function: Callable[..., Tensor], node: Node, **flags: bool) -> None:
        super().__init__()
        self.function, self.op, self.attrs = function, node.op, {**node.attrs, **flags}
        for role, array in node.tensors.items():
            tensor = torch.tensor(array)
            if node.op == "affine":
                self.register_parameter(role, nn.Parameter(tensor))
            else:
                self.register_buffer(role, tensor if tensor.is_floating_point() else tensor.long())

    def extra_repr(self) -> str:
        return f"{self.op} {self.attrs or ''}"

    def forward(self, *inputs: Tensor) -> Tensor:
        return self.function(*inputs, **self._buffers, **self._parameters, **self.attrs)


def _constant(value: Tensor) -> Tensor:
    return value[None]


def _affine(x: Tensor, scale: Tensor, shift: Tensor) -> Tensor:
    return x * scale[:, None, None] + shift[:, None, None]


def _activation(x: Tensor, kind: str, parameters: Sequence[float]) -> Tensor:
    function = _ACTIVATIONS.get(kind) or getattr(
        torch if hasattr(torch, kind) else functional, kind
    )
    return function(x, *parameters)


def _binary(left: Tensor, right: Tensor, kind: str) -> Tensor:
    return getattr(torch, "maximum" if kind == "max" else kind)(left, right)


def _pool(x: Tensor, kind: str, kernel: list[int], stride: list[int], padding: list[int]) -> Tensor:
    even = padding[:2] == padding[2:] and all(2 * padding[a] <= kernel[a] for a in (0, 1))
    if kind == "max":
        x = x if even else _pad(x, padding, -math.inf)
        return functional.max_pool2d(x, kernel, stride, padding[:2] if even else 0)
    if even:
        return functional.avg_pool2d(x, kernel, stride, padding[:2], False, kind == "avg_padded")
    means = functional.avg_pool2d(_pad(x, padding), kernel, stride)
    inside = functional.avg_pool2d(_pad(x.new_ones(1, 1, *x.shape[2:]), padding), kernel, stride)
    return means / inside if kind == "avg" else means


def _resize(x: Tensor, kind: str, size: Any) -> Tensor:
    if kind in ("avg", "max"):
        return getattr(functional, f"adaptive_{kind}_pool2d")(x, size)
    return functional.interpolate(x, size, mode="bilinear", align_corners=kind != "bilinear")


def _gather(*inputs: Tensor, index: Tensor, fills: bool, in_order: bool) -> Tensor:
    x = inputs[0] if len(inputs) == 1 else torch.cat(inputs, 1)
    if in_order:
        return x[:, : len(index)].clone() if len(index) < x.shape[1] else x
    return (functional.pad(x, (0, 0, 0, 0, 0, 1)) if fills else x)[:, index]


def _sample(x: Tensor, rows: Tensor, columns: Tensor, fill: float, fills: bool) -> Tensor:
    return (_pad(x, [0, 0, 1, 1], fill) if fills else x)[:, :, rows][:, :, :, columns]


def _flatten(x: Tensor) -> Tensor:
    return x.flatten(1)[:, :, None, None]


def _norm(x: Tensor, kind: str, groups: int, eps: float) -> Tensor:
    if kind == "group":
        return functional.group_norm(x, groups, eps=eps)
    return functional.layer_norm(x.permute(0, 2, 3, 1), x.shape[1:2], eps=eps).permute(0, 3, 1, 2)


def _softmax(x: Tensor, kind: str, groups: int) -> Tensor:
    grouped = x.unflatten(1, (groups, -1))
    return (grouped.log_softmax(2) if kind == "log" else grouped.softmax(2)).flatten(1, 2)


def _channel_conv(x: Tensor, weight: Tensor) -> Tensor:
    line = functional.conv1d(x.flatten(1)[:, None], weight[None, None], padding=len(weight) // 2)
    return line[:, 0, :, None, None]


def _regrid(x: Tensor, size: list[int]) -> Tensor:
    return x.flatten(2).unflatten(2, size)


def _attention(*inputs: Tensor, heads: int, scale: float) -> Tensor:
    query, key, value = (x.flatten(2).unflatten(1, (heads, -1)).mT.contiguous() for x in inputs)
    attended = functional.scaled_dot_product_attention(query, key, value, scale=scale)
    return attended.mT.reshape(inputs[2].shape)


def _pad(x: Tensor, padding: Sequence[int], fill: float = 0.0) -> Tensor:
    top, left, bottom, right = padding
    return functional.pad(x, (left, right, top, bottom), value=fill)


def _fills(node: Node) -> bool:
    return any(index.min() < 0 for index in node.tensors.values())


def _gather_layer(_graph: Graph, node: Node) -> nn.Module:
    in_order = np.array_equal(node.tensors["index"], np.arange(node.shape[0]))
    return _Operation(_gather, node, fills=_fills(node), in_order=in_order)


def _conv(graph: Graph, node: Node) -> nn.Module:
    weight = torch.tensor(node.tensors["weight"])
    stride, dilation, groups = (node.attrs[name] for name in ("stride", "dilation", "groups"))
    top, left, bottom, right = node.attrs["padding"]
    channels = graph.nodes[node.inputs[0]].shape[0]
    even = (top, left) == (bottom, right)
    layer: nn.Linear | nn.Conv2d
    if graph.is_linear(node):
        layer, weight = _Linear(channels, len(weight), device="meta"), weight.flatten(1)
    else:
        kernel, padding = (weight.shape[2], weight.shape[3]), (top, left) if even else 0
        layer = nn.Conv2d(
            channels, len(weight), kernel, stride, padding, dilation, groups, device="meta"
        )
    layer.weight, layer.bias = (
        nn.Parameter(weight),
        nn.Parameter(torch.tensor(node.tensors["bias"])),
    )
    return layer if even else nn.Sequential(nn.ZeroPad2d((left, right, top, bottom)), layer)


def _running(function: Callable[..., Tensor]) -> Callable[[Graph, Node], nn.Module]:
    return lambda _, node: _Operation(function, node)


LAYERS: dict[str, Callable[[Graph, Node], nn.Module]] = {
    "input": nn.Identity,
    "conv": _conv,
    "activation": lambda _, node: (
        nn.ReLU() if node.attrs["kind"] == "relu" else _Operation(_activation, node)
    ),
    "gather": _gather_layer,
    "sample": lambda _, node: _Operation(_sample, node, fills=_fills(node)),
    "constant": _running(_constant),
    "affine": _running(_affine),
    "binary": _running(_binary),
    "pool": _running(_pool),
    "resize": _running(_resize),
    "flatten": _running(_flatten),
    "norm": _running(_norm),
    "softmax": _running(_softmax),
    "channel_conv": _running(_channel_conv),
    "regrid": _running(_regrid),
    "attention": _running(_attention),
}
