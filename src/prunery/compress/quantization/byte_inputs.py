"""Choosing the dense layers that take 8-bit inputs, which some processors multiply faster."""

from collections.abc import Mapping

import numpy as np
from torch import Tensor
from torch.nn import functional

from prunery.export.to_torch import node_outputs
from prunery_runtime.engine.lowering.density import takes_dot_products
from prunery_runtime.graph.graph import Graph, Node
from prunery_runtime.graph.model_file import ModelFile

_IMAGES = 8


def dot_layers(model: ModelFile) -> list[int]:
    assert model.ranges is not None
    numbered = enumerate(model.graph.nodes)
    return [
        n for n, node in numbered if takes_dot_products(node) and n not in model.ranges.in_float32
    ]


def ranked_by_noise(
    graph: Graph, layers: list[int], images: Tensor, felt: Mapping[int, np.ndarray]
) -> tuple[list[int], np.ndarray]:
    """The least noise for the work first, and the variance that the output has gained by each."""
    convs, few = {number: graph.nodes[number] for number in layers}, images[:_IMAGES]
    noise = dict.fromkeys(convs, 0.0)
    for image in few.split(1):
        outputs = node_outputs(graph, image)
        for number, conv in convs.items():
            noise[number] += (
                felt[number] @ _rounding_noise(conv, outputs[conv.inputs[0]]) / len(few)
            )

    def work(conv: Node) -> int:
        return int(np.prod(conv.tensors["weight"].shape)) * conv.shape[1] * conv.shape[2]

    order = sorted(convs, key=lambda number: noise[number] / work(convs[number]))
    return order, np.cumsum([noise[number] for number in order])


def _rounding_noise(conv: Node, inputs: Tensor) -> np.ndarray:
    """The variance that each filter gains. A pixel's step follows the largest value in its window,
    and zeros stay exact."""
    weight = np.asarray(conv.tensors["weight"])
    window = weight.shape[2:]
    peaks = functional.max_pool2d(inputs.abs().amax(1, True), window, 1, [k // 2 for k in window])
    levels = 127 if bool((inputs < 0).any()) else 255
    variance = float(peaks.square().mean()) / levels**2 / 12
    return np.square(weight).sum((2, 3)) @ (
        variance * (inputs != 0).float().mean((0, 2, 3)).numpy()
    )
