"""The library calls that take or give a torch module: compact, count_macs, save and load."""

import warnings
from collections.abc import Mapping, Sequence
from dataclasses import fields
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from prunery.compress.build import build
from prunery.compress.confidence.carrying import carried_by, carrying
from prunery.compress.quantization.agreement import Samples
from prunery.export.to_torch import to_torch
from prunery.importers.capture.capture import capture
from prunery.importers.capture.reference import checked_shrink
from prunery.importers.models.answers import probe_images
from prunery.importers.models.surgery import evaluating, weight_name, weighted_layers
from prunery_runtime.errors import PruneryError, PruneryWarning, name_some
from prunery_runtime.graph.graph import Graph
from prunery_runtime.graph.model_file import read_model, write_model
from prunery_runtime.images.preprocess import Preprocess
from prunery_runtime.paths import is_onnx, model_path, user_path

_FEWEST_IMAGES = 8
# How far an example may lie from grey, in spans from black to white. Gaussian noise stays within.
_MOST_SPANS = 10


def compact(model: nn.Module, example: Tensor) -> nn.Module:
    """A new module in eval mode with the same outputs: BatchNorm folded, dead channels gone."""
    device = next(model.parameters(), example).device
    graph = capture(model, example)
    shrunk, _ = checked_shrink(model, graph, probe_images(example), served=False)
    small = to_torch(shrunk)
    small.output_shape = graph.returned_shape
    return small.to(device)


def count_macs(model: nn.Module, example: Tensor) -> int:
    """Multiply-accumulates of convolutions and linear layers for one image, by shape."""
    return capture(model, example).macs()


def save(
    model: nn.Module,
    example: Tensor,
    path: str | Path,
    classes: Sequence[str] | None = None,
    preprocess: Preprocess | Mapping[str, Any] | None = None,
    *,
    quantize: str | None = None,
) -> Path:
    """Write the model file. `preprocess` has the `mean` and `std` that `predict` should apply.

    With `quantize="int16"`, `example` should be real, normalised images: they give the ranges, and
    the file is written only once it answers them as the model does.
    """
    if quantize not in (None, "none", "int16"):
        raise PruneryError(f'quantize is "int16" or "none", not {quantize!r}.')
    if isinstance(preprocess, Mapping):
        known = [field.name for field in fields(Preprocess)]
        if not set(preprocess) <= set(known):
            raise PruneryError(f"preprocess takes {', '.join(known)}; the size is the example's.")
        preprocess = Preprocess(**preprocess)
    images = torch.as_tensor(example).detach().cpu().float().numpy()
    samples, doubt = None, None
    # `build` refuses an example of another rank.
    if quantize == "int16" and images.ndim == 4:
        doubt = _unlike_real_images(images, preprocess)
        samples = Samples(lambda: [images], lambda: [images], images, real=not doubt)
    built = build(model, example, classes, preprocess, int16=samples, confidence=carried_by(model))
    if built.refusal:
        raise built.refusal
    with evaluating(model):
        _warn_of_lost_zeros(model, built.captured)
    if doubt:
        warnings.warn(
            f"The example {doubt}, so it cannot show where 8-bit weights would do, and all have "
            "16. For a smaller file, give a hundred or so real, normalised images.",
            PruneryWarning,
            2,
        )
    write_model(built.model, path)
    return user_path(path)


def _unlike_real_images(images: np.ndarray, preprocess: Preprocess | None) -> str | None:
    """Checking on the images that calibrated cannot show that they were the wrong ones."""
    if preprocess:
        preprocess.check_channels(images.shape[1])
        black, white = preprocess.standardise(np.reshape([0, 1], (2, 1, 1, 1)))
        spans = (abs(images - (black + white) / 2) / (white - black)).max()
        if _MOST_SPANS < spans < np.inf:
            raise PruneryError(
                f"The example runs from {images.min():.4g} to {images.max():.4g}, and `preprocess` "
                f"gives {black.min():.3g} to {white.max():.3g}. int16 takes its ranges from the "
                "example, so give normalised images."
            )
        if spans > 1:
            return "has values that `preprocess` cannot give"
    # Neighbours in noise differ by twice its variance, and in pictures by far less.
    if (
        images.shape[3] > 1
        and np.square(np.diff(images)).mean() > 1.5 * images.var((0, 2, 3)).mean()
    ):
        return "looks like noise"
    return f"has under {_FEWEST_IMAGES} images" if len(images) < _FEWEST_IMAGES else None


def _warn_of_lost_zeros(model: nn.Module, graph: Graph) -> None:
    layers = weighted_layers(model)
    lost = [
        node.name
        for node in graph.nodes
        if node.op == "conv"
        and node.name in layers
        and not node.parameters
        and (getattr(layers[node.name], weight_name(layers[node.name])) == 0).float().mean()
        > 0.1 + (node.tensors["weight"] == 0).mean()
    ]
    if lost:
        warnings.warn(
            f"The weights of {name_some(lost)} are recomputed as the model runs, which fills their "
            "zeros in again, so the file holds them whole. Prune prunery.compact(model, example).",
            PruneryWarning,
            3,
        )


def load(path: str | Path, *, image_size: int | tuple[int, int] | None = None) -> nn.Module:
    """A model file, a run folder's, or an ONNX file, as a module in eval mode that takes NCHW.

    `image_size` is for an ONNX file that leaves its height and width free (default: 224).
    """
    if is_onnx(path):
        from prunery.importers.onnx.importer import import_onnx
        from prunery.importers.onnx.reading import read_onnx

        file = read_onnx(path)
        return carrying(import_onnx(file, image_size), file.confidence)
    if image_size is not None:
        raise PruneryError("image_size is for ONNX files. A model file has its own.")
    model = read_model(model_path(path))
    return carrying(to_torch(model.graph), model.confidence)
