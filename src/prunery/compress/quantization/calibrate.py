"""What each channel of a graph does on real images."""

from collections.abc import Iterable
from dataclasses import dataclass
from functools import partial

import numpy as np
import torch
from torch import Tensor

from prunery.export.to_torch import node_outputs, to_torch
from prunery_runtime.errors import PruneryError
from prunery_runtime.graph.graph import Graph

# Values of activations held at once, for the backward pass above all.
_VALUES_AT_ONCE = 1 << 26
_IMAGES_FOR_GRADIENTS = 16


@dataclass(frozen=True)
class Calibration:
    """By node, one figure for each channel. `images` are the first few, to take gradients on."""

    peak: list[np.ndarray]
    mean: list[np.ndarray]
    mean_square: list[np.ndarray]
    images: Tensor
    count: int


def _batch_size(graph: Graph) -> int:
    return max(1, _VALUES_AT_ONCE // sum(int(np.prod(node.shape)) for node in graph.nodes))


@torch.no_grad()
def calibrate(graph: Graph, batches: Iterable[Tensor | np.ndarray]) -> Calibration:
    """`batches` are normalised images, NCHW."""
    module = to_torch(graph)
    peak, mean, square = ([torch.zeros(n.shape[0]) for n in graph.nodes] for _ in range(3))
    kept: list[Tensor] = []
    count, varied = 0, False

    def note(number: int, _layer: object, _inputs: object, output: Tensor) -> None:
        # A stored map has one image for the whole batch.
        axes, weight = (0, 2, 3), len(images)
        peak[number] = torch.maximum(peak[number], output.abs().amax(axes))
        mean[number] += weight * output.mean(axes)
        square[number] += weight * output.square().mean(axes)

    for number, layer in enumerate(module.layers):
        layer.register_forward_hook(partial(note, number))
    for batch in batches:
        for images in torch.as_tensor(batch).detach().cpu().float().split(_batch_size(graph)):
            note(0, None, None, images)
            module(images)
            kept += images[: _IMAGES_FOR_GRADIENTS - len(kept)].clone()
            varied = varied or bool((images != kept[0][:, :1, :1]).any())
            count += len(images)
    if not varied:
        raise PruneryError(
            "int16 takes its ranges from the images given, and these are blank. "
            "Give a batch of real, normalised training images: a hundred or so."
        )
    for number, (node, largest) in enumerate(zip(graph.nodes, peak, strict=True)):
        # Padding for a max-pool is the lowest float, and is meant to saturate.
        if node.op != "sample" and not largest.isfinite().all():
            where = f"layer {node.name or node.op}" if number else "the images themselves"
            raise PruneryError(
                f"int16 cannot be calibrated: there is a NaN or infinity in {where}."
            )
    means, squares = ([(total / count).numpy() for total in each] for each in (mean, square))
    return Calibration([each.numpy() for each in peak], means, squares, torch.stack(kept), count)


@torch.no_grad()
def peaks(graph: Graph, images: np.ndarray) -> list[np.ndarray]:
    """As in `calibrate`, for made-up pictures, to some of which a model may have no answer."""
    peak = [np.zeros(node.shape[0], np.float32) for node in graph.nodes]
    for batch in torch.from_numpy(images).split(_batch_size(graph)):
        sizes = (each.nan_to_num(0, 0, 0).abs() for each in node_outputs(graph, batch))
        peak = list(map(np.maximum, peak, (each.amax((0, 2, 3)).numpy() for each in sizes)))
    return peak


def sensitivities(graph: Graph, images: Tensor) -> dict[int, np.ndarray]:
    """For the channels that each convolution reads or writes, by node: the variance that noise of
    variance 1 adds to the output."""
    module = to_torch(graph).requires_grad_(False)
    convs = [number for number, node in enumerate(graph.nodes) if node.op == "conv"]
    watched = {*convs, *(graph.nodes[number].inputs[0] for number in convs)}
    found = {number: torch.zeros(graph.nodes[number].shape[0]) for number in watched}

    def gather(number: int, gradient: Tensor) -> None:
        found[number] += gradient.square().sum((0, 2, 3))

    def watch(number: int, _layer: object, _inputs: object, output: Tensor) -> None:
        if output.requires_grad:
            output.register_hook(partial(gather, number))

    for number in watched:
        module.layers[number].register_forward_hook(partial(watch, number))
    generator = torch.Generator().manual_seed(0)
    with torch.enable_grad():
        for batch in images.split(_batch_size(graph)):
            outputs = module(module.layers[0](batch.clone().requires_grad_()))
            outputs.backward(torch.randn(outputs.shape, generator=generator))
    return {number: each.nan_to_num().numpy() for number, each in found.items()}
