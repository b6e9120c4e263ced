"""From a module to a model file: the one route, for every command and library call."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor, nn

from prunery.compress.confidence.fitting import with_confidence
from prunery.compress.labelled import LabelledImages, batches
from prunery.compress.quantization.agreement import Samples
from prunery.compress.quantization.calibrate import calibrate
from prunery.compress.quantization.int16 import Quantized, quantize, to_int16
from prunery.data.dataset import Data
from prunery.importers.capture.capture import capture
from prunery.importers.capture.reference import checked_shrink
from prunery.importers.models.answers import answers, probe_images
from prunery.importers.models.outputs import are_probabilities
from prunery.importers.models.working_copy import copy_of
from prunery_runtime.engine.engine import Engine
from prunery_runtime.errors import PruneryError
from prunery_runtime.graph.confidence import UNCALIBRATED, Confidence
from prunery_runtime.graph.fold import fold
from prunery_runtime.graph.graph import Graph, Node
from prunery_runtime.graph.model_file import ModelFile
from prunery_runtime.graph.shrink import shrink
from prunery_runtime.images.preprocess import Preprocess

_DRAFT_CALIBRATION_IMAGES = 16


@dataclass(frozen=True)
class Built:
    """`float32` is `logit_error` from the module in the engine, and `captured` is its graph before
    folding and shrinking. If int16 was asked for, there is either `int16` or its `refusal`."""

    captured: Graph
    float32: ModelFile
    logit_error: float
    int16: Quantized | None = None
    refusal: PruneryError | None = None

    @property
    def model(self) -> ModelFile:
        return self.int16.model if self.int16 else self.float32


def build(
    module: nn.Module,
    example: Tensor,
    classes: Sequence[str] | None = None,
    preprocess: Preprocess | None = None,
    *,
    probes: Tensor | None = None,
    int16: Samples | None = None,
    confidence: Confidence | None = None,
) -> Built:
    """Capture, shrink, check in the engine and, with images for `int16`, quantise.

    The check is on `probes`: by default, a few of the example's images and some noise.
    """
    names = None if classes is None else tuple(map(str, classes))
    count = None if names is None else len(names)
    graph = capture(module, example, count)
    probes = probe_images(example) if probes is None else probes
    # Its own checks come first: they are quicker.
    whole = ModelFile(graph, names, preprocess, confidence=confidence)
    if graph.nodes[-1].op != "softmax" and are_probabilities(answers(module, probes, count)):
        _end_in_softmax(graph)
    shrunk, error = checked_shrink(module, graph, probes, served=True, classes=count)
    built = Built(graph, replace(whole, graph=shrunk), error)
    try:
        return replace(built, int16=quantize(built.float32, int16)) if int16 else built
    except PruneryError as refusal:
        return replace(built, refusal=refusal)


def build_for_run(module: nn.Module, data: Data, *, int16: bool) -> Built:
    """As a run delivers it: its ranges from training images, and its check and its confidence
    from validation images."""
    images = LabelledImages.of_run(data)
    module, samples = copy_of(module).cpu().eval(), images.samples()
    probes = torch.from_numpy(samples.probes)
    names, preprocess = _recorded(data)
    built = build(
        module, probes, names, preprocess, probes=probes, int16=samples if int16 else None
    )
    # The check leaves such images out, so it has shown nothing.
    if not answers(module, probes).isfinite().all(1).any():
        return replace(built, logit_error=math.nan)
    if small := built.int16:
        model = with_confidence(small.model, small.float_outputs, images)
        return replace(built, int16=replace(small, model=model))
    outputs = images.outputs(Engine(built.float32, images.threads), images.val)
    return replace(built, float32=with_confidence(built.float32, outputs, images))


def draft(module: nn.Module, data: Data, *, int16: bool) -> ModelFile:
    """Quick and unchecked: to estimate the size and time of a model that is not to be delivered."""
    whole = unshrunk(module, data)
    # Any confidence takes about the same bytes.
    model = replace(whole, graph=shrink(whole.graph), confidence=UNCALIBRATED)
    if not int16:
        return model
    few = batches(data.train.divide(_DRAFT_CALIBRATION_IMAGES)[0], data.shape, data.preprocess)
    return to_int16(model, calibrate(model.graph, few))


def unshrunk(module: nn.Module, data: Data) -> ModelFile:
    """In float32, with BatchNorm folded and every channel kept: the baseline's form."""
    graph = capture(copy_of(module).cpu().eval(), torch.zeros(1, *data.shape))
    return ModelFile(fold(graph), *_recorded(data))


def _recorded(data: Data) -> tuple[tuple[str, ...] | None, Preprocess | None]:
    return data.named_classes, data.preprocess if data.normalisation_known else None


def _end_in_softmax(graph: Graph) -> None:
    """The softmax of their logarithms leaves probabilities as they are, and marks them as such."""
    if graph.output_shape[1:] == (1, 1):
        positive = graph.activation(len(graph.nodes) - 1, "clip", 1e-30, 1)
        logarithms = graph.activation(positive, "log")
        graph.add(Node("softmax", (logarithms,), {"kind": "plain", "groups": 1}))
