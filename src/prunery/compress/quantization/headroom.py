"""How far each channel may go on pictures that calibration did not see."""

from dataclasses import replace

import numpy as np

from prunery.compress.quantization.calibrate import Calibration, peaks
from prunery.compress.quantization.lighting import in_other_light
from prunery_runtime.graph.graph import Graph
from prunery_runtime.graph.model_file import ModelFile

# Pictures in other light are extremes already, and need less headroom.
_SHARE_OF_OTHER_LIGHT = 2 / 3
# Fewer images than this understate the peaks. On MobileNetV3, photos passed the ranges that eight
# photos gave by up to 16 times, and those that noise gave by as much in many more channels.
_ENOUGH_IMAGES, _MOST_FOR_FEW_IMAGES, _FOR_UNREAL_IMAGES = 128, 4, 8
# A channel that sleeps behind a gate may wake, to about this share of what reaches the gate.
_SHARE_BEHIND_A_GATE, _SHARE_OF_A_MEAN = 1 / 4, 1 / 16
_GATED = ("hardswish", "silu", "mish", "gelu", "gelu_tanh")


def with_headroom(model: ModelFile, seen: Calibration, real: bool) -> Calibration:
    """Only the peaks change."""
    few = np.clip(np.sqrt(_ENOUGH_IMAGES / seen.count), 1, _MOST_FOR_FEW_IMAGES)
    factor = float(few) if real else _FOR_UNREAL_IMAGES
    relit = peaks(model.graph, in_other_light(seen.images.numpy(), model.preprocess, seed=0))
    peak = [
        np.maximum(own.astype(float), _SHARE_OF_OTHER_LIGHT * other)
        for own, other in zip(seen.peak, relit, strict=True)
    ]
    # The pictures in other light reach black and white, so the input needs no more.
    pixels, *others = _woken(model.graph, peak)
    return replace(seen, peak=[pixels, *(factor * each for each in others)])


def _woken(graph: Graph, peak: list[np.ndarray]) -> list[np.ndarray]:
    for number, node in enumerate(graph.nodes):
        kind, given = node.attrs.get("kind"), [peak[source] for source in node.inputs]
        if kind in _GATED or kind == "mul":
            may_reach = _SHARE_BEHIND_A_GATE * np.prod(given, 0)
        elif kind == "avg":
            may_reach = _SHARE_OF_A_MEAN * given[0]
        elif kind in ("sigmoid", "hardsigmoid"):
            may_reach = np.ones(node.shape[0]) / 3
        else:
            continue
        peak[number] = np.maximum(peak[number], may_reach)
    return peak
