"""From the graph to a torch module of ordinary layers."""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from prunery.graph.graph import Graph, Node

_ACTIVATIONS: dict[str, Callable[..., Tensor]] = {
    "clip": torch.clamp,
    "gelu_tanh": partial(functional.gelu, approximate="tanh"),
}


class GraphModule(nn.Module):
    """Runs a graph: `layers[n]` reads the outputs of the layers `sources[n]`."""

    def __init__(self, graph: Graph) -> None:
        super().__init__()
        self.layers = nn.ModuleList(_layer(graph, node) for node in graph.nodes)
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


@torch.no_grad()
def node_outputs(graph: Graph, images: Tensor) -> list[Tensor]:
    outputs = [images]
    for node in graph.nodes[1:]:
        outputs.append(_layer(graph, node)(*(outputs[source] for source in node.inputs)))
    return outputs


class _Linear(nn.Linear):
    def forward(self, input: Tensor) -> Tensor:
        return super().forward(input.flatten(1))[:, :, None, None]


class _Operation(nn.Module):
    """A node other than a convolution; the method that runs has the name of its operation."""

    def __init__(self, node: Node) -> None:
        super().__init__()
        self.op, self.attrs = node.op, dict(node.attrs)
        for role, array in node.tensors.items():
            tensor = torch.tensor(array)
            if node.op == "affine":
                self.register_parameter(role, nn.Parameter(tensor))
            else:
                self.register_buffer(role, tensor if tensor.is_floating_point() else tensor.long())
        index = [array for array in node.tensors.values() if array.dtype == np.int32]
        self.fills = any(each.min() < 0 for each in index)
        self.in_order = bool(index) and np.array_equal(index[0], np.arange(len(index[0])))

    def extra_repr(self) -> str:
        return f"{self.op} {self.attrs or ''}"

    def forward(self, *inputs: Tensor) -> Tensor:
        return getattr(self, f"_{self.op}")(
            *inputs, **self._buffers, **self._parameters, **self.attrs
        )

    def _constant(self, value: Tensor) -> Tensor:
        return value[None]

    def _affine(self, x: Tensor, scale: Tensor, shift: Tensor) -> Tensor:
        return x * scale[:, None, None] + shift[:, None, None]

    def _activation(self, x: Tensor, kind: str, parameters: Sequence[float]) -> Tensor:
        function = _ACTIVATIONS.get(kind) or getattr(
            torch if hasattr(torch, kind) else functional, kind
        )
        return function(x, *parameters)

    def _binary(self, left: Tensor, right: Tensor, kind: str) -> Tensor:
        return getattr(torch, "maximum" if kind == "max" else kind)(left, right)

    def _pool(
        self, x: Tensor, kind: str, kernel: list[int], stride: list[int], padding: list[int]
    ) -> Tensor:
        even = padding[:2] == padding[2:] and all(2 * padding[a] <= kernel[a] for a in (0, 1))
        if kind == "max":
            x = x if even else _pad(x, padding, -math.inf)
            return functional.max_pool2d(x, kernel, stride, padding[:2] if even else 0)
        if even:
            return functional.avg_pool2d(
                x, kernel, stride, padding[:2], False, kind == "avg_padded"
            )
        means = functional.avg_pool2d(_pad(x, padding), kernel, stride)
        inside = functional.avg_pool2d(
            _pad(x.new_ones(1, 1, *x.shape[2:]), padding), kernel, stride
        )
        return means / inside if kind == "avg" else means

    def _resize(self, x: Tensor, kind: str, size: Any) -> Tensor:
        if kind in ("avg", "max"):
            return getattr(functional, f"adaptive_{kind}_pool2d")(x, size)
        return functional.interpolate(x, size, mode="bilinear", align_corners=kind != "bilinear")

    def _gather(self, *inputs: Tensor, index: Tensor) -> Tensor:
        x = inputs[0] if len(inputs) == 1 else torch.cat(inputs, 1)
        if self.in_order:
            return x[:, : len(index)].clone() if len(index) < x.shape[1] else x
        return (functional.pad(x, (0, 0, 0, 0, 0, 1)) if self.fills else x)[:, index]

    def _sample(self, x: Tensor, rows: Tensor, columns: Tensor, fill: float) -> Tensor:
        return (_pad(x, [0, 0, 1, 1], fill) if self.fills else x)[:, :, rows][:, :, :, columns]

    def _flatten(self, x: Tensor) -> Tensor:
        return x.flatten(1)[:, :, None, None]

    def _norm(self, x: Tensor, kind: str, groups: int, eps: float) -> Tensor:
        if kind == "group":
            return functional.group_norm(x, groups, eps=eps)
        return functional.layer_norm(x.permute(0, 2, 3, 1), x.shape[1:2], eps=eps).permute(
            0, 3, 1, 2
        )

    def _softmax(self, x: Tensor, kind: str, groups: int) -> Tensor:
        grouped = x.unflatten(1, (groups, -1))
        return (grouped.log_softmax(2) if kind == "log" else grouped.softmax(2)).flatten(1, 2)

    def _channel_conv(self, x: Tensor, weight: Tensor) -> Tensor:
        line = functional.conv1d(
            x.flatten(1)[:, None], weight[None, None], padding=len(weight) // 2
        )
        return line[:, 0, :, None, None]


def _pad(x: Tensor, padding: Sequence[int], fill: float = 0.0) -> Tensor:
    top, left, bottom, right = padding
    return functional.pad(x, (left, right, top, bottom), value=fill)


def _layer(graph: Graph, node: Node) -> nn.Module:
    if node.op == "input":
        return nn.Identity()
    if node.op == "activation" and node.attrs["kind"] == "relu":
        return nn.ReLU()
    return _conv(graph, node) if node.op == "conv" else _Operation(node)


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
