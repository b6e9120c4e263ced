"""The one route from a picture to a model's input, recorded in the model file."""

import math
from dataclasses import asdict, dataclass
from typing import Any

import numpy as np
from PIL import Image, ImageOps

from prunery_runtime.errors import PruneryError
from prunery_runtime.images.decode import MAX_PIXELS, ImageLike, decode

ImageShape = tuple[int, int, int]
RESAMPLINGS = tuple(each.name.lower() for each in Image.Resampling)
_LONGEST_SIDE = 8192


@dataclass(frozen=True)
class Preprocess:
    """Pixels are scaled to 0..1, then normalised. One number serves every channel.

    `resize` and `resample` repeat torchvision's Resize, before a centred crop to the model's
    size: one number is the shorter side, and two are the height and width.
    """

    mean: tuple[float, ...] = (0.0,)
    std: tuple[float, ...] = (1.0,)
    resize: tuple[int, ...] | None = None
    resample: str | None = None

    def __post_init__(self) -> None:
        object.__setattr__(self, "mean", tuple(map(float, np.atleast_1d(self.mean))))
        object.__setattr__(self, "std", tuple(map(float, np.atleast_1d(self.std))))
        if not all(map(math.isfinite, self.mean + self.std)) or min(self.std, default=0) <= 0:
            raise PruneryError("The mean must be finite, and the standard deviation above 0.")
        if self.resize is not None:
            sides = tuple(np.atleast_1d(self.resize).tolist())
            if len(sides) not in (1, 2) or not all(
                type(side) is int and 1 <= side <= _LONGEST_SIDE for side in sides
            ):
                raise PruneryError(f"resize is one or two whole numbers, 1 to {_LONGEST_SIDE}.")
            object.__setattr__(self, "resize", sides)
        if self.resample not in (None, *RESAMPLINGS):
            raise PruneryError(f"resample is one of {', '.join(RESAMPLINGS)}.")

    def as_dict(self) -> dict[str, Any]:
        """What a file records: the keywords that rebuild it."""
        return {name: value for name, value in asdict(self).items() if value is not None}

    def fit(self, image: ImageLike, shape: ImageShape) -> np.ndarray:
        """As uint8 CHW. Without `resize`, the largest centred crop of the right proportions."""
        channels, height, width = shape
        if channels not in (1, 3):
            raise PruneryError(f"Pictures have 1 or 3 channels, and the model takes {channels}.")
        picture, resample = decode(image), Image.Resampling[(self.resample or "bilinear").upper()]
        if self.resize is None:
            picture = ImageOps.fit(picture, (width, height), resample)
        else:
            across, down = (
                self.resize[::-1]
                if len(self.resize) == 2
                else (int(self.resize[0] * side / min(picture.size)) for side in picture.size)
            )
            if across * down > MAX_PIXELS:
                raise PruneryError(f"A picture of {picture.size} pixels is too narrow to resize.")
            left, top = round((across - width) / 2), round((down - height) / 2)
            picture = picture.resize((across, down), resample)
            picture = picture.crop((left, top, left + width, top + height))
        pixels = np.asarray(picture.convert("L") if channels == 1 else picture)
        return np.atleast_3d(pixels).transpose(2, 0, 1).copy()

    def check_channels(self, channels: int) -> None:
        if not {len(self.mean), len(self.std)} <= {1, channels}:
            raise PruneryError(
                f"The images have {channels} channel(s), but the normalisation has "
                f"{len(self.mean)} mean(s) and {len(self.std)} standard deviation(s)."
            )

    def normalise(self, pixels: np.ndarray) -> np.ndarray:
        """From uint8 NCHW to float32 NCHW."""
        return self.standardise(pixels.astype(np.float32) / 255)

    def standardise(self, unit_scale: np.ndarray) -> np.ndarray:
        mean, std = (np.array(v, np.float32)[:, None, None] for v in (self.mean, self.std))
        return (unit_scale - mean) / std


# The usual scalings, by their names for --pixels. With `caffe` the model takes blue first.
PIXELS = {
    "0-255": Preprocess((0,), (1 / 255,)),
    "0-1": Preprocess(),
    "signed": Preprocess((0.5,), (0.5,)),
    "imagenet": Preprocess((0.485, 0.456, 0.406), (0.229, 0.224, 0.225)),
    "caffe": Preprocess((123.68 / 255, 116.779 / 255, 103.939 / 255), (1 / 255,)),
}
