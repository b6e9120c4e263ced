"""Pictures unlike those that calibration saw, and how far each channel may go on them."""

import itertools
from dataclasses import replace

import numpy as np
from PIL import Image

from prunery.compress.quantization.calibrate import Calibration, peaks
from prunery_runtime.graph.graph import Graph
from prunery_runtime.graph.model_file import ModelFile
from prunery_runtime.images.preprocess import Preprocess

# Pictures in other light are extremes already, and need less headroom.
_SHARE_OF_OTHER_LIGHT = 2 / 3
# Fewer images than this understate the peaks. On MobileNetV3, photos passed the ranges that eight
# photos gave by up to 16 times, and those that noise gave by as much in many more channels.
_ENOUGH_IMAGES, _MOST_FOR_FEW_IMAGES, _FOR_UNREAL_IMAGES = 128, 4, 8
# A channel that sleeps behind a gate may wake, to about this share of what reaches the gate.
_SHARE_BEHIND_A_GATE, _SHARE_OF_A_MEAN = 1 / 4, 1 / 16
_GATED = ("hardswish", "silu", "mish", "gelu", "gelu_tanh")
_RELIT, _MOSAICS = 48, 16
# Of a picture whose pixels span black to white.
_CONTRASTS = (0.25, 0.5, 1, 1.5, 2, 4)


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


def in_other_light(images: np.ndarray, preprocess: Preprocess | None, seed: int) -> np.ndarray:
    """Normalised `images` made brighter, darker, harsher and tinted; then plain colours and
    mosaics from coarse to fine, which owe nothing to them."""
    black, white = _black_and_white(images, preprocess)
    random, (channels, *size) = np.random.RandomState(seed), images.shape[1:]
    unit = (images[np.arange(_RELIT) * len(images) // _RELIT] - black) / (white - black)
    spans = np.ptp(unit, (1, 2, 3), keepdims=True).clip(1 / 255)
    contrasts = random.choice(_CONTRASTS, (_RELIT, 1, 1, 1)) / spans
    levels = random.uniform(0, 1, (_RELIT, 1, 1, 1))
    levels = levels + random.uniform(-0.1, 0.1, (_RELIT, channels, 1, 1))
    relit = levels + contrasts * (unit - unit.mean((1, 2, 3), keepdims=True))
    corners = itertools.product((0, 1), repeat=min(channels, 3))
    colours = [np.resize(each, (channels, 1, 1)) * np.ones(size) for each in corners]
    sides = np.geomspace(2, max(size), _MOSAICS).round().astype(int)
    mosaics = [_mosaic(random, (channels, side, side), size) for side in sides]
    pixels = np.concatenate([relit, colours, mosaics]).clip(0, 1)
    return (black + pixels * (white - black)).astype(np.float32)


def _mosaic(random: np.random.RandomState, shape: tuple[int, ...], size: list[int]) -> np.ndarray:
    tiles = map(Image.fromarray, random.uniform(-0.5, 1.5, shape).astype(np.float32))
    how = random.choice([Image.Resampling.NEAREST, Image.Resampling.BICUBIC])
    return np.stack([np.asarray(each.resize((size[1], size[0]), how)) for each in tiles])


def _black_and_white(images: np.ndarray, preprocess: Preprocess | None) -> np.ndarray:
    """With no `preprocess`, pixels are taken to be centred on 0 if any is below it."""
    if preprocess:
        return preprocess.standardise(np.reshape([0, 1], (2, 1, 1, 1)))
    largest = max(1, np.abs(images).max())
    return np.array([-largest if images.min() < 0 else 0, largest])
