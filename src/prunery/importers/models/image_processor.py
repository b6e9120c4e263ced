"""From a Hugging Face image processor to the `Preprocess` that does the same.

Each family words its settings in its own way, so the processor is run and its result is measured.
"""

from dataclasses import replace
from typing import Any

import numpy as np
from PIL import Image

from prunery_runtime.images.preprocess import ImageShape, Preprocess

# As (height, width). A rule that fits both a wide and a tall picture is the processor's.
_WIDE, _TALL = (256, 512), (384, 256)


def is_blue_first(processor: Any, channels: int) -> bool:
    red, blue = (_centre(processor, channels, colour) for colour in ("red", "blue"))
    return channels == 3 and bool(blue[0] > red[0])


def normalisation(processor: Any, channels: int) -> Preprocess:
    """In the order red, green, blue."""
    order = -1 if is_blue_first(processor, channels) else 1
    low, high = (_centre(processor, channels, colour)[::order] for colour in ("black", "white"))
    mean, std = (tuple(each.round(6)) for each in (low / (low - high), 1 / (high - low)))
    return Preprocess(mean, std)


def equivalent_preprocess(processor: Any, channels: int) -> tuple[ImageShape, Preprocess] | None:
    """None if it does more than resize, crop about the centre, normalise and reverse colours."""
    scaling = normalisation(processor, channels)
    mean, std = (np.array(each)[:, None, None] for each in (scaling.mean, scaling.std))
    order = -1 if is_blue_first(processor, channels) else 1
    pictures = [_ramp(size, axis) for size in (_WIDE, _TALL) for axis in (0, 1)]
    views = [_process(processor, channels, each)[::order] * std + mean for each in pictures]
    shape: ImageShape = views[0].shape  # type: ignore[assignment]
    if any(view.shape != shape for view in views):
        return None
    height, width = _resized_side(views[0][0].mean(1)), _resized_side(views[1][0].mean(0))
    if not (height and width):
        return None
    # Nearest-neighbour steps, and a crop that is centred one pixel apart.
    allowed = 1.5 / min(shape[1:]) + 0.01
    for resize in ((height,), (height, width)):
        ours = replace(scaling, resize=resize, resample=_resample(processor))
        found = (ours.fit(picture, shape) / 255 for picture in pictures)
        if all(np.abs(a - b).max() < allowed for a, b in zip(found, views, strict=True)):
            return shape, ours
    return None


def _process(processor: Any, channels: int, picture: Image.Image) -> np.ndarray:
    picture = picture.convert("L" if channels == 1 else "RGB")
    return np.asarray(processor(picture, return_tensors="pt")["pixel_values"][0], np.float64)


def _centre(processor: Any, channels: int, colour: str) -> np.ndarray:
    pixels = _process(processor, channels, Image.new("RGB", (224, 224), colour))
    return pixels[:, pixels.shape[1] // 2, pixels.shape[2] // 2]


def _ramp(size: tuple[int, int], axis: int) -> Image.Image:
    """Grey that tells the row, or the column."""
    return Image.fromarray((np.indices(size)[axis] * 256 // size[axis]).astype(np.uint8))


def _resized_side(line: np.ndarray) -> int | None:
    """Of the whole picture, before any crop: the pixels in which the ramp would rise by 256."""
    inner = line[len(line) // 6 : len(line) - len(line) // 6]
    slope = np.polyfit(np.arange(len(inner)), inner * 255, 1)[0]
    return round(256 / slope) if slope > 0.1 else None


def _resample(processor: Any) -> str:
    if timm := getattr(processor, "data_config", None):
        return str(timm["interpolation"])
    return Image.Resampling(getattr(processor, "resample", Image.Resampling.BILINEAR)).name.lower()
