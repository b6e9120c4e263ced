"""From a Hugging Face image processor to the `Preprocess` that does the same.

Each family words its settings in its own way, so the processor is run and its result is matched.
"""

import warnings
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np
from PIL import Image

from prunery.errors import PruneryWarning
from prunery.images.preprocess import ImageShape, Preprocess


def repeated(processor: Any, channels: int) -> tuple[ImageShape, Preprocess]:
    def process(picture: Image.Image) -> np.ndarray:
        picture = picture.convert("L" if channels == 1 else "RGB")
        return np.asarray(processor(picture, return_tensors="pt")["pixel_values"][0], np.float64)

    black, white = (process(Image.new("RGB", (224, 224), each)) for each in ("black", "white"))
    shape = black.shape[0], black.shape[1], black.shape[2]
    low, high = (each[:, shape[1] // 2, shape[2] // 2] for each in (black, white))
    mean, std = (tuple(each.round(6)) for each in (low / (low - high), 1 / (high - low)))
    return shape, _closest(Preprocess(mean, std, *_declared(processor, shape)), process, shape)


def _declared(processor: Any, shape: ImageShape) -> tuple[tuple[int, ...], str]:
    if timm := getattr(processor, "data_config", None):
        return (int(shape[1] / timm["crop_pct"]),), timm["interpolation"]
    resample = Image.Resampling(getattr(processor, "resample", 2)).name.lower()
    size = dict(getattr(processor, "size", None) or {})
    if share := getattr(processor, "crop_pct", None):
        return (int(shape[1] / share),), resample
    if size.get("shortest_edge"):
        return (size["shortest_edge"],), resample
    return (size.get("height") or shape[1], size.get("width") or shape[2]), resample


def _closest(
    declared: Preprocess, process: Callable[[Image.Image], np.ndarray], shape: ImageShape
) -> Preprocess:
    # Red tells the column and green the row, so any other view of the picture shows.
    down, across = np.mgrid[:256, :512]
    ramps = Image.fromarray(np.dstack([across // 2, down, 0 * down]).astype(np.uint8))
    expected = process(ramps)

    def gap(preprocess: Preprocess) -> float:
        found = preprocess.normalise(preprocess.fit(ramps, shape))
        if found.shape != expected.shape:
            return 1.0
        return float(np.abs(found - expected).max() * max(preprocess.std))

    # A crop may be centred one pixel apart.
    for candidate in (declared, replace(declared, resize=shape[1:])):
        if gap(candidate) < 1 / min(shape[1:]) + 0.01:
            return candidate
    warnings.warn(
        "The model's image processor does more than resize, crop and normalise. prunery repeats "
        "only those, so compare what `prunery predict` says with the library's own answers.",
        PruneryWarning,
        2,
    )
    return declared
