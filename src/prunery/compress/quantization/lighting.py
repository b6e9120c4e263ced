"""Pictures that a model may meet, though the images that calibrate it have none like them."""

import itertools

import numpy as np
from PIL import Image

from prunery_runtime.images.preprocess import Preprocess

_RELIT, _MOSAICS = 48, 16
# Of a picture whose pixels span black to white.
_CONTRASTS = (0.25, 0.5, 1, 1.5, 2, 4)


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
